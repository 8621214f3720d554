"""Downloads from a loopback server with injected faults. The first request for a file is the listing's."""

import gzip
import hashlib
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from itertools import pairwise
from urllib.parse import quote

import pytest
from msgspec.structs import replace

from tests.support import http_server as faults
from tests.support.datasets import write_shard
from tests.support.http_server import FileServer, respond_with_status
from tests.support.servers import find_free_port
from zephon_prep.errors import ShardError, SourceChangedError, UsageError
from zephon_prep.storage import Storage, download, retry

CONTENT = random.Random(0).randbytes(300_000)
VALIDATORS = ("ETag", "Last-Modified")


@pytest.fixture(autouse=True)
def shard(data):
    os.utime(write_shard(data / "a.jsonl", CONTENT), (1e9, 1e9))
    return data / "a.jsonl"


@pytest.fixture
def server(data):
    with FileServer(data) as server:
        yield server


def read_url(url, sha256=None, **storage_arguments):
    storage = Storage(**storage_arguments)
    entry = replace(storage.stat(url), sha256=sha256)
    with ThreadPoolExecutor(1) as pool, storage.open(entry, pool) as file:
        content = file.read()
        file.confirm_unchanged()
        return content


@pytest.mark.parametrize("unsupported", [(), ("Range",), VALIDATORS, ("Range", "Content-Length")], ids=str)
@pytest.mark.parametrize(
    "fault",
    [*map(respond_with_status, (500, 502, 503, 429)), faults.reset, faults.reset_in_body, faults.send_short_body],
)
def test_faults_are_retried_and_logged(data, fault, unsupported, caplog):
    with FileServer(data, unsupported=unsupported) as server:
        server.fail("a.jsonl", respond_with_status(503), None, fault, fault)
        assert read_url(f"{server.url}/a.jsonl") == CONTENT
    assert len(caplog.messages) == 3
    assert all(f"{server.url}/a.jsonl" in message and "retry" in message for message in caplog.messages)


def test_a_stall_is_retried(server):
    server.fail("a.jsonl", None, faults.stall)
    assert read_url(f"{server.url}/a.jsonl", timeout=0.3) == CONTENT


def test_timeout_applies_to_inactivity_only(data):
    with FileServer(data, bytes_per_second=100_000) as server:
        assert read_url(f"{server.url}/a.jsonl", timeout=1.5, retries=0) == CONTENT


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(server, as_date):
    server.fail(
        "a.jsonl",
        respond_with_status(429, Retry_After=formatdate(time.time() + 100, usegmt=True) if as_date else "100"),
    )
    delays = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retry, "time", type("Clock", (), {"sleep": delays.append, "time": time.time}))
        assert read_url(f"{server.url}/a.jsonl") == CONTENT
    assert 60 < delays[0] < 101


def test_delays_double_with_jitter_until_retries_are_exhausted(server, monkeypatch):
    delays = []
    monkeypatch.setattr(retry, "time", type("Clock", (), {"sleep": delays.append, "time": time.time}))
    server.fail("a.jsonl", *[respond_with_status(503)] * 20)
    with pytest.raises(ShardError, match=r"a\.jsonl: HTTP 503.*7 attempts"):
        read_url(f"{server.url}/a.jsonl", retries=6)
    ratios = [delay / (retry.INITIAL_DELAY_SECONDS * 2**index) for index, delay in enumerate(delays)]
    assert len(server.requests) == 7
    assert all(0.5 <= ratio <= 1 for ratio in ratios)
    assert all(first != second for first, second in pairwise(ratios))


def test_checksum_mismatch_is_retried_and_reported(server):
    url, sha256 = f"{server.url}/a.jsonl", hashlib.sha256(CONTENT).hexdigest()
    server.fail("a.jsonl", None, faults.send_flipped_bits, faults.send_flipped_bits)
    assert read_url(url, sha256) == CONTENT
    with pytest.raises(ShardError, match=f"its sha256 is {sha256}, but 0+ was expected"):
        read_url(url, "0" * 64, retries=1)


@pytest.mark.parametrize(
    ("unsupported", "expected_range"),
    [((), "bytes=150000-299999"), (("ETag",), "bytes=150000-299999"), (VALIDATORS, None), (("Range",), None)],
)
def test_download_resumes_only_with_ranges_and_validator(data, unsupported, expected_range):
    with FileServer(data, unsupported=unsupported) as server:
        server.fail("a.jsonl", None, faults.send_short_body)
        assert read_url(f"{server.url}/a.jsonl") == CONTENT
    assert server.requests[2].range == expected_range


