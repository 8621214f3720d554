"""A mock of the Hugging Face Hub's dataset API. Each directory below `directory` is a commit of owner/name."""

import hashlib
import json
import re
from urllib.parse import parse_qs, quote, urlsplit

from tests.support.http_server import FileServer

PAGE_SIZE = 3


class HubServer(FileServer):
    def __init__(self, directory, branches, token=None):
        super().__init__(directory)
        self.branches, self.token = branches, token

    @property
    def api_calls(self):
        return [request for request in self.requests if request.target.startswith("/api/")]

    def handle_request(self, handler):
        handler.request_body = handler.read_body()
        if handler.name.startswith("cdn/"):
            return self.send_file(handler, handler.name.removeprefix("cdn/"))
        if self.faults.get(handler.name):
            return super().handle_request(handler)
        return self.respond(handler)

    def respond(self, handler):
        if self.token and handler.headers.get("Authorization") != f"Bearer {self.token}":
            return handler.reply(401)
        if match := re.fullmatch(r"datasets/owner/name/resolve/(.*)", handler.name):
            cdn_url = self.url.replace("127.0.0.1", "localhost")
            return handler.reply(302, headers={"Location": f"{cdn_url}/cdn/{quote(match[1])}?Signature=cdn-secret"})
        if match := re.fullmatch(r"api/datasets/owner/name(?:/revision/(.+))?", handler.name):
            commit = self.branches.get(match[1] or "main")
            return self._send_json(handler, {"id": "owner/name", "sha": commit}) if commit else handler.reply(404)
        if match := re.fullmatch(r"api/datasets/owner/name/paths-info/(\w+)", handler.name):
            root = self.directory / match[1]
            paths = [root / path for path in parse_qs(handler.request_body.decode())["paths"]]
            return self._send_json(handler, [_describe_path(path, root) for path in paths if path.exists()])
        if match := re.fullmatch(r"api/datasets/owner/name/tree/(\w+)/?(.*)", handler.name):
            return self._send_tree(handler, self.directory / match[1], match[2])
        return handler.reply(404)

    def _send_tree(self, handler, root, path):
        if not (root / path).is_dir():
            return handler.reply(404)
        target = urlsplit(handler.path)
        query = {name: values[0] for name, values in parse_qs(target.query).items()}
        paths = sorted((root / path).glob("**/*" if query["recursive"].lower() == "true" else "*"))
        start = int(query.get("cursor", 0))
        next_url = f"{self.url}{target.path}?recursive={query['recursive']}&cursor={start + PAGE_SIZE}"
        link = {"Link": f'<{next_url}>; rel="next"'} if paths[start + PAGE_SIZE :] else {}
        return self._send_json(handler, [_describe_path(path, root) for path in paths[start : start + PAGE_SIZE]], link)

    def _send_json(self, handler, value, headers=None):
        handler.reply(200, json.dumps(value).encode(), {"Content-Type": "application/json", **(headers or {})})


def _describe_path(path, root):
    name = str(path.relative_to(root))
    if path.is_dir():
        return {"type": "directory", "path": name, "oid": "0" * 40}
    sha256, size = hashlib.sha256(path.read_bytes()).hexdigest(), path.stat().st_size
    lfs = {"oid": sha256, "size": size, "pointerSize": 130}
    return {"type": "file", "path": name, "size": size, "oid": sha256[:40], "lfs": lfs}
