"""Tests of the `--out` overwrite policy, concurrent runs, and standard output."""

import errno
import io
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest
from formats import write_images

import sufl_jax as sufl
from sufl_jax.cli import main, progress_display
from sufl_jax.runtime import atomic_files

QUICK_FLAGS = "--learner random --filters 4 -C 1"
FIT_ARGS = f"d.csv --label y {QUICK_FLAGS}"
TABLE = "a,b,y\n" + "".join(f"{i % 7}.5,{i % 2 * 9 + i % 3},{'猫狗'[i % 2]}\n" for i in range(30))


@pytest.fixture
def sufl_in_home(command, tmp_path, monkeypatch):
    """Return a command runner whose home directory has a table `d.csv` and its model `m`."""
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    Path("d.csv").write_text(TABLE, "utf-8")
    assert command("fit", *FIT_ARGS.split(), "--out", "m")[0] == 0
    return lambda line: command(*line.split())


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_rejected(run, line, cause):
    before = read_files()
    status, out, error = run(line)
    assert (status, out, error.count("\n")) == (1, "", 1), error  # no progress lines were printed
    assert cause in error
    assert read_files() == before


def test_input_is_not_overwritten_through_path_aliases(sufl_in_home):
    Path("link.csv").symlink_to("d.csv")
    Path("hard.csv").hardlink_to("d.csv")
    Path("sub").mkdir()
    for line in [
        "predict m d.csv --out=~/d.csv",
        "predict m ~/d.csv --out d.csv",
        "predict m d.csv --out link.csv",
        "transform m link.csv --out hard.csv",
        "predict m d.csv --out absent/../d.csv",
        "predict m ../d.csv --data-dir=~/sub --out d.csv",
        f"fit {FIT_ARGS} --out=~/d.csv",
        "inspect ~/m --out m",
    ]:
        assert_rejected(sufl_in_home, line, "one of the inputs")


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("notes.csv", "predict m d.csv --out notes.csv"),
        ("x.npy", "transform m d.csv --out x.npy"),
        ("photo.png", "inspect m --out photo.png"),
        ("mine.py", f"fit {FIT_ARGS} --objective mine.py:f --out mine.py"),
        ("settings.json", f"run {FIT_ARGS} --out ."),
        ("loss.png", f"run {FIT_ARGS} --out ."),
        ("model.sufl", f"run {FIT_ARGS} --out=~"),
        ("ablation.txt", f"ablate {FIT_ARGS} --out ."),
    ],
)
def test_existing_user_file_is_rejected_before_fitting(sufl_in_home, name, line):
    Path(name).write_text("mine")
    assert_rejected(sufl_in_home, line, f"{name} exists")


def test_previous_output_is_replaced_unless_modified_or_an_input(sufl_in_home):
    for line in 2 * [
        f"fit {FIT_ARGS} --out m",
        f"run {FIT_ARGS} --out report",
        f"ablate {FIT_ARGS} --seeds 1 --out report",
        "predict m d.csv --out p.csv",
        "transform m d.csv --out f.npy",
    ]:
        assert sufl_in_home(line)[0] == 0, line
    assert [path.name for path in Path("report").glob(".*")] == [".sufl-outputs"]
    assert_rejected(sufl_in_home, "transform m f.npy --out f.npy", "one of the inputs")
    Path("p.csv").write_bytes(Path("p.csv").read_bytes().replace(b"1", b"7"))
    assert_rejected(sufl_in_home, "predict m d.csv --out p.csv", "p.csv exists")


def test_outputs_inside_the_data_directory_are_not_read(sufl_in_home, monkeypatch):
    write_images(Path("images"), 5 * ["a", "b"])
    monkeypatch.chdir("images")
    expected = sufl.data.load(".", split=False).train_names
    for line in [
        *2 * [f"run . {QUICK_FLAGS} --out report"],
        f"ablate . {QUICK_FLAGS} --seeds 1 --out ablation",
        "predict report/model.sufl . --out a/p.csv",
        "inspect report/model.sufl --out b/filters.png",
        "transform report/model.sufl . --out features/x.npy",
    ]:
        status, _, error = sufl_in_home(line)
        assert status == 0, error
    assert np.array_equal(sufl.data.load(".", split=False).train_names, expected)


