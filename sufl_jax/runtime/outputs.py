"""Detection of the files that this package wrote."""

import hashlib
import re
import zipfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

LEDGER = ".sufl-outputs"  # the digest of each file that a command wrote into this directory
REPORTS = {  # the files that a command may write or delete where --out is a directory
    "run": (
        "settings.json", "metrics.json", "model.sufl", "confusion.csv", "confusion.png",
        "filters.png", "loss.png", "predictions.csv", "report.html",
    ),
    "ablate": tuple(f"ablation.{extension}" for extension in ("txt", "json", "csv", "tex", "png")),
}  # fmt: skip
STORE_ENTRY = re.compile(r"(cell|fit|features)-[0-9a-f]{32}\.(json|npz|npy)")


def find_outputs(directory: Path, names: Collection[str]) -> set[str]:
    """Return the reports, checkpoints and recorded outputs among the `names` in `directory`.

    Reports are recognized by their file names, because a copied directory may have no `LEDGER`.
    """
    outputs = set(filter(STORE_ENTRY.fullmatch, names))
    for report in REPORTS.values():
        if len(present := set(report).intersection(names)) > len(report) / 2:
            outputs |= present
    if (directory / LEDGER).exists():
        outputs |= {name for name in names if is_recorded_output(directory / name)}
    return outputs


def is_recorded_output(path: Path) -> bool:
    """Return whether the `LEDGER` file in the directory of `path` contains the digest of `path`."""
    ledger = path.with_name(LEDGER)
    # Hash before reading the ledger: a concurrent run records its file before replacing this one.
    return ledger.is_file() and path.is_file() and _compute_digest(path) in ledger.read_bytes()


def record_output(path: Path, directory: Path) -> None:
    """Append the SHA-256 digest of `path` to the `LEDGER` file in `directory`."""
    if path.exists() and not is_model(path):  # a model is identified by its manifest
        with (directory / LEDGER).open("ab") as ledger:
            ledger.write(_compute_digest(path) + b"\n")


def is_model(path: Path) -> bool:
    """Return whether `path` is an archive written by `save`, regardless of its extension."""
    if not path.is_file():
        return False
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if "manifest.npy" in archive.namelist():
            with archive.open("manifest.npy") as manifest:
                return '{"format": "sufl_jax"'.encode("utf-32-le") in manifest.read(512)
    return False


def check_not_model(path: Path) -> None:
    """Raise ValueError if ``path`` is a saved model, which only another model may replace."""
    if is_model(path):
        raise ValueError(f"{path} is a saved model and cannot be overwritten; use another path")


def _compute_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()
