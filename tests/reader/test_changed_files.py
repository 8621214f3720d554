"""Shards and cache files that change during a run, or between two runs."""

import gzip
import os
import shutil
import time
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import zephon_prep
from tests.reader.writers import (
    make_numbered_dataset,
    read_all_rows,
    write_litdata_tokens,
    write_tables,
    write_with_litdata,
)
from tests.support.datasets import encode_jsonl, write_shard
from zephon_prep import PrepError
from zephon_prep.reader import Dataset, DatasetInspector, Loader
from zephon_prep.reader.io import random_access
from zephon_prep.reader.order import pieces


def make_rows(edited_text="aaaa"):
    """Return rows whose encoded size, minimum and maximum do not depend on the letters of `edited_text`."""
    return [{"text": text} for text in ["0000", *["mmmm"] * 50, edited_text, *["zzzz"] * 50]]


def write_test_shard(path, rows):
    """Write `rows`. An existing file keeps its inode, size and modification time."""
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), sink := pa.BufferOutputStream(), compression="none")
        content = sink.getvalue().to_pybytes()
    else:
        content = gzip.compress(encode_jsonl(rows), 0, mtime=0) if path.suffix == ".gz" else encode_jsonl(rows)
    if not path.exists():
        return write_shard(path, content)
    before = path.stat()
    assert before.st_size == len(content)
    time.sleep(0.02)  # longer than the resolution of ctime
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    return path


def replace_chunks(directory, method):
    time.sleep(0.02)
    for path in directory.glob("*.bin"):
        if method == "rename":
            os.replace(shutil.copy(path, directory / "copy"), path)
        elif method == "touch":
            path.touch()
        else:
            before = path.stat()
            with path.open("r+b") as file:
                file.seek(before.st_size // 2)
                file.write(b"edit")
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def make_chunk(directory, layout):
    """Write a dataset of one chunk that a Loader reads in many steps."""
    if layout == "tokens":
        write_litdata_tokens(directory, np.arange(200_000, dtype="u4").reshape(10, -1), 100, chunk_size=10**6)
    elif layout == "large rows":
        write_tables(
            directory, [pa.table({"value": [bytes([index]) * 50_000 for index in range(200)]})], zstd_level=None
        )
    else:
        make_numbered_dataset(directory, [20_000])
    return Dataset.from_path("a", directory)


@pytest.mark.parametrize("method", ["rename", "touch", "edit"])
@pytest.mark.parametrize("layout", ["arrow", "tokens", "large rows"])
def test_a_replaced_local_chunk_is_verified_again(out, layout, method, small_windows):
    dataset = make_chunk(out, layout)
    expected = read_all_rows(dataset)
    batches, inspector = iter(Loader(dataset, 8, shuffle=False, threads=1)), DatasetInspector(dataset)
    first_batch, _ = next(batches), inspector[0]
    replace_chunks(out, method)
    if method == "edit":
        for read in (lambda: list(batches), lambda: inspector[-1]):
            with pytest.raises(PrepError, match="its crc32"):
                read()
    else:
        np.testing.assert_equal([*first_batch, *chain(*batches)], expected)
        np.testing.assert_equal(inspector[-1], expected[-1])


@pytest.mark.parametrize("verify", [True, False])
def test_an_inspector_reads_a_remote_chunk_whose_etag_changed(out, http_server, verify):
    expected = read_all_rows(make_numbered_dataset(out, [2000], length=200))
    with DatasetInspector(Dataset.from_path("a", http_server.url), verify=verify) as inspector:
        assert inspector[0] == expected[0]
        replace_chunks(out, "rename")
        assert inspector[1000] == expected[1000]


def test_a_chunk_that_gets_a_new_etag_on_s3_is_downloaded_again(out, bucket, s3_server, tmp_path):
    expected, client = read_all_rows(make_numbered_dataset(out, [2000], length=200)), s3_server.client()
    for path in out.iterdir():
        client.upload_file(str(path), bucket[5:], path.name)
    dataset, [chunk] = Dataset.from_path("a", bucket), out.glob("*.bin")
    inspectors = [DatasetInspector(dataset, whole_chunks=is_whole) for is_whole in (True, False)]
    assert [inspector[0] for inspector in inspectors] == [expected[0]] * 2
    target = {"Bucket": bucket[5:], "Key": chunk.name}  # a multipart upload gives the same bytes another ETag
    target["UploadId"] = client.create_multipart_upload(**target)["UploadId"]
    etag = client.upload_part(**target, PartNumber=1, Body=chunk.read_bytes())["ETag"]
    client.complete_multipart_upload(**target, MultipartUpload={"Parts": [{"PartNumber": 1, "ETag": etag}]})
    shutil.rmtree(tmp_path / "default-cache" / "zephon-prep")
    assert [inspector[1000] for inspector in inspectors] == [expected[1000]] * 2


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
@pytest.mark.parametrize("source", ["local", "http without etag"])
def test_the_cache_does_not_serve_a_rewritten_shard(out, http_server, source, name, has_index, monkeypatch):
    monkeypatch.setattr(pieces, "MAX_UNSPLIT_GROUP_ROWS", 1)
    http_server.sends_etag = False
    url = f"{out if source == 'local' else http_server.url}/{'' if has_index else name}"
    for text in ("aaaa", "bbbb"):
        write_test_shard(out / name, make_rows(text))
        if has_index:
            zephon_prep.index(out)
        assert read_all_rows(Dataset.from_path("a", url)) == make_rows(text)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
@pytest.mark.parametrize("source", ["local", "http"])
def test_a_raw_shard_that_is_rewritten_after_opening_is_an_error(out, http_server, source, name):
    zephon_prep.index(write_test_shard(out / name, make_rows()).parent)
    dataset = Dataset.from_path("a", out if source == "local" else http_server.url)
    write_test_shard(out / name, make_rows("bbbb"))
    if source == "http":
        (out / name).touch()
    with pytest.raises(PrepError, match="changed"):
        read_all_rows(dataset)


def test_a_chunk_without_a_checksum_that_is_rewritten_after_opening_is_an_error(out, data):
    dataset = Dataset.from_path("a", write_with_litdata(out, range(10)))
    shutil.copytree(write_with_litdata(data, range(10, 20)), out, dirs_exist_ok=True)
    with pytest.raises(PrepError, match="changed"):
        read_all_rows(dataset)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "litdata"])
