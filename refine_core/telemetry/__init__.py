"""Progress, messages and metrics.jsonl."""
