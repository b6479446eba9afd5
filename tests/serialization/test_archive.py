import zipfile
from pathlib import Path

import pytest
from released import write

import sufl_jax as sufl
from sufl_jax.data import npz
from sufl_jax.serialization import archive

RELEASED = sorted((Path(__file__).parents[1] / "released").glob("format*/*.sufl"))


def repack_model(path, method, changes):
    with zipfile.ZipFile(RELEASED[0]) as source, zipfile.ZipFile(path, "w", method) as archive:
        for name, content in ({n: source.read(n) for n in source.namelist()} | changes).items():
            archive.writestr(name, content)
    return path


def test_released_and_deflated_models_load(tmp_path):
    for path in [*RELEASED, repack_model(tmp_path / "m", zipfile.ZIP_DEFLATED, {})]:
        sufl.load(path, functions=write.FUNCTIONS)


@pytest.mark.parametrize(
    ("method", "name", "size", "cause"),
    [
        (zipfile.ZIP_DEFLATED, "spare.npy", 1 << 22, "unpacks to"),
        (zipfile.ZIP_DEFLATED, "a0.npy", 1 << 22, "unpacks to"),
        (zipfile.ZIP_STORED, "manifest.npy", 1 << 17, "manifest is over"),
        (zipfile.ZIP_BZIP2, "a0.npy", 1, "neither stored nor deflated"),
    ],
)
def test_limits_are_checked_before_decompression(tmp_path, monkeypatch, method, name, size, cause):
    monkeypatch.setattr(archive, "MAX_MANIFEST_BYTES", 1 << 16)
    monkeypatch.setattr(npz, "_read_array", lambda *_: pytest.fail("an entry was unpacked"))
    with pytest.raises(ValueError, match=cause):
        sufl.load(repack_model(tmp_path / "m", method, {name: bytes(size)}))


@pytest.mark.parametrize("name", ["spare.npy", "notes.txt"])
def test_unreferenced_entry_is_rejected(tmp_path, name):
    with pytest.raises(ValueError, match=f"contains {name}"):
        sufl.load(repack_model(tmp_path / "m", zipfile.ZIP_STORED, {name: bytes(5000)}))
