import json
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats
from sklearn import metrics

import sufl_jax as sufl
from sufl_jax.ablation import Table, cell, study
from sufl_jax.pipeline import stages

SMALL = {"num_filters": 4, "C": 0.1}


@pytest.fixture
def runs(monkeypatch):
    """Replace `run_cell` with a mock, and return the list of its calls."""
    calls = []
    monkeypatch.setattr(study, "run_cell", lambda *args: calls.append(args))
    return calls


def test_intervals_match_paired_t_test():
    a, b = [0.61, 0.72, 0.66], [0.60, 0.70, 0.655]
    cells = {name: [{"accuracy": v} for v in values] for name, values in {"a": a, "b": b}.items()}
    mean, margin = Table(cells, {"a": "b", "b": "b"}, (0, 1, 2), "test").difference("a", "b")
    assert (mean - margin, mean + margin) == pytest.approx(
        stats.ttest_rel(a, b).confidence_interval()
    )


def test_variants_are_paired_and_each_has_its_control(digits):
    variants = {"start": {"max_steps": 0}, "later": {"max_steps": 5, "weight_decay": 1.0}}
    variants["max"] = {"pooling": "max", "max_steps": 0}
    unusable_test = digits._replace(x_test=np.nan * digits.x_test)
    table = sufl.ablate(unusable_test, variants, seeds=3, **SMALL)
    assert list(table.cells) == ["start", "later", "max", "random", "random (max)"]
    assert table.difference("start", "random") == table.difference("max", "random (max)") == (0, 0)
    assert table.controls["later"] == "random"
    assert len(set(table.values("random"))) > 1

    path = sufl.accuracy_by_step(digits, [5], seeds=3, weight_decay=1.0, **SMALL)
    assert np.array_equal(path.values("step 0"), table.values("random"))
    assert np.array_equal(path.values("step 5"), table.values("later"))


def test_changed_global_invalidates_cached_result(digits, tmp_path):
    scope = {"GAIN": 1.0}
    exec("def encoder(filters, x): return 1 + GAIN * abs(x @ filters.T)", scope)
    variants = {"mine": {"encoder": scope["encoder"], "learner": "random"}}
    assert (
        sufl.ablate(digits, variants, seeds=1, cache=tmp_path, **SMALL).accuracy("mine").mean > 0.5
    )
    scope["GAIN"] = 0.0
    assert (
        sufl.ablate(digits, variants, seeds=1, cache=tmp_path, **SMALL).accuracy("mine").mean < 0.2
    )


def test_invalid_variant_is_rejected_before_any_run(digits, runs):
    with pytest.raises(ValueError, match="no option max_step"):
        sufl.ablate(digits, {"good": {}, "bad": {"max_step": 3}})
    assert not runs


def test_nan_objective_raises(digits):
    with pytest.raises(ValueError, match="not finite"):
        sufl.ablate(digits, {"nan": {"objective": lambda w, x: w.sum() * np.nan}}, **SMALL)


@pytest.mark.slow
def test_a_killed_ablation_resumes_to_the_same_table(tmp_path, python):
    (tmp_path / "mine.py").write_text("P = 2\ndef loss(w, x): return ((w @ w.T) ** P).sum()\n")
    command = "-m sufl_jax ablate digits --filters 4 --steps 3 -C 0.1 --seeds 4"
    command = f"{command} --variant mine objective=mine.py:loss --out".split()
    cells = tmp_path / "killed" / "cells"
    with subprocess.Popen([sys.executable, *command, "killed"], cwd=tmp_path) as process:
        while process.poll() is None and not list(cells.glob("*.json")):
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
    finished = {path: path.stat().st_mtime_ns for path in cells.glob("*.json")}
    assert 0 < len(finished) < 8

    assert python(*command, "killed", cwd=tmp_path) == python(
        *command, "uninterrupted", cwd=tmp_path
    )
    assert finished == {path: path.stat().st_mtime_ns for path in finished}
    assert len(list(cells.glob("*.json"))) == 8
    assert list(json.loads((cells.parent / "ablation.json").read_text())["variants"]) == [
        "mine",
        "random",
    ]
    assert (cells.parent / "ablation.png").read_bytes().startswith(b"\x89PNG")


