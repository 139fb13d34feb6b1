"""Tables with one row for each answer: recognizing them, and reading them as wide tables."""
