"""CSV and TSV as source formats."""
