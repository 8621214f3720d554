"""Values that have broken other tools, through our writer and both outside readers."""

import datetime
import json
import math
import random
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.datasets import (
    assert_both_read,
    assert_rows,
    make_documents,
    read_index,
    read_with_litdata,
    read_with_zephon,
    write_shard,
)
from zephon_prep import build
from zephon_prep.reader import Dataset, DatasetInspector, Loader

PADDING_ROWS = make_documents(20_000)  # several parser blocks, so that later rows take the fast path


def make_nested_row(depth):
    return {"a": make_nested_row(depth - 1)} if depth else 1


ROUND_TRIP_CASES = {
    "keys in another order": [{"a": 1, "b": "x", "m": {"p": 1, "q": 2}}, {"m": {"q": 3, "p": 4}, "b": "y", "a": 2}],
    "missing keys": [{"a": 1, "b": "x"}, {"a": 2}, {"b": "y"}, {}],
    "only empty rows": [{}] * 300,
    "a key first seen late": [*PADDING_ROWS, {"id": -1, "late": {"deep": [1]}}],
    "a nested key first seen late": [*({**row, "m": {"a": 1}} for row in PADDING_ROWS), {"m": {"a": 1, "b": "new"}}],
    "null for many rows": [*({**row, "n": None, "l": []} for row in PADDING_ROWS), {"n": "at last", "l": [{"x": 1.5}]}],
    "empty lists and objects": [
        {"l": [], "o": {}, "e": {}, "n": [[]]},
        {"l": [1], "o": {"k": 1}, "e": None, "n": [[None]]},
    ],
    "lists of varying length": [{"l": list(range(length)), "s": ["x"] * (length % 3)} for length in range(600)],
    "null items": [{"l": [None, 1], "s": [None, {"a": None}]}, {"l": None, "s": [{"a": "x"}]}] * 2000,
    "nesting at the limit": [make_nested_row(60)],
    "date-like strings": [{"day": "2020-01-01", "m": {"at": ["2020-01-01T10:00:00Z"]}}] * 5000,
    "numeric strings": [{"zip": "01234", "big": "1e5"}] * 5000,
    "int64 limits": [{"n": -(2**63)}, {"n": 2**63 - 1}, {"n": 2**53 + 1}],
    "uint64 late": [*PADDING_ROWS, {"id": 2**64 - 1}, *PADDING_ROWS, {"id": 2**63 + 1}],
    "ints beside floats": [*PADDING_ROWS, {"id": 0.5}, {"id": 2**53}, {"id": 2**60}, {"id": 2**62}, {"id": math.nan}],
    "floats": [{"f": value} for value in (0.1, -0.0, 5e-324, 1.7976931348623157e308, 1e22, 0.30000000000000004)],
    "NaN and Infinity": [
        *({"f": 0.5, **row} for row in PADDING_ROWS),
        {"f": math.nan},
        {"f": math.inf},
        {"f": -math.inf},
    ],
    "special characters": [{"t": "a\u2028b\u2029\x00\x85\x0b\x0c\r\n\ufeff😀", "": 1, "a.b": 2, "k\x00": 3}] * 2000,
    "a line of 50 MB": [{"t": "a"}, {"t": "é" * 25_000_000}, {"t": "b"}],
}


@pytest.mark.parametrize("rows", ROUND_TRIP_CASES.values(), ids=ROUND_TRIP_CASES)
def test_jsonl_values_round_trip(data, out, rows):
    write_shard(data / "a.jsonl", rows)
    objects = {name for row in rows for name, value in row.items() if isinstance(value, dict)}
    assert build(data, out, cast=dict.fromkeys(objects, "struct")).rows == len(rows)
    assert_both_read(out, rows)


@pytest.mark.parametrize("chunk_size", ["64MB", "100kB"])
def test_fields_that_differ_between_files(data, out, chunk_size):
    files = {
        "1.jsonl": [{**row, "n": None, "x": 1, "u": 1} for row in make_documents(3000)],
        "2.parquet": [{**row, "n": "text", "x": 0.5, "late": [1]} for row in make_documents(3000, 3000)],
        "3.jsonl": [{**row, "later": {"a": 1}, "u": 2**64 - 1} for row in make_documents(3000, 6000)],
    }
    for name, rows in files.items():
        write_shard(data / name, rows)
    build(data, out, chunk_size=chunk_size)
    assert_both_read(out, [row for rows in files.values() for row in rows])


