"""The time and memory of a training step, beside those of stock TRL."""
