"""S3 and GCS behavior from the services' documentation, on mock servers."""

import gzip
import json
import random
import time
from compression import zstd
from concurrent.futures import ThreadPoolExecutor

import pytest

import zephon_prep
from tests.support.datasets import assert_rows, encode_jsonl, make_documents, read_with_zephon, write_shard
from tests.support.object_stores import CredentialServer, FakeGcsServer, FakeS3Server
from zephon_prep.errors import NotFoundError, PrepError, RetriesExhaustedError
from zephon_prep.sources.listing import list_shards
from zephon_prep.storage import Storage, buckets, s3

ROW = b'{"a": 1}\n'


@pytest.fixture
def s3_store():
    with FakeS3Server() as server:
        yield server


@pytest.fixture
def gcs_store():
    with FakeGcsServer() as server:
        yield server


@pytest.fixture(params=["s3_store", "gcs_store"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(buckets, "PART_BYTES", 1000)
    monkeypatch.setattr(buckets, "MAX_SINGLE_UPLOAD_BYTES", 1000)


def list_keys(store, *paths):
    listing = list_shards([f"{store.bucket_url}/{path}" for path in paths], Storage(store.options))
    assert not listing.failures
    return [shard.entry.url.removeprefix(f"{store.bucket_url}/") for shard in listing.shards]


@pytest.mark.parametrize("paths", [("en", "de"), ("{en,de,fr,x.jsonl}",), ("*",)])
def test_empty_object_does_not_hide_directory(store, paths):
    names = ["en", "de", "fr", "x.jsonl"]
    store.objects = {key: data for name in names for key, data in [(name, b""), (f"{name}/a.jsonl", ROW)]}
    expected = [f"{name}/a.jsonl" for name in names[: 2 if len(paths) == 2 else 4]]
    assert sorted(list_keys(store, *paths)) == sorted(expected)


def test_object_with_data_and_directory_of_same_name_are_rejected(store):
    store.objects = {"de": ROW, "de/a.jsonl": ROW}
    with pytest.raises(PrepError, match="both an object of 9 bytes and a directory"):
        Storage(store.options).stat(f"{store.bucket_url}/de")
    assert list_keys(store, "de/**") == ["de/a.jsonl"]


def test_policy_scoped_to_prefix(store):
    store.objects, store.allowed_prefix = {"team/a.jsonl": ROW, "other/a.jsonl": ROW}, "team/"
    assert list_keys(store, "team") == list_keys(store, "team/*.jsonl") == ["team/a.jsonl"]
    storage = Storage(store.options)
    assert storage.read_snapshot(f"{store.bucket_url}/team/index.json") is None
    with pytest.raises(NotFoundError):
        storage.stat(f"{store.bucket_url}/team/b.jsonl")
    with pytest.raises(PrepError, match="HTTP 403"):
        storage.stat(f"{store.bucket_url}/other")


def test_each_listing_page_is_retried(store):
    store.objects, store.throttle_interval = {f"d/{index}.jsonl": ROW for index in range(36)}, 10
    assert len(Storage(store.options, retries=1).list_files(f"{store.bucket_url}/d")) == 36
    assert len(store.requests) == 13


def test_each_upload_part_is_retried(store, small_parts):
    data, store.throttle_interval = random.Random(0).randbytes(23_500), 10
    Storage(store.options, retries=2).put(f"{store.bucket_url}/a", data)
    assert store.objects == {"a": data}
    assert len(store.requests) <= 28


def test_gcs_upload_restarts_after_410(gcs_store, small_parts):
    gcs_store.intercept = lambda handler: len(gcs_store.requests) == 3 and gcs_store.uploads.clear()
    data = random.Random(0).randbytes(3500)
    Storage(gcs_store.options, retries=1).put("gs://bucket/a", data)
    assert gcs_store.objects == {"a": data}
    assert len(gcs_store.requests) == 3 + 5


@pytest.mark.parametrize("size", [10, 30 << 20])
def test_upload_without_response_times_out(store, size):
    store.intercept = lambda handler: store.stopping.wait()
    store_url, start_time = f"{store.bucket_url}/a", time.monotonic()
    with pytest.raises(RetriesExhaustedError):
        Storage(store.options, retries=0, timeout=0.3).put(store_url, bytes(size))
    assert time.monotonic() - start_time < 10


def test_slow_upload_does_not_time_out(store):
    def read_slowly(handler):
        blocks, remaining = [], int(handler.headers["Content-Length"])
        while remaining:
            blocks.append(handler.rfile.read(min(remaining, 1 << 20)))
            remaining -= len(blocks[-1])
            time.sleep(0.1)
        handler.read_body = lambda: b"".join(blocks)

    store.intercept = read_slowly
    Storage(store.options, retries=0, timeout=4).put(f"{store.bucket_url}/a", bytes(60 << 20))
    assert len(store.objects["a"]) == 60 << 20


@pytest.mark.parametrize("mode", ["standard", "quoted", "unquoted"])
def test_etag_quoting(s3_store, mode):
    s3_store.conditional_writes, storage, url = mode, Storage(s3_store.options), "s3://bucket/index.json"
    storage.check_conditional_writes("s3://bucket/probe")
    assert storage.compare_and_swap(url, b"1", None)
    snapshot = storage.read_snapshot(url)
    assert storage.compare_and_swap(url, b"2", snapshot)
    assert not storage.compare_and_swap(url, b"3", snapshot)
    assert s3_store.objects == {"index.json": b"2"}


@pytest.mark.parametrize("mode", ["501", "ignored"])
def test_build_without_conditional_writes_fails_before_conversion(s3_store, data, mode, caplog):
    s3_store.conditional_writes = mode
    with pytest.raises(PrepError, match="does not support conditional writes"):
        zephon_prep.build(
            write_shard(data / "a.jsonl", ROW), "s3://bucket/out", storage_options=s3_store.options, workers=1
        )
    assert not s3_store.objects
    assert "retry" not in caplog.text


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("zstd", zstd.compress)])
def test_gcs_content_encoding_is_not_decoded(gcs_store, encoding, compress):
    stored, storage = compress(random.Random(0).randbytes(200_000)), Storage(gcs_store.options)
    gcs_store.store("a.jsonl", stored, contentEncoding=encoding)
    with ThreadPoolExecutor(1) as pool, storage.open(storage.stat("gs://bucket/a.jsonl"), pool) as file:
        assert file.read(10) + file.read() == stored
    assert all(request.range for request in gcs_store.requests if "alt=media" in request.target)


