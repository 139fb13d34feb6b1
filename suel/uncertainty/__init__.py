"""Uncertainty of a binary fit: intervals, diagnostics, performance estimates and the verdict.

Notation, as in docs/methods.md: M predictors have standardised scores z with correlation matrix R,
and the reliability v_i is the correlation of z_i with the unknown label.
"""
