"""Serving a model over the OpenAI API, as the platform chart does."""
