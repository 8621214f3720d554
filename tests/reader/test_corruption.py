import os
import random
import struct

import numpy as np
import pyarrow as pa
import pytest

import zephon_prep
from tests.reader.writers import (
    make_numbered_dataset,
    read_all_rows,
    rewrite_index,
    write_litdata_tokens,
    write_tables,
    write_with_litdata,
)
from tests.support.datasets import make_documents, read_index, write_shard
from zephon_prep import PrepError
from zephon_prep.formats.litdata import arrow_chunk
from zephon_prep.reader import Dataset, DatasetInspector, Loader


def get_first_chunk(directory):
    return directory / read_index(directory)["chunks"][0]["filename"]


@pytest.mark.parametrize("hashes", [["sha256", "crc32"], ["sha256"]])
def test_no_row_of_a_chunk_with_a_wrong_checksum_is_served(out, hashes):
    make_numbered_dataset(out, [600] * 4)
    index, chunk = read_index(out), get_first_chunk(out)
    for entry in index["chunks"]:
        entry["hashes"] = {name: entry["hashes"][name] for name in hashes}
    rewrite_index(out, index)
    data = bytearray(chunk.read_bytes())
    data[40] ^= 1  # in the unused offsets: only a checksum detects it
    chunk.write_bytes(data)
    dataset = Dataset.from_path("a", out)
    with pytest.raises(PrepError, match=f"{chunk.name} is truncated or corrupt: its {hashes[-1]}"):
        for batch in Loader(dataset, 8, lanes=1):
            assert all(row["label"] for row in batch)
    with pytest.raises(PrepError, match=chunk.name):
        DatasetInspector(dataset)[0]
    assert len(read_all_rows(dataset, verify=False)) == 2400


@pytest.mark.parametrize(("length", "zstd_level"), [(100, 1), (100, None), (40_000, None)])
def test_only_the_blocks_that_are_read_are_verified(out, length, zstd_level):
    rng = random.Random(0)
    table = pa.table({"value": [rng.randbytes(length) for _ in range(300)]})
    chunk = get_first_chunk(write_tables(out, [table], zstd_level))
    last_value = table["value"][-1].as_py()
    chunk.write_bytes(chunk.read_bytes().replace(last_value, last_value[::-1]))
    dataset, returned = Dataset.from_path("a", out), []
    with DatasetInspector(dataset) as inspector:
        assert inspector.read_many(0, range(256)) == table[:256].to_pylist()
        with pytest.raises(PrepError, match=f"{chunk.name} is truncated or corrupt: its crc32"):
            inspector[256]
    with pytest.raises(PrepError, match="its crc32"):
        for batch in Loader(dataset, 4, shuffle=False):
            returned += batch
    assert returned == table[: len(returned)].to_pylist()


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_valid_chunk_under_the_name_of_another_is_rejected(out, http_server, is_remote):
    write_tables(out, [pa.table({"id": range(start, start + 600)}) for start in (0, 600)], zstd_level=None)
    first, second = sorted(out.glob("*.bin"))
    assert first.stat().st_size == second.stat().st_size
    first.write_bytes(second.read_bytes())
    dataset = Dataset.from_path("a", http_server.url if is_remote else out)
    for read in (lambda: DatasetInspector(dataset)[0], lambda: read_all_rows(dataset)):
        with pytest.raises(PrepError, match=f"{first.name} is truncated or corrupt: its crc32"):
            read()


def test_an_epoch_detects_a_changed_bit_at_any_offset_of_a_local_chunk(out):
    chunk = get_first_chunk(write_tables(out, [pa.Table.from_pylist(make_documents(260, length=1))]))
    original = chunk.read_bytes()
    for offset in [*range(0, len(original) - 500, 37), *range(len(original) - 500, len(original), 3)]:
        chunk.write_bytes(original[:offset] + bytes([original[offset] ^ 16]) + original[offset + 1 :])
        with pytest.raises(PrepError, match="its crc32"):
            read_all_rows(Dataset.from_path("a", out), threads=1)


