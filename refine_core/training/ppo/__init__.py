"""PPO (Schulman et al., arXiv 1707.06347), for causal and encoder-decoder models."""
