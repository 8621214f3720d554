import gzip
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import http_server as faults
from tests.support.datasets import (
    COMMAND,
    encode_jsonl,
    make_documents,
    read_index,
    read_with_zephon,
    run_cli,
    run_json,
    snapshot_data,
    snapshot_files,
    write_shard,
)
from tests.support.gcs_server import GcsServer
from tests.support.http_server import FileServer
from tests.support.servers import kill_tree, wait_until
from zephon_prep import PrepError, build, fetch
from zephon_prep.operations.fetch.naming import assign_names
from zephon_prep.sources.shards import Shard
from zephon_prep.storage import Entry, Storage
from zephon_prep.storage.local import PARTIAL_PREFIX

ROWS = make_documents(400)


@pytest.fixture
def server(data):
    for number in range(4):
        write_shard(data / f"{number}.parquet", ROWS[100 * number : 100 * (number + 1)])
    with FileServer(data) as server:
        server.shards = f"{server.url}/{{0..3}}.parquet"
        yield server


def read_shards(directory):
    files = {str(path.relative_to(directory)): content for path, (_, content) in snapshot_files(directory).items()}
    return {name: content for name, content in files.items() if not re.search(r"_prep/|index.json|\.lock", name)}


def test_shards_are_copied_unchanged_and_zephon_reads_them(server, data, out):
    server.fail("1.parquet", None, faults.send_short_body, faults.reset)
    assert "Fetched 4 shards" in run_cli("fetch", server.shards, "--out", out).stdout
    assert read_shards(out) == read_shards(data)
    assert (out / "index.json").exists()
    assert read_with_zephon(out) == ROWS
    job = json.loads((out / "_prep/job.json").read_text())
    assert job == {"operation": "fetch", "options": {"sources": [server.shards]}}


def test_on_ray(server, data, out, ray_head):
    assert run_json("fetch", server.shards, "--out", out, "--ray-address", ray_head.address)["engine"] == "ray"
    assert read_shards(out) == read_shards(data)


def test_a_rerun_fetches_only_missing_corrupt_or_changed_shards(server, data, out):
    fetch(server.shards, out)
    snapshot = snapshot_data(out)
    assert fetch(server.shards, out).sources_fetched == 0
    assert snapshot_data(out) == snapshot
    (out / "0.parquet").unlink()
    modified, content = snapshot[out / "1.parquet"]
    os.utime(write_shard(out / "1.parquet", content.replace(b"5", b"6", 1)), ns=(modified, modified))
    write_shard(data / "2.parquet", make_documents(70))
    (out / "3.parquet").touch()
    repeated = fetch(server.shards, out)
    assert (repeated.sources_fetched, repeated.sources_reused) == (3, 1)
    assert read_shards(out) == read_shards(data)


def test_a_copied_directory_is_not_fetched_again(server, out, tmp_path):
    fetch(server.shards, out)
    assert fetch(server.shards, shutil.copytree(out, tmp_path / "copy")).sources_fetched == 0


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_into_a_bucket(server, data, bucket, scheme):
    with GcsServer() as gcs:
        out, options = (f"{bucket}/raw", {}) if scheme == "s3" else (f"{gcs.new_bucket()}/raw", gcs.options)
        storage = Storage(options)
        assert fetch(server.shards, out, out_options=options, workers=1).indexes
        storage.put(f"{out}/1.parquet", bytes((data / "1.parquet").stat().st_size))
        assert fetch(server.shards, out, out_options=options, workers=1).sources_fetched == 1
        assert {name: storage.read(f"{out}/{name}") for name in read_shards(data)} == read_shards(data)


def test_limit_and_dry_run(server, out):
    assert len(fetch(server.shards, out, dry_run=True).plan) == 4
    assert not out.exists()
    fetch(server.shards, out, limit=2)
    assert sorted(read_shards(out)) == ["0.parquet", "1.parquet"]
    assert fetch(server.shards, out, limit=1).sources_reused == 1
    assert build(server.shards, out.with_name("built"), limit=3).rows == 300


