"""Bytes to Arrow and back, with no I/O policy."""
