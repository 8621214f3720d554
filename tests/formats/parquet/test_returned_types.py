"""Whatever `build` accepts, the Loader and `inspect` can return."""

import datetime
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from tests.support.datasets import run_json, write_shard
from zephon_prep import build
from zephon_prep.errors import PrepError
from zephon_prep.reader import Dataset, Loader

INT64_MAX = 2**63 - 1
EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
UNION = pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])])

# By column: its type, a value as written, and that value as returned.
PARQUET_VALUES = {
    "duration": (pa.duration("s"), 2**62, np.timedelta64(2**62, "s")),
    "nanoseconds": (pa.duration("ns"), 1, np.timedelta64(1, "ns")),
    "time": (pa.time64("ns"), 1, np.timedelta64(1, "ns")),
    "date": (pa.date32(), 2**31 - 1, np.datetime64(2**31 - 1, "D")),
    "early_date": (pa.date32(), -800_000, np.datetime64(-800_000, "D")),
    "infinity": (pa.timestamp("us", "UTC"), INT64_MAX, np.datetime64(INT64_MAX, "us")),
    "nested_infinity": (pa.list_(pa.timestamp("us")), [INT64_MAX], [np.datetime64(INT64_MAX, "us")]),
    "offset": (pa.timestamp("ms", "+0100"), 0, EPOCH),
    "decimal": (pa.decimal256(76, 0), Decimal(10**75), Decimal(10**75)),
    "map": (pa.map_(pa.int8(), pa.float16()), [(1, 0.5), (1, None)], [(1, 0.5), (1, None)]),
    "list_view": (pa.large_list_view(pa.string_view()), ["a"], ["a"]),
    "uuid": (pa.uuid(), bytes(16), uuid.UUID(int=0)),
    "bool8": (pa.bool8(), 1, True),
    "float16": (pa.float16(), 0.5, 0.5),
    "opaque": (pa.opaque(pa.binary(), "geometry", "postgis"), b"a", b"a"),
}
IPC_VALUES = {
    "interval": (pa.month_day_nano_interval(), (1, 2, 3), pa.MonthDayNano((1, 2, 3))),
    "zulu": (pa.timestamp("s", "Z"), 0, EPOCH),
    "date64": (pa.date64(), 86_400_000 * 10**7, np.datetime64(10**7, "D")),
    "negative_scale": (pa.decimal64(3, -2), Decimal(100), Decimal(100)),
    "large_dictionary": (pa.dictionary(pa.int8(), pa.large_string()), "a", "a"),
    "empty_struct": (pa.struct([]), {}, {}),
}


def write_table(path, table):
    if path.suffix == ".parquet":
        write_shard(path, table)
    else:
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)


@pytest.mark.parametrize(
    ("name", "values", "options"),
    [("a.parquet", PARQUET_VALUES, {}), ("a.arrow", PARQUET_VALUES | IPC_VALUES, {"shuffle": 1})],
    ids=["parquet", "ipc"],
)
def test_every_accepted_type_is_returned(data, out, name, values, options):
    columns = {column: pa.array([value, None], data_type) for column, (data_type, value, _) in values.items()}
    write_table(data / name, pa.table({"id": [0, 1], **columns}))
    build(data, out, **options)
    dataset = Dataset.from_path("types", out)
    [rows] = Loader(dataset, 2, shuffle=False)
    expected = {column: returned for column, (_, _, returned) in values.items()}
    assert sorted(rows, key=lambda row: row["id"]) == [{"id": 0, **expected}, {"id": 1, **dict.fromkeys(values)}]
    for batch_format in ("arrow", "numpy", "pandas"):
        assert len(list(Loader(dataset, 2, shuffle=False, batch_format=batch_format))) == 1
    for directory in (data, out):
        head = run_json("inspect", directory, "--head", 2)["head"]
        assert {row["nanoseconds"] for row in head} == {"1 nanoseconds", None}


@pytest.mark.parametrize(
    ("column", "message"),
    [(UNION, "a union type.*--cast x=json"), (pa.array([0], pa.timestamp("s", "Mars/Olympus")), "unknown time zone")],
    ids=["union", "time zone"],
)
def test_types_without_python_values_are_refused(data, out, column, message):
    write_table(data / "a.arrow", pa.table({"x": column}))
    with pytest.raises(PrepError, match=message):
        build(data, out)


def test_run_end_encoding_is_decoded(data, out):
    runs = pa.RunEndEncodedArray.from_arrays([2, 3, 4], ["a", None, "b"])
    table = pa.table({"runs": runs, "lists": pa.ListArray.from_arrays([0, 3, 3, 3, 4], runs)})
    write_table(data / "a.arrow", table)
    write_shard(data / "b.parquet", [{"runs": "c", "lists": ["d"]}])
    build(data, out)
    [rows] = Loader(Dataset.from_path("runs", out), 5, shuffle=False)
    assert rows == [*table.to_pylist(), {"runs": "c", "lists": ["d"]}]


def test_a_union_can_be_cast_to_json(data, out):
    write_table(data / "a.arrow", pa.table({"x": UNION}))
    build(data, out, cast={"x": "json"})
    assert list(Loader(Dataset.from_path("union", out), 2, shuffle=False)) == [[{"x": "1"}, {"x": '"b"'}]]
