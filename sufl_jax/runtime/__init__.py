"""Memory budgets, threads, atomic files and checkpoints."""