def test_only_a_model_replaces_a_model(sufl_in_home):
    for name in ("b.sufl", "b.csv", "b.png", "ablation.txt", "report.html"):
        shutil.copy("m", name)
    for line in [
        "export m --out b.sufl",
        "predict m d.csv --out b.csv",
        "inspect m --out b.png",
        f"ablate {FIT_ARGS} --out .",
        f"run {FIT_ARGS} --out .",
    ]:
        assert_rejected(sufl_in_home, line, "is a saved model")
    with pytest.raises(ValueError, match="b.sufl is a saved model"):
        sufl.export("b.sufl", sufl.load("m"))
    assert Path("b.sufl").read_bytes() == Path("m").read_bytes()


@pytest.mark.parametrize(
    ("line", "name"), [("run", "model.sufl"), ("ablate --seeds 1", "ablation.png")]
)
def test_full_disk_keeps_the_old_report_and_prints_the_score(sufl_in_home, monkeypatch, line, name):
    def read_report():
        return {path: path.read_bytes() for path in Path("report").iterdir() if path.is_file()}

    def fail_fsync(descriptor):
        if any(Path("report").rglob(f".{name}.*.partial")):
            raise OSError(errno.ENOSPC, "No space left on device")

    assert sufl_in_home(f"{line} {FIT_ARGS} --out report")[0] == 0
    expected = read_report()
    monkeypatch.setattr(os, "fsync", fail_fsync)
    status, out, error = sufl_in_home(f"{line} {FIT_ARGS} --seed 1 --out report")
    assert (status, "accuracy" in out) == (1, True)
    assert f"No space left on device: '{Path('report', name).resolve()}'" in error
    assert read_report() == expected


@pytest.mark.parametrize("has_links", [True, False])
def test_report_is_old_or_new_after_a_kill_at_any_rename(tmp_path, monkeypatch, has_links):
    old, new = {"a": "old", "b": "old", "c": "old"}, {"a": "new", "b": "new", "d": "new"}
    directory, snapshots = tmp_path / "report", []

    def write_report(directory, contents):
        with atomic_files.replace_files_atomically(directory, "abcd") as staging:
            for name, text in contents.items():
                (staging / name).write_text(text)

    def read_report(directory):
        return {path.name: path.read_text() for path in directory.glob("?") if path.exists()}

    def replace_and_snapshot(source, target, replace=Path.replace):
        replace(source, target)
        snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots)), symlinks=True))

    def deny_link(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    write_report(directory, old)
    (directory / "notes.txt").write_text("user")
    with monkeypatch.context() as patch:
        if has_links:
            patch.setattr(Path, "replace", replace_and_snapshot)
        else:
            patch.setattr(Path, "symlink_to", deny_link)
        write_report(directory, new)
    assert read_report(directory) == new
    assert bool(snapshots) == has_links
    for snapshot in [*snapshots, directory]:
        assert read_report(snapshot) in (old, new)
        write_report(snapshot, new)
        assert sorted(path.name for path in snapshot.iterdir()) == [*new, "notes.txt"]
        assert not any(path.is_symlink() for path in snapshot.iterdir())


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("p.csv", "predict m d.csv --out p.csv"),
        ("f.npy", "transform m d.csv --out f.npy"),
        ("loss.png", f"run {FIT_ARGS} --out ."),
    ],
)
def test_file_created_during_run_is_not_overwritten(sufl_in_home, monkeypatch, name, line):
    monkeypatch.setattr(
        progress_display.ProgressLines, "__call__", lambda *_: Path(name).write_text("x")
    )
    assert sufl_in_home(line)[0] == 1
    assert Path(name).read_text() == "x"


