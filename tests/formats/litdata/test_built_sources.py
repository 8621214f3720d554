"""Built datasets as sources."""

import os

import numpy as np
import pyarrow as pa
import pytest

import zephon_prep
from tests.support.datasets import assert_rows, make_documents, read_index, write_shard
from tests.support.readers import read_with_loader
from tests.support.tokens import save_tokenizer, train_tokenizer
from zephon_prep.errors import PrepError


@pytest.fixture
def upstream(tmp_path):
    return tmp_path / "upstream"


def write_with_litdata(directory, items, **options):
    from litdata.streaming.writer import BinaryWriter

    directory.mkdir()
    writer = BinaryWriter(str(directory), chunk_size=300, **options)
    for index, item in enumerate(items):
        writer[index] = item
    writer.done()
    writer.merge()


def list_receipts(out):
    return set(out.glob("_prep/receipts/*"))


@pytest.mark.parametrize(("layout", "compression"), [("arrow", "zstd"), ("pytree", "none"), ("pytree", "zstd")])
def test_rows_and_types_are_kept(data, upstream, out, layout, compression):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(2400, dtype=np.int16).reshape(600, 2, 2))
    rows = [row | {"meta": {"raw": b"x", "ids": [1, 2][: row["id"] % 3]}} for row in make_documents(600)]
    write_shard(data / "a.parquet", pa.Table.from_pylist(rows).append_column("image", tensors))
    zephon_prep.build(data, upstream, layout=layout, compression=compression)
    zephon_prep.build(upstream, out)
    zephon_prep.build(data, out.with_name("direct"))
    assert read_index(out)["zephon_prep"]["schema"] == read_index(out.with_name("direct"))["zephon_prep"]["schema"]
    actual = read_with_loader(out)
    assert np.array_equal([row.pop("image") for row in actual], tensors.to_numpy_ndarray())
    assert actual == rows


def test_json_fields_and_narrow_chunks(data, upstream, out):
    rows = [row | {"value": [1, "a", {"b": None}][row["id"] % 3]} for row in make_documents(3000)]
    write_shard(data / "a.jsonl", rows)
    write_shard(data / "b.jsonl", last := [{"id": 0.5, "extra": [True]}])
    zephon_prep.build(data, upstream, chunk_size="1MB")
    zephon_prep.build(upstream, out)
    assert_rows(read_with_loader(out), rows + last)
    assert read_index(out)["zephon_prep"]["schema"] == read_index(upstream)["zephon_prep"]["schema"]


def test_json_fields_in_the_pytree_layout(data, upstream, out):
    write_shard(data / "a.jsonl", rows := [{"value": value, "meta": {"inner": value}} for value in (1, "a", {"b": 2})])
    zephon_prep.build(data, upstream, layout="pytree")
    zephon_prep.build(upstream, out)
    assert read_with_loader(out) == rows


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("has_arrays", [False, True])
def test_dataset_of_litdata(upstream, out, compression, has_arrays):
    rows = [row | {"raw": b"x", "meta": {"score": 0.5}} for row in make_documents(700)]
    arrays = {"ids": np.arange(3, dtype=np.uint16)} if has_arrays else {}
    write_with_litdata(upstream, [row | arrays for row in rows], compression=compression)
    zephon_prep.build(upstream, out)
    assert read_with_loader(out) == [row | {name: [0, 1, 2] for name in arrays} for row in rows]


def test_pickle_is_never_loaded(upstream, out):
    write_with_litdata(upstream, [{"id": 1, "ids": np.arange(2), "value": range(3)}])
    with pytest.raises(PrepError, match="never reads them"):
        zephon_prep.build(upstream, out)
    zephon_prep.build(upstream, out, columns="id")
    assert read_with_loader(out) == [{"id": 1}]


def test_tokenizing_a_dataset_with_splits(data, upstream, out, tmp_path):
    write_shard(data / "a.jsonl", make_documents(100))
    zephon_prep.build(data, upstream, val_fraction=0.3)
    options = {"tokenizer": str(save_tokenizer(train_tokenizer(), tmp_path / "tokenizer")), "block_size": 16}
    zephon_prep.build(upstream, out, **options)
    zephon_prep.build(data, tmp_path / "direct", val_fraction=0.3, **options)
    for split in ("train", "val"):
        assert np.array_equal(read_with_loader(out / split), read_with_loader(tmp_path / "direct" / split))
    with pytest.raises(PrepError, match="holds blocks of tokens"):
        zephon_prep.build(out, tmp_path / "again")


def test_new_shard_upstream_converts_only_its_chunk(data, upstream, out):
    write_shard(data / "a.jsonl", first := make_documents(500, length=1500))
    zephon_prep.build(data, upstream, chunk_size="1MB")
    zephon_prep.build(upstream, out, chunk_size="1MB")
    receipts = list_receipts(out)
    write_shard(data / "b.jsonl", second := make_documents(500, 500, length=1500))
    zephon_prep.reindex(upstream)
    for chunk in upstream.glob("*.bin"):
        os.utime(chunk, (1, 1))  # a copy has other times, and the same checksums
    zephon_prep.reindex(out)
    assert len(list_receipts(out) - receipts) == 1
    assert read_with_loader(out) == first + second


def test_replaced_chunks_count_as_removed_only_if_most_rows_are_lost(data, upstream, out):
    write_shard(data / "a.jsonl", make_documents(10))
    zephon_prep.build(data, upstream)
    zephon_prep.build(upstream, out, min_age=3600)
    write_shard(data / "a.jsonl", rows := make_documents(8, 100))
    zephon_prep.reindex(upstream)
    zephon_prep.reindex(out)
    assert read_with_loader(out) == rows  # without those of the earlier version, whose chunk still exists
    write_shard(data / "a.jsonl", make_documents(3))
    zephon_prep.reindex(upstream, allow_removed=True)
    with pytest.raises(PrepError, match="less than half of the rows"):
        zephon_prep.reindex(out)


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_corrupt_or_missing_chunk_is_an_error(data, upstream, out, compression):
    write_shard(data / "a.jsonl", make_documents(10))
    zephon_prep.build(data, upstream, layout="pytree", compression=compression)
    [chunk] = upstream.glob("*.bin")
    content = bytearray(chunk.read_bytes())
    content[-20] ^= 1
    chunk.write_bytes(content)
    with pytest.raises(PrepError, match=chunk.name):
        zephon_prep.build(upstream, out)
    chunk.rename(upstream / "chunk-other.bin")
    with pytest.raises(PrepError, match="is missing"):
        zephon_prep.build(upstream, out)


def test_dataset_in_a_bucket(data, out, bucket):
    write_shard(data / "a.jsonl", rows := make_documents(10))
    zephon_prep.build(data, f"{bucket}/clean")
    zephon_prep.build(f"{bucket}/clean", out)
    assert read_with_loader(out) == rows
