import signal
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import optax
import pytest

import sufl_jax as sufl

KILLED_RUN = """
import os, signal, sys, jax, sufl_jax as sufl
def progress(stage, done, total):
    print(stage, done, flush=True)
    if stage == sys.argv[2]:
        os.kill(os.getpid(), signal.SIGKILL)
data = sufl.data.load("digits")
with sufl.resources(checkpoints=sys.argv[1]):
    layer = sufl.fit_layer(jax.random.key(0), data.x_train, num_filters=8, max_steps=30, progress=progress)
    sufl.extract_features(layer, data.x_train, tile_size=4, out=sys.argv[1] + "/f.npy", progress=progress)
"""  # noqa: E501


class Interrupt(Exception):
    pass


def raise_interrupt(stage, done, total):
    raise Interrupt


@pytest.mark.slow
def test_fit_and_extraction_resume_after_sigkill(tmp_path, key, digits):
    def run_script(kill_stage):
        command = [sys.executable, "-c", KILLED_RUN, tmp_path, kill_stage]
        process = subprocess.run(command, capture_output=True, text=True)
        return process.returncode, process.stdout.splitlines()

    assert run_script("learning") == (-signal.SIGKILL, ["learning 10"])
    assert run_script("extracting") == (
        -signal.SIGKILL,
        ["learning 20", "learning 30", "extracting 128"],
    )
    assert not (tmp_path / "f.npy").exists()
    status, lines = run_script("none")
    assert (status, lines[0]) == (0, "extracting 256")
    layer = sufl.fit_layer(key, digits.x_train, num_filters=8, max_steps=30)
    expected = sufl.extract_features(layer, digits.x_train, tile_size=4)
    assert np.array_equal(np.load(tmp_path / "f.npy"), expected)
    assert not list(tmp_path.glob(".*"))


NOISY = optax.chain(optax.add_noise(0.1, 0.5, key=jax.random.key(1)), optax.adam(0.1))


@pytest.mark.parametrize(
    "learner",
    [
        partial(sufl.learn_filters, optimizer=NOISY, snapshots=(0, 5, 12)),
        partial(sufl.learners.learn_omp, tolerance=0.0),
    ],
)
def test_resumed_learner_matches_uninterrupted_run(learner, key, rng, tmp_path):
    x, steps = rng.laplace(size=(300, 4)), []
    expected = learner(key, x, 3, max_steps=15)
    with sufl.resources(checkpoints=tmp_path):
        with pytest.raises(Interrupt):
            learner(key, x, 3, max_steps=15, progress=raise_interrupt)
        resumed = learner(key, x, 3, max_steps=15, progress=lambda _, done, __: steps.append(done))
        other = learner(key, x[::-1] + 1, 3, max_steps=15)
    assert steps[0] in (12, 2)
    assert jax.tree.all(jax.tree.map(np.array_equal, resumed, expected))
    assert not np.allclose(other.filters, expected.filters)


def test_different_job_does_not_resume_or_corrupt_output_file(key, digits, tmp_path):
    layer = sufl.fit_layer(key, digits.x_train, num_filters=8, max_steps=0)
    extract = partial(sufl.extract_features, layer, tile_size=4)
    np.save(path := tmp_path / "f.npy", np.arange(3))
    with pytest.raises(Interrupt):
        extract(digits.x_train, out=path, progress=raise_interrupt)
    assert np.load(path).tolist() == [0, 1, 2]
    assert np.array_equal(extract(digits.x_train[::-1], out=path), extract(digits.x_train[::-1]))
    assert list(tmp_path.iterdir()) == [path]


def test_repeated_command_skips_completed_stages(command, tmp_path, rng):
    np.savez(tmp_path / "set.npz", x=rng.random((90, 32, 32)), y=np.arange(90) % 2)
    options = ["--filters", 300, "--patches", 200, "--steps", 2, "-C", 1e-4]
    arguments = ["run", tmp_path / "set.npz", *options, "--checkpoints", tmp_path / "saved"]
    (_, first, first_log), (_, second, second_log) = command(*arguments), command(*arguments)
    assert first.split(" in ")[0] == second.split(" in ")[0]
    for stage in ("learning", "extracting"):
        assert stage in first_log
        assert stage not in second_log


def test_command_writes_compilation_cache(python, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    python("-m", "sufl_jax", "fit", "digits", "--no-labels", "--steps", 0, "--out", tmp_path / "m")
    assert list(tmp_path.glob("**/sufl_jax/compiled/*/jit__map_chunk*"))
