"""An audit's report: its files, tables and verdict."""
