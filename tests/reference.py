"""Naive float64 reference implementations, and a compilation counter."""

from contextlib import contextmanager

import numpy as np
from jax import monitoring


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def objective(filters, x, weight_decay=0.01, activation=None, p=1, q=2, penalty=None):
    """Return the sparse filtering objective; `filters` may be complex, for differentiation."""
    z = x.astype(float) @ filters.T
    a = activation(z) if activation else np.sqrt(z * z + 1e-8)
    a = a / np.sqrt((a * a).sum(0) + 1e-8)
    ratios = (a**p).sum(1) ** (1 / p) / ((a**q).sum(1) + 1e-8 ** (q / 2)) ** (1 / q)
    return ratios.sum() + weight_decay * (penalty(filters) if penalty else (filters**2).sum() / 2)


def compute_complex_step_gradient(function, point):
    """Return the gradient of `function` at `point` to float64 accuracy."""
    grad = np.zeros(point.shape)
    for index in np.ndindex(point.shape):
        perturbed = point.astype(complex)
        perturbed[index] += 1e-30j
        grad[index] = function(perturbed).imag / 1e-30
    return grad


def extract_windows(image, window, stride=(1, 1)):
    (h, w), (height, width) = window, image.shape[:2]
    rows, columns = range(0, height - h + 1, stride[0]), range(0, width - w + 1, stride[1])
    return np.array([[image[i : i + h, j : j + w].ravel() for j in columns] for i in rows], float)


def normalize_contrast(patches, eps=10):
    centered = patches - patches.mean(-1, keepdims=True)
    return centered / np.sqrt(patches.var(-1, keepdims=True) + eps)


def pool_quadrants(codes, reduce=np.sum):
    halves = np.array_split(codes, 2)
    return np.concatenate([reduce(q, (0, 1)) for h in halves for q in np.array_split(h, 2, 1)])


def lasso_loss(atoms, x, codes, weight):
    codes = np.asarray(codes, float)
    return 0.5 * ((x - codes @ atoms) ** 2).sum(1) + weight * np.abs(codes).sum(1)


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def make_sparse_data(rng, num_atoms, size, num_rows, active=3):
    """Return unit atoms, and noisy rows that each combine `active` of them."""
    atoms = normalize_rows(rng.normal(size=(num_atoms, size)))
    support = rng.random((num_rows, num_atoms)).argsort(1) < active
    codes = support * rng.choice([-1, 1], support.shape) * rng.uniform(2, 4, support.shape)
    return atoms, (codes @ atoms + 0.02 * rng.normal(size=(num_rows, size))).astype(np.float32)


def compute_best_cosines(atoms, filters):
    return np.abs(normalize_rows(atoms) @ normalize_rows(np.asarray(filters)).T).max(1)


@contextmanager
def record_compilations():
    """Yield a list that receives one entry per compiled program."""
    events = []

    def record_event(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(details)

    monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield events
    finally:
        monitoring.unregister_event_duration_listener(record_event)
