"""A receipt is reused only while it describes both its sources and its files."""

import os

import pytest

from tests.support.datasets import hash_chunks, make_documents, read_stored_rows, write_shard
from zephon_prep import PrepError, build, gc, reindex, rollback, verify
from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.storage import Storage


def write_with_fixed_time(path, text):
    os.utime(write_shard(path, [{"text": text}]), (0, 0))


def remove_ctimes(out):
    """Make the published receipts like those of format 1."""
    directory = DatasetDirectory(str(out), Storage())
    head = directory.read_head()
    for receipt in head.version.receipts:
        receipt.parts[0].ctime_ns = 0
        directory.store_receipt(receipt)
    assert directory.publish(head.version, head)


def test_a_receipt_without_ctime_does_not_take_the_time_of_its_replacement(data, out):
    write_with_fixed_time(data / "a.jsonl", "old")
    build(data, out)
    remove_ctimes(out)
    write_with_fixed_time(data / "a.jsonl", "new")
    reindex(out)
    rollback(out, 1)
    reindex(out, release=True)
    assert read_stored_rows(out) == [{"text": "new"}]


def test_rollback_checksums_the_chunks_of_a_replaced_receipt(data, out):
    write_with_fixed_time(data / "a.jsonl", "old")
    build(data, out)
    [chunk] = out.glob("chunk-*")
    chunk.write_bytes(chunk.read_bytes()[::-1])
    write_with_fixed_time(data / "a.jsonl", "new")
    reindex(out)
    with pytest.raises(PrepError, match="do not match their checksums"):
        rollback(out, 1)


def test_gc_keeps_the_receipts_of_a_touched_shuffled_source(data, out):
    build(write_shard(data / "a.jsonl", make_documents(10)), out, shuffle=1)
    os.utime(data / "a.jsonl", (0, 0))
    assert reindex(out).units_converted == 1
    gc(out)
    assert reindex(out).units_converted == 0


def test_an_invalid_source_does_not_prevent_other_repairs(data, out):
    for index in range(2):
        write_shard(data / f"{index}.jsonl", make_documents(3000, 3000 * index))
    build(data, out, chunk_size="1MB")
    names = [name for name, _ in hash_chunks(out)]
    for name in names:
        (out / name).unlink()
    write_shard(data / "0.jsonl", b"<html>error</html>")
    result = verify(out, repair=True)
    assert result.repaired == names[1:] and "HTML" in result.warnings[0]


def test_a_shard_renamed_beside_a_recent_one_is_not_duplicated(data, out):
    for name in "ab":
        write_with_fixed_time(data / f"{name}.jsonl", name)
    assert build(data, out).units == 1
    write_shard(data / "a.jsonl", [{"text": "a"}, {"text": "more"}])
    (data / "b.jsonl").rename(data / "c.jsonl")
    reindex(out, min_age="1h", allow_removed=True)
    assert [row["text"] for row in read_stored_rows(out)] == ["a", "b"]
