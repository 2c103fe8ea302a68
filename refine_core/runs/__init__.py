"""Job loading and the stage runner."""
