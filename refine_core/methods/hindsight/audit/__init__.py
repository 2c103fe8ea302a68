"""Chain of Hindsight's audit."""
