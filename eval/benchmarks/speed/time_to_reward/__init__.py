"""The seconds of GRPO until a fixed held-out accuracy, beside those of stock TRL."""
