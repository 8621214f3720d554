import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from zephon_prep.reader.io import prefetch
from zephon_prep.reader.order import pieces, windows


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "default-cache"))
    for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_PROCID", "PMI_RANK", "OMPI_COMM_WORLD_RANK"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def small_windows(monkeypatch):
    """Small datasets then have many pieces and windows, as large ones do."""
    monkeypatch.setattr(pieces, "MAX_PIECE_ROWS", 8)
    monkeypatch.setattr(windows, "MAX_WINDOW_ROWS", 24)


@pytest.fixture
def opened_shards(monkeypatch):
    """The indices of the shards that Loaders have opened."""
    shard_indices, open_shard = [], prefetch.open_shard

    def record_open(dataset, shard_index, options):
        shard_indices.append(shard_index)
        return open_shard(dataset, shard_index, options)

    monkeypatch.setattr(prefetch, "open_shard", record_open)
    return shard_indices


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.server.directory / self.path.lstrip("/")
        if not path.is_file():
            return self.send_error(404)
        data = path.read_bytes()
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, end = (int(byte_range[1]), min(len(data), int(byte_range[2]) + 1)) if byte_range else (0, len(data))
        body = data[start:end]
        if len(body) > 1:  # not a request for the file's size alone
            if (body := self.server.modify_body(path.name, body)) is None:
                return self.send_error(503)
            with self.server.lock:
                self.server.bytes_sent[path.name] += len(body)
        self.send_response(206 if byte_range else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Range", f"bytes {start}-{end - 1}/{len(data)}")
        if self.server.sends_etag:
            self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        self.end_headers()
        return self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class CountingFileServer(ThreadingHTTPServer):
    """Serves a directory, counts the bytes sent of each file, and applies `modify_body` (None: HTTP 503)."""

    request_queue_size = 128
    sends_etag = True

    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), FileHandler)
        self.directory, self.url = Path(directory), f"http://127.0.0.1:{self.server_port}"
        self.bytes_sent, self.lock = Counter(), threading.Lock()
        self.modify_body = lambda name, body: body

    def get_download_ratios(self):
        """Return the bytes sent of each shard, divided by its size."""
        return {
            name: sent / (self.directory / name).stat().st_size
            for name, sent in self.bytes_sent.items()
            if name != "index.json"
        }

    def handle_error(self, request, address):
        pass  # tests kill clients


@pytest.fixture
def http_server(out):
    with CountingFileServer(out) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
