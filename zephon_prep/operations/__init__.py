"""The Python API: one function, in one file, for each command."""
