"""Hash the words of texts, for near duplicates and for decontamination."""
