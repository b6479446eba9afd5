import io
import os
import pickle
import tarfile

import formats
import numpy as np
import pytest

from sufl_jax.data import load
from sufl_jax.data.builtin import cifar10, mnist, smallnorb

SEEDS = range(3)


def draw_pixels(rng, *shape):
    return rng.integers(0, 256, shape, np.uint8)


def encode_tar(entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in entries.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def assert_truncation_raises(rng, path, read, record_boundaries=()):
    content = path.read_bytes()
    for length in {0, 1, len(content) - 1, *rng.integers(len(content), size=20)} - {
        *record_boundaries
    }:
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=path.name):
            read()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("extension", ["", ".gz"])
def test_idx_round_trip_and_truncation(tmp_path, seed, extension):
    rng = np.random.default_rng(seed)
    x = draw_pixels(rng, *rng.integers(1, 30, 3))
    y = draw_pixels(rng, len(x))
    formats.write_mnist(tmp_path / "MNIST" / "raw", x, y, extension)
    data = load("mnist", tmp_path)
    assert np.array_equal(data.x_test[..., 0], x)
    assert np.array_equal(data.y_train, y)
    with pytest.raises(ValueError, match="contains no fashion-mnist"):
        load("fashion-mnist", tmp_path)
    path = tmp_path / "MNIST" / "raw" / f"train-images-idx3-ubyte{extension}"
    assert_truncation_raises(rng, path, lambda: load("mnist", tmp_path))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("extension", ["", ".gz"])
def test_norb_round_trip_and_truncation(tmp_path, seed, extension):
    rng = np.random.default_rng(seed)
    pairs, labels = draw_pixels(rng, 3, 2, 96, 96), rng.integers(0, 5, 3)
    formats.write_norb(tmp_path, pairs, labels, extension)
    data = load("smallnorb", tmp_path)
    assert np.array_equal(data.x_train[3, ..., 0], pairs[1, 1])
    assert np.array_equal(data.y_test, smallnorb.CLASSES[labels[[0, 0, 1, 1, 2, 2]]])
    assert np.array_equal(load("smallnorb", tmp_path, stereo=True).x_test[..., 1], pairs[:, 1])
    path = tmp_path / f"{formats.NORB_PREFIXES[0]}-dat.mat{extension}"
    assert_truncation_raises(rng, path, lambda: load("smallnorb", tmp_path))


def test_html_error_page_raises(tmp_path):
    for name in ("page.mat.gz", "page.mat"):
        (tmp_path / name).write_text("<html><body>404 Not Found</body></html>")
        with pytest.raises(ValueError, match=f"{name}, byte 0"):
            smallnorb.read_matrix(tmp_path / name, 4)


@pytest.mark.parametrize("name", ["huge", "huge.gz"])
def test_oversized_header_raises_before_allocation(tmp_path, name):
    header = bytes([0, 0, 8, 3]) + np.array([10**9, 28, 28], ">u4").tobytes()
    with pytest.raises(ValueError, match="byte 16.*no data for shape"):
        mnist.read_idx(formats.write_file(tmp_path / name, header + bytes(100)), 3)


def encode_python2_batch(images, labels):
    """Pickle a batch with Python 2's byte string opcodes, as in the original files."""
    batch = {b"data": formats.flatten_planes(images).copy(), b"labels": labels.tolist()}
    content = pickle.dumps(batch, 3).replace(b"numpy._core", b"numpy.core")
    size = images.size.to_bytes(4, "little")
    return content.replace(b"B" + size, b"T" + size).replace(b"C\x04data", b"U\x04data")


@pytest.mark.parametrize("is_archived", [False, True])
@pytest.mark.parametrize("kind", ["binary", "python2", 2, 4, 5])
def test_cifar_round_trip_and_truncation(tmp_path, rng, kind, is_archived):
    images, labels = draw_pixels(rng, 6, 2, 32, 32, 3), rng.integers(0, 10, (6, 2))
    encode = {"binary": formats.encode_cifar_binary, "python2": encode_python2_batch}.get(
        kind,
        lambda x, y: pickle.dumps({"data": formats.flatten_planes(x), "labels": y.tolist()}, kind),
    )
    extension, variant = (".bin", "binary") if kind == "binary" else ("", "python")
    files = {
        f"cifar-10-batches/{name}{extension}": encode(x, y)
        for name, x, y in zip(formats.CIFAR_BATCHES, images, labels, strict=True)
    }
    files = {f"cifar-10-{variant}.tar.gz": encode_tar(files)} if is_archived else files
    paths = [formats.write_file(tmp_path / name, content) for name, content in files.items()]
    data = load("cifar10", tmp_path)
    assert np.array_equal(data.x_train, np.concatenate(images[:5]))
    assert np.array_equal(data.y_test, cifar10.CLASSES[labels[5]])
    assert_truncation_raises(rng, paths[0], lambda: load("cifar10", tmp_path), [3073])


def test_a_cifar_pickle_cannot_run_code(tmp_path):
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for name in formats.CIFAR_BATCHES:
        formats.write_file(
            tmp_path / name, pickle.dumps({"data": MkdirOnUnpickle(), "labels": [0]})
        )
    with pytest.raises(ValueError, match="forbidden global .*mkdir"):
        load("cifar10", tmp_path)
    assert not (tmp_path / "ran").exists()


def test_archive_path_traversal_raises(tmp_path):
    archive = formats.write_file(
        tmp_path / "in" / "cifar-10-binary.tar.gz", encode_tar({"../x": b"x"})
    )
    with pytest.raises(ValueError, match=r"unsafe entry '\.\./x'"):
        load("cifar10", archive.parent)
    assert sorted(tmp_path.rglob("*")) == [archive.parent, archive]


