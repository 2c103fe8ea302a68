"""Batch sources: what each step trains on."""
