"""The multiclass model: confusion matrices from co-occurring answers, and coefficients from those.

Throughout, N is the number of rows, M the number of predictors and K the number of classes.
"""
