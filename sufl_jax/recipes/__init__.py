"""Recipes: `recipe(key, samples) -> extractor`. The recipe `paper` is `fit_layer`."""
