"""Normalization, whitening, scaling and augmentation."""
