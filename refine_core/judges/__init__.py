"""A model that rates other models' answers."""
