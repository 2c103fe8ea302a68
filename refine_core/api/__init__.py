"""The public functions, for scripts and notebooks."""
