"""What the driver learns about the filters from the first rows of a few shards."""
