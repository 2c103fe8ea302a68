"""Weight sync: vLLM samples from a copy of the policy, which must follow every step."""
