"""Deciding which answers to give: a calibrated confidence, and a test of the question."""
