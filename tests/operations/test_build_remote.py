"""`build` from an HTTP server."""

import os
import random
import subprocess
import threading
from compression import zstd

import pytest

import zephon_prep
from tests.support import http_server as faults
from tests.support.datasets import (
    COMMAND,
    assert_rows,
    encode_jsonl,
    make_documents,
    read_with_zephon,
    run_cli,
    snapshot_files,
    write_shard,
)
from tests.support.http_server import FileServer, respond_with_status
from tests.support.servers import kill_tree, wait_until
from zephon_prep.errors import PrepError


def test_a_flaky_network_changes_no_row(data, out):
    rows, rng = make_documents(16_000), random.Random(1)
    names = ["a.jsonl", "b.parquet"]
    with FileServer(data) as server:
        for index, name in enumerate(names):
            write_shard(data / name, rows[8000 * index : 8000 * (index + 1)])
            responses = [
                None,
                None,
                None,
                respond_with_status(503),
                faults.reset,
                faults.send_short_body,
                faults.reset_in_body,
            ]
            server.fail(name, *rng.choices(responses, k=12))
        zephon_prep.build([f"{server.url}/{name}" for name in names], out, chunk_size="1MB", retries=20)
    assert_rows(read_with_zephon(out), rows)


def test_a_source_that_changes_is_read_again_from_the_start(data, out):
    write_shard(data / "a.jsonl", make_documents(12_000))
    new_rows = make_documents(12_000, 50_000)

    def replace_source(server, exchange):
        server.send_file(exchange)
        write_shard(data / "new", new_rows).rename(data / "a.jsonl")

    with FileServer(data) as server:
        server.fail("a.jsonl", None, None, None, replace_source)
        zephon_prep.build(f"{server.url}/a.jsonl", out, chunk_size="1MB", workers=1)
    assert_rows(read_with_zephon(out), new_rows)


def test_a_source_without_etag_or_date_is_read_on_every_run(data, out):
    write_shard(data / "a.jsonl", [{"n": 1}])
    with FileServer(data, unsupported=("ETag", "Last-Modified")) as server:
        for value, is_changed in ((1, True), (2, True), (2, False), (33, True)):
            write_shard(data / "a.jsonl", [{"n": value}])
            assert zephon_prep.build(f"{server.url}/a.jsonl", out).published == is_changed
            assert read_with_zephon(out) == [{"n": value}]


@pytest.mark.parametrize("command", ["build", "fetch"])
def test_no_secret_is_shown_or_stored(data, out, command):
    write_shard(data / "a.jsonl", encode_jsonl(make_documents(5)))
    with FileServer(data) as server:

        def run(signing, *names):
            host = server.url.replace("://", "://me:hush@")
            urls = [f"{host}/{name}?id=1&X-Amz-Signature=hush{signing}&X-Amz-Date={signing}" for name in names]
            result = run_cli(command, *urls, "--out", out, "--json", "--storage-option", "headers.X-Key=hush")
            assert "hush" not in result.stdout + result.stderr
            return result

        server.fail("a.jsonl", respond_with_status(503), None, faults.reset)
        assert "absent.jsonl?id=1: HTTP 404" in run(1, "a.jsonl", "absent.jsonl").stderr
        write_shard(data / "list.txt", b"# nothing yet")
        listed = run_cli(command, f"@{server.url.replace('://', '://me:hush@')}/list.txt?sig=hush", "--out", out).stderr
        assert "shards found in" in listed and "hush" not in listed
        assert run(2, "a.jsonl").returncode == 0
        assert '"sources_reused": 1' in run(3, "a.jsonl").stdout
    for path, (_, content) in snapshot_files(out).items():
        assert b"hush" not in bytes(path) + (zstd.decompress(content) if path.suffix == ".zst" else content)


@pytest.mark.parametrize("operation", [zephon_prep.build, zephon_prep.fetch])
def test_all_failures_are_listed_together(data, out, operation):
    for name in "abc":
        write_shard(data / f"{name}.jsonl", make_documents(5))
    write_shard(data / "page.jsonl", b"<html>Sign in</html>")
    with FileServer(data) as server, pytest.raises(PrepError) as error:
        server.fail("b.jsonl", None, respond_with_status(403))
        server.fail("c.jsonl", None, *[respond_with_status(500)] * 9)
        operation(f"{server.url}/{{a,b,c,d,page}}.jsonl", out, retries=1)
    for part in ("4 shards", "b.jsonl: HTTP 403", "c.jsonl: HTTP 500", "d.jsonl: HTTP 404", "page.jsonl is an HTML"):
        assert part in str(error.value)
    assert not (out / "index.json").exists()


@pytest.mark.parametrize("operation", [zephon_prep.build, zephon_prep.fetch])
def test_max_connections_bounds_the_whole_job(data, out, operation):
    for number in range(12):
        write_shard(data / f"{number}.jsonl", make_documents(2500))
    options = {"chunk_size": "1MB"} if operation is zephon_prep.build else {}
    with FileServer(data, latency=0.05) as server:
        operation(f"{server.url}/{{0..11}}.jsonl", out, max_connections=3, workers=4, **options)
    assert 1 < server.max_concurrent_requests <= 3


def test_unneeded_columns_are_not_downloaded(data, out):
    shard = write_shard(data / "a.parquet", make_documents(3000, length=4000))
    with FileServer(data) as server:
        zephon_prep.build(f"{server.url}/a.parquet", out, columns="id")
    assert read_with_zephon(out) == [{"id": number} for number in range(3000)]
    assert server.bytes_sent < shard.stat().st_size / 10


def test_a_kill_leaves_no_temporary_files(data, out, tmp_path):
    write_shard(data / "a.jsonl", make_documents(3000))
    scratch, stalled = tmp_path / "scratch", threading.Event()
    scratch.mkdir()
    with FileServer(data) as server:
        server.fail("a.jsonl", None, lambda *arguments: (stalled.set(), faults.stall(*arguments)))
        command = [*COMMAND, "build", f"{server.url}/a.jsonl", "--out", out]
        build = subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)})
        try:
            wait_until(stalled.is_set, "the download")
        finally:
            kill_tree(build)
    assert not list(scratch.iterdir())
