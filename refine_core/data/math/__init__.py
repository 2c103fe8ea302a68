"""Boxed answers, equations and step programs, as data holds them."""
