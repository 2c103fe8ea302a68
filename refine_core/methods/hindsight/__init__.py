"""Chain of Hindsight: good and bad answers, each after a phrase that says which it is."""
