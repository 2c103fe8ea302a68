"""`refine export`: a stage's model or adapter for others to load, with a card from its audit."""
