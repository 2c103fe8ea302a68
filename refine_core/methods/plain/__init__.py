"""Ordinary SFT, GRPO and PPO."""
