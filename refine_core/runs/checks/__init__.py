"""`refine check`: all that can be found wrong before a stage starts."""
