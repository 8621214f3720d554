"""Irregular fields are stored as Arrow's JSON type, and each row reads as its line."""

import datetime
import itertools
import json
import math
import random

import numpy as np
import pyarrow as pa
import pytest

from tests.support.datasets import (
    assert_rows,
    hash_chunks,
    make_documents,
    read_stored_rows,
    read_with_litdata,
    run_cli,
    run_json,
    write_shard,
)
from zephon_prep import PrepError, build
from zephon_prep.errors import RowLocation
from zephon_prep.formats.jsonl.decoder import JsonlDecoder
from zephon_prep.formats.jsonl.lines import Block
from zephon_prep.formats.jsonl.sample_fields import infer_fields
from zephon_prep.reader import Dataset, DatasetInspector, Loader
from zephon_prep.schema.casts import Selection
from zephon_prep.schema.observations import IrregularFieldError, Schema
from zephon_prep.schema.values import to_python_rows


def read_rows(path, **settings):
    return [
        row
        for batch in Loader(Dataset.from_path("a", path), 500, shuffle=False, drop_last=False, **settings)
        for row in batch
    ]


def assert_exact(actual, expected):
    """Compare as `assert_rows`, but nested keys must be equal too."""

    def list_keys(value):
        if isinstance(value, dict):
            return {key: list_keys(member) for key, member in value.items()}
        return list(map(list_keys, value)) if isinstance(value, list) else None

    assert_rows(actual, expected)
    for row, expected_row in zip(actual, expected, strict=True):
        assert list_keys(row) == dict.fromkeys(row) | list_keys(expected_row)


def make_large_rows(value, start=0):
    """Return over 1 MB of rows, which is a unit of its own at the smallest unit size."""
    return [{**row, "x": value} for row in make_documents(600, start, 2000)]


def make_call(arguments):
    return {"messages": [{"role": "tool", "calls": [{"name": "f", "arguments": arguments}]}]}


def make_nested(depth):
    return {"a": make_nested(depth - 1)} if depth else 1


CASES = {
    "tool arguments": (
        [make_call(value) for value in ({"a": 3}, {"a": 0.5}, {"b": "x"}, {})],
        ["messages.calls.arguments"],
    ),
    "one argument": ([make_call({"a": value, "b": 1}) for value in ("x", 1, [2])], ["messages.calls.arguments.a"]),
    "null or absent": ([{"x": {"a": 1, "b": None}}, {"x": {"a": 1}}, {"x": None}, {}], ["x"]),
    "list items": ([{"x": [1, "1", None]}, {"x": []}, {"x": None}], ["x[]"]),
    "NaN beside text": ([{"x": "NaN"}, {"x": math.nan}, {"x": -math.inf}], ["x"]),
    "keys are data": ([{"x": {str(index): [0]}} for index in range(12_000)], ["x"]),
    "a wide object": ([{"x": dict.fromkeys(map(str, range(11_000)), 1)}], ["x"]),
    "big integers": ([{"x": 1, "y": 0.5, "z": -1}, {"x": -(10**30), "y": 2**53 + 1, "z": 2**63}], ["x", "y", "z"]),
    "deep nesting": ([make_nested(70)], [".".join("a" * 60)]),
    "regular": ([{"x": {"a": 1, "b": None}}, {"x": {"b": "y", "a": 0.5}}, {"y": [{"c": None}]}] * 3000, []),
    "a late absent key": ([{"x": [{"a": None, "b": 1}]}] * 20_000 + [{"x": [{"b": 1}]}], ["x[]"]),
    "text that resembles keys": (
        [{"x": {"a": None, "b": "c"}}] * 9000 + [{"x": {"b": ":"}}, {"x": {"b": '":'}}],
        ["x"],
    ),
    "a late absent key with a quote": ([{"x": {'"': None}}] * 9000 + [{"x": {}}], ["x"]),
}


@pytest.mark.parametrize(("rows", "names"), CASES.values(), ids=CASES)
def test_each_row_equals_its_line(data, out, rows, names):
    write_shard(data / "a.jsonl", rows)
    assert build(data, out).json_fields == names
    assert_exact(read_rows(out), rows)


