import jax
import numpy as np
import pytest
import reference
import scipy.signal

import sufl_jax as sufl
from sufl_jax.extractors import spectrum
from sufl_jax.extractors.counting import Counting
from sufl_jax.sklearn import PatchFeatures

SMALL = {"num_filters": 8, "banks": 4, "learner": "random"}


def compute_reference_counts(extractor, signal):
    sources = np.c_[signal, np.diff(signal, axis=0, prepend=signal[:1])]
    scaling, result = extractor.sources.scaling, []
    sources = (sources - np.asarray(scaling.mean)) * np.asarray(scaling.scale)
    banks = zip(
        *extractor.reading,
        np.asarray(extractor.filters),
        np.asarray(extractor.thresholds),
        strict=True,
    )
    for channels, dilation, count, filters, thresholds in banks:
        positions = (np.arange(count) + 0.5) / count
        padded = np.pad(sources[:, channels], [(4 * dilation, 8 * dilation), (0, 0)])
        steps = (positions * len(signal) + 1e-9).astype(int)[:, None] + dilation * np.arange(9)
        current, lagged = (
            padded[steps + lag].reshape(count, -1) @ filters.T for lag in (0, 4 * dilation)
        )
        crossings, lagged_crossings = (each[:, None] > thresholds for each in (current, lagged))
        distances = np.abs(4 * positions - np.arange(4)[:, None] - 0.5)
        cells = np.exp(-2 * distances**2) * (distances < 2.5) / count
        maxima = current * (current == current.max(1, keepdims=True)) * (current > 0)
        fractions, pairs = (
            crossings.mean(0),
            (crossings & np.roll(lagged_crossings, 1, axis=2)).mean(0),
        )
        balance = np.sqrt(fractions + 1e-4) - np.sqrt(1 - fractions + 1e-4)
        roots = np.sqrt(np.vstack([cells @ crossings[:, 0], maxima.mean(0), cells @ maxima]) + 1e-4)
        result.append(
            np.vstack([balance, 4 * (pairs - fractions * np.roll(fractions, 1, axis=1)), roots])
        )
    return np.ravel(result)


@pytest.mark.parametrize("padded", [False, True])
def test_counts_match_a_float64_reference(key, rng, padded):
    signals = rng.normal(size=(5, 201, 2)).cumsum(1) * [1, 30] + [0, 100]
    length = 90 if padded else 201
    signals[0, length:] = signals[0, length - 1]
    extractor = sufl.fit_signal(key, signals, padded=padded, **SMALL)
    errors = sufl.extract_features(extractor, signals)[0] - compute_reference_counts(
        extractor, signals[0, :length]
    )
    assert np.quantile(np.abs(errors), 0.97) < 1e-4  # rounding may move a few counts by one
    assert np.abs(errors).max() < 0.12  # the root of one count in 90


def test_other_lengths_cause_no_recompilation(key, rng, caplog):
    def fit_and_extract(length):
        x = rng.normal(size=(5, length, 2))
        return sufl.extract_features(sufl.fit_signal(key, x, **SMALL), x)

    fit_and_extract(201)
    with jax.log_compiles():
        assert fit_and_extract(23).shape == fit_and_extract(256).shape
    assert "Compiling" not in caplog.text


def test_the_estimator_takes_channels_first(key, rng):
    x = rng.normal(size=(5, 2, 60))
    options = {"recipe": "signal", "learner": "random", "options": {"banks": 4}}
    features = PatchFeatures(8, channels_first=True, random_state=0, **options).fit_transform(x)
    last = x.swapaxes(1, 2)
    assert np.array_equal(
        features, sufl.extract_features(sufl.fit_signal(key, last, **SMALL), last)
    )
    with pytest.raises(ValueError, match="if channels come first"):
        PatchFeatures(8, **options).fit(x)


def test_fine_spectrum_matches_welch(rng):
    signal = rng.normal(size=512 * 16).astype("f")
    result = jax.jit(spectrum.compute_spectra)(signal[:, None], len(signal))[:255]
    _, power = scipy.signal.welch(signal, window=np.hanning(512), noverlap=0)
    assert np.ptp(result - np.log(power[1:256])) < 0.05


@pytest.mark.parametrize(
    ("shape", "dilation"), [((40, 2), (3,)), ((12, 14, 1), (2, 3)), ((40, 2), (1,))]
)
def test_dilated_padded_layer_matches_reference(key, rng, shape, dilation):
    x, window = rng.normal(size=(4, *shape)), (3,) * len(dilation)
    options = {"learner": "random", "encoder": "linear", "pooling": None, "contrast": False}
    layer = sufl.fit_layer(
        key, x, num_filters=2, patch_size=window, dilation=dilation, padding=True, **options
    )
    padded = np.pad(x[0], [*((d, d) for d in dilation), (0, 0)], "edge")
    taps = [
        np.roll(padded, -np.multiply(at, dilation), range(len(at))) for at in np.ndindex(window)
    ]
    patches = np.concatenate(taps, -1)[tuple(map(slice, shape[:-1]))]
    expected = np.asarray(layer.preprocessing(patches.astype("f"))) @ np.asarray(layer.filters).T
    assert (
        reference.relative_error(sufl.extract_features(layer, x, flatten=False)[0], expected) < 1e-5
    )


def test_sampled_patches_respect_dilation(key):
    patches = sufl.sample_patches(
        key, np.arange(50)[None], patch_size=(3,), num_patches=99, dilation=7
    )
    assert set(np.diff(patches).ravel()) == {7}


def test_counting_poolings_match_reference(rng):
    codes, thresholds = rng.normal(size=(30, 8)).astype("f"), rng.normal(size=(2, 8)).astype("f")
    crossings = codes[:, None] > thresholds
    current, lagged = crossings[:-4], np.roll(crossings, 1, axis=2)[4:]
    expected = {
        "shares": crossings.mean(0),
        "winners": (codes * (codes == codes.max(1, keepdims=True)) * (codes > 0)).mean(0),
        "lagged": (current & lagged).mean(0) - current.mean(0) * lagged.mean(0),
    }
    for kind, values in expected.items():
        pool = Counting(kind, (1,), thresholds=None if kind == "winners" else thresholds)
        assert np.allclose(jax.jit(lambda pool: pool(codes))(pool), values.ravel(), atol=1e-6), kind


def test_a_layers_thresholds_come_from_training_and_are_saved(key, rng, tmp_path):
    x = rng.normal(size=(20, 100, 1))
    options = {"learner": "random", "encoder": "linear", "patch_size": (5,), "dilation": 2}
    sufl.save(tmp_path / "m", sufl.fit_layer(key, x, num_filters=5, pooling="shares", **options))
    fractions = np.sort(sufl.extract_features(sufl.load(tmp_path / "m"), x).mean(0))
    assert np.allclose(fractions, np.linspace(0, 1, 20), atol=0.1)
