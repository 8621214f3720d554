import datetime
import random

import numpy as np
import pyarrow as pa
import pytest

from tests.support.datasets import hash_chunks, make_documents, read_index, read_with_litdata, write_shard
from tests.support.readers import read_with_every_reader, read_with_loader
from zephon_prep import PrepError, build, gc, verify

NUMBERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float32", "float64"]


def assert_equal(actual, expected):
    if isinstance(expected, dict):
        assert sorted(actual) == sorted(expected)
        for key, value in expected.items():
            assert_equal(actual[key], value)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        assert type(actual) is type(expected) and actual == expected


@pytest.mark.parametrize("compression", ["auto", "zstd:3"])
def test_lists_and_tensors_are_read_as_arrays(data, out, compression):
    rng, count = np.random.default_rng(0), 600
    lists = {
        name: [rng.integers(0, 100, rng.integers(0, 5)).astype(name) for _ in range(count)]
        for name in [*NUMBERS, "bool"]
    }
    images, vectors = rng.integers(0, 255, (count, 2, 3, 4), np.uint8), rng.random((count, 3), np.float32)
    grids = [rng.random((rng.integers(1, 4), rng.integers(0, 3))) for _ in range(count)]
    plain = [
        {"n": -n, "text": "é" * (n % 3), "raw": bytes([n % 256]), "meta": {"ok": n % 2 == 0, "in": {"x": n / 4}}}
        for n in range(count)
    ]
    columns = pa.Table.from_pylist(plain).to_pydict() | {
        **{name: pa.array(values, pa.list_(pa.from_numpy_dtype(name))) for name, values in lists.items()},
        "n": pa.array([row["n"] for row in plain], pa.int16()),
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(images),
        "vector": pa.array(list(vectors), pa.list_(pa.float32(), 3)),
        "grid": [grid.tolist() for grid in grids],
    }
    write_shard(data / "a.parquet", pa.table(columns))
    assert build(data, out, layout="pytree", chunk_size="30kB", compression=compression).chunks > 3
    arrays = lists | {"image": images, "vector": vectors, "grid": grids}
    for rows in read_with_every_reader(out):
        for n, (row, expected) in enumerate(zip(rows, plain, strict=True)):
            assert_equal(row, expected | {name: values[n] for name, values in arrays.items()})
    index = read_index(out)
    assert all(chunk["chunk_bytes"] <= 30_008 for chunk in index["chunks"])
    classic = {"str", "bytes", "int", "float", "bool", "numpy", "no_header_numpy"}
    assert {name.partition(":")[0] for name in index["config"]["data_format"]} == classic


def test_chunks_are_those_that_litdata_writes(data, out, tmp_path):
    from litdata.streaming.writer import BinaryWriter

    rows = [{"a": n, "b": "x" * n, "c": np.arange(n), "d": np.ones((2, n + 1))} for n in range(5)]
    write_shard(data / "a.jsonl", [row | {"c": row["c"].tolist(), "d": row["d"].tolist()} for row in rows])
    build(data, out, layout="pytree")
    (tmp_path / "theirs").mkdir()
    writer = BinaryWriter(str(tmp_path / "theirs"), chunk_size=5, compression=None)
    for number, row in enumerate(rows):
        writer[number] = row
    writer.done()
    assert (out / hash_chunks(out)[0][0]).read_bytes() == (tmp_path / "theirs" / "chunk-0-0.bin").read_bytes()


def write_large_shard(path, row):
    """Write a shard that fills one unit with 1 MB chunks."""
    write_shard(path, [row | {"pad": random.Random(0).randbytes(300_000).hex()}])


def test_units_may_differ_in_key_order_and_in_having_only_empty_lists(data, out):
    write_large_shard(data / "a.jsonl", {"x": [], "y": 1})
    write_large_shard(data / "b.jsonl", {"y": 2, "x": [7]})
    assert build(data, out, layout="pytree", chunk_size="1MB").units == 2
    for rows in read_with_every_reader(out):
        assert [(row["x"].tolist(), row["x"].dtype, row["y"]) for row in rows] == [([], "i8", 1), ([7], "i8", 2)]


def test_units_that_would_need_two_formats_are_refused(data, out):
    write_large_shard(data / "a.jsonl", {"x": 1})
    write_large_shard(data / "b.jsonl", {"x": 1.5})
    with pytest.raises(PrepError, match=r'"x" of .*a\.jsonl.*--cast x=float64'):
        build(data, out, layout="pytree", chunk_size="1MB")
    build(data, out, layout="pytree", chunk_size="1MB", cast={"x": "float64"})
    assert [row["x"] for row in read_with_litdata(out)] == [1.0, 1.5]
    write_large_shard(data / "b.jsonl", {"x": 1.5, "late": 1})
    with pytest.raises(PrepError, match=r'"late" of .*a\.jsonl: some rows lack it'):
        build(data, out, layout="pytree", chunk_size="1MB", cast={"x": "float64"})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, None], "null"),
        ([{"y": 1}, None], "null"),
        ([[1.0, None]], "null"),
        ([[None]], "null"),
        ([["a"]], "--cast x=json"),
        ([[[1], [2, 3]]], "differ in length"),
        ([datetime.date(2020, 1, 1)], "--cast x=string"),
        (pa.array([2**63], pa.uint64()), "too large for int64"),
    ],
)
def test_an_unsupported_field_is_rejected_by_name(data, out, values, message):
    write_shard(data / "a.parquet", pa.table({"x": values}))
    with pytest.raises(PrepError, match=rf'cannot hold field "x" of .*a\.parquet.*{message}'):
        build(data, out, layout="pytree")
    assert not (out / "index.json").exists()


def test_chunks_that_litdata_decompressed_remain_valid(data, out):
    rows = make_documents(300)
    write_shard(data / "a.jsonl", rows)
    options = {"layout": "pytree", "compression": "zstd", "chunk_size": "20kB"}
    chunks = build(data, out, **options).chunks
    assert verify(out).ok
    assert read_with_litdata(out) == rows and not list(out.glob("*.zstd.bin"))
    assert verify(out).ok and gc(out).chunks_deleted == 0 and build(data, out, **options).sources_converted == 0
    assert read_with_loader(out) == rows
    decompressed = list(out.glob("*.bin"))
    assert len(decompressed) == chunks
    decompressed[0].write_bytes(decompressed[0].read_bytes()[:-1] + b"!")
    assert "checksum" in verify(out).damage[0].problem
    assert verify(out, repair=True).ok and read_with_litdata(out) == rows
