"""Chooses, by the cost model, a stage's tiles and grid, and what earlier launches do for it."""
