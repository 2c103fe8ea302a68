"""Losses and advantages. They know no device, rank or checkpoint."""
