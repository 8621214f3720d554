"""S3, GCS and other fsspec stores, against real servers."""

import json
import random
import subprocess
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import zephon_prep
from tests.support.datasets import (
    COMMAND,
    assert_rows,
    encode_jsonl,
    make_documents,
    read_with_litdata,
    read_with_zephon,
    write_shard,
)
from tests.support.gcs_server import GcsServer
from tests.support.http_server import FileServer, Server
from tests.support.servers import S3Server, kill_tree, wait_until
from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.errors import NotFoundError, PrepError, ShardError, SourceChangedError
from zephon_prep.storage import Storage, buckets


@pytest.fixture(scope="module")
def gcs():
    with GcsServer() as server:
        yield server


@pytest.fixture(params=["s3", "gs"])
def store(request):
    """Return a new bucket's URL and its storage options."""
    if request.param == "s3":
        server = request.getfixturevalue("s3_server")
        return server.new_bucket(), {"endpoint_url": server.endpoint, "key": server.key, "secret": server.secret}
    server = request.getfixturevalue("gcs")
    return server.new_bucket(), server.options


def read_entry(storage, entry):
    with ThreadPoolExecutor(2) as pool, storage.open(entry, pool) as file:
        return file.read()


def download_directory(storage, url, directory):
    for entry in storage.list_files(url, lambda _: True):
        write_shard(directory / entry.url.removeprefix(url + "/"), storage.read(entry.url))
    return directory


class ErrorServer(Server):
    def __init__(self, code):
        super().__init__()
        self.code = code

    def handle_request(self, handler):
        handler.read_body()
        handler.reply(self.code)


def test_names_are_not_treated_as_globs(store):
    url, storage = store[0], Storage(store[1])
    names = ["a1.jsonl", "a[1].jsonl", "a?.jsonl", "b #1 é+%20.jsonl", "deep/c.jsonl"]
    for name in names:
        storage.put(f"{url}/d/{name}", name.encode())
    listed = storage.list_files(f"{url}/d", lambda _: True)
    assert {entry.url: read_entry(storage, entry).decode() for entry in listed} == {f"{url}/d/{n}": n for n in names}
    assert [storage.stat(entry.url).identity for entry in listed] == [entry.identity for entry in listed]
    assert storage.stat(f"{url}/d") is None
    storage.delete(f"{url}/d/a?.jsonl")
    assert len(storage.list_files(f"{url}/d")) == 3
    with pytest.raises(NotFoundError):
        storage.stat(f"{url}/d/a?.jsonl")


@pytest.mark.parametrize("content", [b"", b"\r", b"a\r", b"a\r\r", b"a\r\n", b"a\n", b"\r\na", b"a\n--"])
def test_leading_and_trailing_line_breaks_are_stored(store, content):
    url, storage = store[0], Storage(store[1])
    storage.put(f"{url}/put", content)
    assert storage.compare_and_swap(f"{url}/swap", content, None)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(content)
        storage.upload(f"{url}/upload", file)
    assert [storage.read(f"{url}/{name}") for name in ("put", "swap", "upload")] == [content] * 3


def test_truncated_gcs_write_is_retried(gcs, monkeypatch):
    url, storage, forward = f"{gcs.new_bucket()}/a", Storage(gcs.options), gcs._forward

    def truncate_first_request(method, path, body, headers):
        monkeypatch.setattr(gcs, "_forward", forward)
        return forward(method, path, body.replace(b"whole", b"who"), {"Content-Type": headers["Content-Type"]})

    monkeypatch.setattr(gcs, "_forward", truncate_first_request)
    storage.put(url, b"whole")
    assert storage.read(url) == b"whole"


def test_compare_and_swap_is_conditional(store):
    url, storage = f"{store[0]}/index.json", Storage(store[1])
    assert storage.compare_and_swap(url, b"1", None)
    assert not storage.compare_and_swap(url, b"2", None)
    first = storage.read_snapshot(url)
    assert storage.compare_and_swap(url, b"3", first)
    assert storage.compare_and_swap(url, b"3", first), "a retry after a lost response"
    assert not storage.compare_and_swap(url, b"4", first)
    assert storage.read(url) == b"3"


