"""The `LLM` facade, and the one path that every request takes from text to text."""
