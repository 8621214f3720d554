"""In-memory S3 and GCS servers with one bucket, for documented behavior that MinIO and the GCS emulator lack."""

import gzip
import hashlib
import json
import re
import time
import uuid
from itertools import count
from urllib.parse import parse_qsl, urlsplit

from tests.support.http_server import Server

MODIFIED = "2020-01-01T00:00:00.000Z"


class ObjectStore(Server):
    """`intercept(handler)` may respond to a request itself, and then returns True."""

    page_size = 3

    def __init__(self):
        super().__init__()
        self.objects, self.uploads = {}, {}
        self.intercept = lambda handler: False
        self.throttle_interval = None  # every nth request gets 503
        self.allowed_prefix = ""
        self.request_count = 0

    def handle_request(self, handler):
        handler.query = dict(parse_qsl(urlsplit(handler.path).query, keep_blank_values=True))
        if self.intercept(handler):
            return
        body = handler.read_body()
        with self.lock:
            self.request_count += 1
            is_throttled = self.throttle_interval and self.request_count % self.throttle_interval == 0
            response = self.make_error(503, "SlowDown") if is_throttled else self.make_response(handler, body)
        handler.reply(*response)

    def list_page(self, prefix, delimiter, token, limit):
        """Return the page's keys, its common prefixes and the next page's token."""
        names = set()
        for key in self.objects:
            if key.startswith(prefix):
                child, slash, _ = key.removeprefix(prefix).partition("/")
                names.add(prefix + child + slash if delimiter else key)
        remaining = sorted(name for name in names if name > token)
        page = remaining[: min(self.page_size, int(limit))]
        prefixes = [name for name in page if delimiter and name.endswith("/") and name != prefix]
        return [name for name in page if name not in prefixes], prefixes, page[-1] if page != remaining else None


def make_range_response(data, handler, headers):
    if match := re.fullmatch(r"bytes=(\d+)-(\d+)", handler.headers.get("Range", "")):
        part = data[int(match[1]) : int(match[2]) + 1]
        return 206, part, {**headers, "Content-Range": f"bytes {match[1]}-{int(match[1]) + len(part) - 1}/{len(data)}"}
    return 200, data, headers


class FakeS3Server(ObjectStore):
    """`conditional_writes` is "standard", "501", "ignored", "unquoted" (Ceph RGW) or "quoted" (Cloudflare R2)."""

    bucket_url = "s3://bucket"
    conditional_writes = "standard"

    @property
    def options(self):
        return {"endpoint_url": self.url, "key": "test-key", "secret": "test-secret"}

    def make_error(self, status, code):
        return status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()

    def make_response(self, handler, body):
        key, query = handler.name.partition("/")[2], handler.query
        if not query.get("prefix", key).startswith(self.allowed_prefix):
            return self.make_error(403, "AccessDenied")
        if "list-type" in query:
            return self._list(query)
        if "uploads" in query:
            self.uploads[upload_id := uuid.uuid4().hex] = {}
            return 200, f"<Result><UploadId>{upload_id}</UploadId></Result>".encode()
        if "partNumber" in query:
            self.uploads[query["uploadId"]][int(query["partNumber"])] = body
            return 200, b"", {"ETag": _make_etag(body)}
        if "uploadId" in query:
            parts = self.uploads.pop(query["uploadId"])
            if handler.command == "POST":
                self.objects[key] = b"".join(part for _, part in sorted(parts.items()))
            return 200, b"<Result></Result>"
        if handler.command == "PUT":
            if error := self._check_condition(key, handler.headers):
                return error
            self.objects[key] = body
            return 200, b"", {"ETag": _make_etag(body)}
        if handler.command == "DELETE":
            self.objects.pop(key, None)
            return (204,)
        if key not in self.objects:  # without permission to list the whole bucket, S3 hides that a key is absent
            return self.make_error(403, "AccessDenied") if self.allowed_prefix else self.make_error(404, "NoSuchKey")
        return make_range_response(self.objects[key], handler, {"ETag": _make_etag(self.objects[key])})

    def _check_condition(self, key, headers):
        if_match, mode = headers.get("If-Match"), self.conditional_writes
        if mode == "ignored" or not (if_match or "If-None-Match" in headers):
            return None
        if mode == "501":
            return self.make_error(501, "NotImplemented")
        if if_match and mode == "quoted" and not if_match.startswith('"'):
            return self.make_error(400, "InvalidArgument")
        if if_match:
            actual = if_match if mode == "unquoted" else if_match.strip('"')
            is_satisfied = key in self.objects and actual == _make_etag(self.objects[key]).strip('"')
        else:
            is_satisfied = key not in self.objects
        return None if is_satisfied else self.make_error(412, "PreconditionFailed")

    def _list(self, query):
        keys, prefixes, token = self.list_page(
            query.get("prefix", ""), query.get("delimiter"), query.get("continuation-token", ""), query["max-keys"]
        )
        elements = [
            f"<Contents><Key>{key}</Key><Size>{len(self.objects[key])}</Size>"
            f"<ETag>{_make_etag(self.objects[key])}</ETag><LastModified>{MODIFIED}</LastModified></Contents>"
            for key in keys
        ]
        elements += [f"<CommonPrefixes><Prefix>{prefix}</Prefix></CommonPrefixes>" for prefix in prefixes]
        elements += [f"<NextContinuationToken>{token}</NextContinuationToken>"] if token else []
        return 200, f"<ListBucketResult>{''.join(elements)}</ListBucketResult>".encode()


