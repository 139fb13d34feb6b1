"""Updates an unsupervised binary fit with labels, and selects the rows to label next."""
