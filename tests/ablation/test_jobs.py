import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import sufl_jax as sufl
from sufl_jax.ablation import provenance, study
from sufl_jax.ablation.jobs import load_or_compute
from sufl_jax.core import devices

ROOT = Path(__file__).parents[2]
SMALL = {"num_filters": 4, "max_steps": 3, "C": 0.1}
VARIANTS = {"paper": {}, "max": {"pooling": "max"}}


@pytest.fixture
def runs(monkeypatch):
    """Replace `run_cell` with a mock, and return the list of the seeds of its calls."""
    seeds = []

    def run_cell(method, data, seed, budgets, scores):
        seeds.append(seed)
        return [{"accuracy": len(seeds) / 100, "C": 1, "seconds": 0}]

    monkeypatch.setattr(study, "run_cell", run_cell)
    return seeds


def run_concurrently(commands, directory):
    """Start all `commands` at once, each with another hash seed, and wait for their success."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    processes = [
        subprocess.Popen(command, cwd=directory, env=environment | {"PYTHONHASHSEED": str(index)})
        for index, command in enumerate(commands)
    ]
    assert [process.wait() for process in processes] == [0] * len(processes)


def read_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.iterdir()}


def read_table(path):
    return re.sub(r'"seconds": [\d.]+', "", path.read_text())


@pytest.mark.parametrize(
    ("count", "expected"), [(2, [[7] * 4, [5] * 4]), (9, [[], *[[7], [5]] * 4])]
)
def test_jobs_divide_the_cells_by_seed_or_singly(digits, tmp_path, runs, count, expected):
    options = SMALL | {"seeds": [5, 7], "cache": tmp_path}
    for index, seeds in zip(reversed(range(count)), expected, strict=True):
        runs.clear()
        assert sufl.ablate(digits, VARIANTS, job=(index, count), **options) is None
        assert runs == seeds
    runs.clear()
    table = sufl.ablate(digits, VARIANTS, **options)
    assert (list(table.cells), runs) == (["paper", "max", "random", "random (max)"], [])


@pytest.mark.parametrize(
    "options",
    [
        {"learner": "kmeans", "num_filters": 400},
        {"recipe": "fast", "mirror": False, "embedding": True},
        {"pooled": True, "max_steps": 2},
    ],
)
def test_another_machine_assembles_without_computing(digits, tmp_path, runs, monkeypatch, options):
    expected = sufl.ablate(digits, seeds=1, cache=tmp_path, **options)
    runs.clear()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    moved = digits._replace(train_names=np.arange(len(digits.x_train)).astype(str))
    with devices.use_profile(devices.ACCELERATOR), pytest.warns(match="memory budget"):  # noqa: SIM117
        with sufl.resources(memory="2MB"):
            actual = sufl.ablate(moved, seeds=1, cache=tmp_path, **options)
    assert (actual.to_dict(), runs) == (expected.to_dict(), [])


def test_cell_records_its_provenance(digits, tmp_path, runs):
    encoder = sufl.bind(sufl.encoders.split_threshold, threshold=np.float32(0.5))
    table = sufl.ablate(digits, {"a": {"encoder": encoder}}, seeds=[3], cache=tmp_path, **SMALL)
    cells = {c["variant"]: c for c in (json.loads(p.read_bytes()) for p in tmp_path.iterdir())}
    expected = {"recipe": "paper", "encoder": {"function": "split_threshold", "threshold": 0.5}}
    assert cells["a"]["options"] == table.options["a"] == expected | SMALL
    assert cells["random"]["options"] == expected | SMALL | {"untrained": True}
    [environment] = table.to_dict()["environments"]
    assert (cells["a"]["seed"], cells["a"]["environment"]) == (3, environment)
    assert environment["versions"]["jax"] == jax.__version__
    assert environment["device"]["kind"] == jax.devices()[0].device_kind


def test_commit_marks_modified_files(tmp_path, monkeypatch):
    def run_git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], text=True).strip()

    monkeypatch.chdir(tmp_path)
    run_git("init", "-q")
    assert provenance.describe_environment()["commit"] is None
    Path("study.py").write_text("")
    run_git("add", "study.py")
    run_git("commit", "-m", "Add a study")
    assert provenance.describe_environment()["commit"] == run_git("rev-parse", "HEAD")
    Path("study.py").write_text("edited")
    assert provenance.describe_environment()["commit"] == run_git("rev-parse", "HEAD") + "-dirty"


def test_simultaneous_requests_compute_a_cell_once(tmp_path):
    calls, barrier = [], threading.Barrier(4)

    def request_cell(index):
        barrier.wait()
        return load_or_compute(lambda: tmp_path / "cell", lambda: calls.append(index) or index, {})

    with ThreadPoolExecutor(4) as pool:
        results = [cell["result"] for cell in pool.map(request_cell, range(4))]
    assert results == calls * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"job": (2, 2)}, r"index must be in 0\.\.1"),
        ({"job": 0}, "must be a pair"),
        ({"job": (0, 2), "cache": None}, "job requires cache"),
        ({"job": (0, 2), "scores": [lambda a, b, lock=threading.Lock(): 0]}, "be pickled"),  # noqa: B008
    ],
)
def test_invalid_job_is_rejected_before_any_run(digits, tmp_path, runs, options, message):
    with pytest.raises(ValueError, match=message):
        sufl.ablate(digits, **SMALL | {"cache": tmp_path} | options)
    assert not runs


CUSTOM = """
import dataclasses
import numpy as np
import sufl_jax as sufl

