"""Tests of the tensor cores' precisions, whose rounding is emulated on any device."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import lax

import sufl_jax as sufl
from sufl_jax.core import devices, products
from sufl_jax.core.tiling import compute_gram
from sufl_jax.objectives.sparse_filtering_loss import compute_objective

TENSOR_CORES = devices.ACCELERATOR._replace(tile_floats=2**22)
ONE_PASS = lax.DotAlgorithmPreset.BF16_BF16_F32
TERM_COUNTS = {ONE_PASS: 1, products.THREE_PASSES: 2, products.SIX_PASSES: 3}


def split_into_bfloat16(array, count):
    terms = []
    for _ in range(count):
        terms.append(lax.reduce_precision(array - sum(terms), exponent_bits=8, mantissa_bits=7))
    return terms


def emulate_passes(function, first_operand, *arguments, precision=None, **options):
    """Multiply the bfloat16 terms of two operands, omitting the products that XLA omits."""
    if precision not in TERM_COUNTS:
        return function(*arguments, precision=precision, **options)
    count, operands = TERM_COUNTS[precision], slice(first_operand, first_operand + 2)
    left, right = (split_into_bfloat16(array, count) for array in arguments[operands])
    before, after = arguments[: operands.start], arguments[operands.stop :]
    return sum(
        function(*before, left[i], right[j], *after, precision="highest", **options)
        for i in range(count)
        for j in range(count - i)
    )


@pytest.fixture(scope="module", autouse=True)
def emulated_tensor_cores():
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch, devices.use_profile(TENSOR_CORES):
        for name, first_operand in [("matmul", 0), ("tensordot", 0), ("einsum", 1)]:
            patch.setattr(jnp, name, partial(emulate_passes, getattr(jnp, name), first_operand))
        yield
    jax.clear_caches()


@pytest.mark.parametrize(
    ("precision", "min_error", "max_error"),
    [(ONE_PASS, 1e-3, 4e-3), (products.THREE_PASSES, 1e-6, 1e-5), (products.SIX_PASSES, 0, 5e-7)],
)
def test_emulated_passes_have_their_nominal_error(rng, precision, min_error, max_error):
    left, right = rng.normal(size=(2, 64, 64)).astype("f")
    actual = jnp.matmul(left, right, precision=precision)
    assert min_error < reference.relative_error(actual, left.astype(float) @ right) < max_error


def test_only_large_float32_products_use_six_passes():
    square, narrow = np.ones((2, 16, 16), "f"), np.ones((16, 15), "f")
    assert products.select_precision(square, square) == products.SIX_PASSES
    assert products.select_precision(square, narrow) == devices.PRECISION
    assert products.select_precision(square[0, 0], square) == devices.PRECISION
    with jax.enable_x64():
        assert products.select_precision(square, square.astype(float)) == devices.PRECISION


def test_covariances_keep_float32_accuracy(rng):
    rows = (3 + rng.normal(size=(2000, 40)) * np.logspace(0, -2, 40)).astype("f")
    centered = rows.astype(float) - 3
    assert reference.relative_error(compute_gram(rows, 3.0), centered.T @ centered) < 1e-6


def test_float16_storage_has_a_relative_error_bound_and_an_exact_derivative(rng):
    values = (rng.choice([-70, 70], 1000) * 10 ** rng.uniform(-8, 0, 1000)).astype("f")
    rounded, tangents = jax.jvp(partial(products.round_to_float16, bound=70), [values], [values**3])
    assert 2**-13 < np.abs(rounded / values - 1).max() <= 2**-11
    assert np.array_equal(tangents, values**3)


@pytest.mark.parametrize("scale", [1e-5, 1.0, 1e3])
def test_objective_keeps_float32_accuracy_in_its_value(key, rng, photos, scale):
    patches = sufl.sample_patches(key, photos[-4:], patch_size=4, num_patches=17_001)
    x, filters = scale * sufl.normalize_contrast(patches), rng.normal(size=(100, 48)).astype("f")
    value, gradient = jax.value_and_grad(sufl.objectives.sparse_filtering)(filters, x)
    with jax.enable_x64():
        arguments = filters.astype(float), np.asarray(x, float), 0.01
        expected = jax.jit(jax.value_and_grad(compute_objective))(*arguments)
    assert float(value) == pytest.approx(float(expected[0]), rel=5e-7)
    assert reference.relative_error(gradient, np.asarray(expected[1])) < 3e-4


def test_line_search_reaches_the_loss_of_float32(key, photos):
    x = sufl.normalize_contrast(sufl.sample_patches(key, photos, patch_size=4, num_patches=3000))
    objective = sufl.bind(sufl.objectives.sparse_filtering, tile_size=2000)
    learn = partial(sufl.learn_filters, key, x, 24, objective=objective, max_steps=60)
    result = learn()
    with devices.use_profile(devices.CPU):
        expected = learn()
    assert result.status == expected.status == "step limit"
    decreases = [each.history[0] - each.history[-1] for each in (result, expected)]
    assert decreases[0] == pytest.approx(decreases[1], rel=0.02)


def assert_features_match_float32(extractor, samples):
    with devices.use_profile(devices.CPU):
        expected = np.asarray(sufl.extract_features(extractor, samples))
    errors = np.abs(sufl.extract_features(extractor, samples) - expected)
    assert np.all(errors.max(axis=0) <= 1e-3 * np.abs(expected).max(axis=0))
    assert np.all(errors.max(axis=1) <= 1e-3 * np.abs(expected).max(axis=1))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"whiten": True, "encoder": "split-threshold", "pooling": "gaussian"},
        {"contrast": False, "encoder": "rectifier", "pooling": "max"},
        {"whiten": True, "encoder": "triangle", "pooling": "mean"},
        {"recipe": "fast", "components": 16, "mirror": True},
    ],
    ids=str,
)
def test_image_features_are_within_a_thousandth(key, photos, options):
    options = {"learner": "random", "num_filters": 16, "num_patches": 2000} | options
    assert_features_match_float32(sufl.fit_extractor(key, photos, **options), photos[-6:])


def test_weak_frequencies_of_a_signal_are_within_a_thousandth(key, rng):
    """The whitened filters amplify a component that is 40 dB below the dominant one."""
    phases = np.arange(400) / 30 + rng.uniform(0, 7, (12, 1))
    signals = 1e4 * (np.sin(phases) + 0.01 * rng.normal(size=phases.shape))[..., None]
    options = {"learner": "random", "num_filters": 16, "whiten": True, "whiten_eps": 1e-5}
    assert_features_match_float32(
        sufl.fit_layer(key, signals, patch_size=(16,), **options), signals
    )


@pytest.mark.parametrize(
    ("platform", "capability", "full_precision", "expected"),
    [
        ("PJRT C API\ncuda 13000", "9.0", False, True),
        ("PJRT C API\ncuda 13000", "12.0", False, True),
        ("PJRT C API\ncuda 13000", "9.0", True, False),
        ("PJRT C API\ncuda 13000", "7.5", False, False),
        ("PJRT C API\nrocm 70000", "gfx942", False, False),
        ("PJRT C API\nTFRT TPU v5", None, False, False),
    ],
)
def test_profile_follows_the_device(platform, capability, full_precision, expected):
    device = mock.Mock(client=SimpleNamespace(platform_version=platform))
    device.configure_mock(
        compute_capability=capability, memory_stats=lambda: {"bytes_limit": 2**33}
    )
    profile = devices.build_accelerator_profile(device, full_precision)
    assert (profile.tensor_cores, profile.tile_floats) == (expected, 2**27)


def test_highest_precision_disables_tensor_cores_only_when_the_user_sets_it(monkeypatch):
    gpu = mock.Mock(platform="gpu", client=SimpleNamespace(platform_version="cuda 13000"))
    gpu.configure_mock(compute_capability="9.0", memory_stats=lambda: None)
    monkeypatch.setattr(devices, "get_local_devices", lambda: [gpu])
    with devices.use_profile(None):
        with devices.use_full_precision():
            assert devices.get_profile().tensor_cores
        with jax.default_matmul_precision("highest"), devices.use_full_precision():
            assert not devices.get_profile().tensor_cores
