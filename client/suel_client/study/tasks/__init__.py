"""What the predictors output, and so which statistics a fit needs: binary or multiclass."""
