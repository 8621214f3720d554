"""Bad rows, conflicts and limits, and the options that resolve them."""

import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.datasets import (
    assert_both_read,
    assert_rows,
    encode_jsonl,
    make_documents,
    read_stored_rows,
    run_cli,
    write_shard,
)
from zephon_prep import PrepError, build

VALID_ROWS = make_documents(12_000)
BAD_LINES = {
    b"[1, 2]": "holds a list",
    b'"text"': "holds a string",
    b"null": "holds null",
    b'{"id": 1}{"id": 2}': "not valid JSON: extra data",
    b"{'id': 1}": "not valid JSON",
    b'{"text": "caf\xe9"}': "invalid UTF-8",
    b'{"text": "\\ud83d"}': 'field "text" holds a lone surrogate',
    b'{"id": ' + b"9" * 5000 + b"}": "too many digits",
    b'{"id": 1e999}': "too large for any float",
    b'{"id": 1, "id": 2}': "same key twice",
    b'{"a":' * 100_000: "nested deeper",
}


@pytest.mark.parametrize("line", list(BAD_LINES)[::4], ids=lambda line: str(line[:20]))
def test_a_bad_row_is_named_by_its_line_in_the_whole_file(data, out, line):
    write_shard(
        data / "a.jsonl", encode_jsonl(VALID_ROWS[:11_000]) + b"\n" + line + b"\n" + encode_jsonl(VALID_ROWS[11_000:])
    )
    with pytest.raises(PrepError, match=rf"a.jsonl \(line 11002\): .*{BAD_LINES[line]}.*--max-bad-rows"):
        build(data, out, chunk_size="1MB")
    assert not (out / "index.json").exists()


def test_bad_rows_are_skipped_counted_and_listed(data, out):
    step = len(VALID_ROWS) // len(BAD_LINES)
    content = b"".join(
        encode_jsonl(VALID_ROWS[index * step : (index + 1) * step]) + line + b"\n"
        for index, line in enumerate(BAD_LINES)
    )
    path = write_shard(data / "a.jsonl", content)
    with pytest.raises(PrepError, match=r"more than the 10 bad rows"):
        build(data, out, chunk_size="1MB", max_bad_rows=len(BAD_LINES) - 1)
    result = build(data, out, chunk_size="1MB", max_bad_rows=len(BAD_LINES))
    assert (result.rows, result.rows_rejected) == (step * len(BAD_LINES), len(BAD_LINES))
    assert_both_read(out, VALID_ROWS[: result.rows])
    [rejects_file] = (out / "_prep" / "rejects").iterdir()
    assert result.rejects == str(rejects_file)
    for index, (line, reason) in enumerate(zip(rejects_file.read_text().splitlines(), BAD_LINES.values(), strict=True)):
        reject = json.loads(line)
        assert (reject["file"], reject["line"]) == (str(path), (index + 1) * (step + 1))
        assert reason.split(".*")[0] in reject["reason"]
    with pytest.raises(PrepError, match="--max-bad-rows"):  # receipts with rejects are not reused
        build(data, out, chunk_size="1MB")


CONFLICTS = [
    ({"m": {"year": 1}}, {"m": {"year": "x"}}, '"m.year" is int64', "string", "m.year=string"),
    ({"v": True}, {"v": 1}, '"v" is bool', "int64", "v=string"),
    ({"v": [1]}, {"v": ["x"]}, r'"v\[\]" is int64', "string", r"'v\[\]=string'"),
    ({"v": [{"k": 1}]}, {"v": [{"k": {"a": 1}}]}, '"v.k" is int64', "an object", "v.k=json"),
    ({"v": -1}, {"v": 2**63}, '"v" is negative', "too large for int64", "v=string"),
    ({"v": 0.5}, {"v": 2**53 + 1}, '"v" is double', "an integer that no float equals", "v=string"),
]


@pytest.mark.parametrize(("first", "second", "first_kind", "second_kind", "remedy"), CONFLICTS)
def test_a_conflict_between_parquet_shards_names_both_and_the_remedy(
    data, out, first, second, first_kind, second_kind, remedy
):
    write_shard(data / "a.parquet", [first])
    write_shard(
        data / "b.parquet", pa.table({"v": pa.array([2**63], pa.uint64())}) if second == {"v": 2**63} else [second]
    )
    message = rf"{first_kind} in .*a.parquet.* but {second_kind} in .*b.parquet.*--cast {remedy}"
    with pytest.raises(PrepError, match=message):
        build(data, out, max_bad_rows=5)
    assert not (out / "index.json").exists()


