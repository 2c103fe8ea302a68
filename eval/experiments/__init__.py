"""The comparisons of the papers."""