@pytest.mark.parametrize("layout", ["arrow", "pytree"])
def test_every_batch_format_has_the_values(data, out, layout):
    values = ["1", 1, [{"a": 10**30}]]
    rows = [{"m": {"k": 1, "v": value}, "x": value} for value in values]
    write_shard(data / "a.jsonl", rows)
    result = run_cli("build", data, "--out", out, "--layout", layout)
    assert '"m.v", "x"' in result.stdout and "litdata and Zephon return them as text" in result.stdout
    dataset = Dataset.from_path("a", out)
    assert read_rows(out) == list(DatasetInspector(dataset)) == rows
    for batch_format in ("numpy", "pandas"):
        [batch] = Loader(dataset, 3, shuffle=False, batch_format=batch_format)
        assert list(batch["x"]) == values and list(batch["m"]) == [row["m"] for row in rows]
    [batch] = Loader(dataset, 3, shuffle=False, batch_format="arrow")
    assert batch.schema.field("x").type == pa.json_() and to_python_rows(batch) == rows
    assert [json.loads(row["x"]) for row in read_with_litdata(out)] == values


def test_foreign_parquet_is_decoded(data, out):
    texts = ['"Hello."', "[NaN]", str(10**30), None, "not JSON"]
    columns = {
        "x": pa.array(texts, pa.json_()),
        "until": pa.array([0, 2**63 - 1, None, 0, 0], pa.timestamp("us")),
        "days": pa.array([[0], [2**31 - 1], None, [], []], pa.list_(pa.date32())),
        "day": pa.array([0, 2**31 - 1, None, 0, 0], pa.date32()),
    }
    write_shard(data / "a.parquet", pa.table(columns))
    build(data, out)
    for path in (data, out):
        rows = read_rows(path)
        assert_rows([row["x"] for row in rows], ["Hello.", [math.nan], 10**30, None, "not JSON"])
        assert [row["until"] for row in rows[:3]] == [
            datetime.datetime(1970, 1, 1),
            np.datetime64(2**63 - 1, "us"),
            None,
        ]
        assert [row["days"] for row in rows[:2]] == [[datetime.date(1970, 1, 1)], [np.datetime64(2**31 - 1, "D")]]
        for batch_format in ("numpy", "pandas"):
            [batch] = Loader(Dataset.from_path("a", path), 5, shuffle=False, batch_format=batch_format)
            assert batch["x"][0] == "Hello." and batch["day"][1] == np.datetime64(2**31 - 1, "D")


@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": 1}, {"transform": lambda batch: batch}, {"val_shards": 1}],
    ids=lambda options: "".join(options),
)
def test_the_choice_covers_units_that_are_each_regular(data, out, options):
    rows = make_large_rows({"a": 1}) + make_large_rows({"b": 1}, 600)
    write_shard(data / "a.jsonl", rows[:600])
    write_shard(data / "b.jsonl", rows[600:])
    assert build(data, out, chunk_size="1MB", **options).json_fields == ["x"]
    paths = [out / "train", out / "val"] if "val_shards" in options else [out]
    assert_exact(sorted((row for path in paths for row in read_rows(path)), key=lambda row: row["id"]), rows)
    assert not build(data, out, chunk_size="1MB", **options).units_converted


def test_many_late_fields_are_all_found(data, out):
    rows = []
    for index in range(5):
        shard = [{**row, f"k{index}": 1} for row in make_large_rows(1, len(rows))] + [{f"k{index}": "x"}]
        rows += shard
        write_shard(data / f"{index}.jsonl", shard)
    assert len(build(data, out, chunk_size="2MB", workers=1).json_fields) == 5
    assert_exact(read_rows(out), rows)


def test_casts(data, out):
    write_shard(
        data / "a.jsonl", [{"x": {"a": {"p": 1}}, "y": {"n": "1"}, "z": 1}, {"x": {"a": {}}, "y": {}, "z": "1"}]
    )
    assert build(data, out, cast={"y.n": "int8", "z": "json"}).json_fields == ["x.a", "y"]
    assert read_rows(out) == [{"x": {"a": {"p": 1}}, "y": {"n": 1}, "z": "1"}, {"x": {"a": {}}, "y": {}, "z": '"1"'}]
    assert build(data, out, cast={"x": "struct", "y": "struct"}).json_fields == ["z"]
    assert read_stored_rows(out)[1] == {"x": {"a": {"p": None}}, "y": {"n": None}, "z": '"1"'}


def test_an_update_turns_only_new_fields_into_json(data, out, tmp_path):
    write_shard(data / "a.jsonl", [{"x": {"a": 1}}])
    build(data, out)
    write_shard(data / "b.jsonl", [{"y": 1}, {"y": "1"}])
    assert build(data, out).json_fields == ["y"]
    build(data, tmp_path / "fresh")
    assert hash_chunks(out) == hash_chunks(tmp_path / "fresh")
    write_shard(data / "c.jsonl", [{"x": {"b": 1}}])
    with pytest.raises(PrepError, match=r'field "x" .*c\.jsonl.*--rebuild.*--cast x='):
        build(data, out)
    assert build(data, out, rebuild=True).json_fields == ["x", "y"]


