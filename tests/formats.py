"""Test encoders for the datasets' file formats, written from their specifications."""

import gzip
import struct

import numpy as np
from PIL import Image

NORB_PREFIXES = [
    "smallnorb-5x46789x9x18x6x2x96x96-training",
    "smallnorb-5x01235x9x18x6x2x96x96-testing",
]
CIFAR_BATCHES = [f"data_batch_{n}" for n in range(1, 6)] + ["test_batch"]


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def write_images(directory, names):
    """Write one constant image per name, whose gray level is the name's index in `names`."""
    for level, name in enumerate(names):
        (directory / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), level).save(directory / name / f"{level}.png")


def encode_idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def write_mnist(directory, x, y, extension=".gz"):
    for prefix in ("train", "t10k"):
        write_file(directory / f"{prefix}-images-idx3-ubyte{extension}", encode_idx(x))
        write_file(directory / f"{prefix}-labels-idx1-ubyte{extension}", encode_idx(y))


def encode_norb(array):
    magic = 0x1E3D4C55 if array.dtype == np.uint8 else 0x1E3D4C54
    sizes = [*array.shape, 1, 1][: max(3, array.ndim)]
    return np.array([magic, array.ndim, *sizes], "<i4").tobytes() + array.tobytes()


def write_norb(directory, pairs, labels, extension=""):
    for prefix in NORB_PREFIXES:
        write_file(directory / f"{prefix}-dat.mat{extension}", encode_norb(pairs))
        write_file(directory / f"{prefix}-cat.mat{extension}", encode_norb(labels.astype("<i4")))


def encode_gnt(character, bitmap):
    height, width = bitmap.shape
    tag = character.encode("gbk").ljust(2, b"\0")
    return struct.pack("<I2sHH", 10 + bitmap.size, tag, width, height) + bitmap.tobytes()


def flatten_planes(images):
    return images.transpose(0, 3, 1, 2).reshape(len(images), -1)


def encode_cifar_binary(images, labels):
    return np.column_stack([labels, flatten_planes(images)]).astype(np.uint8).tobytes()


def draw_stripes(rng, class_index, shape):
    """Return dark stripes on white, at an angle that depends on `class_index`."""
    rows, columns = np.indices(shape)
    angle = np.pi * class_index / 10
    phase = (np.cos(angle) * rows + np.sin(angle) * columns) / 2 + rng.uniform(0, 7)
    return np.where(np.sin(phase) > 0.5, 30, 255).astype(np.uint8)
