"""File readers, record types, known layouts and built-in problems."""
