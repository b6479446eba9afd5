import json
import runpy
import subprocess
import sys
from pathlib import Path

import formats
import numpy as np
import pytest


def run_script(name, tmp_path, monkeypatch, *options):
    directories = ["--data-dir", tmp_path, "--results", tmp_path, "--cells", tmp_path / "cells"]
    arguments = [name, *directories, "--seeds", "1", "--filters", "4", *options]
    monkeypatch.setattr("sufl_jax.extractors.layer_fit.get_max_patch_count", lambda width: 2000)
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    runpy.run_module(f"experiments.{name}", run_name="__main__")


def read_accuracies(path):
    variants = json.loads(path.read_text())["results"]["variants"]
    return {name: variant["accuracy"]["mean"] for name, variant in variants.items()}


@pytest.mark.slow
def test_table_2_on_generated_files(tmp_path, rng, monkeypatch):
    labels = np.arange(10) % 5
    pairs = np.array(
        [[formats.draw_stripes(rng, 2 * y, (96, 96)) for _ in range(2)] for y in labels]
    )
    formats.write_norb(tmp_path, pairs, labels, ".gz")
    run_script("table2", tmp_path, monkeypatch)
    scores = read_accuracies(tmp_path / "table2.json")
    assert list(scores) == ["L2 K=4", "plain K=4", "random K=4"]
    assert min(scores.values()) > 0.5


@pytest.mark.slow
def test_table_3_on_generated_files(tmp_path, rng, monkeypatch):
    for writer in range(5):
        bitmaps = [formats.draw_stripes(rng, kind, (70, 60)) for kind in range(10)]
        content = b"".join(map(formats.encode_gnt, "一二三四五六七八九十", bitmaps, strict=True))
        formats.write_file(tmp_path / f"{writer}.gnt", content)
    run_script("table3", tmp_path, monkeypatch, "--groups", "1")
    scores = read_accuracies(tmp_path / "table3-group1.json")
    assert {"L2 K=4", "plain K=4", "random K=4", "gradient"} <= set(scores)
    assert min(scores.values()) > 0.3


def test_accelerator_benchmark_rejects_cpu(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    command = [sys.executable, "-m", "experiments.benchmarks.accelerator"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert (process.returncode, "only the CPU" in process.stderr) == (1, True)