def make_all_types_table():
    timestamp = datetime.datetime(2021, 3, 4, 5, 6, 7, 8000)
    samples = {
        pa.null(): None,
        pa.bool_(): True,
        **{pa.type_for_alias(f"int{bits}"): -(2 ** (bits - 1)) for bits in (8, 16, 32, 64)},
        **{pa.type_for_alias(f"uint{bits}"): 2**bits - 1 for bits in (8, 16, 32, 64)},
        **dict.fromkeys([pa.float16(), pa.float32(), pa.float64()], 1.5),
        **dict.fromkeys([pa.string(), pa.large_string(), pa.string_view(), pa.json_()], '"é and more than twelve"'),
        **dict.fromkeys([pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(2)], b"\x00\xff"),
        **dict.fromkeys([pa.decimal32(5, 2), pa.decimal128(20, 2), pa.decimal256(50, 2)], Decimal("-1.25")),
        **dict.fromkeys([pa.date32(), pa.date64()], timestamp.date()),
        **dict.fromkeys([pa.time32("ms"), pa.time64("us")], timestamp.time()),
        **dict.fromkeys([pa.timestamp("ms"), pa.timestamp("us", "Europe/Paris")], timestamp),
        pa.timestamp("ns"): 1_600_000_000_123_456_789,
        pa.duration("us"): datetime.timedelta(days=1, microseconds=1),
        pa.uuid(): uuid.UUID(int=7).bytes,
        pa.dictionary(pa.int32(), pa.string()): "label",
        **dict.fromkeys([pa.list_(pa.int8()), pa.large_list(pa.int8()), pa.list_view(pa.int8())], [1, None]),
        pa.list_(pa.dictionary(pa.int32(), pa.string())): ["a", "b"],
        pa.list_(pa.binary(1)): [b"a"],
        pa.list_(pa.list_view(pa.large_string())): [["a"], None, ["b", "c"]],
        pa.map_(pa.string(), pa.list_(pa.int64())): [("k", [1]), ("k2", None)],
        pa.map_(pa.int32(), pa.list_view(pa.large_string())): [(1, ["one"]), (2, None), (3, [])],
        pa.struct([("a", pa.large_string()), ("b", pa.list_(pa.struct([("c", pa.float32())])))]): {
            "a": "x",
            "b": [{"c": 2.0}],
        },
    }
    columns = {str(data_type): pa.array([value, None, value] * 200, data_type) for data_type, value in samples.items()}
    columns["fixed list"] = pa.array([[1.0, 2.0]] * 600, pa.list_(pa.float32(), 2))
    columns["tensor"] = pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(pa.float32(), [1, 2]), columns["fixed list"]
    )
    return pa.table(columns)


def test_every_parquet_type_round_trips(data, out):
    path = write_shard(data / "a.parquet", make_all_types_table())
    build(data, out)
    assert_both_read(out, pq.read_table(path).to_pylist())
    dataset = Dataset.from_path("types", out)
    [rows] = Loader(dataset, 600, shuffle=False)
    [frame] = Loader(dataset, 600, shuffle=False, batch_format="pandas")
    assert list(frame) == list(rows[0]) and frame["list<item: fixed_size_binary[1]>"][0] == [b"a"]
    for index in (0, 1, 599):
        np.testing.assert_equal(DatasetInspector(dataset)[index], rows[index])


def test_small_files_with_dictionaries_of_their_own(data, out):
    rows = [{"label": f"label {number}"} for number in range(400)]
    for first in range(0, 400, 100):
        write_shard(
            data / f"{first}.parquet",
            pa.Table.from_pylist(
                rows[first : first + 100], pa.schema({"label": pa.dictionary(pa.int8(), pa.string())})
            ),
        )
    build(data, out)
    assert_both_read(out, rows)


def test_parquet_types_widen_across_files(data, out):
    narrow = {"i": pa.int8(), "f": pa.float32(), "t": pa.timestamp("ms"), "d": pa.decimal128(5, 1), "u": pa.uint64()}
    wide = {"i": pa.uint32(), "f": pa.float64(), "t": pa.timestamp("us"), "d": pa.decimal128(9, 3), "u": pa.int8()}
    first = {"i": -1, "f": 0.5, "t": datetime.datetime(2020, 1, 1), "d": Decimal("1.5"), "u": 2**64 - 1}
    second = {"i": 2**32 - 1, "f": 0.1, "t": datetime.datetime(2020, 1, 1, 0, 0, 0, 1), "d": Decimal("0.001"), "u": 1}
    write_shard(data / "1.parquet", pa.Table.from_pylist([first], pa.schema(narrow)))
    write_shard(data / "2.parquet", pa.Table.from_pylist([second], pa.schema(wide)))
    build(data, out)
    assert_both_read(out, [first, second])


