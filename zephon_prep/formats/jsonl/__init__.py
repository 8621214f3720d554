"""JSON Lines, optionally compressed."""