def test_replaced_object_raises_source_changed(store):
    url, storage = f"{store[0]}/a.jsonl", Storage(store[1])
    storage.put(url, b"a" * 200_000)
    with ThreadPoolExecutor(1) as pool, storage.open(storage.stat(url), pool) as file:
        assert file.read(10) == b"a" * 10
        storage.put(url, b"b" * 200_000)
        with pytest.raises(SourceChangedError):
            file.read()


def test_a_large_file_is_uploaded_in_parts(store, monkeypatch):
    monkeypatch.setattr(buckets, "PART_BYTES", 5 << 20)
    monkeypatch.setattr(buckets, "MAX_SINGLE_UPLOAD_BYTES", 5 << 20)
    url, storage, content = f"{store[0]}/big", Storage(store[1]), random.Random(0).randbytes(11 << 20)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(content)
        storage.upload(url, file)
    assert read_entry(storage, storage.stat(url)) == content


@pytest.mark.parametrize(("code", "attempts"), [(503, 3), (429, 3), (403, 1), (401, 1)])
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_client_retries_are_disabled(scheme, code, attempts, caplog):
    with ErrorServer(code) as server:
        storage = Storage({"endpoint_url": server.url, "anon": True}, retries=2)
        for request in (storage.read, lambda url: storage.put(url, b"x")):
            with pytest.raises(ShardError, match=f"{scheme}://bucket/a: HTTP {code}"):
                request(f"{scheme}://bucket/a")
    assert len([request for request in server.requests if "prefix=" not in request.target]) == 2 * attempts
    assert len(caplog.messages) == 2 * (attempts - 1)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"endpoint": "http://127.0.0.1"}, 'Did you mean "endpoint_url"'),
        ({"endpoint_url": "127.0.0.1:9000"}, "storage options"),
    ],
)
def test_invalid_option_is_not_retried(scheme, options, message, caplog):
    with ErrorServer(500) as server, pytest.raises(PrepError, match=message):
        Storage({"anon": True, "endpoint_url": server.url, **options}).read(f"{scheme}://bucket/a")
    assert not caplog.messages
    assert not server.requests


def test_invalid_credentials_are_redacted_and_not_retried(s3_server, bucket, caplog):
    if not s3_server.is_minio:
        pytest.skip("moto accepts any credentials")
    with pytest.raises(ShardError, match="HTTP 403") as error:
        Storage({"key": s3_server.key, "secret": "s3cr3t-s3cr3t"}).list_files(bucket)
    assert "s3cr3t" not in str(error.value)
    assert not caplog.messages


def test_token_in_client_error_is_redacted(gcs):
    with pytest.raises(PrepError) as error:
        Storage({"endpoint_url": gcs.url, "token": "s3cr3t\ns3cr3t"}, retries=0).read("gs://bucket/a")
    assert "s3cr3t" not in str(error.value)


def test_listing_takes_no_request_for_each_shard(gcs, out):
    url = gcs.new_bucket()
    for index in range(30):
        Storage(gcs.options).put(f"{url}/d/{index:02}.jsonl", b"{}\n")
    for source in ("d", "d/*.jsonl", "d/{00..29}.jsonl", "d/{idx:02d}.jsonl"):
        gcs.requests.clear()
        assert zephon_prep.build(f"{url}/{source}", out, storage_options=gcs.options, dry_run=True).sources == 30
        assert len(gcs.requests) < 8


def test_from_s3_to_gcs_with_options_for_each(s3_server, gcs, tmp_path):
    source, out, rows = s3_server.new_bucket(), gcs.new_bucket(), make_documents(900)
    s3 = {"endpoint_url": s3_server.endpoint, "key": s3_server.key, "secret": s3_server.secret}
    Storage(s3).put(f"{source}/a.jsonl", encode_jsonl(rows[:300]))
    Storage(s3).put(f"{source}/b.parquet", write_shard(tmp_path / "b.parquet", rows[300:]).read_bytes())
    options = {"source_options": s3, "out_options": gcs.options, "workers": 1}
    assert zephon_prep.build(source, out.replace("gs:", "gcs:"), **options).published
    assert not zephon_prep.build(source, out, **options).published
    assert_rows(read_with_zephon(download_directory(Storage(gcs.options), out, tmp_path / "copy")), rows)
    assert s3_server.secret not in repr(DatasetDirectory(out, Storage(gcs.options)).read_head())


