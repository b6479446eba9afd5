"""PyTorch on the kind of device that JAX uses, compiled if that is a GPU."""

import jax
import numpy as np
import torch

ON_GPU = jax.default_backend() == "gpu"


def to_tensor(array):
    return torch.as_tensor(np.require(array, requirements="W"), device="cuda" if ON_GPU else "cpu")


def compile_on_gpu(function):
    return torch.compile(function, dynamic=False) if ON_GPU else function


def configure_convolutions(tf32):
    """Return a context that sets TF32, PyTorch's GPU default, which has three decimal digits."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=tf32)


def synchronize():
    if ON_GPU:
        torch.cuda.synchronize()
