"""Looks inside the forward pass."""
