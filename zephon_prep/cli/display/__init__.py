"""Format summaries as text."""
