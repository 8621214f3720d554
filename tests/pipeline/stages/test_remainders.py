"""The partial blocks of all tasks are packed together, so a split drops less than one block."""

import shutil

import numpy as np
import pytest

from tests.support.datasets import hash_chunks, read_index, run_cli, write_shard
from tests.support.readers import read_with_every_reader
from tests.support.tokens import cut_blocks, encode_stream, make_prose, save_tokenizer, train_tokenizer
from zephon_prep import build, gc, reindex, verify

BLOCK_SIZE = 1000
SHARDS = [make_prose(4000, 4000 * index) for index in range(5)]


@pytest.fixture
def options(data, tmp_path):
    for index, rows in enumerate(SHARDS[:4]):
        write_shard(data / f"{index}.jsonl", rows)
    return {
        "tokenizer": save_tokenizer(train_tokenizer(), tmp_path / "model"),
        "block_size": BLOCK_SIZE,
        "chunk_size": "1MB",
    }


def list_remainders(out):
    return sorted(out.glob("_prep/files/*.remainder"))


def test_remainders_follow_the_full_blocks_in_order(data, out, options):
    result = build(data, out, **options)
    streams = [encode_stream(train_tokenizer(), rows) for rows in SHARDS[:4]]
    remainders = [token for ids in streams for token in ids[len(ids) - len(ids) % BLOCK_SIZE :]]
    assert result.units == 4 and len(remainders) > BLOCK_SIZE
    assert (
        result.tokens_dropped == sum(map(len, streams)) % BLOCK_SIZE == read_index(out)["config"]["tokens"]["dropped"]
    )
    expected = np.concatenate([cut_blocks(ids, BLOCK_SIZE) for ids in [*streams, remainders]])
    for rows in read_with_every_reader(out):
        assert np.array_equal(np.stack(rows), expected)


@pytest.mark.parametrize("shuffle", [None, 3])
def test_each_split_drops_less_than_one_block(data, out, options, shuffle):
    """No unit has a full block of validation tokens."""
    result = build(data, out, val_fraction=0.002, shuffle=shuffle, **options)
    splits = result.splits.values()
    assert all(split.tokens == split.rows * BLOCK_SIZE > 0 and split.tokens_dropped < BLOCK_SIZE for split in splits)
    total = sum(len(encode_stream(train_tokenizer(), rows)) for rows in SHARDS[:4])
    assert (
        sum(split.tokens + split.tokens_dropped for split in splits) == total == result.tokens + result.tokens_dropped
    )
    assert f"; {result.splits['val'].tokens_dropped:,} tokens dropped" in run_cli("reindex", out).stdout


def test_an_update_after_gc_converts_only_the_new_unit_and_equals_a_fresh_build(data, out, tmp_path, options):
    build(data, out, **options)
    write_shard(data / "3.jsonl", SHARDS[3][1:])
    reindex(out)
    assert len(list_remainders(out)) == 5
    gc(out, keep=1)
    assert len(list_remainders(out)) == 4
    write_shard(data / "4.jsonl", SHARDS[4])
    assert reindex(out)["units_converted"] == 1
    build(data, tmp_path / "fresh", **options)
    assert hash_chunks(out) == hash_chunks(tmp_path / "fresh")


@pytest.mark.parametrize(
    "corrupt", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[::-1])]
)
def test_the_last_chunk_is_repaired_although_the_remainders_are_lost(data, out, options, corrupt):
    build(data, out, **options)
    expected = hash_chunks(out)
    (out / expected[-1][0]).unlink()
    for path in list_remainders(out):
        corrupt(path)
    assert verify(out, repair=True).ok and hash_chunks(out) == expected


def test_a_copy_without_remainders_is_updated_correctly(data, out, options):
    build(data, out, **options)
    expected = hash_chunks(out)
    shutil.rmtree(out / "_prep" / "files")
    assert not reindex(out)["published"] and hash_chunks(out) == expected and len(list_remainders(out)) == 4


def test_a_document_that_changes_only_the_dropped_tokens_is_counted(data, out, options):
    build(data, out, **options)
    write_shard(data / "3.jsonl", [*SHARDS[3], {"id": -1, "text": ""}])
    assert reindex(out)["documents"] == 4 * 4000 + 1