def test_gcs_gzip_encoded_shard_is_converted_unless_truncated(gcs_store, tmp_path):
    name, rows, options = "a.jsonl", make_documents(500), {"storage_options": gcs_store.options, "workers": 1}
    stored = gzip.compress(encode_jsonl(rows))
    gcs_store.store(name, stored, contentEncoding="gzip")
    gcs_store.store("list.txt", gzip.compress(name.encode()), contentEncoding="gzip")
    zephon_prep.build("@gs://bucket/list.txt", tmp_path / "complete", **options)
    assert_rows(read_with_zephon(tmp_path / "complete"), rows)
    gcs_store.store(name, stored[:-8], contentEncoding="gzip")
    with pytest.raises(PrepError, match=name):
        zephon_prep.build(f"gs://bucket/{name}", tmp_path / "truncated", **options)


def test_gcs_public_object_is_not_read_stale(gcs_store):
    gcs_store.is_public, storage, url = True, Storage(gcs_store.options), "gs://bucket/index.json"
    for data in (b"1", b"2"):
        gcs_store.store("index.json", data)
        assert storage.read(url) == storage.read_snapshot(url).data == data
    for data in (b"3", b"4\r"):
        assert storage.compare_and_swap(url, data, storage.read_snapshot(url))
        assert gcs_store.metadata["index.json"]["cacheControl"] == "no-store"


def set_google_credentials(monkeypatch, path, token_server):
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    private_key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "project_id": "default", "client_email": "test@localhost"}
    path.write_text(
        json.dumps(account | {"private_key": private_key.decode(), "token_uri": f"{token_server.url}/token"})
    )
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))


def test_gcs_project_option_keeps_authentication_and_token_is_renewed(gcs_store, tmp_path, monkeypatch):
    monkeypatch.setattr("google.auth._exponential_backoff.time", type("Clock", (), {"sleep": lambda seconds: None}))
    gcs_store.store("a", ROW)
    with CredentialServer(failure_count=4, lifetime_seconds=10) as token_server:
        set_google_credentials(monkeypatch, tmp_path / "account.json", token_server)
        storage = Storage({"endpoint_url": gcs_store.url, "project": "billing", "requester_pays": True})
        assert [storage.read("gs://bucket/a") for _ in range(2)] == [ROW, ROW]
    assert len({request.headers["authorization"] for request in gcs_store.requests}) == 2
    assert all("userProject=billing" in request.target for request in gcs_store.requests)


def test_gcs_invalid_credentials_file_is_an_error(gcs_store, tmp_path, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
    with pytest.raises(PrepError, match=r"absent\.json.*Set credentials"):
        Storage({"endpoint_url": gcs_store.url}).read("gs://bucket/a")
    assert not gcs_store.requests


def expire_access_key(s3_store, access_key):
    def reject_expired_key(handler):
        if is_expired := f"={access_key}/" in handler.headers["Authorization"]:
            handler.reply(*s3_store.make_error(400, "ExpiredToken"))
        return is_expired

    s3_store.intercept = reject_expired_key


def test_s3_role_credentials_are_retried_and_renewed(s3_store, monkeypatch):
    monkeypatch.setattr(s3, "CREDENTIAL_RETRY_DELAYS", (0, 0))
    s3_store.objects["a"], storage = ROW, Storage({"endpoint_url": s3_store.url})
    with CredentialServer(failure_count=3) as metadata_server:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata_server.url)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        assert storage.read("s3://bucket/a") == ROW
        metadata_server.failure_count = len(metadata_server.requests) + 8
        expire_access_key(s3_store, s3_store.requests[0].headers["X-Amz-Security-Token"])
        assert storage.read("s3://bucket/a") == ROW
    assert len({request.headers["X-Amz-Security-Token"] for request in s3_store.requests}) == 2


def test_s3_credentials_file_is_reloaded_after_expiry(s3_store, tmp_path, monkeypatch):
    def write_credentials(key):
        write_shard(
            tmp_path / "credentials", f"[default]\naws_access_key_id={key}\naws_secret_access_key=secret".encode()
        )

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    s3_store.objects["a"], storage = ROW, Storage({"endpoint_url": s3_store.url})
    write_credentials("first")
    assert storage.read("s3://bucket/a") == ROW
    expire_access_key(s3_store, "first")
    with pytest.raises(PrepError, match="ExpiredToken"):
        storage.read("s3://bucket/a")
    write_credentials("second")
    assert storage.read("s3://bucket/a") == ROW


def test_s3_missing_credentials_are_not_retried(s3_store, caplog):
    with pytest.raises(PrepError, match="anon=true"):
        Storage({"endpoint_url": s3_store.url}).read("s3://bucket/a")
    assert not caplog.messages
