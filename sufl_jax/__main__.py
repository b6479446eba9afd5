"""Run the ``sufl`` command as ``python -m sufl_jax``."""

import sys

from sufl_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