@pytest.mark.parametrize("columns", [None, ["id"]])
def test_a_pandas_range_index_becomes_a_column(data, out, columns):
    import pandas as pd

    frame = pd.DataFrame(make_documents(12_000)).drop(columns="id").set_index(pd.RangeIndex(100, 24_100, 2, name="id"))
    frame.to_parquet(data / "a.parquet", row_group_size=1000)
    assert build(data, out, chunk_size="1MB", columns=columns).units > 1 or columns
    assert_both_read(out, frame.reset_index()[columns or ["id", "text"]].to_dict("records"))


def test_jsonl_after_parquet_in_one_unit(data, out):
    path = write_shard(data / "a.parquet", make_all_types_table().slice(0, 3))
    write_shard(data / "b.jsonl", [{"z": 1, "string": "2020-01-01"}])
    assert build(data, out).units == 1
    assert_both_read(out, [*pq.read_table(path).to_pylist(), {"z": 1, "string": "2020-01-01"}])


def test_spark_timestamps_outside_the_nanosecond_range(data, out):
    rows = [{"at": datetime.datetime(9999, 12, 31)}, {"at": datetime.datetime(1, 1, 2)}]
    pq.write_table(
        pa.Table.from_pylist(rows), data / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    build(data, out)
    assert_both_read(out, rows)


def test_over_2_gb_of_text_in_one_row_group(data, out):
    texts = ["a" * 1_000_000, "b" * 1_000_001]
    column = pa.DictionaryArray.from_arrays(pa.array([number % 2 for number in range(2200)], pa.int32()), texts)
    pq.write_table(pa.table({"text": column}), data / "a.parquet", store_schema=False, dictionary_pagesize_limit=10**7)
    build(data, out)
    assert max(chunk["inflated_bytes"] for chunk in read_index(out)["chunks"]) <= 64_000_000
    for read in (read_with_litdata, read_with_zephon):
        assert read(out, keep=lambda row: texts.index(row["text"])) == [number % 2 for number in range(2200)]


def make_value_generator(rng, depth=0):
    """Return a function that generates random values of one random type."""
    kind = rng.choice(["text", "int", "uint", "number", "bool", *["list", "object"] * (depth < 3)])
    if kind == "list":
        item = make_value_generator(rng, depth + 1)
        generate = lambda: [item() for _ in range(rng.randrange(4))]  # noqa: E731
    elif kind == "object":
        generate = make_object_generator(rng, depth + 1)
    else:
        generate = {
            "text": lambda: "".join(rng.choices('ab "\\\n\u2028\x00é😀{}', k=rng.randrange(40))),
            "int": lambda: rng.randint(-(2**63), 2**63 - 1) >> rng.randrange(64),
            "uint": lambda: rng.getrandbits(64) >> rng.choice([0, *[8] * 500]),
            "number": lambda: (
                rng.choice([rng.randint(-9, 9), rng.uniform(-1, 1) * 10 ** rng.randint(-30, 30)])
                if rng.random() > 0.001
                else math.nan
            ),
            "bool": lambda: rng.random() < 0.5,
        }[kind]
    null_probability = rng.choice([0, 0.1, 0.999])
    return lambda: None if rng.random() < null_probability else generate()


def make_object_generator(rng, depth=0):
    members = [
        (f"k{number}", make_value_generator(rng, depth), rng.choice([1, 1, 0.5, 0.002]))
        for number in range(rng.randint(1, 6))
    ]
    return lambda: {
        key: generate()
        for key, generate, probability in rng.sample(members, len(members))
        if rng.random() < probability
    }


@pytest.mark.parametrize("seed", range(8))
def test_random_rows_round_trip(data, out, seed):
    rng = random.Random(seed)
    generate, rows = make_object_generator(rng), []
    for number in range(rng.randint(1, 4)):
        shard = [generate() for _ in range(rng.choice([1, 255, 257, 4000]))]
        write_shard(
            data / f"{number}.jsonl", "".join(json.dumps(row, ensure_ascii=seed % 2) + "\n" for row in shard).encode()
        )
        rows += shard
    cast = {name: "struct" for row in rows for name in row}
    build(
        data,
        out,
        chunk_size=rng.choice(["20kB", "64MB"]),
        compression=rng.choice(["zstd", "zstd:5", "none"]),
        cast=cast,
    )
    assert_both_read(out, rows)


def test_litdata_shuffles_a_dataset_and_reads_each_new_version(data, out):
    import litdata

    write_shard(data / "1.jsonl", make_documents(2000))
    build(data, out, chunk_size="50kB")
    shuffled = [row["id"] for row in litdata.StreamingDataset(str(out), shuffle=True)]
    assert shuffled != sorted(shuffled) == list(range(2000))
    write_shard(data / "2.jsonl", make_documents(10, 2000))
    build(data, out, chunk_size="50kB")
    assert_rows(read_with_litdata(out), make_documents(2000) + make_documents(10, 2000))
