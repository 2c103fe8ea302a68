"""Crystal (Liu et al., arXiv 2310.04921): a model states knowledge, then chooses by it."""
