"""ReFIne: structured, faithful, calibrated reasoning (Sun et al., arXiv 2510.09062)."""
