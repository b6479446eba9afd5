import formats
import numpy as np
import pytest
from PIL import Image

import sufl_jax as sufl
from sufl_jax.core import splits
from sufl_jax.data import load


@pytest.mark.parametrize("seed", range(12))
def test_groups_and_duplicates_do_not_cross_splits(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(300, 2)), rng.choice(4, 300, p=[0.05, 0.15, 0.3, 0.5])
    x[rng.integers(300, size=15)] = x[rng.integers(300, size=15)]
    groups = [None, rng.integers(90, size=300), 100 * y + rng.integers(20, size=300)][seed % 3]
    data = sufl.Dataset.from_training_set(x, y)._replace(train_groups=groups)
    held_out, folds = data.hold_out(seed), list(data.folds(4, seed))
    for split in [held_out, *folds]:
        assert not {*map(tuple, split.x_train)} & {*map(tuple, split.x_test)}
        assert groups is None or not {*split.train_groups} & {*split.test_groups}
        assert np.array_equal(x[split.test_names - 1], split.x_test)
    assert set(held_out.y_train) == set(y)
    assert 30 < len(held_out.y_test) < 130
    assert sorted(name for split in folds for name in split.test_names) == list(range(1, 301))


def test_folds_are_stratified():
    y = np.repeat(list("abc"), [7, 50, 23])
    for name in "abc":
        assert np.ptp(np.bincount(splits.assign_folds(y, 5, seed=1)[y == name])) <= 1


def test_only_classes_with_several_groups_are_split():
    y, groups = np.repeat([0, 1, 1], 6), np.repeat([0, 1, 2], 6)
    assert np.bincount(y, splits.make_validation_mask(y, 0, groups)).tolist() == [0, 6]


def test_stratified_sample_drops_classes_to_meet_the_minimum_size():
    y = np.repeat(np.arange(50), 20)
    assert set(np.bincount(y[splits.sample_stratified(y, 500)])) == {10}
    assert set(np.bincount(y[splits.sample_stratified(y, 80, min_count=8)])) == {0, 8}


def test_duplicate_image_files_stay_in_one_split(tmp_path, rng):
    for number in range(20):
        image = Image.fromarray(rng.integers(255, size=(6, 6), dtype="u1"))
        directory = "ab"[number % 2]
        (tmp_path / directory).mkdir(exist_ok=True)
        for extension in ("png", "bmp"):
            image.save(tmp_path / directory / f"{number}.{extension}")
    data = load(tmp_path)
    assert len(data.x_test) == 8
    assert not {name[:-4] for name in data.train_names} & {name[:-4] for name in data.test_names}


def test_groups_are_read_from_every_format(tmp_path, rng):
    people, y = np.repeat(["ann", "bo", "cy", "di", "ed"], 4), np.tile(list("aabb"), 5)
    formats.write_images(tmp_path / "f", [f"{c}/{p}" for c, p in zip(y, people, strict=True)])
    np.savez(tmp_path / "a.npz", x=rng.normal(size=(20, 2)), y=y, Who=people)
    spellings = np.where(np.arange(20) % 2, people, np.char.upper(people))
    rows = "".join(f"{p};{n / 7};{c}\n" for n, (p, c) in enumerate(zip(spellings, y, strict=True)))
    (tmp_path / "t.csv").write_text("Who;x;y\n" + rows)
    for source, options in [("f", {}), ("a.npz", {}), ("t.csv", {"label": "y"})]:
        data = load(tmp_path / source, groups="who", **options)
        assert (len(set(data.test_groups)), len(data.x_test)) == (1, 4)
        assert not set(data.test_groups) & set(data.train_groups)


def test_missing_or_overlapping_groups_raise(key, tmp_path):
    formats.write_images(tmp_path / "flat", list("aaabbb"))
    formats.write_images(tmp_path / "split", ["train/a/p", "train/b/q", "test/a/p"])
    np.savez(tmp_path / "a.npz", x=np.eye(4), y=[0, 0, 1, 1])
    (tmp_path / "t.csv").write_text("x,y,who\n1.5,a,p\n2.5,b,\n3.5,a,q\n")
    for source, options, cause in [
        ("flat", {}, "CLASS/GROUP"),
        ("split", {}, "'p' .*both"),
        ("a.npz", {}, "must contain one array who_train or who"),
        ("t.csv", {"label": "y"}, "row 2 has a label, but no value"),
    ]:
        with pytest.raises(ValueError, match=cause):
            sufl.evaluate(key, load(tmp_path / source, groups="who", **options))
