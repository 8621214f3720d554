"""Fetching and decoding: indexes, files, the cache, one random-access implementation per format, and prefetching."""
