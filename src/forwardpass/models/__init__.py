"""Shared blocks, and one small file per model family."""
