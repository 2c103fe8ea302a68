"""Estimates from arrays. Nothing here knows of responses or files."""