def test_sources_of_one_name_are_all_kept(server, data, out):
    contents = [encode_jsonl(make_documents(2, start)) for start in range(3)] + [
        gzip.compress(encode_jsonl(make_documents(2)))
    ]
    write_shard(data / "train/a.jsonl", contents[0])
    write_shard(data / "test/a.jsonl", contents[1])

    def respond_by_id(server, exchange):
        exchange.reply(200, contents[int(exchange.path[-1])], {"ETag": '"1"'})

    server.fail("get", *[respond_by_id] * 20)
    sources = [f"{server.url}/{name}" for name in ("train/a.jsonl", "test/a.jsonl", "get?id=2", "get?id=3")]
    fetch(sources[0], out)
    assert fetch(sources[::-1], out).sources_fetched == 3
    actual = read_shards(out)
    assert sorted(actual.values()) == sorted(contents)
    assert actual["a.jsonl"] == contents[0]
    assert sorted(name.partition(".")[2] for name in actual) == ["jsonl", "jsonl", "jsonl", "jsonl.gz"]


def test_names_are_distinct_visible_and_inside_the_directory():
    source_names = [
        "../../up.jsonl",
        "/root.jsonl",
        "_prep/job.json",
        "_index.json",
        "..",
        "a.jsonl",
        "A.jsonl",
        ".a.jsonl",
    ]
    source_names += [
        "a.jsonl/part.jsonl",
        "a\\..\\b.jsonl",
        "new\nline.jsonl",
        "é" * 300 + ".jsonl",
        "e" + "é" * 300 + ".jsonl",
    ]
    shards = [Shard(Entry(f"s3://bucket/{index}", 1), name) for index, name in enumerate(source_names)]
    names = assign_names(shards, {})
    assert len({name.casefold() for name in names.values()} - {"index.json", "a.jsonl"}) == len(source_names)
    for segment in (segment for name in names.values() for segment in name.split("/")):
        assert segment[0] not in "._" and segment.isprintable() and len(segment.encode()) < 240
    assert assign_names(shards[::-1], {}) == names


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"<!DOCTYPE html><html>", "HTML"),
        ("a.parquet", b"PAR1 and then nothing", "truncated"),
        ("a.parquet", b"PAR1 and no true footer PAR1", "truncated"),
        ("a.parquet", b'{"error": "quota"}', "named as parquet"),
        ("a.jsonl", b"Access denied", "neither Parquet nor JSONL"),
    ],
)
def test_an_invalid_download_is_not_stored(server, data, out, name, content, message):
    write_shard(data / name, content)
    with pytest.raises(PrepError, match=message):
        fetch([f"{server.url}/{name}", f"{server.url}/0.parquet"], out, workers=1)
    assert list(read_shards(out)) == ["0.parquet"]


def test_a_failed_update_keeps_the_old_file(server, data, out):
    fetch(server.shards, out)
    snapshot = read_shards(out)
    write_shard(data / "list.txt", b"0" * 64 + b"  0.parquet")
    with pytest.raises(PrepError, match="sha256"):
        fetch(f"@{server.url}/list.txt", out, retries=1)
    assert read_shards(out) == snapshot


def test_foreign_files_and_built_datasets_are_not_modified(server, data, out, tmp_path):
    write_shard(out / "2.parquet", b"mine")
    build(data, tmp_path / "built")
    write_shard(tmp_path / "litdata/index.json", b'{"chunks": [], "config": {}}')
    for directory in (out, tmp_path / "built", tmp_path / "litdata", data):
        snapshot = snapshot_files(directory)
        with pytest.raises(PrepError, match="left untouched"):
            fetch(server.shards, directory)
        assert snapshot_files(directory) == snapshot


def test_a_kill_leaves_only_complete_shards_and_the_rerun_deletes_partial_files(server, data, out):
    server.fail("2.parquet", None, faults.stall)
    process = subprocess.Popen([*COMMAND, "fetch", server.shards, "--out", out, "--workers=2", "--timeout=5m"])
    manifest = out / "_prep/fetched.json"
    try:
        wait_until(lambda: manifest.exists() and manifest.read_text().count("crc32") == 3, "three shards")
        wait_until(lambda: list(out.glob(PARTIAL_PREFIX + "*")) and not server.faults["2.parquet"], "the stall")
    finally:
        kill_tree(process)
    assert not (out / "2.parquet").exists()
    assert fetch(server.shards, out).sources_fetched == 1
    assert read_shards(out) == read_shards(data)


