"""Pipelines: several methods in one job, each starting from the model before it."""
