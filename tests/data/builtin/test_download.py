import gzip
import hashlib
import http.server
import io
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import formats
import numpy as np
import pytest

from sufl_jax.data import load
from sufl_jax.data.builtin import cifar10, download, mnist

CONTENT = np.random.default_rng(0).bytes(200_000)


class Handler(http.server.BaseHTTPRequestHandler):
    """Serve `server.files`, injecting one of `server.faults` per request."""

    def do_GET(self):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.requests.append((self.path[1:], start))
        fault = self.server.faults.pop(0) if self.server.faults else None
        content = self.server.files.get(self.path[1:])
        if fault == "timeout":
            return self.server.stopped.wait()
        if content is None or fault == "unavailable" or start >= len(content):
            return self.send_error(503 if fault else 404 if content is None else 416)
        start = 0 if fault == "no ranges" else start
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(content) - start)
        if self.path.endswith(".gz"):  # as Apache's AddEncoding does
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(content[start : start + 2**15 if fault == "truncated" else None])

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("SUFL_DATA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "RETRY_DELAY", 0)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.requests = {"a": CONTENT}, [], []
        server.url, server.stopped = f"http://127.0.0.1:{server.server_port}/", threading.Event()
        local = [s._replace(url=server.url + s.url.rpartition("/")[2]) for s in cifar10.SOURCES]
        monkeypatch.setattr(cifar10, "SOURCES", local)
        monkeypatch.setattr(
            mnist, "SOURCES", {n: (server.url, s[1]) for n, s in mnist.SOURCES.items()}
        )
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.stopped.set()
        server.shutdown()


def compute_md5(content):
    return hashlib.md5(content).hexdigest()


def fetch_content(server, names="a"):
    sources = [download.Source(server.url + name, compute_md5(CONTENT)) for name in names]
    return download.download_file("set", sources).read_bytes()


def test_truncated_download_resumes_and_shows_progress(server, capsys):
    server.faults = ["truncated"] * 4 + ["unavailable"]
    assert fetch_content(server) == CONTENT
    assert [start / 2**15 for _, start in server.requests] == [0, 1, 2, 3, 4, 4]
    out, err = capsys.readouterr()
    assert (out, "downloading a: 100%" in err) == ("", True)


@pytest.mark.parametrize("faults", [["truncated", "no ranges"], ["timeout"]])
def test_download_survives_timeout_and_ignored_range(server, monkeypatch, faults):
    monkeypatch.setattr(download, "TIMEOUT", 0.3)
    server.faults = faults.copy()
    assert fetch_content(server) == CONTENT


@pytest.mark.parametrize("partial_content", [CONTENT[:99], CONTENT, b"junk", CONTENT * 2], ids=len)
def test_existing_partial_file_is_resumed_or_replaced(server, tmp_path, partial_content):
    formats.write_file(tmp_path / "cache/set/a.part", partial_content)
    assert fetch_content(server) == CONTENT
    assert server.requests[0] == ("a", len(partial_content))


def test_sources_are_tried_in_order_and_the_error_names_each(server, tmp_path):
    server.files["b"], server.faults = b"<html>", ["unavailable"] * 3
    with pytest.raises(ValueError, match=r"a \(HTTP 503.*b \(MD5.*c \(HTTP 404.*--data-dir"):
        fetch_content(server, "abc")
    assert [name for name, _ in server.requests] == list("aaabc")
    assert not list((tmp_path / "cache/set").glob("[abc]*"))
    assert fetch_content(server, "bca") == CONTENT


@pytest.mark.parametrize("faults", [[], ["truncated"]])
@pytest.mark.parametrize("is_stored_compressed", [True, False])
def test_content_encoding_gzip_gives_the_stored_bytes(server, faults, is_stored_compressed):
    server.files["a.gz"], server.faults = gzip.compress(CONTENT), faults.copy()
    expected = server.files["a.gz"] if is_stored_compressed else CONTENT
    source = download.Source(server.url + "a.gz", compute_md5(expected))
    assert download.download_file("set", [source]).read_bytes() == expected


def test_concurrent_calls_download_once(server):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(fetch_content, [server] * 3)) == [CONTENT] * 3
    assert len(server.requests) == 1


def test_cifar_comes_from_the_second_source_and_then_from_the_cache(server):
    batch, buffer = bytes(3073), io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name in formats.CIFAR_BATCHES:
            member = tarfile.TarInfo(f"{name}.bin")
            member.size = len(batch)
            archive.addfile(member, io.BytesIO(batch))
    server.files["cifar-10-binary.tar.gz"] = buffer.getvalue()
    cifar10.SOURCES[1] = cifar10.SOURCES[1]._replace(md5=compute_md5(buffer.getvalue()))
    assert len(load("cifar10").x_train) == len(load("cifar10").x_train) == 5
    assert server.requests == [("cifar-10-python.tar.gz", 0), ("cifar-10-binary.tar.gz", 0)]


def test_mnist_is_checked_and_cached(server, tmp_path, rng, monkeypatch):
    x = rng.integers(0, 256, (4, 28, 28), np.uint8)
    formats.write_mnist(tmp_path / "mnist", x, x[:, 0, 0])
    server.files = {path.name: path.read_bytes() for path in (tmp_path / "mnist").iterdir()}
    with pytest.raises(ValueError, match="could not download.*MD5"):
        load("mnist")
    mnist.SOURCES["mnist"] = (
        server.url,
        [compute_md5(server.files[f"{name}.gz"]) for name in mnist.FILES],
    )
    load("mnist")
    server.files = {}
    assert np.array_equal(load("mnist").x_train[..., 0], x)
    monkeypatch.chdir(tmp_path)  # with --data-dir, ./mnist does not conflict with the name
    assert np.array_equal(load("mnist", ".").x_train[..., 0], x)