def test_a_val_key_that_becomes_json_keeps_its_split(data, out):
    write_shard(data / "a.jsonl", [{"id": f"é{index}"} for index in range(100)])
    build(data, out, val_fraction=0.5, val_key="id")
    held_out = read_rows(out / "val")
    write_shard(data / "b.jsonl", [{"id": 1}])
    assert build(data, out, val_fraction=0.5, val_key="id", rebuild=True).json_fields == ["id"]
    assert [row for row in read_rows(out / "val") if row["id"] != 1] == held_out


@pytest.mark.parametrize("chunk_size", ["1MB", "64MB"])
@pytest.mark.parametrize(
    "options", [{}, {"columns": ["id", "x"]}, {"transform": lambda batch: batch}], ids=lambda options: "".join(options)
)
def test_names_that_differ_in_letter_case(data, out, options, chunk_size):
    write_shard(data / "a.jsonl", make_large_rows(1))
    write_shard(data / "b.jsonl", [{"id": 1, "X": 1}])
    with pytest.raises(PrepError, match=r'"X" in .*b\.jsonl and field "x" in .*a\.jsonl'):
        build(data, out, chunk_size=chunk_size, **options)
    write_shard(data / "c.jsonl", [{"id": 1, "x": 1, "X": 1}])
    assert build(data, out, chunk_size=chunk_size, **options).rows == 602


def decode_lines(lines, **settings):
    rejects = []
    selection = Selection(exact_values=True, **settings)
    decoder = JsonlDecoder(Schema(), selection, lambda origin, reason: rejects.append((origin.number, reason)))
    batches = decoder.decode([Block("\n".join(lines).encode(), RowLocation("a", 1))])
    return [row for batch in batches for row in to_python_rows(batch)], rejects


@pytest.mark.parametrize(
    "line", ['{"x":{"a":1,"a":2}}', '{"x":1,"x":"\\u003A"}', '{"x":["\\ud800"]}', '{"x":[1e999]}', "[]"]
)
def test_bad_rows_are_found_inside_json_fields(line):
    rows, rejects = decode_lines(['{"x":[1,"a:b"]}'] * 9000 + [line], json_fields=[("x",)])
    assert len(rows) == 9000 and [number for number, _ in rejects] == [9001]


def test_the_required_field():
    lines = ["{}", *['{"text":"a"}'] * 9000, '{"text":null}', '{"text":NaN}', '{"text":"a"}']
    rows, rejects = decode_lines(lines, required_field="text")
    assert len(rows) == 9001
    assert rejects == [(1, 'field "text" is missing'), (9002, 'field "text" is null'), (9003, 'field "text" is NaN')]
    assert decode_lines(lines[:3], required_field="body")[1] == []
    with pytest.raises(PrepError, match="--cast text=string") as error:
        decode_lines(['{"text":"a"}', '{"text":1}'], required_field="text")
    assert not isinstance(error.value, IrregularFieldError)


def make_generator(rng, depth=0):
    """Return a function that generates values of one random type, and rarely of another."""
    scalars = [
        lambda: "".join(rng.choices('a:"\\\né😀', k=rng.randrange(9))),
        lambda: rng.randint(-9, 9),
        lambda: rng.choice([rng.random(), 1, 1e300]),
        lambda: rng.random() < 0.5,
    ]
    outliers = [None, math.nan, 2**53 + 1, 2**63, 10**25, "x", [], {}, [{"a": None}]]
    kind = rng.choice(["scalar", "list", "object", "object"]) if depth < 3 else "scalar"
    outlier_rate, null_rate, absence_rate = (rng.choice([0, 0, 0, 0.001, 0.3]) for _ in range(3))
    scalar = rng.choice(scalars)
    children = {key: make_generator(rng, depth + 1) for key in ("a", "é", "") if kind != "scalar"}

    def generate():
        if rng.random() < outlier_rate:
            return rng.choice(outliers)
        if rng.random() < null_rate:
            return None
        if kind == "object":
            return {key: child() for key, child in children.items() if rng.random() >= absence_rate}
        return [children["a"]() for _ in range(rng.randrange(3))] if kind == "list" else scalar()

    return generate