def test_truncation_is_detected_without_length_or_chunking(data):
    with FileServer(data, unsupported=("Content-Length", "chunking", "Range")) as server:
        server.fail("a.jsonl", None, None, faults.send_short_body)
        assert read_url(f"{server.url}/a.jsonl") == CONTENT
        server.fail("a.jsonl", None, faults.send_short_body)
        with pytest.raises(SourceChangedError):
            read_url(f"{server.url}/a.jsonl")


@pytest.mark.parametrize("content", [CONTENT, b""], ids=["full", "empty"])
@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize(
    "unsupported",
    [
        ("HEAD",),
        ("Range",),
        ("Content-Length",),
        ("ETag",),
        VALIDATORS,
        ("HEAD", "Range", "Content-Length", *VALIDATORS),
        ("HEAD", "Range", "Content-Length", "chunking", *VALIDATORS),
    ],
    ids="-".join,
)
def test_servers_without_optional_features(data, shard, unsupported, gzipped, content):
    os.utime(write_shard(shard, content), (1e9, 1e9))
    with FileServer(data, unsupported=unsupported, gzipped=gzipped) as server:
        assert read_url(f"{server.url}/a.jsonl", retries=0) == content


def test_gz_file_is_not_decoded_by_content_encoding(data):
    compressed = write_shard(data / "b.jsonl.gz", gzip.compress(CONTENT)).read_bytes()
    with FileServer(data, gzipped=True) as server:
        assert read_url(f"{server.url}/b.jsonl.gz") == compressed
        server.fail("b.jsonl.gz", *[respond_with_status(200, compressed, Content_Encoding="gzip", ETag='"1"')] * 3)
        assert read_url(f"{server.url}/b.jsonl.gz") == compressed


@pytest.mark.parametrize("name", ["what?.jsonl", "a[1].jsonl", "50% #1 é.jsonl"])
def test_names_with_special_characters(data, server, name):
    write_shard(data / name, CONTENT)
    assert read_url(f"{server.url}/{quote(name, safe='[]')}") == CONTENT


def test_a_redirect_is_followed_once_and_again_when_it_expires(data, server, monkeypatch):
    monkeypatch.setattr(download, "SEGMENT_BYTES", 50_000)
    with FileServer(data) as cdn:
        cdn_url = cdn.url.replace("127.0.0.1", "localhost")
        server.fail("moved", *[respond_with_status(302, Location=f"{cdn_url}/a.jsonl?Signature=1")] * 9)
        cdn.fail("a.jsonl", None, None, None, respond_with_status(403))
        assert read_url(f"{server.url}/moved", options={"headers": {"Authorization": "Bearer s3cr3t"}}) == CONTENT
    assert [request.headers["Authorization"] for request in server.requests] == ["Bearer s3cr3t"] * 2
    assert not any("Authorization" in request.headers for request in cdn.requests)


def test_custom_headers_are_sent_only_to_source_origin(data, server, monkeypatch):
    monkeypatch.setattr(download, "SEGMENT_BYTES", 100_000)
    headers = {"X-Api-Key": "s3cr3t", "Authorization": "s3cr3t", "Cookie": "s3cr3t"}
    with FileServer(data) as cdn:  # differs only in its port
        server.fail("first", respond_with_status(302, Location="/second"))
        server.fail("second", respond_with_status(307, Location=f"{cdn.url}/third"))
        cdn.fail("third", respond_with_status(301, Location="/a.jsonl"))
        assert read_url(f"{server.url}/first", options={"headers": headers}) == CONTENT
    assert [headers.items() <= request.headers.items() for request in server.requests] == [True, True]
    assert len(cdn.requests) > 3
    assert "s3cr3t" not in str(cdn.requests)


def test_401_after_redirect_reports_omitted_headers(data, server):
    with FileServer(data) as cdn:
        server.fail("a.jsonl", respond_with_status(302, Location=f"{cdn.url}/a.jsonl"))
        cdn.fail("a.jsonl", respond_with_status(401))
        with pytest.raises(ShardError, match=f"HTTP 401.*not sent to {cdn.url}"):
            read_url(f"{server.url}/a.jsonl", options={"headers": {"X-Api-Key": "s3cr3t"}})


def test_a_redirect_loop_fails(server):
    server.fail("a.jsonl", *[respond_with_status(302, Location="/a.jsonl")] * 99)
    with pytest.raises(ShardError, match="30 redirects"):
        read_url(f"{server.url}/a.jsonl")


