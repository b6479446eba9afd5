"""Time the loading of each format at full size. All files except CIFAR-10's are generated."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from experiments.benchmarks.timing import round_values, time_call, write_benchmark
from experiments.common import build_parser
from sufl_jax.data import load
from tests import formats


def write_pngs(directory, cifar):
    for index, (image, label) in enumerate(zip(cifar.x_train, cifar.y_train, strict=True)):
        (directory / "png" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / "png" / label / f"{index}.png", compress_level=1)
    return directory / "png"


def generate_sources(directory, cifar):
    """Write each source, and yield its name with the arguments that load it."""
    gray = cifar.x_train[..., 0]
    formats.write_mnist(
        directory, np.resize(gray[:, :28, :28], (60_000, 28, 28)), np.zeros(60_000, "u1"), ""
    )
    yield "IDX, 120,000 of 28×28", ("mnist", directory), {}
    formats.write_norb(directory, np.resize(gray, (24_300, 2, 96, 96)), np.arange(24_300) % 5)
    yield "small NORB, 97,200 of 96×96", ("smallnorb", directory), {}
    characters = [bytes([0xB0 + i // 94, 0xA1 + i % 94]).decode("gbk") for i in range(3755)]
    writer = formats.write_file(
        directory / "gnt/0.gnt",
        b"".join(map(formats.encode_gnt, characters, np.resize(gray, (3755, 80, 70)), strict=True)),
    )
    for index in range(1, 420):
        writer.with_stem(str(index)).hardlink_to(writer)
    yield (
        ".gnt, 10 classes from 420 writers of 3,755",
        ("casia", directory / "gnt"),
        {"classes": 10},
    )
    np.savez(directory / "all.npz", x=cifar.x_train, y=cifar.y_train)
    yield ".npz, 50,000 of 32×32×3", (directory / "all.npz",), {}
    yield "folder, 50,000 PNGs of 32×32×3", (write_pngs(directory, cifar),), {}
    table = pd.DataFrame(gray.reshape(50_000, -1)[:, :100] / 8).assign(y=cifar.y_train)
    table.to_csv(directory / "table.csv")
    yield "CSV, 50,000×100", (directory / "table.csv",), {"label": "y"}


if __name__ == "__main__":
    args = build_parser(__doc__).parse_args()
    seconds = {"CIFAR-10, binary": time_call(lambda: load("cifar10", args.data_dir))[0]}
    with tempfile.TemporaryDirectory() as directory:
        for name, source, options in generate_sources(
            Path(directory), load("cifar10", args.data_dir)
        ):
            seconds[name] = time_call(partial(load, *source, **options))[0]
    write_benchmark(args.results, "loading", round_values(seconds))
