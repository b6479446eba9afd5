"""Feature extractors (layers, stacks, branches, fixed networks) and their fitting functions."""