@pytest.mark.parametrize(
    ("user", "headers", "expected"),
    [("", {"authorization": "Bearer s3cr3t"}, "Bearer s3cr3t"), ("c:d@", {}, "Basic Yzpk"), ("", {}, "Basic YTpi")],
)
def test_netrc_has_lowest_precedence(server, tmp_path, monkeypatch, user, headers, expected):
    monkeypatch.setenv("NETRC", str(write_shard(tmp_path / "netrc", b"machine 127.0.0.1 login a password b")))
    server.fail("moved", respond_with_status(302, Location=f"{server.url}/a.jsonl"))
    assert read_url(server.url.replace("//", f"//{user}") + "/moved", options={"headers": headers}) == CONTENT
    actual = {value for request in server.requests for name, value in request.headers.items() if "uthoriz" in name}
    assert actual == {expected}


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("code", [401, 403, 404])
def test_client_errors_are_not_retried(server, code, listed):
    server.fail("a.jsonl", *[None] * listed, respond_with_status(code))
    with pytest.raises(ShardError, match=f"^{server.url}/a.jsonl: HTTP {code}"):
        read_url(f"{server.url}/a.jsonl?token=s3cr3t")
    assert len(server.requests) == 1 + listed


def test_html_is_rejected_but_data_with_html_content_type_is_not(server):
    server.fail("a.jsonl", respond_with_status(200, b"\n<!DOCTYPE html>Sign in", Content_Type="text/html"))
    with pytest.raises(ShardError, match=r"a\.jsonl: HTTP 200, but an HTML page"):
        read_url(f"{server.url}/a.jsonl", "0" * 64)
    assert len(server.requests) == 1
    server.fail("a.jsonl", *[respond_with_status(200, b'{"a": 1}', Content_Type="text/html")] * 2)
    assert read_url(f"{server.url}/a.jsonl") == b'{"a": 1}'


@pytest.mark.parametrize("unsupported", [(), ("ETag",)])
def test_versions_are_not_mixed_across_requests(data, shard, unsupported):
    def replace_during_response(server, handler):
        faults.send_short_body(server, handler)
        shard.write_bytes(CONTENT[::-1])

    shard.touch()  # so that both versions may have the same Last-Modified
    with FileServer(data, unsupported=unsupported) as server:
        entry = Storage().stat(f"{server.url}/a.jsonl")
        server.fail("a.jsonl", replace_during_response)
        with ThreadPoolExecutor(1) as pool, Storage().open(entry, pool) as file, pytest.raises(SourceChangedError):
            file.read()


def test_overwrite_during_response_is_detected(server, shard):
    def overwrite_shard(block):
        with shard.open("r+b") as file:
            file.write(CONTENT[::-1])
        return block

    server.fail("a.jsonl", None, lambda server, handler: server.send_file(handler, transform=overwrite_shard))
    with pytest.raises(SourceChangedError):
        read_url(f"{server.url}/a.jsonl")


def test_unreachable_host_is_not_retried_for_each_url(caplog):
    port = find_free_port()
    results = Storage(retries=3, connections=2).stat_many([f"http://127.0.0.1:{port}/{n}.jsonl" for n in range(100)])
    assert all("refused" in str(error) for error in results)
    assert len(caplog.messages) <= 30


@pytest.mark.parametrize(
    "options", [{"header": {"A": "s3cr3t"}}, {"headers": "A: s3cr3t"}, {"headers": {"A": "s3cr3t\n"}}]
)
def test_invalid_option_fails_before_any_request(server, options):
    with pytest.raises(UsageError, match="header") as error:
        read_url(f"{server.url}/a.jsonl", options=options)
    assert "s3cr3t" not in str(error.value)
    assert not server.requests


@pytest.mark.parametrize("has_checksum", [False, True])
def test_redirector_with_two_mirrors(server, tmp_path, monkeypatch, has_checksum):
    monkeypatch.setattr(download, "SEGMENT_BYTES", 100_000)
    write_shard(tmp_path / "mirror/a.jsonl", CONTENT)  # another modification time, so another ETag
    with FileServer(tmp_path / "mirror") as mirror:
        server.fail(
            "file", *[respond_with_status(302, Location=f"{host.url}/a.jsonl") for host in (server, mirror)] * 9
        )
        entry = Storage().stat(f"{server.url}/file")
        entry = replace(entry, sha256=hashlib.sha256(CONTENT).hexdigest() if has_checksum else None)
        worker_storage = Storage(timeout=29)  # another backend, without the listing's redirect cache
        with ThreadPoolExecutor(1) as pool, worker_storage.open(entry, pool) as file:
            assert file.read() == CONTENT
            file.confirm_unchanged()
