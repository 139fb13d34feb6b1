"""The default method: a blend of the latent-group model and a robust consensus."""
