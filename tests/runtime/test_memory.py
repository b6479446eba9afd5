import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import reference

import sufl_jax as sufl
from sufl_jax.core import validation
from sufl_jax.runtime import memory

pytestmark = pytest.mark.filterwarnings("ignore:the process already takes")

WITHIN_BUDGET = """
import re, numpy as np, jax, sufl_jax as sufl
labels = np.arange(25_000) % 2
rows = np.random.default_rng(0).normal(size=(len(labels), 2)) + 6 * labels[:, None]
with sufl.resources(memory="100MB"):
    for count in (2000, len(rows)):  # the first run includes Python, JAX and compilation
        options = {"num_filters": 4000, "learner": "random", "encoder": "linear", "C": 1e-9}
        model = sufl.fit_model(jax.random.key(0), rows[:count], labels[:count], **options)
        accuracy = np.mean(model.predict(rows[:count]) == labels[:count])
        print(1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
print(len(rows) * model.svm.weights[0].nbytes, accuracy)
"""


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.slow
def test_peak_memory_stays_within_budget_for_larger_features(python, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    before, peak, features, accuracy = map(float, python("-c", WITHIN_BUDGET).split())
    assert peak - before <= 100e6 <= features / 4
    assert accuracy > 0.99


def test_budget_preserves_results_and_leaves_no_files(key, digits, tmp_path, cpu_profile):
    np.save(tmp_path / "x.npy", digits.x_train)
    mapped, options = np.load(tmp_path / "x.npy", "r"), {"num_filters": 16, "max_steps": 0}
    layer = sufl.fit_layer(key, digits.x_train, **options)
    features = sufl.extract_features(layer, digits.x_train)
    with sufl.resources(memory="1MB"):
        assert np.array_equal(sufl.fit_layer(key, mapped, **options).filters, layer.filters)
        spilled = sufl.extract_features(layer, mapped)
        svm = sufl.fit_svm(spilled, digits.y_train, C=0.01)
    assert isinstance(spilled, np.memmap)
    assert np.array_equal(spilled, features)
    exact = sufl.fit_svm(features, digits.y_train, C=0.01).weights
    assert reference.relative_error(svm.weights, exact) < 0.01
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["x.npy"]


def test_memory_mapped_data_gives_same_patches_and_splits(key, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CHUNK_BYTES", 10_000)
    labels = np.arange(50) % 2
    np.savez_compressed(tmp_path / "set.npz", x=np.asfortranarray(photos), y=labels)
    expected = sufl.Dataset.from_training_set(photos, labels).hold_out()
    with sufl.resources(memory="1MB"):
        data = sufl.data.load(tmp_path / "set.npz")
    assert memory.get_mapping(data.x_train) is not None
    assert all(map(np.array_equal, data[:4], expected[:4], strict=True))
    patches = (
        sufl.sample_patches(key, dataset.x_train, patch_size=3, num_patches=99)
        for dataset in (data, expected)
    )
    assert np.array_equal(*patches)


def test_copy_on_write_changes_are_preserved(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((100, 100)))
    private = np.load(tmp_path / "x.npy", "c")
    private[:] = 7
    chunks = memory.iterate_chunks(np.asarray(private))
    assert validation.compute_finite_min_max(chunks, "x") == (7, 7)
    assert private.min() == 7


@pytest.mark.parametrize("values", [[1, 2], [-3, -1], [-2, 0, 5], [-0.0, 6e4], [-7, -0.0, 1e-7]])
def test_float16_min_max_matches_numpy(values):
    array = np.array(values, np.float16)
    assert validation.compute_finite_min_max([array], "x") == (array.min(), array.max())
    for non_finite in (np.nan, -np.nan, np.inf, -np.inf):
        with pytest.raises(ValueError, match="NaN"):
            validation.compute_finite_min_max([np.append(array, np.float16(non_finite))], "x")


def test_full_disk_raises_os_error(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with (
        sufl.resources(memory="1MB"),
        pytest.raises(OSError, match="has 0B free, but 4.00MB are required"),
    ):
        memory.allocate_array((10**6,), np.float32)


@pytest.mark.parametrize("size", ["4", 4, "lots", "-1GB", "4,5GB", 0])
def test_invalid_budget_size_is_rejected(size, command):
    status, _, error = command("run", "digits", f"--memory={size}")
    assert status == 1
    assert "like 4GB" in error


def test_budget_below_current_usage_warns():
    with pytest.warns(UserWarning, match="already takes"), sufl.resources(memory="10MB"):
        pass


MANY_BANDS = """
import re, numpy as np, jax, sufl_jax as sufl
x = np.random.default_rng(0).integers(0, 256, (100, 32, 32, 200), np.uint8)
with sufl.resources(memory="2GB"):
    sufl.fit_layer(jax.random.key(0), x, max_steps=1)
print(1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.slow
def test_many_channel_patches_stay_within_budget(python, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert int(python("-c", MANY_BANDS)) < 2e9
