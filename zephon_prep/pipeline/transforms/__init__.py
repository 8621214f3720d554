"""Resolve, hash and run users' transforms."""