def write_pickles(directory, data, protocol):
    for name in formats.CIFAR_BATCHES:
        formats.write_file(
            directory / name, pickle.dumps({"data": data, "labels": [1, 2]}, protocol)
        )


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_repickled_cifar_batches_are_validated(tmp_path, rng, protocol):
    images = draw_pixels(rng, 2, 32, 32, 3)
    rows = formats.flatten_planes(images)
    write_pickles(tmp_path, np.asfortranarray(rows), protocol)
    assert np.array_equal(load("cifar10", tmp_path).x_test, images)
    for data, cause in [(images, "shape"), (rows.T, "shape"), (rows.view(np.int8), "type i1")]:
        write_pickles(tmp_path, data, protocol)
        with pytest.raises(ValueError, match=f"not a CIFAR-10 batch.*{cause}"):
            load("cifar10", tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        encode_tar({f"{n}": b"" for n in range(101)}),
        encode_tar({f"{n}": bytes(40_000) for n in range(3)}),
        encode_tar({"a": b"a"}) + bytes(200_000),
    ],
    ids=["entries", "sizes", "tail"],
)
def test_oversized_cifar_archive_raises(tmp_path, monkeypatch, content):
    monkeypatch.setattr(cifar10, "MAX_ARCHIVE_BYTES", 100_000)
    with pytest.raises(ValueError, match="exceeds the limit"):
        load("cifar10", formats.write_file(tmp_path / "c.tar.gz", content))


@pytest.mark.parametrize("seed", SEEDS)
def test_gnt_round_trip_and_truncation(tmp_path, seed):
    rng = np.random.default_rng(seed)
    bitmaps = draw_pixels(rng, 3, 64, 64)
    records = [formats.encode_gnt(c, bitmap) for c, bitmap in zip("啊A阿", bitmaps, strict=True)]
    assert records[0][4:6] == b"\xb0\xa1"
    path = formats.write_file(tmp_path / "001.GNT", b"".join(records))
    data = load("casia", tmp_path, split=False)
    assert np.array_equal(data.x_train[..., 0], 255 - bitmaps)
    assert data.y_train.tolist() == ["啊", "A", "阿"]
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ValueError, match="001.GNT, byte 4106"):
        load(tmp_path)
    assert_truncation_raises(rng, path, lambda: load(tmp_path), [4106])


def test_wide_character_is_cropped_and_keeps_its_aspect_ratio(tmp_path):
    bitmap = np.pad(np.zeros((70, 280), np.uint8), 10, constant_values=255)
    formats.write_file(tmp_path / "a.gnt", formats.encode_gnt("一", bitmap))
    expected = np.pad(np.full((16, 64), 255), [(24, 24), (0, 0)])
    assert np.array_equal(load(tmp_path, split=False).x_train[0, ..., 0], expected)


def test_casia_splits_and_subsets(tmp_path, rng):
    dot = np.zeros((1, 1), np.uint8)
    content = b"".join(
        formats.encode_gnt(c, rng.integers(200, size=(3, 3), dtype="u1"))
        for c in "啊" * 420 + "阿" * 50 + "埃" * 50
    )
    formats.write_file(tmp_path / "Train" / "a.gnt", content)
    assert np.unique(load(tmp_path).y_train, return_counts=True)[1].tolist() == [320, 40, 40]
    formats.write_file(
        tmp_path / "test" / "b.gnt", formats.encode_gnt("阿", dot) + formats.encode_gnt("啊", dot)
    )
    selected = load(tmp_path, classes="阿埃")
    assert (len(selected.y_train), selected.y_test.tolist()) == (100, ["阿"])
    class_sets = [
        frozenset(load(tmp_path, classes=2, seed=seed).y_train) for seed in (0, 0, 1, 2, 3)
    ]
    assert class_sets[0] == class_sets[1]
    assert len(set(class_sets)) > 1
    with pytest.raises(ValueError, match="contain no 好"):
        load(tmp_path, classes="阿好")


def test_gnt_split_directories_are_recognized(tmp_path):
    directories = {"HWDB1.1trn_gnt": "A", "dev": "B", "all/HWDB1.1tst_gnt": "C", "unlabelled": "D"}
    for directory, character in directories.items():
        formats.write_file(
            tmp_path / directory / "a.gnt", formats.encode_gnt(character, np.zeros((1, 1), "u1"))
        )
    data = load(tmp_path)
    assert (data.y_train.tolist(), data.y_test.tolist()) == (["A", "B"], ["C"])
    assert len(data.x_unlabeled) == 1


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_round_trip_and_truncation(tmp_path, seed, save):
    rng, path = np.random.default_rng(seed), tmp_path / "data.npz"
    x, y = rng.normal(size=(20, 4, 5)), np.repeat(["a", "b"], 10)
    save(path, X_train=x, y_train=y[:, None], X_test=x[:3], y_test=y[:3])
    assert all(map(np.array_equal, load(path)[:4], [x, y, x[:3], y[:3]], strict=True))
    save(path, x=x, y=y)
    data = load(path, seed=seed)
    assert data.y_test.tolist() == ["a", "a", "b", "b"]
    assert sorted([*data.x_train.flat, *data.x_test.flat]) == sorted(x.flat)
    assert_truncation_raises(rng, path, lambda: load(path))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.ones((2, 2))}, "must contain x and y.*it contains images"),
        ({"x": np.ones((2, 2)), "y": np.ones(3)}, "one label for each"),
        ({"x": np.ones((2, 2)), "y": np.array(["a", 1], object)}, "Python objects"),
    ],
)
def test_invalid_npz_raises(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "bad.npz")
