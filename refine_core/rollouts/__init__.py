"""Sampling and scoring trajectories for reinforcement learning."""
