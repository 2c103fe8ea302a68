"""Answer extraction, equality and the trace parser."""