ITEMS = [{"id": number, "array": np.arange(3), "words": ["a", "b"]} for number in range(40)]
WRITERS_WITHOUT_CHECKSUMS = {
    "arrow": lambda out: write_with_litdata(out, make_documents(290, length=6)),
    "arrow with zstd": lambda out: write_with_litdata(out, make_documents(290, length=6), compression="zstd"),
    "pytree": lambda out: write_with_litdata(out, ITEMS),
    "framed": lambda out: write_with_litdata(out, ITEMS, compression="zstd"),
    "per-sample": lambda out: write_with_litdata(out, ITEMS, compression="zstd", compression_level="sample"),
    "whole-file": lambda out: write_with_litdata(out, ITEMS, compression="zstd", compression_level="chunk"),
}


@pytest.mark.parametrize("layout", WRITERS_WITHOUT_CHECKSUMS)
def test_without_a_checksum_invalid_structure_raises_prep_error(out, layout):
    """A changed value is undetectable here, but any failure must be a PrepError."""
    chunk = get_first_chunk(WRITERS_WITHOUT_CHECKSUMS[layout](out))
    original, rng = chunk.read_bytes(), random.Random(layout)
    rejected_count = 0
    for _ in range(120):
        offset, replacement = (
            rng.randrange(len(original) - 4),
            rng.choice([b"\xff\xff\xff\x7f", b"\0\0\0\0", rng.randbytes(4)]),
        )
        chunk.write_bytes(original[:offset] + replacement + original[offset + 4 :])
        dataset = Dataset.from_path("a", out)
        try:
            assert len(read_all_rows(dataset, threads=1)) == len(dataset)
        except PrepError as error:
            assert chunk.name in str(error)
            rejected_count += 1
    assert rejected_count
    for size in (0, 3, len(original) // 2, len(original) - 1):
        chunk.write_bytes(original[:size])
        with pytest.raises(PrepError, match=chunk.name):
            read_all_rows(Dataset.from_path("a", out))


@pytest.mark.parametrize("zstd_level", [1, None])
def test_a_range_read_never_gives_a_changed_value(out, http_server, zstd_level):
    table = pa.Table.from_pylist(make_documents(600, length=3))
    chunk = get_first_chunk(write_tables(out, [table], zstd_level))
    original, dataset, rng = chunk.read_bytes(), Dataset.from_path("a", http_server.url), random.Random(0)
    header_size, rejected_count = 4 * 602, 0
    for offset in [original.index(b"text"), *rng.sample(range(header_size, len(original)), 40)]:
        chunk.write_bytes(original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :])
        try:
            with DatasetInspector(dataset) as inspector:
                assert inspector.read_many(0, range(600)) == table.to_pylist()
        except PrepError as error:
            assert f"{chunk.name} is truncated or corrupt: its crc32" in str(error)
            rejected_count += 1
    assert rejected_count > 30


def test_a_remote_chunk_without_block_checksums_is_verified_whole(out, http_server):
    chunk = get_first_chunk(write_litdata_tokens(out, np.ones((10, 100), "u2"), 100, chunk_size=10**6))
    chunk.write_bytes(chunk.read_bytes()[:-1] + b"\1")
    with pytest.raises(PrepError, match="its crc32"):
        DatasetInspector(Dataset.from_path("a", http_server.url))[9]
    assert DatasetInspector(Dataset.from_path("a", http_server.url), verify=False)[9][-1] == 257


def test_a_range_read_rejects_an_excessive_declared_size(out, http_server):
    make_numbered_dataset(out, [300], length=100)
    data = bytearray(get_first_chunk(out).read_bytes())
    struct.pack_into("<q", data, data.index(b"\x28\xb5\x2f\xfd") - 8, 1 << 36)
    get_first_chunk(out).write_bytes(data)
    with pytest.raises(PrepError, match="declares a decompressed size of 68,719,476,736"):
        DatasetInspector(Dataset.from_path("a", http_server.url), verify=False)[0]
    with pytest.raises(PrepError, match="its crc32"):
        DatasetInspector(Dataset.from_path("a", http_server.url), whole_chunks=True)[299]


