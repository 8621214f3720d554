"""The packers, which turn token sequences into blocks."""
