"""The typed options of each operation, and the recipe."""
