"""--dedup: signatures ▸ held-out signatures ▸ match ▸ samples ▸ write.

A row is removed when an earlier row matches it, whether or not that one is kept. So appending a shard changes no
earlier unit, and no stage needs connected components.
"""
