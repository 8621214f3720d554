"""A JSON array of objects as a source format."""
