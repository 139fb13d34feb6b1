"""Per-column transforms from raw scores to standardised scores z, and checks for drift."""
