"""The full method in plain NumPy, SciPy and scikit-learn, as a baseline for every stage."""

import argparse

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.optimize import minimize
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from sufl_jax.data import load


def normalize_contrast(patches):
    centered = patches - patches.mean(-1, keepdims=True)
    return centered / np.sqrt(centered.var(-1, keepdims=True) + 10)


def value_and_grad(filters, x, weight_decay=0.01):
    z = x @ filters.T
    a = np.sqrt(z * z + 1e-8)
    columns = np.sqrt(np.einsum("nk,nk->k", a, a) + 1e-8)
    b = a / columns
    rows = np.sqrt(np.einsum("nk,nk->n", b, b) + 1e-8)[:, None]
    sums = b.sum(1, keepdims=True)
    grad_b = 1 / rows - b * (sums / rows**3)
    grad_a = (grad_b - b * np.einsum("nk,nk->k", grad_b, b)) / columns
    value = (sums / rows).sum() + weight_decay / 2 * (filters**2).sum()
    return value, (grad_a * z / a).T @ x + weight_decay * filters


def split_quadrants(maps):
    """Split `[n, H, W, K]` maps of any array library into four quadrants."""
    h, w = (maps.shape[1] + 1) // 2, (maps.shape[2] + 1) // 2
    return [maps[:, :h, :w], maps[:, :h, w:], maps[:, h:, :w], maps[:, h:, w:]]


def extract_windows(images, size):
    return sliding_window_view(images, (size, size, images.shape[3]), (1, 2, 3))[:, :, :, 0]


def extract_features(filters, images, size=6, batch_size=8):
    features = []
    for start in range(0, len(images), batch_size):
        windows = extract_windows(images[start : start + batch_size].astype(np.float32), size)
        patches = normalize_contrast(windows.reshape(-1, filters.shape[1]))
        maps = np.abs(patches @ filters.T).reshape(*windows.shape[:3], -1)
        features.append(np.hstack([quadrant.sum((1, 2)) for quadrant in split_quadrants(maps)]))
    return np.vstack(features)


def make_linear_svc(C):
    return make_pipeline(StandardScaler(), LinearSVC(C=C, dual=False))


def run_pipeline(data, num_filters, steps, C):
    rng = np.random.default_rng(0)
    windows = extract_windows(data.x_train, 6)
    corners = tuple(rng.integers(size, size=100_000) for size in windows.shape[:3])
    x = normalize_contrast(windows[corners].reshape(100_000, -1).astype(float))

    def flat_value_and_grad(weights):
        value, grad = value_and_grad(weights.reshape(num_filters, -1), x)
        return value, grad.ravel()

    start = rng.standard_normal(num_filters * x.shape[1])
    options = {"maxiter": steps, "maxcor": 20}
    fit = minimize(flat_value_and_grad, start, jac=True, method="L-BFGS-B", options=options)
    filters = fit.x.reshape(num_filters, -1).astype(np.float32)
    svm = make_linear_svc(C).fit(extract_features(filters, data.x_train), data.y_train)
    return svm.score(extract_features(filters, data.x_test), data.y_test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "data_dir"):
        parser.add_argument(name)
    for name, parse in [("num_filters", int), ("steps", int), ("C", float)]:
        parser.add_argument(name, type=parse)
    args = parser.parse_args()
    print(run_pipeline(load(args.data, args.data_dir), args.num_filters, args.steps, args.C))