@pytest.mark.parametrize("seed", range(6))
def test_random_json_equals_json_loads_at_any_chunk_size(data, tmp_path, seed):
    rng = random.Random(seed)
    generators, lines = {key: make_generator(rng) for key in "pqr"}, []
    for number in range(3):
        rows = ({"pad": "x" * 900} | {key: generate() for key, generate in generators.items()} for _ in range(700))
        shard = [json.dumps(row, ensure_ascii=seed % 2) for row in rows]
        write_shard(data / f"{number}.jsonl", "\n".join(shard).encode())
        lines += shard
    summaries = [build(data, tmp_path / size, chunk_size=size) for size in ("100kB", "64MB")]
    assert summaries[0].json_fields == summaries[1].json_fields and summaries[0].units > summaries[1].units
    for size in ("100kB", "64MB"):
        assert_exact(read_rows(tmp_path / size), list(map(json.loads, lines)))


@pytest.mark.parametrize("values", list(itertools.permutations([-1, 2**63, 0.5])), ids=str)
def test_the_choice_does_not_depend_on_the_order_of_numbers(values):
    lines = [(RowLocation("a", 1), json.dumps({"x": value}).encode()) for value in values]
    assert infer_fields(lines) == ([pa.field("x", pa.json_())], [])


@pytest.mark.parametrize(
    ("corrected", "names"), [(None, []), ([{"a": 2}], []), ([{"a": "2"}], ["x.a"]), ([{"c": 1}], ["x"])], ids=str
)
def test_an_update_without_the_irregular_rows_equals_a_new_build(data, out, tmp_path, corrected, names):
    write_shard(data / "a.jsonl", [{"x": {"a": 1}}] * 9)
    path = write_shard(data / "b.jsonl", [{"x": {"b": 1, "z": 1}}])
    assert build(data, out).json_fields == ["x"]
    path.unlink()
    if corrected:
        write_shard(path, [{"x": value} for value in corrected])
    assert build(data, out, allow_removed=True).json_fields == build(data, tmp_path / "new").json_fields == names
    assert hash_chunks(out) == hash_chunks(tmp_path / "new")


def test_a_field_that_is_still_irregular_converts_nothing_again(data, out):
    for name, key in zip("abc", "ppq", strict=True):
        write_shard(data / f"{name}.jsonl", make_large_rows({key: 1}))
    build(data, out, chunk_size="2MB")
    (data / "a.jsonl").unlink()
    summary = build(data, out, chunk_size="2MB", allow_removed=True)
    assert (summary.json_fields, summary.units_converted) == (["x"], 0)


def test_a_split_that_is_updated_alone_keeps_the_fields_of_all(data, out):
    write_shard(data / "train.jsonl", [{"x": {"a": 1}}])
    write_shard(data / "test.jsonl", [{"x": {"b": 1}}])
    build(data, out)
    write_shard(data / "train.jsonl", [{"x": {"a": 1}}, {"x": {"a": 2}}])
    assert run_json("reindex", out / "train")["json_fields"] == ["x"]


def test_a_transform_may_expect_text_before_the_field_has_proved_irregular(data, out, tmp_path):
    def count_keys(batch):
        return pa.table({"count": [len(json.loads(text)) for text in batch["x"].to_pylist()]})

    write_shard(data / "a.jsonl", make_large_rows({"a": 1}))
    with pytest.raises(PrepError, match=r"(?s)the transform .* failed on .*TypeError"):
        build(data, out, chunk_size="1MB", transform=count_keys)
    write_shard(data / "b.jsonl", make_large_rows({"b": 1}))
    assert build(data, out, chunk_size="1MB", transform=count_keys).rows == 1200


def test_casts_of_the_json_type_equal_those_of_the_lines(data, out, tmp_path):
    write_shard(data / "a.jsonl", [{"x": value, "y": value, "z": [{"v": value}]} for value in ("1", 2, None)])
    build(data, out)
    for source, name in ((data, "from-lines"), (out, "from-dataset")):
        build(source, tmp_path / name, cast={"x": "string", "y": "int8", "z": "json"})
    assert read_rows(tmp_path / "from-dataset") == read_rows(tmp_path / "from-lines")


def test_irregular_objects_beside_a_parquet_struct_name_the_cast(data, out):
    write_shard(data / "a.parquet", [{"x": {"a": 1, "b": 2}}])
    write_shard(data / "b.jsonl", [{"x": {"a": 1}}, {"x": {"b": 2}}])
    with pytest.raises(PrepError, match=r"an object in .*but JSON .*--cast x=struct"):
        build(data, out)
    assert build(data, out, cast={"x": "struct"}).rows == 3