def test_interval_covers_sample_variance_when_seeds_agree():
    is_correct = {"a": np.arange(300) >= 10, "b": np.arange(300) >= 12}
    cells = {
        n: [{"accuracy": v.mean(), "samples": {"accuracy": 1.0 * v}}] * 3
        for n, v in is_correct.items()
    }
    table = Table(cells, {"a": "b", "b": "b"}, (0, 1, 2), "test")
    mean, margin = table.difference("a", "b")
    interval = stats.ttest_rel(1.0 * is_correct["a"], 1.0 * is_correct["b"]).confidence_interval()
    assert (mean - margin, mean + margin) == pytest.approx(interval)
    assert "0.00" not in str(table) + str(replace(table, over_samples=False))


@pytest.fixture(scope="module")
def paper_table(digits):
    def count_training_rows(train, train_labels, test, true):
        return len(train) / 1000

    scores = ["balanced-accuracy", "nearest-neighbours", "clustering", count_training_rows]
    return sufl.ablate(
        digits,
        {"=a&<b>": {"learner": "random"}},
        sweep={"num_filters": np.array([4, 8]), "pooling": ["sum", "max"]},
        labels_per_class=[30, 3],
        scores=[*scores, metrics.balanced_accuracy_score],
        raw=True,
        seeds=2,
        C=0.1,
    )


def test_sweep_supports_budgets_scores_and_raw_baseline(paper_table, digits):
    frame = paper_table.to_frame()
    assert len(frame) == len(paper_table.to_frame(by_seed=True)) / 2 == (2 * 2 + 1) * 2
    assert frame["count_training_rows"].tolist() == [0.03] * 5 + [0.3] * 5
    assert np.allclose(frame["balanced-accuracy"], frame["balanced_accuracy_score"])
    assert frame["minus_reference"].iloc[[0, 5]].tolist() == [0, 0]
    assert frame["clustering"].between(0.3, 0.95).all()
    assert frame["nearest-neighbours"].iloc[-1] > 0.85

    data, name = digits.hold_out(), "=a&<b> num_filters=8 pooling=max, 30 labels"
    subset, options = (
        data.subset(30, seed=1),
        {"learner": "random", "num_filters": 8, "pooling": "max"},
    )
    layer = sufl.fit_layer(jax.random.key(1), data.x_train, **options)
    for row, view in [
        (name, partial(sufl.extract_features, layer)),
        ("raw input, 30 labels", lambda x: x.reshape(-1, 64)),
    ]:
        labels = sufl.predict(
            sufl.fit_svm(view(subset.x_train), subset.y_train, C=0.1), view(data.x_test)
        )
        assert paper_table.values(row)[1] == pytest.approx(
            np.mean(labels == data.y_test), abs=0.004
        )


def test_budgets_share_one_extraction(digits, monkeypatch):
    sizes, extract = [], cell.extract_in_batches
    for module in (cell, stages):
        monkeypatch.setattr(
            module,
            "extract_in_batches",
            lambda e, x, *rest, **options: sizes.append(len(x)) or extract(e, x, *rest, **options),
        )
    sufl.ablate(digits, labels_per_class=np.array([3, 10, 30]), seeds=1, learner="random", **SMALL)
    assert sizes == [300, len(digits.hold_out().x_test)]


def test_every_output_format_escapes_names(paper_table, tmp_path):
    paper_table.save(tmp_path)
    frame = pd.read_csv(tmp_path / "ablation.csv")
    assert frame["name"][0].startswith("'=a&<b>")
    assert np.allclose(frame["accuracy"], paper_table.to_frame()["accuracy"])
    assert (
        r"=a\&\ensuremath{<}b\ensuremath{>} num\_filters=4"
        in (tmp_path / "ablation.tex").read_text()
    )
    assert "=a&amp;&lt;b&gt;" in paper_table._repr_html_()
    assert "<b>" not in paper_table._repr_html_()
    axes = Figure().subplots()
    assert paper_table.plot(ax=axes, score="nearest-neighbours") is axes
    assert len(axes.get_legend().get_texts()) == 5


def test_ablate_command_runs_sweep(command, tmp_path):
    options = "--learner random -C 0.1 --seeds 1 --sweep filters=4,8 --labels-per-class 3 --raw"
    _, out, _ = command(
        "ablate", "digits", *options.split(), "--scores", "clustering", "--out", tmp_path, "--json"
    )
    variants = json.loads(out)["variants"]
    assert list(variants) == [
        f"{n}, 3 labels" for n in ("num_filters=4", "num_filters=8", "raw input")
    ]
    assert 0.3 < variants["raw input, 3 labels"]["clustering"]["mean"] < 0.9
