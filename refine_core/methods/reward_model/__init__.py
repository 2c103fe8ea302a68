"""`method: reward_model`: learn a score from preferences, and audit it on unseen pairs."""
