"""What binary and multiclass models share: the base class, model.json and the study record."""
