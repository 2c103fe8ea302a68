"""The audit of reward hacking: an RL stage's model beside the one that it started from."""
