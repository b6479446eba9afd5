"""The training pipeline, which fits a `Model` from a recipe and options."""
