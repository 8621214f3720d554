"""litData's index and chunk formats."""
