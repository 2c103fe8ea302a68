"""Starting a stage's ranks on every node, and learning how they ended."""
