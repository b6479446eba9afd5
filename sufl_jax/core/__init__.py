"""Shared numerical utilities: validation, patches, tiling, sharding, tracing and data splits."""
