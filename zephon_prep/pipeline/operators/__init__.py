"""The operators that a task applies to its batches."""
