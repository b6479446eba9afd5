"""Validation and preparation of samples, and patch sampling."""
