"""Downloads, from a server on loopback."""

import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from test_data import data, write_cifar10, write_idx

from pcngd.data import cifar, mnist
from pcngd.data.download import Published, download
from pcngd.errors import BadInput

CONTENT = bytes(range(256)) * 1000


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, content = self.server, self.server.files.get(self.path[1:])
        if content is None:
            self.send_error(404)
            return
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.has_ranges else 0
        server.starts.append(start)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write(content[start:][: server.cut_after])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.starts, server.cut_after, server.has_ranges = {}, [], None, True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def publish(server, name, content):
    server.files[name] = content
    return Published(f"http://127.0.0.1:{server.server_port}/{name}", hashlib.md5(content).hexdigest())


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_download_that_was_cut_off_goes_on(server, tmp_path, has_ranges, capsys):
    published = publish(server, "file", CONTENT)
    server.cut_after = 10_000
    with pytest.raises(BadInput, match="Try again"):
        download(published, tmp_path)
    assert not (tmp_path / "file").exists()
    server.cut_after, server.has_ranges = None, has_ranges
    assert download(published, tmp_path).read_bytes() == CONTENT
    assert server.starts == [0, 10_000, 20_000, 30_000 * has_ranges]
    assert "100%" in capsys.readouterr().err


def test_a_download_with_the_wrong_checksum_is_not_kept(server, tmp_path):
    published = publish(server, "file", CONTENT)
    server.files["file"] = CONTENT[::-1]
    with pytest.raises(BadInput, match="checksum"):
        download(published, tmp_path)
    assert not list(tmp_path.glob("file*"))


def test_cifar_is_downloaded_once_and_its_archive_writes_nothing_outside(server, tmp_path, monkeypatch):
    write_cifar10(tmp_path / "source")
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.add(tmp_path / "source/test_batch", "../escaped")
        tar.add(tmp_path / "source", "cifar-10-batches-py")
    monkeypatch.setattr(cifar, "CIFAR10", publish(server, "cifar.tar.gz", archive.getvalue()))
    expected = data(Dataset="CIFAR10", DataFolder=tmp_path / "source").fingerprint
    assert [data(Dataset="CIFAR10", DataFolder=tmp_path / "new").fingerprint for _ in range(2)] == [expected] * 2
    assert len(server.starts) == 1 and not list(tmp_path.rglob("escaped"))


def test_mnist_goes_on_with_the_files_that_it_still_lacks(server, tmp_path, monkeypatch):
    write_idx(tmp_path / "source")
    files = [publish(server, f"{name}.gz", (tmp_path / f"source/{name}.gz").read_bytes()) for name in mnist.FILES]
    monkeypatch.setattr(mnist, "MNIST", files)
    withheld = server.files.pop(files[2].name)
    with pytest.raises(BadInput, match=files[2].name):
        data(Dataset="MNIST", DataFolder=tmp_path / "new")
    server.files[files[2].name] = withheld
    assert sum(data(Dataset="MNIST", DataFolder=tmp_path / "new").counts) == 28
    assert len(server.starts) == 4
