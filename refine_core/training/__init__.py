"""The one training loop, with its batch sources, algorithms and backends."""
