"""The tools and environments of episodes."""
