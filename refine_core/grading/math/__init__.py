"""The `math` scorer: numbers, formulas and lettered options."""
