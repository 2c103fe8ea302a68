"""Commands that measure Refine. They are not part of the installed package."""
