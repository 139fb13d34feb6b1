"""The SUEL model of latent groups, which several methods share.

Of M predictors in K groups, predictor i measures the latent factor g_k of its group with loading
b_i, and that factor measures the label y with strength λ_k:

    z_i = b_i g_k + noise of variance θ_i = 1 − b_i²,    g_k = λ_k y + noise

The reliability of a predictor is its correlation with the label, v_i = b_i λ_k. The correlation
R_ij is b_i b_j within a group, and v_i v_j between groups.
"""
