"""Jaffe and Nadler's spectral method for binary votes."""
