"""Interpretation of cells and columns: numbers, missing values, IDs, votes and column roles."""
