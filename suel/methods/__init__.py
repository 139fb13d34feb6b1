"""Unsupervised methods that compute predictor weights. `suel.constants.METHODS` lists them."""
