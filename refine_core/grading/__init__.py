"""Scorers, and what they share: reading a reply, its confidence and its trace."""
