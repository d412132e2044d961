"""Downloads, from a server on loopback."""

import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from data.test_data import data, write_cifar10, write_idx
from torchvision import datasets

from pcngd.data import mnist
from pcngd.data.download import download
from pcngd.errors import BadInput

CONTENT = bytes(range(256)) * 1000


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, content = self.server, self.server.files.get(self.path[1:])
        if content is None:
            self.send_error(404)
            return
        server.gets.append(self.path[1:])
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: server.cut_after])

    def do_HEAD(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.gets, server.cut_after = {}, [], None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def publish(server, name, content):
    server.files[name] = content
    return f"http://127.0.0.1:{server.server_port}/{name}", hashlib.md5(content).hexdigest()


@pytest.mark.parametrize("fault", ["cut off", "changed"])
def test_a_faulty_download_does_not_take_the_files_name_and_the_next_try_works(server, tmp_path, fault):
    published = publish(server, "file", CONTENT)
    server.files["file"], server.cut_after = (CONTENT, 10_000) if fault == "cut off" else (CONTENT[::-1], None)
    with pytest.raises(BadInput, match="Try again"):
        download(*published, tmp_path)
    assert not (tmp_path / "file").exists()
    server.files["file"], server.cut_after = CONTENT, None
    assert download(*published, tmp_path).read_bytes() == CONTENT


def test_cifar_is_downloaded_once_and_its_archive_writes_nothing_outside(server, tmp_path, monkeypatch):
    write_cifar10(tmp_path / "source")
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.add(tmp_path / "source/test_batch", "../escaped")
        tar.add(tmp_path / "source", "cifar-10-batches-py")
    for name, value in zip(["url", "tgz_md5"], publish(server, "cifar.tar.gz", archive.getvalue()), strict=True):
        monkeypatch.setattr(datasets.CIFAR10, name, value)
    expected = data(Dataset="CIFAR10", DataFolder=tmp_path / "source").fingerprint
    assert data(Dataset="CIFAR10", DataFolder=tmp_path / "new").fingerprint == expected
    server.files.clear()
    assert data(Dataset="CIFAR10", DataFolder=tmp_path / "new").fingerprint == expected
    assert not list(tmp_path.rglob("escaped"))


def test_mnist_goes_on_with_the_files_that_it_still_lacks(server, tmp_path, monkeypatch):
    write_idx(tmp_path / "source")
    files = [publish(server, f"{name}.gz", (tmp_path / f"source/{name}.gz").read_bytes()) for name in mnist.FILES]
    monkeypatch.setattr(datasets.MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
    monkeypatch.setattr(datasets.MNIST, "resources", [(url.rpartition("/")[2], md5) for url, md5 in files])
    name = f"{mnist.FILES[2]}.gz"
    withheld = server.files.pop(name)
    with pytest.raises(BadInput, match=name):
        data(Dataset="MNIST", DataFolder=tmp_path / "new")
    server.files[name], server.gets = withheld, []
    assert sum(data(Dataset="MNIST", DataFolder=tmp_path / "new").counts) == 28
    assert set(server.gets) == {f"{missing}.gz" for missing in mnist.FILES[2:]}
