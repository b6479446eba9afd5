"""Classifiers that map features to one score per class."""
