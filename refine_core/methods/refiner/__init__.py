"""REFINER: a critic finds the wrong step, and a generator repairs it (arXiv 2304.01904)."""
