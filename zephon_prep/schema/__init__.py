"""Type observations, their union, casts, and conforming arrays to a schema."""
