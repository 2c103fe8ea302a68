"""Ordinary SFT and GRPO."""
