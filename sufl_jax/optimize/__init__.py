"""The optimization loop, its host driver, and the solvers."""
