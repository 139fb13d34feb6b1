"""Differential privacy: a private study's queries, their accounting, and denoising their results.

The executor that answers a query adds the noise. docs/sensitivities.md derives every sensitivity.
"""
