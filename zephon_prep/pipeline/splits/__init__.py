"""Assign shards to splits, and keep held-out rows out of train."""
