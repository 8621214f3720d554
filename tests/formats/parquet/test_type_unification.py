"""Shards whose types differ in spelling, or only where they have no values."""

import datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from tests.support.datasets import assert_both_read, make_documents, write_shard
from zephon_prep import build
from zephon_prep.errors import PrepError
from zephon_prep.reader import Dataset, Loader

NOON = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.UTC)
LAST_DAY = datetime.datetime(9999, 12, 31)
POINT = pa.struct({"x": pa.int64()})

# By column: the type and value of each of two shards, then the dataset's type.
PAIRS = {
    "view": (pa.string_view(), "a", pa.large_string(), "b", pa.string()),
    "dictionary": (pa.dictionary(pa.int8(), pa.string()), "a", pa.string(), "b", pa.string()),
    "items": (pa.list_(pa.field("e", pa.int8(), False)), [1], pa.large_list(pa.int8()), [None], pa.list_(pa.int8())),
    "utc": (pa.timestamp("ms", "+00:00"), NOON, pa.timestamp("us", "UTC"), NOON, pa.timestamp("us", "UTC")),
    "link": (pa.timestamp("ms", "GMT"), NOON, pa.timestamp("ms", "Etc/UTC"), NOON, pa.timestamp("ms", "Etc/UTC")),
    "distant": (pa.timestamp("ms"), LAST_DAY, pa.timestamp("us"), LAST_DAY, pa.timestamp("us")),
    "time": (pa.time32("ms"), NOON.time(), pa.time64("us"), NOON.time(), pa.time64("us")),
    "decimal": (pa.decimal32(3, 1), Decimal("1.5"), pa.decimal256(5, 2), Decimal("1.25"), pa.decimal128(5, 2)),
    "null_first": (pa.float64(), None, pa.string(), "b", pa.string()),
    "null_last": (POINT, {"x": 1}, pa.float64(), None, POINT),
    "null_struct": (POINT, None, pa.list_(pa.string()), ["a"], pa.list_(pa.string())),
    "empty_list": (pa.list_(pa.float64()), [], pa.list_(POINT), [{"x": 1}], pa.list_(POINT)),
    "null_items": (pa.list_(pa.string()), [None], pa.list_(pa.int8()), [1], pa.list_(pa.int8())),
    "null_member": (pa.struct({"x": pa.string()}), {"x": None}, POINT, {"x": 1}, POINT),
    "empty_map": (
        *(pa.map_(pa.int8(), pa.int8()), []),
        *(pa.map_(pa.string(), POINT), [("k", {"x": 1})]),
        pa.map_(pa.string(), POINT),
    ),
    "always_null": (pa.large_list(POINT), None, pa.list_(POINT), None, pa.list_(POINT)),
    "always_empty": (pa.list_(pa.int8()), [], pa.list_(pa.int8()), [], pa.list_(pa.int8())),
    "never_typed": (pa.float64(), None, pa.string(), None, pa.null()),
}


def keep_rows(batch):
    return batch


@pytest.mark.parametrize(
    "options",
    [{}, {"chunk_size": "10kB"}, {"chunk_size": "10kB", "shuffle": 1}, {"transform": keep_rows}],
    ids=["one unit", "several units", "shuffled", "transformed"],
)
def test_types_unify(data, out, options):
    expected = []
    for index in (0, 1):
        table = pa.Table.from_pylist(make_documents(100, 100 * index))
        for name, pair in PAIRS.items():
            table = table.append_column(name, pa.array([pair[2 * index + 1]] * 100, pair[2 * index]))
        write_shard(data / f"{index}.parquet", table)
        expected += table.to_pylist()
    assert (build(data, out, **options).units > 1) == ("chunk_size" in options)
    dataset = Dataset.from_path("types", out)
    assert {name: dataset.schema.field(name).type for name in PAIRS} == {name: pair[4] for name, pair in PAIRS.items()}
    [rows] = Loader(dataset, 200, shuffle=False)
    assert sorted(rows, key=lambda row: row["id"]) == expected
    [batch] = Loader(dataset, 200, shuffle=False, batch_format="arrow")
    assert batch.schema.equals(dataset.schema)
    if not options:
        assert_both_read(out, expected)


