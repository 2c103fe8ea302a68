"""Distillation: a student learns from a teacher's answers, or from its probabilities."""
