"""Progress and messages."""