@pytest.mark.parametrize("null_count", [0, 40_000], ids=["in the first batch", "in a later batch"])
def test_types_with_values_conflict(data, out, null_count):
    write_shard(data / "a.parquet", [{"title": "Rivers"}])
    write_shard(data / "b.parquet", pa.table({"title": [*[None] * null_count, 1.5]}))
    with pytest.raises(PrepError, match=r'"title" is string in .*a\.parquet.* but double in .*b\.parquet'):
        build(data, out)


@pytest.mark.parametrize(
    ("first", "second"),
    [(pa.timestamp("ms", "UTC"), pa.timestamp("ms", "Europe/Paris")), (pa.timestamp("ms"), pa.timestamp("ns"))],
    ids=["other zone", "overflow"],
)
def test_timestamps_that_no_type_holds_conflict(data, out, first, second):
    write_shard(data / "a.parquet", pa.table({"at": pa.array([10**14], first)}))
    write_shard(data / "b.parquet", pa.table({"at": pa.array([0], second)}))
    with pytest.raises(PrepError, match='field "at" is'):
        build(data, out)


@pytest.mark.parametrize("columns", [None, ["text"], ["id", "TEXT"]])
def test_columns_that_differ_in_letter_case_are_an_error(data, out, columns):
    write_shard(data / "a.parquet", [{"id": 1, "TEXT": "Rivers"}])
    write_shard(data / "b.parquet", [{"id": 2, "text": "Lakes"}])
    with pytest.raises(PrepError, match='(?s)(?=.*"TEXT")(?=.*"text").*letter case'):
        build(data, out, columns=columns)


def test_letter_case_is_checked_in_shards_that_the_preflight_omits(data, out):
    for index in range(80):
        write_shard(data / f"{index:02}.parquet", [{"id": index, "TEXT" if index == 1 else "text": "Rivers"}])
    with pytest.raises(PrepError, match='no column "text", but has "TEXT"'):
        build(data, out, columns=["text"])


def test_one_shard_may_have_both_spellings(data, out):
    write_shard(data / "a.parquet", rows := [{"x": 1, "X": 2}])
    write_shard(data / "b.parquet", rows)
    build(data, out)
    assert_both_read(out, rows * 2)


@pytest.mark.parametrize(
    ("name", "options"),
    [("b.parquet", {}), ("b.jsonl", {}), ("b.parquet", {"transform": keep_rows, "shuffle": 1})],
    ids=["parquet", "jsonl", "transformed"],
)
def test_structs_with_other_keys_need_a_cast(data, out, name, options):
    write_shard(data / "a.parquet", [{"calls": [{"arguments": {"city": "Bern"}}]}])
    write_shard(data / name, [{"calls": [{"arguments": {"query": "rain"}}]}])
    with pytest.raises(PrepError, match=rf"other keys in .*a\.parquet than in .*{name}.*calls\.arguments=struct"):
        build(data, out, **options)
    build(data, out, cast={"calls": "struct"})
    [rows] = Loader(Dataset.from_path("padded", out), 2, shuffle=False)
    assert [row["calls"][0]["arguments"] for row in rows] == [
        {"city": "Bern", "query": None},
        {"city": None, "query": "rain"},
    ]


def test_structs_may_differ_in_key_order_and_where_they_have_no_values(data, out):
    write_shard(data / "a.parquet", [{"meta": {"x": 1, "y": 2}}])
    write_shard(data / "b.parquet", [{"meta": {"y": 4, "x": 3}}])
    write_shard(data / "c.parquet", pa.table({"meta": pa.nulls(1, pa.struct({"z": pa.int8()}))}))
    build(data, out)
    [rows] = Loader(Dataset.from_path("structs", out), 3, shuffle=False)
    assert [row["meta"] for row in rows] == [{"x": 1, "y": 2}, {"x": 3, "y": 4}, None]
