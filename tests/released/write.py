"""Write small models with a released commit, and record their predictions.

git archive COMMIT | tar x -C OLD && PYTHONPATH=OLD python tests/released/write.py [NAME...]
"""

import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import sufl_jax as sufl

TRAIN_COUNT = 60
SMALL = {"num_filters": 4, "max_steps": 3}


def compute_linear_scores(features, *, weights):
    return features @ weights


def fit_least_squares(features, labels):
    weights = np.linalg.lstsq(np.float64(features), np.eye(3)[labels], rcond=1e-3)[0]
    return sufl.bind(compute_linear_scores, weights=np.float32(weights))


def encode_power(filters, patches, *, exponent):
    return abs(patches @ filters.T) ** exponent


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScaledMean:
    scale: float

    def __call__(self, codes):
        return self.scale * codes.mean(axis=0)


FUNCTIONS = {each.__name__: each for each in (compute_linear_scores, encode_power, ScaledMean)}
BRANCHES = [{"encoder": name} for name in ("rectifier", "hard", "sigmoid", "lasso")]
MODELS = {
    "paper": ("images", SMALL),
    "kmeans": ("images", SMALL | {"learner": "kmeans", "pooling": "max"}),
    "psd": ("images", SMALL | {"learner": "psd", "grid": 1}),
    "sarm": ("images", SMALL | {"recipe": "sarm", "patch_size": 3}),
    "pcanet": ("images", {"recipe": "pcanet", "num_filters": 2, "second_filters": 2}),
    "gradient": ("images", {"recipe": "gradient"}),
    "fast": ("images", SMALL | {"recipe": "fast", "components": 5}),
    "signals": ("signals", SMALL | {"patch_size": (8,)}),
    "table": ("table", SMALL),
    # From format 3 on.
    "auto": ("images", SMALL | {"recipe": "auto", "components": 5, "mirror": True}),
    "auto_table": ("timestamps", {}),
    "branches": ("images", SMALL | {"recipe": "branches", "branches": BRANCHES, "grid": 1}),
    "convolutional": ("images", SMALL | {"encoder": "convolutional-arm", "patch_size": 3}),
    "scattering": ("images", {"recipe": "scattering", "angles": 2, "grid": 2}),
    "hmax": ("images", {"recipe": "hmax", "num_filters": 4, "cells": 5}),
    "counting": (
        "signals",
        SMALL | {"patch_size": (5,), "dilation": 2, "padding": True, "pooling": "lagged"},
    ),
    "recordings": ("signals", SMALL | {"recipe": "signal", "banks": 2, "spectral": 0.5}),
    "kernel": ("table", {"recipe": "raw", "classifier": "kernel"}),
    "sketched_kernel": ("images", {"recipe": "raw", "classifier": "kernel"}),
    "custom": (
        "images",
        SMALL
        | {"encoder": partial(encode_power, exponent=0.5), "pooling": ScaledMean(2.0)}
        | {"classifier": fit_least_squares},
    ),
    # From format 4 on.
    "embedding": ("images", SMALL | {"embedding": {"dimension": 5}, "classifier": "ridge"}),
}


def make_samples(kind):
    """Return 90 samples in 3 classes. Random streams change between versions; formulas do not."""
    labels = np.arange(90) % 3
    noise = np.sin(np.arange(90 * 100) ** 2 % 1009).reshape(90, 100)
    waves = np.sin(np.arange(100) * (0.3 + 0.6 * labels[:, None]) + np.arange(90)[:, None]) + noise
    table = (noise[:, :3] + labels[:, None] ** [1, 2, 0]) * [1, 50, 0.1]
    samples = {
        "images": (60 * waves + 125).astype(np.uint8).reshape(90, 10, 10),
        "signals": waves.reshape(90, 50, 2),
        "table": table,
        "timestamps": table + np.array([1.7e9, 0, 0]),
    }
    return samples[kind], np.array(["cat", "dog", "猫"])[labels]


def fit_from_recordings(key, x, y, options):
    """Fit through CSV files, so that the model stores a sampling rate and column names."""
    with tempfile.TemporaryDirectory() as directory:
        for index, (values, label) in enumerate(zip(x, y, strict=True)):
            Path(directory, label).mkdir(exist_ok=True)
            rows = np.column_stack([np.arange(len(values)) / 100, values])
            path = Path(directory, label, f"{index}.csv")
            np.savetxt(path, rows, delimiter=",", header="time,left,right", comments="")
        return sufl.evaluate(key, directory, **options).model


def fit_released_model(name, x, y):
    key, options = jax.random.key(0), MODELS[name][1]
    if name == "recordings":
        return fit_from_recordings(key, x, y, options)
    if name == "sketched_kernel":
        module = sys.modules[sufl.fit_kernel.__module__]
        with mock.patch.multiple(module, SKETCH_WIDTH=20, MAX_EXACT_ROWS=30):
            return sufl.fit_model(key, x, y, **options)
    if name == "table":
        import pandas as pd

        x = pd.DataFrame(x, columns=["a", "b", "c"])
    return sufl.fit_model(key, x, y, **options)


def write_release(names):
    from sufl_jax.serialization import schema

    directory, outputs = Path(__file__).with_name(f"format{schema.VERSION}"), {}
    directory.mkdir(exist_ok=True)
    for name in names:
        x, y = make_samples(MODELS[name][0])
        model = fit_released_model(name, x[:TRAIN_COUNT], y[:TRAIN_COUNT])
        sufl.save(directory / f"{name}.sufl", model, functions=FUNCTIONS)
        features = sufl.extract_features(model.extractor, x[TRAIN_COUNT:])
        outputs[f"{name} scores"] = sufl.decision_function(model.svm, features)
        for field, values in model.answers(x[TRAIN_COUNT:])._asdict().items():
            outputs[f"{name} {field}"] = values
    rows = make_samples("signals")[0][:, :6, 0]
    result = sufl.learn_filters(jax.random.key(0), rows, 4, max_steps=3, snapshots=[1])
    sufl.save(directory / "learner.result", result)
    outputs["learner codes"] = result.encoder(result.snapshots[1], rows)
    np.savez_compressed(directory / "answers.npz", **outputs)


if __name__ == "__main__":
    write_release(sys.argv[1:] or MODELS)
