"""One Generator interface over local models and OpenAI-compatible endpoints."""