def test_concurrent_fetches(server, data, out):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: fetch(server.shards, out, workers=1), range(2)))
    assert read_shards(out) == read_shards(data)
    assert fetch(server.shards, out).sources_fetched == 0


def test_a_removed_source_needs_allow_removed_and_its_file_is_kept(server, data, out):
    fetch(data, out)
    (data / "3.parquet").unlink()
    with pytest.raises(PrepError, match=r"(?s)--allow-removed.*3\.parquet"):
        fetch(data, out)
    assert "3.parquet" in fetch(data, out, allow_removed=True).warnings[0]
    assert not fetch(data, out).warnings
    assert (out / "3.parquet").exists()


def test_reindex_repeats_the_fetch(server, data, out):
    fetch(data, out)
    write_shard(data / "4.parquet", make_documents(5))
    assert run_json("reindex", out)["sources_fetched"] == 1
    assert len(read_index(out)["shards"]) == 5


def test_min_age(server, data, out):
    os.utime(data / "0.parquet", (1e9, 1e9))
    first = fetch(server.shards, out, min_age="1h")
    assert (list(read_shards(out)), len(first.deferred)) == (["0.parquet"], 3)


@pytest.mark.parametrize("kind", ["local", "unidentified", "refresh"])
def test_a_rewrite_of_equal_size_and_mtime_replaces_only_that_file(data, out, kind):
    for name in "ab":
        os.utime(write_shard(data / f"{name}.jsonl", b'{"a":1234}\n'), (1e9, 1e9))
    with FileServer(data, unsupported=("ETag", "Last-Modified") if kind == "unidentified" else ()) as server:
        source = data if kind == "local" else f"{server.url}/{{a,b}}.jsonl"
        fetch(source, out, workers=1)
        snapshot = snapshot_files(out)
        os.utime(write_shard(data / "a.jsonl", b"{}\n{}\n{}  \n"), (1e9, 1e9))
        os.utime(data / "b.jsonl", (1e9, 1e9))
        assert fetch(source, out, workers=1, refresh=kind == "refresh").sources_fetched == 1
    assert read_shards(out) == read_shards(data)
    assert snapshot_files(out)[out / "b.jsonl"] == snapshot[out / "b.jsonl"]
    assert [shard["num_rows"] for shard in read_index(out)["shards"]] == [3, 1]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_source_that_lost_most_rows_does_not_replace_its_copy(data, out, name):
    content = write_shard(data / name, ROWS[:11]).read_bytes()
    fetch(data, out, workers=1)
    write_shard(data / name, ROWS[:5])
    with pytest.raises(PrepError, match=r"has 5 rows.*has 11.*--allow-removed"):
        fetch(data, out, workers=1)
    assert (out / name).read_bytes() == content
    fetch(data, out, workers=1, allow_removed=True)
    assert read_index(out)["shards"][0]["num_rows"] == 5


@pytest.mark.parametrize("max_indexes", [0, 32])
def test_an_existing_index_is_updated_or_the_fetch_fails(data, out, monkeypatch, max_indexes):
    write_shard(data / "a.jsonl", ROWS)
    fetch(data, out, workers=1)
    monkeypatch.setattr(sys.modules["zephon_prep.operations.fetch.command"], "MAX_INDEXES", max_indexes, raising=False)
    write_shard(data / "b.parquet", ROWS)
    with pytest.raises(PrepError, match=r"(?s)index.json is out of date.*both Parquet and JSONL"):
        fetch(data, out, workers=1)


def test_gaps_fail_after_the_rest_is_fetched(data, out):
    write_shard(data / "a-0-of-2.jsonl", ROWS)
    with pytest.raises(PrepError, match="a-1-of-2"):
        fetch(data, out)
    allowed = fetch(data, out, allow_missing=True)
    assert (allowed.sources_reused, len(allowed.indexes)) == (1, 1)


