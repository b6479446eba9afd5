"""Unsupervised image and signal features: patches, filters, convolution, pooling and an SVM."""

import os

import lazy_loader

# An idle OpenBLAS thread spins for 2**timeout cycles, by default 0.1 s, and NumPy and SciPy each
# have a pool that then competes with the other and with XLA. Each reads the value when it loads.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")

# The public names are listed in __init__.pyi and load on first use, since JAX is slow to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
