"""Starting a stage's ranks on every node, and restarting them."""
