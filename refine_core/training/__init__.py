"""SFT and GRPO on TRL, with checkpoints and held-out evaluation."""
