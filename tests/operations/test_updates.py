"""An update never keeps stale rows, rewrites an intact chunk, or publishes removed data by accident."""

import os

import pytest

from tests.support.datasets import (
    hash_chunks,
    make_documents,
    read_index,
    read_stored_rows,
    run_json,
    snapshot_data,
    write_shard,
)
from tests.support.readers import read_with_loader
from tests.support.tokens import save_tokenizer, train_tokenizer
from zephon_prep import PrepError, build, reindex, verify, versions


def get_chunk_paths(out):
    return [out / chunk["filename"] for chunk in read_index(out)["chunks"]]


def drop_first_row(batch):
    return batch.slice(1)


def test_a_touched_source_rewrites_no_chunk(data, out):
    path = write_shard(data / "a.jsonl", make_documents(50))
    build(data, out)
    snapshot = [(chunk.stat().st_ino, chunk.stat().st_mtime_ns) for chunk in get_chunk_paths(out)]
    os.utime(path, (1, 1))
    result = reindex(out)
    assert (result.sources_converted, result.published) == (1, False)
    assert [(chunk.stat().st_ino, chunk.stat().st_mtime_ns) for chunk in get_chunk_paths(out)] == snapshot


@pytest.mark.parametrize("options", [{}, {"shuffle": 1}], ids=str)
def test_a_chunk_that_was_modified_is_checksummed_and_written_again(data, out, options):
    build(write_shard(data / "a.jsonl", make_documents(50)), out, **options)
    [chunk], expected = get_chunk_paths(out), hash_chunks(out)
    status = chunk.stat()
    chunk.write_bytes(chunk.read_bytes()[:-1] + b"!")
    os.utime(chunk, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not reindex(out).published and hash_chunks(out) == expected
    os.utime(chunk)
    assert reindex(out).sources_converted == 0
    snapshot = snapshot_data(out)
    reindex(out)
    assert snapshot_data(out) == snapshot


def test_a_source_rewritten_with_equal_size_and_mtime_is_converted(data, out):
    def write_source(rows):
        os.utime(write_shard(data / "a.jsonl", rows), (1, 1))

    write_source(make_documents(5, 10))
    build(data, out)
    write_source(make_documents(5, 10))
    assert [(result.sources_converted, result.published) for result in (reindex(out), reindex(out))] == [
        (1, False),
        (0, False),
    ]
    write_source(make_documents(5, 20))
    assert reindex(out).published and read_stored_rows(out) == make_documents(5, 20)
    assert versions(out).versions[-1].sources_changed == 1


def test_a_source_that_loses_more_than_half_of_its_rows_counts_as_emptied(data, out):
    build(write_shard(data / "a.jsonl", make_documents(100)), out)
    write_shard(data / "a.jsonl", make_documents(49))
    with pytest.raises(PrepError, match=r"(?s)more than half.*--allow-removed.*a\.jsonl"):
        reindex(out)
    write_shard(data / "a.jsonl", make_documents(50))
    assert reindex(out).rows == 50
    write_shard(data / "a.jsonl", make_documents(1))
    assert reindex(out, allow_removed=True).rows == 1


@pytest.mark.parametrize("name", ["transform", "columns", "tokenizer"])
def test_omitting_an_option_that_removes_data_needs_rebuild(data, out, tmp_path, name):
    write_shard(data / "a.jsonl", make_documents(5))
    options = {"transform": drop_first_row} if name == "transform" else {"columns": ["text"]}
    if name == "tokenizer":
        options = {"tokenizer": save_tokenizer(train_tokenizer(), tmp_path / "tokenizer"), "block_size": 8}
    build(data, out, **options)
    with pytest.raises(PrepError, match=f"built with --{name} .*--rebuild"):
        build(data, out)
    assert read_index(out)["zephon_prep"]["version"] == 1
    assert build(data, out, rebuild=True).version == 2 and read_with_loader(out) == make_documents(5)


def test_changing_such_an_option_needs_no_rebuild(data, out):
    build(write_shard(data / "a.jsonl", make_documents(5)), out, columns=["text"])
    assert build(data, out, columns=["id"]).published


@pytest.mark.parametrize("flags", [[], ["--shuffle", 1], ["--val-fraction", 0.5]], ids=str)
def test_rebuild_converts_everything_and_publishes_once(data, out, flags):
    write_shard(data / "a.jsonl", make_documents(20))
    run_json("build", data, "--out", out, *flags)
    result = run_json("build", data, "--out", out, *flags, "--rebuild")
    assert (result["version"], result["sources_converted"], result["rows"]) == (2, 1, 20)
    assert not reindex(out).published and verify(out).ok
