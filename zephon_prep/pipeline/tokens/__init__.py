"""Load a Hugging Face tokenizer, and select the library that runs it."""