def _make_etag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


class FakeGcsServer(ObjectStore):
    """With `is_public`, a download without a generation is cached unless the object has Cache-Control: no-store."""

    bucket_url = "gs://bucket"
    is_public = False

    def __init__(self):
        super().__init__()
        self.metadata, self._cache, self._generations = {}, {}, count(2)

    @property
    def options(self):
        return {"endpoint_url": self.url, "anon": True}

    def store(self, name, data, **metadata):
        self.objects[name] = data
        self.metadata[name] = {**metadata, "generation": str(next(self._generations))}
        return 200, json.dumps(self._describe(name)).encode()

    def make_error(self, status, message):
        return status, json.dumps({"error": {"code": status, "message": message}}).encode()

    def make_response(self, handler, body):
        if handler.name.startswith("upload/"):
            return self._upload(handler, body)
        key, query = handler.name.partition("/bucket/o")[2].removeprefix("/"), handler.query
        if not query.get("prefix", key).startswith(self.allowed_prefix):
            return self.make_error(403, "Forbidden")
        if not key:
            keys, prefixes, token = self.list_page(
                query.get("prefix", ""), query.get("delimiter"), query.get("pageToken", ""), query["maxResults"]
            )
            page = {"items": [self._describe(key) for key in keys], "prefixes": prefixes, "nextPageToken": token}
            return 200, json.dumps(page).encode()
        if key not in self.objects:
            return self.make_error(404, "No such object")
        if handler.command == "DELETE":
            del self.objects[key]
            return (204,)
        if query.get("alt") == "media":
            return self._download(handler, key)
        return 200, json.dumps(self._describe(key)).encode()

    def _describe(self, key):
        size = str(len(self.objects[key]))
        return {"name": key, "size": size, "updated": MODIFIED, "generation": "1", **self.metadata.get(key, {})}

    def _download(self, handler, key):
        data, resource, headers = self.objects[key], self._describe(key), {}
        if handler.query.get("generation", resource["generation"]) != resource["generation"]:
            return self.make_error(404, "No such object")
        if self.is_public and "generation" not in handler.query and resource.get("cacheControl") != "no-store":
            data, headers = self._cache.setdefault(key, data), {"Cache-Control": "public, max-age=3600"}
        if encoding := resource.get("contentEncoding"):
            if encoding == "gzip" and "gzip" not in handler.headers.get("Accept-Encoding", ""):
                return 200, gzip.decompress(data), headers  # decompressive transcoding ignores Range
            headers["Content-Encoding"] = encoding
        return make_range_response(data, handler, headers)

    def _upload(self, handler, body):
        if "upload_id" in handler.query:
            if handler.query["upload_id"] not in self.uploads:
                return self.make_error(410, "Gone")
            metadata, data = self.uploads[handler.query["upload_id"]]
            start, size = map(int, re.fullmatch(r"bytes (\d+)-\d+/(\d+)", handler.headers["Content-Range"]).groups())
            data += body[len(data) - start :]
            if len(data) < size:
                return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
            return self.store(data=bytes(data), **metadata)
        metadata = json.loads(re.search(rb"\{.*\}", body)[0])
        generation = self._describe(metadata["name"])["generation"] if metadata["name"] in self.objects else "0"
        if handler.query.get("ifGenerationMatch", generation) != generation:
            return self.make_error(412, "Precondition Failed")
        if handler.query["uploadType"] == "multipart":
            return self.store(data=body.split(b"\n\n", 2)[2].rpartition(b"\n--")[0], **metadata)
        self.uploads[upload_id := uuid.uuid4().hex] = (metadata, bytearray())
        return 200, b"", {"Location": f"{self.url}/{handler.name}?uploadType=resumable&upload_id={upload_id}"}


class CredentialServer(Server):
    """An EC2 instance metadata service and an OAuth token endpoint. The first `failure_count` requests get 503."""

    def __init__(self, failure_count=0, lifetime_seconds=7200):
        super().__init__()
        self.failure_count, self.lifetime_seconds = failure_count, lifetime_seconds

    def handle_request(self, handler):
        handler.read_body()
        if len(self.requests) <= self.failure_count:
            return handler.reply(503)
        token = f"token-{len(self.requests)}"
        if handler.name == "token":
            response = {"access_token": token, "expires_in": self.lifetime_seconds}
        elif handler.name.endswith("security-credentials/role"):
            expiration = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + self.lifetime_seconds))
            response = {"AccessKeyId": token, "SecretAccessKey": "secret", "Token": token, "Expiration": expiration}
        else:
            return handler.reply(200, b"role")
        return handler.reply(200, json.dumps(response).encode(), {"Content-Type": "application/json"})
