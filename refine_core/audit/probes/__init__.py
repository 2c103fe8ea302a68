"""Tests of faithfulness, each of which asks the model again."""
