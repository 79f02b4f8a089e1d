"""Finds and reads model files: out come metadata and named tensors."""
