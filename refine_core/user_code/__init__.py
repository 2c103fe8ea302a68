"""The user's own Python functions."""
