"""Runs many requests at once: scheduling, caches and speculation."""
