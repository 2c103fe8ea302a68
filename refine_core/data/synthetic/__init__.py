"""The built-in, seeded problems."""