def test_parquet_conflicts_are_found_in_footers_and_in_values(data, out):
    write_shard(data / "a.parquet", [{"v": 1}] * 700 + [{"v": 2**53 + 1}])
    write_shard(data / "b.parquet", [{"v": "x"}])
    with pytest.raises(PrepError, match=r'"v" is int64 in .*a.parquet.* but string in .*b.parquet'):
        build(data, out)
    assert not out.exists()
    write_shard(data / "b.parquet", [{"v": 0.5}])
    with pytest.raises(PrepError, match=r"no float equals in .*a.parquet \(row 701\)"):
        build(data, out)


CASTS = [
    (
        "m.v=string",
        [{"m": {"v": 1}}, {"m": {"v": "x"}}, {"m": None}],
        [{"m": {"v": "1"}}, {"m": {"v": "x"}}, {"m": None}],
    ),
    ("v=string", [{"v": True}, {"v": 0.5}, {"v": [1]}], [{"v": "true"}, {"v": "0.5"}, {"v": "[1]"}]),
    ("v=json", [{"v": "x"}, {"v": {"é": [1]}}, {"v": None}], [{"v": '"x"'}, {"v": '{"é":[1]}'}, {"v": None}]),
    ("v[]=string", [{"v": [1, None]}, {"v": ["x"]}], [{"v": ["1", None]}, {"v": ["x"]}]),
    ("v.k=int16", [{"v": [{"k": "7"}]}, {"v": [{"k": 8.0}]}], [{"v": [{"k": 7}]}, {"v": [{"k": 8}]}]),
    ("v=float32", [{"v": [1, 2]}, {"v": [0.5, math.inf]}], [{"v": [1.0, 2.0]}, {"v": [0.5, math.inf]}]),
    ("v=float64", [{"v": 2**53 + 1}, {"v": 0.5}], [{"v": 2.0**53}, {"v": 0.5}]),
]


@pytest.mark.parametrize(("cast", "rows", "expected"), CASTS)
def test_a_cast_gives_the_same_from_either_format(data, out, cast, rows, expected):
    write_shard(data / "a.jsonl", rows * 3000)
    for number, row in enumerate(rows):
        write_shard(data / f"b{number}.parquet", [row])
    build(data, out, cast=dict([cast.split("=")]))
    assert_rows(read_stored_rows(out), expected * 3001)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(("target", "bad_value"), [("int8", 300.0), ("int64", 1.5), ("uint8", -1.0), ("float32", 1e39)])
def test_a_cast_never_wraps_or_truncates(data, out, suffix, target, bad_value):
    write_shard(data / f"a.{suffix}", [{"v": 1.0}] * 9000 + [{"v": bad_value}, {"v": 2.0}])
    result = build(data, out, cast={"v": target}, max_bad_rows=1)
    assert [row["v"] for row in read_stored_rows(out)] == [1] * 9000 + [2]
    with open(result.rejects) as rejects_file:
        assert 9001 in json.load(rejects_file).values()


@pytest.mark.parametrize(
    ("target", "number", "expected"),
    [
        ("string", "1.10", "1.10"),
        ("string", "1e999", "1e999"),
        ("json", '{"a": [0.12345678901234567890123, "x"]}', '{"a":[0.12345678901234567890123,"x"]}'),
        ("int64", "9007199254740993.0", 9007199254740993),
        ("float32", "3.4028235e38", 3.4028234663852886e38),
    ],
)
def test_a_cast_works_from_the_number_as_written(data, out, target, number, expected):
    write_shard(data / "a.jsonl", f'{{"v": {number}, "other": 1.50}}\n'.encode())
    build(data, out, cast={"v": target})
    assert read_stored_rows(out) == [{"v": expected, "other": 1.5}]