def test_run_interrupted_after_rename_can_be_repeated(sufl_in_home, monkeypatch):
    def replace(source, target, original=Path.replace):
        original(source, target)
        if target.parent.name == "report":
            raise KeyboardInterrupt

    assert sufl_in_home(f"run {FIT_ARGS} --out report")[0] == 0
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        assert sufl_in_home(f"run {FIT_ARGS} --out report")[0] == 130
    assert sufl_in_home(f"run {FIT_ARGS} --out report")[0] == 0


@pytest.mark.parametrize("line", ["predict m d.csv", "inspect m"])
def test_standard_output_is_utf8(sufl_in_home, line):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")) as stream:
        assert main(line.split()) == 0
    assert "猫".encode() in stream.buffer.getvalue()


def test_broken_pipe_exits_with_141_and_empty_stderr(sufl_in_home):
    reader, writer = os.pipe()
    os.close(reader)
    line = [sys.executable, "-m", "sufl_jax", "inspect", "m"]
    process = subprocess.run(line, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (141, b"")


ROWS = np.random.default_rng(0).normal(size=(600, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def extract():
    layer = sufl.fit_layer(jax.random.key(0), ROWS, num_filters=4, learner="random")
    return partial(sufl.extract_features, layer, tile_size=2)


@pytest.mark.parametrize(("mode", "dtype"), [("r", "f4"), ("c", "f4"), ("r", "i8")])
def test_features_never_overwrite_memory_mapped_input(extract, tmp_path, mode, dtype):
    np.save(path := tmp_path / "x.npy", ROWS.astype(dtype))
    (tmp_path / "link.npy").symlink_to(path)
    with pytest.raises(ValueError, match="mapped from"):
        extract(np.asarray(np.load(path, mode))[5:], out=tmp_path / "link.npy")


@pytest.mark.parametrize(("shared", "step"), [("out", 1), ("out", -1), ("checkpoints", 1)])
def test_concurrent_runs_match_sequential_results(extract, tmp_path, monkeypatch, shared, step):
    lock_requested, futures = threading.Event(), []

    class SignalingLock(atomic_files.FileLock):
        def __enter__(self):
            if futures:
                lock_requested.set()
            return super().__enter__()

    def run(rows, **options):
        if shared == "out":
            return extract(rows, out=tmp_path / "f.npy", **options)
        with sufl.resources(checkpoints=tmp_path):
            return extract(rows, **options)

    def start_second_run(*_):
        if not futures:
            futures.append(None)
            futures[0] = pool.submit(run, ROWS[::step])
            assert lock_requested.wait(60)

    monkeypatch.setattr(atomic_files, "FileLock", SignalingLock)
    with ThreadPoolExecutor(1) as pool:
        first = run(ROWS, progress=start_second_run)
    assert np.array_equal(first, extract(ROWS))
    assert np.array_equal(futures[0].result(), extract(ROWS[::step]))
    assert len(list(tmp_path.iterdir())) == 1


def test_failed_run_stops_threads_and_releases_lock(extract, tmp_path):
    before = set(threading.enumerate())
    with pytest.raises(
        ZeroDivisionError
    ) as exception_info:  # retain the traceback, as a notebook does
        extract(ROWS, out=tmp_path / "f.npy", progress=lambda *_: 1 / 0)
    assert exception_info.traceback
    assert set(threading.enumerate()) <= before
    assert np.array_equal(extract(ROWS, out=tmp_path / "f.npy"), extract(ROWS))


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not list a process's mappings")
def test_output_is_unmapped_before_rename_and_reused_after_failed_rename(
    extract, tmp_path, monkeypatch
):
    path, steps = tmp_path / "f.npy", []

    def replace_as_windows_does(source, target, original=Path.replace):
        if {str(source), str(target)} & {
            mapping.path for mapping in psutil.Process().memory_maps()
        }:
            raise PermissionError("the file is in use")
        return original(source, target)

    monkeypatch.setattr(Path, "replace", replace_as_windows_does)
    mapped_features = extract(ROWS[::-1], out=path)
    with pytest.raises(PermissionError):
        extract(ROWS, out=path)
    del mapped_features
    features = extract(ROWS, out=path, progress=lambda *step: steps.append(step))
    assert np.array_equal(features, extract(ROWS))
    assert not steps
