"""From responses to scores, metrics and a report."""