def test_only_numbers_are_cast_to_numbers(data, out):
    write_shard(
        data / "a.jsonl", [{"i": "1_0"}, {"i": "0x10"}, {"f": "1e999"}, {"i": "NaN"}, {"i": " 7 ", "f": "-inf"}]
    )
    assert build(data, out, cast={"i": "int64", "f": "float32"}, max_bad_rows=4).rows_rejected == 4
    assert read_stored_rows(out) == [{"i": 7, "f": -math.inf}]


def test_casts_of_maps_and_times(data, out):
    columns = {
        "m": pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.int64())),
        "t": pa.array([123456789, None, 0], pa.time64("ns")),
        "far": pa.array([0, None, 2**62], pa.timestamp("us")),
    }
    write_shard(data / "a.parquet", pa.table(columns))
    build(data, out, cast=dict.fromkeys(["m.value", "t", "far"], "string"), max_bad_rows=1)
    first = {"m": [("k", "1")], "t": "00:00:00.123456789", "far": "1970-01-01T00:00:00"}
    assert read_stored_rows(out) == [first, dict.fromkeys(first)]


def test_different_extension_types_conflict(data, out):
    import pandas as pd

    for unit in "MD":
        pd.DataFrame({"p": pd.period_range("2020-01", periods=2, freq=unit)}).to_parquet(data / f"{unit}.parquet")
    assert "pandas.period" in run_cli("build", data, "--out", out).stderr
    with pytest.raises(PrepError, match="pandas.period.*Write both with the same type"):
        build(data, out)


@pytest.mark.parametrize("columns", [["text"], ["m", "text"]])
def test_columns_ignores_invalid_unselected_fields(data, out, columns):
    rows = [{**row, "m": {"a": 1}, "m.a": 2} for row in VALID_ROWS]
    rows[-1]["m"] = {"a": 1, "late": 2}
    cast = {"m": "struct"} if "m" in columns else {}
    write_shard(data / "a.jsonl", [{**row, "junk": [1, "x", {f"k{row['id']}": 2**70}]} for row in rows])
    write_shard(data / "b.parquet", rows)
    build(data, out, columns=columns, cast=cast)
    actual = read_stored_rows(out)
    assert_rows(actual, [{name: row[name] for name in columns} for row in rows] * 2)
    assert set(actual[-1]) == set(columns)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("option", [{"columns": ["id", "txet"]}, {"cast": {"txet": "string"}}])
def test_a_field_that_no_row_has_is_an_error(data, out, suffix, option):
    write_shard(data / f"a.{suffix}", VALID_ROWS[:10])
    with pytest.raises(PrepError, match='"txet", but no row has that field'):
        build(data, out, **option)


def test_padding_keys_that_are_data_is_refused_with_the_remedy(data, out):
    rows = [{"counts": {f"word{number}": 1}} for number in range(100_000)]
    write_shard(data / "a.jsonl", rows)
    with pytest.raises(PrepError, match=r"too many distinct keys.*The limit is.*--cast counts=json"):
        build(data, out, cast={"counts": "struct"})
    assert build(data, out, cast={"counts": "json"}).rows == len(rows)


def test_a_line_over_the_size_limit_is_rejected(data, out):
    with (data / "a.jsonl").open("wb") as file:
        file.write(b'{"a": 1}\n{"a": "')
        file.truncate(300_000_000)
    with pytest.raises(PrepError, match=r"line 2\).*limit of 256 MB"):
        build(data, out)


def test_corruption_inside_parquet_is_reported(data, out):
    invalid_utf8 = pa.array([b"fine", b"\xff"]).view(pa.string())
    write_shard(data / "a.parquet", pa.table({"text": invalid_utf8}))
    write_shard(data / "b.parquet", pa.Table.from_arrays([pa.array([1]), pa.array([2])], ["v", "v"]))
    with pytest.raises(PrepError, match='b.parquet has two columns named "v"'):
        build(data, out)
    pq.write_table(pa.Table.from_pylist(VALID_ROWS), data / "b.parquet", compression="none", write_page_checksum=True)
    write_shard(
        data / "b.parquet", (data / "b.parquet").read_bytes().replace(VALID_ROWS[5000]["text"].encode(), b"0" * 200)
    )
    with pytest.raises(PrepError, match=r"(?s)a.parquet.*UTF-?8.*b.parquet is truncated or corrupt"):
        build(data, out)
