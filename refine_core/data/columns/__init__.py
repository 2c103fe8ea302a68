"""Which column holds which field, and what is left unread."""
