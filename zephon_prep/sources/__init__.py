"""From the sources that a user names to an ordered list of shards."""