NAMES = {"alpha", "beta", "gamma", "delta"}

@dataclasses.dataclass
class Settings:
    offset: int = 1

def learn_with_numpy(key, patches, num_filters):
    filters = np.asarray(patches)[Settings().offset :][: len(NAMES)]
    return sufl.Result(filters, sufl.encoders.absolute)

def error(true, predicted):
    return (true != predicted) * ("a" in {"a", "b", "c"})
"""


@pytest.mark.slow
def test_concurrent_commands_give_the_serial_table(tmp_path):
    (tmp_path / "mine.py").write_text(CUSTOM)
    command = "-m sufl_jax ablate digits --filters 4 -C 0.1 --seeds 2 --scores mine.py:error"
    command += " --variant paper steps=3 --variant mine learner=mine.py:learn_with_numpy --out"
    command = [sys.executable, *command.split()]
    jobs = [["--job", "1/2"], ["--job", "0/4"], ["--job", "2/4"]]
    run_concurrently([[*command, "shared", *job] for job in jobs], tmp_path)
    assert [path.name for path in (tmp_path / "shared").iterdir()] == ["cells"]
    cells = read_modification_times(tmp_path / "shared/cells")
    other_machine = ["env", "JAX_NUM_CPU_DEVICES=2", *command, "shared", "--memory", "1GB"]
    run_concurrently([[*command, "serial"], other_machine], tmp_path)
    assert read_modification_times(tmp_path / "shared/cells") == cells
    for name in ("ablation.json", "ablation.txt", "ablation.tex"):
        assert read_table(tmp_path / "shared" / name) == read_table(tmp_path / "serial" / name)


SCRIPT = """
from functools import partial
from pathlib import Path
from experiments.common import build_study_parser, run_missing

def compute_square(offset, data_dir, seed):
    with open("calls.txt", "a") as file:
        file.write(f"{offset + seed} ")
    return {"square": (offset + seed) ** 2}

args = build_study_parser("").parse_args()
low, high = (partial(compute_square, offset, Path("images").resolve()) for offset in (0, 10))
runs = {"low": (low, 3), "high": (high, 2)}
run_missing(runs, args, "squares")
"""


@pytest.mark.slow
def test_concurrent_script_jobs_give_the_serial_results(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", "--results"]
    jobs = [["--seed", "1"], ["--job", "0/2"], ["--job", "1/2"]]
    run_concurrently([[*command, "shared", *job] for job in jobs], tmp_path)
    assert not (tmp_path / "shared").exists()
    run_concurrently([[*command, "shared"]], tmp_path)
    assert sorted(map(int, (tmp_path / "calls.txt").read_text().split())) == [0, 1, 2, 10, 11]
    run_concurrently([[*command, "serial", "--cells", "other"]], tmp_path)
    text = (tmp_path / "shared/squares.json").read_text()
    assert text == (tmp_path / "serial/squares.json").read_text()
    high = json.loads(text)["results"]["high"]
    assert [run["square"] for run in high] == [100, 121]
    assert high[0]["options"] == {"function": "compute_square", "arguments": [10, "images"]}
    assert high[0]["on"]["versions"]["jax"] == jax.__version__
