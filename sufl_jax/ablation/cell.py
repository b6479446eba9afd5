"""One ablation cell: a method and seed, fitted once and scored at every label budget."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from sufl_jax.ablation.scores import Score, count_arguments
from sufl_jax.classifiers.prediction import predict
from sufl_jax.core.progress import ignore_progress
from sufl_jax.core.splits import rank_within_class
from sufl_jax.data import Dataset
from sufl_jax.extractors.codes import extract_codes
from sufl_jax.extractors.extraction import extract_in_batches
from sufl_jax.inputs.training_rows import select_rows
from sufl_jax.pipeline.classification import fit_classifier
from sufl_jax.pipeline.options import Method
from sufl_jax.pipeline.stages import (
    attach_reader_metadata,
    extract_training_features,
    learn_extractor,
    prepare_rows,
    select_features,
)

Record = dict[str, Any]  # the scores, `C` and `seconds`; under `samples`, each score by sample


def run_cell(
    method: Method, data: Dataset, seed: int, budgets: Sequence[float], scores: Mapping[str, Score]
) -> list[Record]:
    """Fit `method` to `data`; return `scores` per label budget in the ascending `budgets`."""
    start, key = time.perf_counter(), jax.random.key(seed)
    data, rows, classes = prepare_rows(method, data, {})
    rank, true = rank_within_class(np.asarray(rows.targets), seed)[0], np.asarray(data.y_test)
    extractor, method = learn_extractor(key, method, data)
    # Feature selection uses the smallest budget, so that no labels leak into it.
    extractor, _ = select_features(extractor, rows.select(rank < budgets[0]))
    rows, rank = rows.select(rank < budgets[-1]), rank[rank < budgets[-1]]
    features, rows = extract_training_features(key, method, extractor, rows, allow_shards=False)
    rank = np.resize(rank, len(features))
    reader = attach_reader_metadata(extractor, data)
    test = extract_in_batches(reader, data.x_test, None, ignore_progress)
    codes = (
        extract_codes(reader, data.x_test) if 1 in map(count_arguments, scores.values()) else None
    )
    fit = partial(fit_classifier, method.classifier, extractor, class_weight=method.class_weight)
    shared_seconds, records = time.perf_counter() - start, []

    for budget in budgets:
        start, mask = time.perf_counter(), rank < budget
        train = select_rows(features, mask)
        fitted = fit(train, rows.select(mask), classes)
        predicted = predict(fitted, test)
        seconds = round(shared_seconds + time.perf_counter() - start, 2)
        record: Record = {"C": getattr(fitted, "C", None), "seconds": seconds, "samples": {}}
        for name, score in scores.items():
            splits = (train, classes[rows.targets[mask]], test, true)
            by_count: dict[int, tuple[Any, ...]] = {1: (codes,), 4: splits}
            arguments = by_count.get(count_arguments(score), (true, predicted))
            values = np.asarray(score(*jax.device_get(arguments)), float)
            if values.shape not in ((), true.shape) or not np.isfinite(values).all():
                raise ValueError(
                    f"score {name} must return a finite scalar or one value per sample, "
                    f"got shape {values.shape}, {np.sum(~np.isfinite(values))} non-finite"
                )
            record[name] = float(values.mean())
            record["samples"] |= {name: values.round(6).tolist()} if values.ndim else {}
        records.append(record)
    return records
