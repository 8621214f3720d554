"""Directories whose own metadata says which files are shards."""
