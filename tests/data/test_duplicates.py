import io

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_iris, load_wine

import sufl_jax as sufl
from sufl_jax.data.duplicates import find_duplicates, group_duplicates


def reencode_jpeg(image, quality, scale=1):
    original = Image.fromarray(image)
    resized = original.resize([int(scale * side) for side in original.size])
    resized.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(buffer).resize(original.size))


@pytest.fixture
def images(rng):
    smooth = gaussian_filter(rng.normal(size=(60, 32, 32, 1)), (0, 2, 2, 0))
    return (128 + 300 * smooth + rng.normal(0, 3, (60, 32, 32, 3))).clip(0, 255).astype("u1")


def test_discrete_rows_are_not_grouped(rng):
    codes = np.column_stack(
        [rng.choice(k, 2201, p=np.arange(k, 0, -1) * 2 / k / (k + 1)) for k in (4, 2, 2)]
    )
    one_hot = np.hstack([np.eye(4)[column] for column in codes.T])
    standardized = (codes - codes.mean(axis=0)) / codes.std(axis=0)
    for rows in (codes, one_hot, standardized, codes[:, :1], rng.integers(2, size=(900, 8))):
        assert group_duplicates(rows) is None


@pytest.mark.parametrize("seed", range(3))
def test_binary_table_has_a_20_percent_test_set(rng, seed):
    x = rng.integers(2, size=(900, 3))
    data = sufl.Dataset.from_training_set(x, x.sum(axis=1) > 1).hold_out(seed)
    assert len(data.x_test) == 180
    assert len(np.unique(data.x_train, axis=0)) == 8


def test_copied_and_oversampled_rows_are_grouped(rng):
    tables = load_iris().data, load_wine().data, rng.normal(size=(50, 1))
    for rows in (*tables, rng.integers(2, size=(200, 30))):
        for indices in (np.tile(np.arange(len(rows)), 3), np.r_[: len(rows), [0, 1, 2] * 40]):
            groups = group_duplicates(rows[indices])
            assert np.array_equal(groups, groups[indices])


def test_a_common_zero_row_is_not_a_group_among_copied_rows(rng):
    rows = rng.random((400, 4)) * (rng.random((400, 4)) < 0.6)
    groups = group_duplicates(np.vstack([rows, rows]))
    assert np.array_equal(groups[:400] == groups[400:], rows.any(axis=1))


@pytest.mark.parametrize(("quality", "scale"), [(95, 1), (40, 1), (75, 0.5), (75, 2)])
def test_reencoded_images_are_grouped_with_their_originals(images, quality, scale):
    copies = [reencode_jpeg(image, quality, scale) for image in images]
    groups = group_duplicates(np.concatenate([images, copies]))
    assert np.array_equal(groups[:60], groups[60:])
    assert len(set(groups)) == 60


def test_copies_are_detected_across_splits_of_different_dtypes(images):
    copies = [reencode_jpeg(image, quality) for quality in (90, 70, 50) for image in images]
    ids = find_duplicates(images.astype(float), np.array(copies)).reshape(4, 60)
    assert (ids == ids[0]).all() and len(set(ids[0])) == 60


def test_similar_images_are_not_grouped(digits, images, rng):
    noisy_prototypes = images[:3].repeat(30, axis=0) + rng.normal(0, 2, (90, 32, 32, 3))
    flat = rng.uniform(0, 255, (90, 1, 1)) + rng.normal(0, 2, (90, 16, 16))
    for samples in (digits.x_train, noisy_prototypes, flat):
        assert group_duplicates(samples) is None


def test_requantized_signals_are_grouped_with_their_originals(rng):
    signals = rng.normal(size=(30, 4096)) * rng.random((30, 16)).repeat(256, axis=1)
    groups = group_duplicates(np.concatenate([signals, (signals * 8).round() / 8])[..., None])
    assert np.array_equal(groups[:30], groups[30:])
    assert len(set(groups)) == 30


def test_jpeg_copies_with_arbitrary_labels_score_near_chance(key, images):
    x = np.concatenate([images, [reencode_jpeg(image, 75) for image in images]])
    data = sufl.Dataset.from_training_set(x, np.arange(120) % 2)
    outcome = sufl.cross_validate(key, data, folds=3, recipe="raw", classifier="ridge")
    assert outcome.accuracy.value < 0.65
    assert outcome.accuracy.high - outcome.accuracy.low > 0.22  # 60 groups, not 120 samples