@pytest.mark.parametrize("verify", [True, False])
def test_blocks_of_another_length_never_give_wrong_rows(out, monkeypatch, verify):
    monkeypatch.setattr(arrow_chunk, "BATCH_ROWS", 200)
    table = pa.table({"text": [f"row {number}" * 9 for number in range(600)]})
    dataset = Dataset.from_path("a", write_tables(out, [table]))
    with pytest.raises(PrepError, match="200 rows"):
        DatasetInspector(dataset, verify=verify)[260]
    with pytest.raises(PrepError, match="200 rows"):
        read_all_rows(dataset, verify=verify)


@pytest.mark.parametrize("name", ["../secret.bin", "/etc/hostname", "a/../../b.bin", "s3://other/a.bin", "..\\a", ""])
def test_a_path_outside_the_directory_is_rejected(out, name):
    make_numbered_dataset(out, [2])
    index = read_index(out)
    index["chunks"][0]["filename"] = name
    rewrite_index(out, index)
    with pytest.raises(PrepError, match="outside the dataset's directory"):
        Dataset.from_path("a", out)


@pytest.mark.parametrize(
    "text",
    [
        b"",
        b"[]",
        b"{}",
        b'{"chunks": [{"filename": "a.bin", "chunk_size": -1, "chunk_bytes": 9}]}',
        b'{"chunks": [{"filename": "a.bin", "chunk_size": 1000000000000000, "chunk_bytes": 9}]}',
        b'{"shards": [{"basename": "../a.jsonl", "num_rows": 1, "bytes": 9}]}',
        b'{"shards": [{"format": "mds", "samples": 1, "hashes": []}]}',
        b'{"chunks": [], "config": {"item_loader": "TokensLoader", "block_size": 2, "data_format": ["str"]}}',
    ],
)
def test_an_invalid_index_is_reported(out, text):
    with pytest.raises(PrepError, match=r"index.json"):
        Dataset.from_path("a", write_shard(out / "index.json", text).parent)


def test_an_index_with_a_missing_chunk_or_wrong_row_count_is_rejected(out, data):
    make_numbered_dataset(out, [5, 5])
    rewrite_index(out, read_index(out) | {"chunks": read_index(out)["chunks"][1:]})
    with pytest.raises(PrepError, match="hold 5 rows, but it was written with 10"):
        Dataset.from_path("a", out)
    index = read_index(write_with_litdata(data, make_documents(5)))
    index["chunks"][0]["chunk_size"] = 4
    rewrite_index(data, index)
    with pytest.raises(PrepError, match="corrupt"):
        read_all_rows(Dataset.from_path("a", data))


def test_a_missing_chunk_and_a_changed_shard_are_reported(out, data):
    dataset = make_numbered_dataset(out, [5])
    get_first_chunk(out).unlink()
    with pytest.raises(PrepError, match=r"chunk-0-.* is in the index but does not exist"):
        read_all_rows(dataset)
    zephon_prep.index(write_shard(data / "a.jsonl", make_documents(5)).parent)
    write_shard(data / "a.jsonl", make_documents(6))
    with pytest.raises(PrepError, match=r"a.jsonl .* but the index records.*zephon-prep index"):
        read_all_rows(Dataset.from_path("a", data))


@pytest.mark.parametrize("content", ["tokens", "rows", "arrow"])
def test_a_mapped_chunk_that_shrinks_raises_and_does_not_crash(out, content):
    if content == "tokens":
        write_litdata_tokens(out, np.ones((10, 20_000), "u2"), 100, chunk_size=10**6)
    else:
        write_tables(out, [pa.table({"value": [bytes(50_000)] * 200})], zstd_level=None)
    batch_format = "arrow" if content == "arrow" else "rows"
    batches = iter(Loader(Dataset.from_path("a", out), 8, lanes=1, batch_format=batch_format))
    next(batches)
    os.truncate(get_first_chunk(out), 100)
    with pytest.raises(PrepError, match="changed while it was being read"):
        list(batches)
