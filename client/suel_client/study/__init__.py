"""A site's side of a study. `pipeline.py` runs one attempt from top to bottom."""