def test_litdata_and_zephon_read_from_s3(data, bucket, tmp_path, monkeypatch):
    from zephon.io import StoreOptions

    # Both download through obstore, which rejects plain HTTP by default; litdata has no option for that.
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    monkeypatch.setattr("litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS", {"allow_http": True})
    rows = make_documents(2000)
    zephon_prep.build(write_shard(data / "a.jsonl", rows), f"{bucket}/set", chunk_size="100kB")
    assert_rows(read_with_litdata(f"{bucket}/set", cache_dir=str(tmp_path / "litdata")), rows)
    cache = StoreOptions.from_any({"cache": {"enabled": True, "root": str(tmp_path / "zephon")}})
    assert_rows(read_with_zephon(f"{bucket}/set", io_options=cache), rows)


def test_concurrent_builds_lose_no_rows(data, store, tmp_path):
    """Each build adds a shard to the source just before it starts, so each has a new version to publish."""
    url, options = store

    def add_and_build(index):
        write_shard(tmp_path / f"{index}.jsonl", make_documents(50, 50 * index)).rename(data / f"{index}.jsonl")
        return zephon_prep.build(data, url, storage_options=options, workers=1)

    with ThreadPoolExecutor(8) as pool:
        summaries = list(pool.map(add_and_build, range(8)))
    published = sorted(summary.version for summary in summaries if summary.published)
    assert published == list(range(1, len(published) + 1))
    expected = [row for index in range(8) for row in make_documents(50, 50 * index)]
    assert_rows(read_with_zephon(download_directory(Storage(options), url, tmp_path / "copy")), expected)


def test_build_succeeds_across_s3_server_restart(data, tmp_path, monkeypatch):
    with S3Server(tmp_path / "s3") as s3, FileServer(data) as sources:
        if not s3.is_minio:
            pytest.skip("moto forgets its buckets when it is killed")
        for name, value in s3.environment.items():
            monkeypatch.setenv(name, value)
        rows, out, log = make_documents(9000), s3.new_bucket(), tmp_path / "log"
        for index in range(3):
            write_shard(data / f"{index}.jsonl", rows[3000 * index : 3000 * (index + 1)])
        sources.fail("2.jsonl", None, lambda server, handler: (s3.kill(), server.send_file(handler)))
        command = ["build", f"{sources.url}/{{0..2}}.jsonl", "--out", out, "--chunk-size=200kB", "--workers=1"]
        with log.open("w") as errors:
            build = subprocess.Popen([*COMMAND, *command, "--retries=20", "--json"], stdout=-1, stderr=errors)
        try:
            wait_until(lambda: "retry 2 of" in log.read_text(), "the build to retry")
            s3.start()
            assert json.loads(build.communicate()[0]).get("rows") == 9000, log.read_text()
        finally:
            kill_tree(build)
        assert_rows(
            read_with_zephon(download_directory(Storage({"endpoint_url": s3.endpoint}), out, tmp_path / "copy")), rows
        )


def test_any_other_fsspec_url_is_a_source(tmp_path):
    rows, archive = make_documents(20), tmp_path / "shards.zip"
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("d/a.jsonl", encode_jsonl(rows[:10]))
        file.writestr("d/b.jsonl", encode_jsonl(rows[10:]))
    zephon_prep.build("zip://d", tmp_path / "directory", source_options={"fo": str(archive)})
    assert_rows(read_with_zephon(tmp_path / "directory"), rows)
    zephon_prep.build(f"zip://d/b.jsonl::file://{archive}", tmp_path / "chained")
    assert_rows(read_with_zephon(tmp_path / "chained"), rows[10:])
    with pytest.raises(PrepError, match="Protocol not known"):
        zephon_prep.build("nowhere://a.jsonl", tmp_path / "none")
