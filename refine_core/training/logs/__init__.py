"""What a training stage logs: metrics.jsonl, samples.jsonl, Prometheus and trackers."""
