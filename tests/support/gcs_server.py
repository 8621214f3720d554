"""gcp-storage-emulator, behind a proxy that adds the generation checks that it lacks."""

import json
import re
import threading
import uuid
from http.client import HTTPConnection
from urllib.parse import parse_qs, quote, urlsplit

from tests.support.http_server import Server
from tests.support.servers import find_free_port


class GcsServer(Server):
    def __enter__(self):
        from gcp_storage_emulator.server import create_server

        self._port, self._emulator_lock = find_free_port(), threading.Lock()
        self._emulator = create_server("127.0.0.1", self._port, in_memory=True)
        self._emulator.start()
        super().__enter__()
        self.options = {"endpoint_url": self.url, "anon": "true"}
        return self

    def __exit__(self, *exception):
        super().__exit__()
        self._emulator.stop()

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        self._forward("POST", "/storage/v1/b", json.dumps({"name": name}), {"Content-Type": "application/json"})
        return f"gs://{name}"

    def handle_request(self, handler):
        body = handler.read_body()
        with self._emulator_lock:
            if error_status := self._check_generation(urlsplit(handler.path), body):
                return handler.reply(
                    error_status, json.dumps({"error": {"code": error_status, "message": "Rejected"}}).encode()
                )
            response = self._forward(handler.command, handler.path, body, dict(handler.headers))
        return handler.reply(*response)

    def _check_generation(self, target, body):
        query = {name: values[0] for name, values in parse_qs(target.query).items()}
        if "generation" in query and self._get_generation(target.path.removeprefix("/download")) != query["generation"]:
            return 404
        if "ifGenerationMatch" in query and "upload_id" not in query:  # a resumable upload is checked as it starts
            name = json.loads(re.search(rb"\{.*\}", body)[0])["name"]
            path = f"{target.path.removeprefix('/upload')}/{quote(name, safe='')}"
            return 412 if self._get_generation(path) != query["ifGenerationMatch"] else None
        return None

    def _get_generation(self, path):
        status, body, _ = self._forward("GET", path, None, {})
        return str(json.loads(body)["generation"]) if status == 200 else "0"

    def _forward(self, method, path, body, headers):
        connection = HTTPConnection("127.0.0.1", self._port)
        try:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            hop_headers = ("content-length", "date", "server", "connection")
            return (
                response.status,
                response.read(),
                {k: v for k, v in response.getheaders() if k.lower() not in hop_headers},
            )
        finally:
            connection.close()
