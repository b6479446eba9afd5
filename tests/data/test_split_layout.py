import numpy as np
import pytest
from formats import write_images

from sufl_jax.cli.arguments import get_reader_options
from sufl_jax.cli.parser import build_parser
from sufl_jax.data import load
from sufl_jax.data.samples import read_samples

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def get_gray_levels(x):
    return [] if x is None else sorted(x.reshape(-1, 16)[:, 0].tolist())


def assert_splits(source, train, test, unlabeled):
    data = load(source, split=False)
    actual = [get_gray_levels(x) for x in (data.x_train, data.x_test, data.x_unlabeled)]
    assert actual == [train, test, unlabeled]
    assert get_gray_levels(read_samples(str(source)).x) == sorted(train + unlabeled)
    assert get_gray_levels(read_samples(str(source), shape=(4, 4, 1)).x) == test
    return data


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "test"),
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainData", "TESTDATA"),
        ("trn", "tst"),
        ("Training Images", "valid"),
        ("train2017", "val2017"),
        ("trainset", "dev"),
        ("archive/train", "archive/test"),
    ],
)
def test_common_split_names_are_recognized(tmp_path, train, test):
    write_images(tmp_path, [f"{train}/cat", f"{train}/dog", f"{test}/dog", "Unlabelled_data"])
    data = assert_splits(tmp_path, [0, 1], [2], [3])
    assert (data.y_train.tolist(), data.y_test.tolist()) == (["cat", "dog"], ["dog"])


def test_validation_joins_training_if_a_test_set_exists(tmp_path):
    write_images(tmp_path, ["train/bus", "train/train", "val/bus", "test/train", "train/no_label"])
    assert_splits(tmp_path, [0, 1, 2], [3], [4])


def test_test_directory_without_classes_is_used_only_for_inference(tmp_path):
    write_images(tmp_path, ["train/a", "train/b", "valid/a", "test"])
    with pytest.warns(UserWarning, match="test has no class directories"):
        data = load(tmp_path)
    assert (get_gray_levels(data.x_train), get_gray_levels(data.x_test), data.x_unlabeled) == (
        [0, 1],
        [2],
        None,
    )
    assert get_gray_levels(read_samples(str(tmp_path)).x) == [0, 1]
    assert get_gray_levels(read_samples(str(tmp_path), shape=(4, 4, 1)).x) == [3]


def test_read_samples_accepts_splits_without_classes(tmp_path):
    write_images(tmp_path, ["train", "val", "test"])
    assert get_gray_levels(read_samples(str(tmp_path)).x) == [0, 1]
    assert get_gray_levels(read_samples(str(tmp_path), shape=(4, 4, 1)).x) == [2]


@pytest.mark.parametrize(
    "names",
    [
        ["bus", "car", "train"],
        ["bus/red", "car/old", "train/steam"],
        ["bullet_train", "freight_train"],
        ["bullet_train", "cat", "test_tube"],
        ["invalid", "valid"],
    ],
)
def test_classes_named_like_splits_remain_classes(tmp_path, names):
    write_images(tmp_path, names)
    assert load(tmp_path, split=False).y_train.tolist() == [name.split("/")[0] for name in names]
    assert len(read_samples(str(tmp_path)).x) == len(names)


@pytest.mark.parametrize(
    "names",
    [
        ["bus", "train/a", "train/b"],
        ["A/cat", "A/dog", "B/cat"],
        ["cat/train", "cat/test", "dog/train"],
        ["exam/cat", "train/cat"],
        ["extra", "test", "train"],
        ["control", "test"],
        ["cat", "dog", "val"],
        ["Validation_set", "cat"],
        ["test", "train"],
        ["test/a", "val/a"],
        ["train/a", "train_augmented/a"],
    ],
)
def test_ambiguous_layout_raises_without_the_classes_flag(tmp_path, names):
    write_images(tmp_path, names)
    with pytest.raises(ValueError, match="--folders-are-classes"):
        load(tmp_path)
    args = build_parser().parse_args(["run", str(tmp_path), "--folders-are-classes"])
    data = load(tmp_path, split=False, **get_reader_options(args))
    assert data.y_train.tolist() == [name.split("/")[0] for name in names]


def test_splits_nested_in_classes_raise(tmp_path):
    write_images(tmp_path, ["cat/train", "cat/test", "dog/train", "dog/test"])
    with pytest.raises(ValueError, match="cat, dog can be classes or splits"):
        read_samples(str(tmp_path))


def test_npz_splits_are_recognized(tmp_path):
    path, x = tmp_path / "d.npz", np.arange(3).repeat(16).reshape(3, 1, 4, 4)
    unused = np.array([None])  # reading this object array would raise
    np.savez(path, x_train=x[0], y_train=[0], x_test=x[1], y_test=[0], x_unlabeled=x[2], z=unused)
    assert_splits(path, [0], [1], [2])
    np.savez(path, x_test=x[1])
    with pytest.raises(ValueError, match="contains no x or x_train"):
        read_samples(str(path))


@pytest.mark.parametrize("suffix", ["val", "valid", "Validation"])
def test_npz_validation_split_is_used(tmp_path, suffix):
    def make_split(suffix, value):
        x = np.full((1, 4, 4), value)
        return {f"x_{suffix}": x, f"y_{suffix}": [value], f"id_{suffix}": [value]}

    path, arrays = tmp_path / "d.npz", make_split("train", 0) | make_split(suffix, 1)
    np.savez(path, **arrays)
    assert load(path).y_test.tolist() == [1]
    np.savez(path, **arrays, **make_split("test", 2))
    data = load(path, groups="id")
    assert (get_gray_levels(data.x_train), get_gray_levels(data.x_test)) == ([0, 1], [2])
    assert (data.y_train.tolist(), data.train_groups.tolist()) == ([0, 1], ["0", "1"])
    del arrays[f"y_{suffix}"]
    np.savez(path, **arrays)
    with pytest.raises(ValueError, match="a y for each other split"):
        load(path)


@pytest.mark.parametrize("name", ["digits", "MNIST", "cifar-10"])
def test_builtin_name_that_is_also_a_path_raises(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("requests.get", lambda *_, **__: pytest.fail("unexpected download"))
    write_images(tmp_path / name, ["a", "b"])
    for read in (load, read_samples):
        with pytest.raises(ValueError, match=rf"\./{name} or builtin:"):
            read(name)
    assert len(load(f"./{name}", split=False).x_train) == 2
    assert len(load("builtin:digits", split=False).x_train) == 1797
