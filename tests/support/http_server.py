"""A real HTTP file server on loopback, with configurable latency, missing features and faults."""

import gzip
import io
import os
import re
import socket
import struct
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

BLOCK_BYTES = 1 << 18


class Request(NamedTuple):
    method: str
    target: str
    headers: dict
    time: float

    @property
    def range(self):
        return self.headers.get("Range")


class RequestHandler(BaseHTTPRequestHandler):
    """Records a request and passes it to the owning `Server`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        owner = self.server.owner
        self.name = unquote(self.path.partition("?")[0]).lstrip("/")
        with owner.lock:
            owner.requests.append(Request(self.command, self.path, dict(self.headers), time.monotonic()))
            owner.concurrent_requests += 1
            owner.max_concurrent_requests = max(owner.max_concurrent_requests, owner.concurrent_requests)
        time.sleep(owner.latency)
        with owner.lock:
            owner.concurrent_requests -= 1
        owner.handle_request(self)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *arguments):
        pass

    def read_body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def send_headers(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, status, body=b"", headers=None):
        self.send_headers(status, {**(headers or {}), "Content-Length": len(body)})
        if self.command != "HEAD":
            self.wfile.write(body)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        os.close(self.connection.detach())
        self.close_connection = True


class Server:
    """`max_concurrent_requests` counts requests during the simulated latency, when the client is certainly waiting."""

    def __init__(self, latency=0):
        self.latency, self.requests, self.lock = latency, [], threading.Lock()
        self.concurrent_requests = self.max_concurrent_requests = 0
        self.stopping = threading.Event()

    def __enter__(self):
        listener = type("Listener", (ThreadingHTTPServer,), {"request_queue_size": 256, "owner": self})
        self._listener = listener(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self._listener.server_port}"
        threading.Thread(target=self._listener.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.stopping.set()
        self._listener.shutdown()
        self._listener.server_close()


class FileServer(Server):
    """`unsupported` may name "HEAD", "Range", "Content-Length", "chunking", "ETag" and "Last-Modified"."""

    def __init__(self, directory, latency=0, bytes_per_second=None, unsupported=(), gzipped=False):
        super().__init__(latency)
        self.directory, self.bytes_per_second, self.unsupported, self.gzipped = (
            Path(directory),
            bytes_per_second,
            unsupported,
            gzipped,
        )
        self.bytes_sent = 0
        self.faults = {}

    def fail(self, name, *faults):
        """Handle the next requests for a file with these functions of (server, handler). None responds normally."""
        self.faults[name] = list(faults)

    def handle_request(self, handler):
        with self.lock:
            pending_faults = self.faults.get(handler.name)
            fault = pending_faults.pop(0) if pending_faults else None
        (fault or FileServer.send_file)(self, handler)

    def send_file(self, handler, name=None, fraction=1.0, transform=None):
        """With a `fraction` below 1, only that fraction of the declared body is sent."""
        path = self.directory / (name or handler.name)
        if handler.command in self.unsupported or not path.is_file():
            return handler.reply(405 if path.is_file() else 404, b"<html>No.</html>")
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            headers = {
                "ETag": f'"{status.st_mtime_ns:x}-{status.st_size:x}"',
                "Last-Modified": formatdate(status.st_mtime, usegmt=True),
            }
            source, start, end = file, 0, status.st_size
            requested_range = re.fullmatch(r"bytes=(\d+)-(\d*)", handler.headers.get("Range", ""))
            if self.gzipped:
                source, headers["Content-Encoding"] = io.BytesIO(gzip.compress(file.read(), 1)), "gzip"
                end = len(source.getvalue())
            elif requested_range and "Range" not in self.unsupported:
                start, end = int(requested_range[1]), min(end, int(requested_range[2] or end) + 1)
                if start >= end:
                    return handler.reply(416, b"<Error>InvalidRange</Error>")  # as S3 does: no Content-Range or ETag
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{status.st_size}"
            headers["Content-Length"] = end - start
            chunked = "Content-Length" in self.unsupported and "chunking" not in self.unsupported
            if "Content-Length" in self.unsupported:
                headers |= {"Transfer-Encoding": "chunked"} if chunked else {"Connection": "close"}
            sent_headers = {name: value for name, value in headers.items() if name not in self.unsupported}
            handler.send_headers(206 if "Content-Range" in headers else 200, sent_headers)
            if handler.command != "HEAD":
                source.seek(start)
                self._send_body(
                    handler, source, int((end - start) * fraction), chunked, transform or (lambda block: block)
                )
                if chunked and fraction == 1:
                    handler.wfile.write(b"0\r\n\r\n")
        return None

    def _send_body(self, handler, source, size, chunked, transform):
        start_time, sent = time.monotonic(), 0
        block_size = min(BLOCK_BYTES, int(self.bytes_per_second or 20 * BLOCK_BYTES) // 20)
        while block := transform(source.read(min(block_size, size - sent))):
            sent += len(block)
            if self.bytes_per_second:
                time.sleep(max(0, start_time + sent / self.bytes_per_second - time.monotonic()))
            with self.lock:
                self.bytes_sent += len(block)
            handler.wfile.write(b"%x\r\n%s\r\n" % (len(block), block) if chunked else block)


def respond_with_status(code, body=b"<html>No.</html>", **headers):
    response_headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda server, handler: handler.reply(code, body, response_headers)


def reset(server, handler):
    handler.reset()


def send_short_body(server, handler):
    server.send_file(handler, fraction=0.5)
    handler.close_connection = True


def reset_in_body(server, handler):
    server.send_file(handler, fraction=0.5)
    handler.reset()


def stall(server, handler):
    send_short_body(server, handler)
    server.stopping.wait()


def send_flipped_bits(server, handler):
    server.send_file(handler, transform=bytes.swapcase)
