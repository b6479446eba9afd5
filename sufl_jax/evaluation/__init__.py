"""Test-set evaluation, cross-validation and confidence intervals."""
