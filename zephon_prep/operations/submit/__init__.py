"""The `submit` command."""
