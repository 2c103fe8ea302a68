"""Runs code that a model wrote, isolated by bubblewrap."""