def test_a_corrupt_cache_file_is_replaced(out, http_server, name, tmp_path):
    if name == "litdata":
        write_with_litdata(out, make_rows())
    else:
        zephon_prep.index(write_test_shard(out / name, make_rows()).parent)
    dataset = Dataset.from_path("a", http_server.url)
    assert read_all_rows(dataset, cache_dir=tmp_path / "cache") == make_rows()
    [cached] = (tmp_path / "cache").glob("*.cached")
    assert b"aaaa" in cached.read_bytes()
    cached.write_bytes(cached.read_bytes().replace(b"aaaa", b"bbbb"))
    assert read_all_rows(dataset, cache_dir=tmp_path / "cache") == make_rows()


def test_eviction_removes_a_cache_file_with_its_checksum(data, tmp_path):
    for index in range(6):
        write_test_shard(data / f"{index}.jsonl.gz", make_rows())
    cache_size = 2 * len(encode_jsonl(make_rows()))
    with DatasetInspector(Dataset.from_path("a", data), cache_dir=tmp_path / "cache", cache_size=cache_size) as rows:
        assert list(rows) == make_rows() * 6
    cached, checksums = ({path.stem for path in tmp_path.glob(f"cache/*.{kind}")} for kind in ("cached", "crc32"))
    assert cached == checksums and 0 < len(cached) <= 2


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_a_state_resumes_on_a_copy_but_not_after_an_edit(data, out, http_server, name, has_index):
    write_test_shard(data / name, make_rows())
    if has_index:
        zephon_prep.index(data)
    original = Loader(Dataset.from_path("a", data), 2)
    next(iter(original))
    state = original.state_dict()
    write_test_shard(out / name, make_rows())
    resumed = Loader(Dataset.from_path("a", f"{http_server.url}/{name}"), 2)
    resumed.load_state_dict(state)
    assert list(resumed) == list(original)
    write_test_shard(data / name, make_rows("bbbb"))
    with pytest.raises(PrepError, match='content of dataset "a"'):
        Loader(Dataset.from_path("a", data), 2).load_state_dict(state)


@pytest.mark.parametrize(("name", "text"), [("a.jsonl", "bbbb"), ("a.jsonl.gz", "bbbb"), ("a.parquet", "~~~~")])
def test_an_edit_between_the_sampled_bytes_shows_in_a_checksum_or_the_footer(data, name, text, monkeypatch):
    monkeypatch.setattr(random_access, "MAX_UNSAMPLED_BYTES", 0)
    monkeypatch.setattr(random_access, "SAMPLE_BYTES", 8)
    state = Loader(Dataset.from_path("a", write_test_shard(data / name, make_rows())), 2).state_dict()
    Loader(Dataset.from_path("a", data), 2).load_state_dict(state)
    write_test_shard(data / name, make_rows(text))
    with pytest.raises(PrepError, match='content of dataset "a"'):
        Loader(Dataset.from_path("a", data), 2).load_state_dict(state)
