import bz2
import gzip
import json
import lzma
import os
from compression import zstd

import pytest
from zephon.build_index import build_index

from tests.support.datasets import (
    encode_jsonl,
    make_documents,
    read_index,
    read_with_zephon,
    run_cli,
    run_json,
    snapshot_files,
    write_shard,
)
from zephon_prep import PrepError, index
from zephon_prep.errors import SourceChangedError
from zephon_prep.operations.index import shard_index
from zephon_prep.storage import Storage

ROWS = make_documents(1200)


def build_zephon_index(directory, format_name):
    target = directory.parent / "zephon.json"
    build_index(format_name, directory, output_path=target, progress=False)
    return json.loads(target.read_text())


def backdate(*paths):
    for path in paths:
        os.utime(path, (1e9, 1e9))


def test_jsonl_equals_zephons_index(data):
    compressors = {"": bytes, ".gz": gzip.compress, ".zst": zstd.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
    for number, (suffix, compress) in enumerate(compressors.items()):
        write_shard(
            data / f"part-{number * 5}.jsonl{suffix}", compress(encode_jsonl(ROWS[:3]).replace(b"\n", b"\r\n\n \n"))
        )
    write_shard(data / "Z.jsonl", '{"text": "a\u2028b"}'.encode())
    write_shard(data / "empty.jsonl", b"")
    write_shard(data / "stats.json", b'{\n"rows": 1}')
    write_shard(data / "below" / "more.jsonl", ROWS[:1])
    summary = run_json("index", data)
    assert read_index(data) == build_zephon_index(data, "jsonl")
    assert read_with_zephon(data) == [{"text": "a\u2028b"}, *ROWS[:3] * 5]
    assert set(summary["skipped"]) == {str(data / "stats.json"), str(data / "below")}


@pytest.mark.parametrize("engine", ["local", "ray"])
def test_parquet_equals_zephons_index(data, engine, request):
    write_shard(data / "10.parquet", ROWS[:1100])
    write_shard(data / "2.parquet", ROWS[1100:])
    flags = ["--ray-address", request.getfixturevalue("ray_head").address] if engine == "ray" else []
    assert "1,200 rows in 2 Parquet shards" in run_cli("index", data, *flags).stdout
    assert read_index(data) == build_zephon_index(data, "parquet")
    assert read_with_zephon(data) == ROWS


def test_in_a_bucket(data, bucket, s3_server):
    client, name = s3_server.client(), bucket.removeprefix("s3://")
    for number in range(3):
        shard = write_shard(data / f"{number}.parquet", make_documents(600, number))
        client.upload_file(str(shard), name, f"raw/{shard.name}")
        assert (
            index(f"{bucket}/raw/", storage_options={"secret": s3_server.secret, "key": s3_server.key}).shards_read == 1
        )
    assert json.load(client.get_object(Bucket=name, Key="raw/index.json")["Body"]) == build_zephon_index(
        data, "parquet"
    )
    job = json.load(client.get_object(Bucket=name, Key="raw/_prep/job.json")["Body"])
    assert job == {"operation": "index", "options": {}}


def test_a_footer_comes_from_the_version_that_was_listed(bucket):
    storage, url = Storage(), f"{bucket}/a b+c.parquet"
    storage.put(url, b"first")
    listed = storage.open_ranges(storage.stat(url))
    assert listed.read(2) == b"fi"
    storage.put(url, b"other")
    with pytest.raises(SourceChangedError):
        listed.read(2)
    assert storage.open_ranges(storage.stat(url)).read() == b"other"


def test_reads_only_what_changed(data):
    for name in "abc":
        write_shard(data / f"{name}.jsonl", [{"a": 10}])
    snapshot = snapshot_files(data)
    assert len(index(data, dry_run=True).plan) == 3
    assert snapshot_files(data) == snapshot
    index(data)
    snapshot = snapshot_files(data)
    assert (index(data).shards_read, snapshot_files(data)) == (0, snapshot)
    write_shard(data / "b.jsonl", b"{}\n{}\n{} \n")  # the same size
    write_shard(data / "d.jsonl", ROWS[:1])
    assert index(data).shards_read == 2
    assert read_index(data) == build_zephon_index(data, "jsonl")


@pytest.mark.parametrize("remove_rows", [os.unlink, lambda path: path.write_bytes(b"\n")])
def test_removed_or_emptied_shards_stop_the_run(data, remove_rows):
    write_shard(data / "a.jsonl", ROWS[:2])
    removed_path = write_shard(data / "b.jsonl", ROWS[:3])
    index(data)
    snapshot = read_index(data)
    remove_rows(removed_path)
    with pytest.raises(PrepError, match=r"(?s)--allow-removed.*b\.jsonl"):
        index(data)
    assert read_index(data) == snapshot
    assert index(data, allow_removed=True).rows == 2
    (data / "a.jsonl").unlink()
    with pytest.raises(PrepError, match="no rows"):
        index(data, allow_removed=True)


def test_a_rewrite_of_equal_size_and_mtime_is_counted_again(data):
    backdate(write_shard(data / "a.jsonl", b'{"a":123}\n'))
    index(data)
    backdate(write_shard(data / "a.jsonl", b"{}\n{}\n{} \n"))
    assert index(data).rows == 3


def test_a_shard_that_lost_more_than_half_of_its_rows_stops_the_run(data):
    for row_count in (10, 5):
        write_shard(data / "a.jsonl", ROWS[:row_count])
        assert index(data).rows == row_count
    write_shard(data / "a.jsonl", ROWS[:2])
    with pytest.raises(PrepError, match=r"(?s)--allow-removed.*a\.jsonl"):
        index(data)
    assert index(data, allow_removed=True).rows == 2


@pytest.mark.parametrize("names", [("a.jsonl", "a.jsonl.gz"), ("a-0-of-1.jsonl", "a-0-of-2.jsonl")])
def test_two_copies_of_the_data_are_not_indexed(data, names):
    for name in names:
        write_shard(data / name, (gzip.compress if name.endswith(".gz") else bytes)(b"{}\n"))
    with pytest.raises(PrepError, match=f"(?s){names[0]}.*{names[1]}"):
        index(data)


def test_recent_shards_keep_their_previous_row_counts(data):
    backdate(write_shard(data / "a.jsonl", ROWS[:2]))
    index(data, min_age="1h")
    recent_paths = [write_shard(data / "a.jsonl", encode_jsonl(ROWS[:3])[:-9]), write_shard(data / "b.jsonl", ROWS[:1])]
    backdate(write_shard(data / "c.jsonl", ROWS[:5]))
    summary = index(data, min_age="1h")
    assert (summary.rows, summary.deferred) == (7, list(map(str, recent_paths)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.jsonl", encode_jsonl(ROWS)[:-20], "truncated"),
        ("b.jsonl.gz", gzip.compress(encode_jsonl(ROWS))[:-20], "truncated"),
        ("b.jsonl.zst", zstd.compress(encode_jsonl(ROWS))[:-20], "truncated"),
        ("b.jsonl", b'{}\n{"a": "\xe9"}\n', "line 2.*UTF-8"),
        ("b.jsonl", gzip.compress(b"{}\n"), "Rename"),
        ("b.parquet", b"PAR1" + bytes(100), "truncated"),
        ("b.parquet", b"<html>Sign in</html>", "HTML"),
    ],
    ids=range(7),
)
def test_a_bad_shard_is_named_and_the_others_are_not_read_again(data, name, content, message):
    write_shard(data / f"a.{name.split('.')[1]}", ROWS)
    write_shard(data / name, content)
    with pytest.raises(PrepError, match=f"{name}.*{message}"):
        index(data)
    assert not (data / "index.json").exists()
    (data / name).unlink()
    assert index(data).shards_read == 0


@pytest.mark.parametrize(
    ("other", "kind"),
    [
        (b'{"chunks": [], "config": {}}', "litData"),
        (b'{"shards": [], "version": 2}', "MDS"),
        (b'{"sha', "not an index"),
    ],
)
def test_another_kind_of_index_needs_force(data, other, kind):
    write_shard(data / "a.jsonl", ROWS[:2])
    write_shard(data / "index.json", other)
    snapshot = snapshot_files(data)
    with pytest.raises(PrepError, match=f"{kind}.*--force"):
        index(data)
    assert snapshot_files(data) == snapshot
    assert index(data, force=True).rows == 2


def test_mixed_formats_need_the_format_option_and_a_fetch_job_is_kept(data):
    write_shard(data / "a.jsonl", ROWS[:2])
    write_shard(data / "b.parquet", ROWS[:3])
    job = write_shard(data / "_prep" / "job.json", b'{"operation":"fetch","options":{}}')
    with pytest.raises(PrepError, match="--format"):
        index(data)
    assert index(data, format="parquet").rows == 3
    assert json.loads(job.read_text())["operation"] == "fetch"


def test_an_older_listing_never_replaces_a_newer_index(data, monkeypatch):
    write_shard(data / "a.jsonl", ROWS[:2])
    count = shard_index.count_shard_rows

    def count_after_concurrent_run(*arguments):
        monkeypatch.undo()
        write_shard(data / "b.jsonl", ROWS[:3])
        index(data)
        return count(*arguments)

    monkeypatch.setattr(shard_index, "count_shard_rows", count_after_concurrent_run)
    assert index(data).rows == 5
    assert read_index(data) == build_zephon_index(data, "jsonl")


def test_missing_shards_of_a_series_need_allow_missing(data):
    for number in (0, 2):
        write_shard(data / f"part-0000{number}-of-00004.jsonl", make_documents(2))
    with pytest.raises(PrepError, match=r"--allow-missing:\n.*00001-of-00004.jsonl\n.*00003-of-00004.jsonl"):
        index(data)
    assert not (data / "index.json").exists()
    assert index(data, allow_missing=True).rows == 4
    write_shard(data / "part-00001-of-00004.jsonl", make_documents(2))
    [warning] = index(data).warnings  # the previous index had gaps too
    assert "00003-of-00004" in warning
