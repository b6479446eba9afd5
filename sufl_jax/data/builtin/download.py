"""Download a file into the cache, with retries, resumption and mirrors."""

import hashlib
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sufl_jax.runtime.resource_limits import get_cache_directory

TIMEOUT = 30  # seconds without data
RETRY_DELAY = 2.0  # seconds after a failure
MAX_ATTEMPTS = 50  # for a host that often resets, but makes progress each time
MAX_STALLED_ATTEMPTS = 3
RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)


class Source(NamedTuple):
    """A download URL and the MD5 checksum of its file."""

    url: str
    md5: str


def download_file(name: str, sources: Sequence[Source]) -> Path:
    """Return a verified file from any of `sources`, cached in the directory of dataset `name`."""
    import filelock

    cache = os.environ.get("SUFL_DATA_CACHE") or get_cache_directory()
    directory = Path(cache).expanduser() / name
    paths = {source: directory / source.url.rpartition("/")[2] for source in sources}

    def find_cached_file() -> Path | None:
        return next((path for source, path in paths.items() if _is_verified(path, source)), None)

    if path := find_cached_file():  # before the lock, which fails in a read-only cache
        return path
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / "download.lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        print(f"waiting for another process's download into {directory}", file=sys.stderr)
        lock.acquire()
    try:
        if path := find_cached_file():
            return path
        failures = []
        for source, path in paths.items():
            if (failure := _download_with_retries(source, path)) is None:
                return path
            failures.append(f"{source.url} ({failure})")
    finally:
        lock.release()
    raise ValueError(f"could not download {' or '.join(failures)}; --data-dir reads a local copy")


def _is_verified(path: Path, source: Source) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
    return digest.hexdigest() == source.md5


def _download_with_retries(source: Source, path: Path) -> str | None:
    """Download `source` to `path`; return the failure reason, or None on success.

    A partial file is retained so that a later call can resume the download.
    """
    import requests

    partial_path = path.with_name(f"{path.name}.part")
    max_size = stall_count = 0
    decode = False
    for _ in range(MAX_ATTEMPTS):
        start = _get_file_size(partial_path)
        try:
            is_encoded = _resume_download(source.url, partial_path, start, decode)
        except requests.HTTPError as error:
            status = error.response.status_code if error.response is not None else 0
            failure = f"HTTP {status}"
            if status not in RETRYABLE_STATUSES:
                break
        except requests.RequestException as error:
            failure = "timed out" if isinstance(error, requests.Timeout) else "connection failed"
        else:
            if _is_verified(partial_path, source):
                partial_path.replace(path)
                return None
            partial_path.unlink()
            failure = "MD5 mismatch"
            if is_encoded and not decode:  # the server may have compressed the file in transit
                decode = True
            elif not start:  # otherwise the resumed partial file may have been corrupt
                break
        stall_count += _get_file_size(partial_path) <= max_size
        max_size = max(max_size, _get_file_size(partial_path))
        if stall_count == MAX_STALLED_ATTEMPTS:
            break
        time.sleep(RETRY_DELAY)
    return failure


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _resume_download(url: str, partial_path: Path, start: int, decode: bool) -> bool:
    """Download `url` to `partial_path` from byte offset `start`.

    Returns whether the response has a Content-Encoding, which is decoded only if `decode` is true.
    """
    import requests
    from tqdm import tqdm

    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT) as response:
        if start and response.status_code == 416:  # the partial file is already complete
            return False
        response.raise_for_status()
        if not decode:  # servers label stored .gz files as gzip-encoded; keep their bytes
            response.raw.headers.discard("Content-Encoding")
        start = start if response.status_code == 206 else 0
        length = response.headers.get("Content-Length", "")
        interval = 0.2 if sys.stderr.isatty() else 30  # a log keeps every line
        bar = tqdm(
            desc=f"downloading {partial_path.stem}",
            initial=start,
            total=start + int(length) if length.isdigit() else None,
            unit="B",
            unit_scale=True,
            miniters=1,
            mininterval=interval,
        )
        with bar, partial_path.open("ab" if start else "wb") as file:
            for chunk in response.iter_content(1 << 14):
                bar.update(file.write(chunk))
        return "Content-Encoding" in response.headers
