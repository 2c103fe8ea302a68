"""REFINER's training stages, and the critic's data."""
