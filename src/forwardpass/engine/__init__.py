"""Runs many requests at once: scheduling, caches, sampling and speculation."""
