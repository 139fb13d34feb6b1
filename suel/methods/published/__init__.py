"""The published methods that use only correlations: SUEL.MF, SUEL.CQO and Eigen."""
