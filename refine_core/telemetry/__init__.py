"""Progress, messages, and metrics for Prometheus."""
