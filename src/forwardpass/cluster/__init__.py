"""Batch jobs and servers on a Ray cluster."""