def test_each_directory_is_indexed_and_mixed_formats_give_a_warning(server, data, out):
    write_shard(data / "deep/a.jsonl", ROWS)
    write_shard(data / "b.jsonl", ROWS)
    result = fetch(data, out)
    assert read_shards(out) == read_shards(data)
    assert result.indexes == [f"{out}/deep/index.json"]
    assert f"{out}/index.json" in result.warnings[-1]


@pytest.mark.parametrize("name", ["a.jsonl", "renamed.jsonl", "deep/a.jsonl"])
def test_a_moved_source_leaves_one_copy(data, out, tmp_path, name):
    source = write_shard(data / "a.jsonl", ROWS)
    fetch(data, out, workers=1)
    write_shard(tmp_path / "moved" / name, source.read_bytes())
    source.unlink()
    result = fetch(tmp_path / "moved", out, workers=1)
    assert read_shards(out) == read_shards(tmp_path / "moved")
    assert result.indexes == list(map(str, out.rglob("index.json")))
    assert read_with_zephon((out / name).parent) == ROWS
    assert list(json.loads((out / "_prep/fetched.json").read_text())) == [str(tmp_path / "moved" / name)]


def test_a_source_that_moved_and_changed_needs_allow_removed(data, out):
    old, new = write_shard(data / "old/a.jsonl", ROWS[:3]), write_shard(data / "new/a.jsonl", ROWS[:4])
    fetch(old, out, workers=1)
    with pytest.raises(PrepError, match=r"differs from.*old/a.jsonl.*--allow-removed"):
        fetch(new, out, workers=1)
    assert read_shards(out) == read_shards(old.parent)
    fetch(new, out, workers=1, allow_removed=True)
    assert read_shards(out) == read_shards(new.parent)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a.jsonl", ["a.jsonl.gz"], "compression suffix"),
        ("a-0-of-1.jsonl", ["a-0-of-2.jsonl", "a-1-of-2.jsonl"], "write"),
    ],
)
def test_a_recompressed_or_resharded_source_does_not_join_its_old_copy(data, out, old, new, message):
    write_shard(data / old, ROWS[:2])
    fetch(data, out, workers=1)
    (data / old).unlink()
    for name in new:
        write_shard(data / name, (gzip.compress if name.endswith(".gz") else bytes)(encode_jsonl([{"name": name}])))
    with pytest.raises(PrepError, match=message):
        fetch(data, out, workers=1, allow_removed=True)
    assert list(read_shards(out)) == [old]
    (out / old).unlink()
    fetch(data, out, workers=1, allow_removed=True)
    assert read_shards(out) == read_shards(data)


def test_sets_from_two_directories_stay_distinct(data, out):
    for name in ("en/t-0-of-1.jsonl", "de/t-0-of-2.jsonl", "de/t-1-of-2.jsonl", "en/a.jsonl"):
        write_shard(data / name, [{"name": name}])
    write_shard(data / "de/a.jsonl.gz", gzip.compress(b'{"name": "a"}'))
    assert fetch([data / "en", data / "de"], out, workers=1).indexes
    assert build(out, out.with_name("built"), workers=1).rows == 5
    assert fetch(data / "de", out, workers=1).sources_fetched == 0
    (data / "de/a.jsonl.gz").rename(data / "de/a.jsonl")
    with pytest.raises(PrepError, match="compression suffix"):
        fetch(data / "de", out, workers=1, allow_removed=True)


@pytest.mark.parametrize("last_row_length", [40, 3 << 20])
@pytest.mark.parametrize(("name", "compress"), [("a.jsonl", bytes), ("a.jsonl.gz", gzip.compress)])
def test_a_truncated_source_does_not_replace_a_complete_copy(data, out, name, compress, last_row_length):
    content = write_shard(data / name, compress(encode_jsonl([*ROWS, {"text": "x" * last_row_length}]))).read_bytes()
    fetch(data, out)
    write_shard(data / name, content[:-30])
    with pytest.raises(PrepError, match="truncated"):
        fetch(data, out)
    assert (out / name).read_bytes() == content
