"""The `index` command."""
