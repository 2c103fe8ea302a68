"""Loading models, LoRA, and log-probabilities."""
