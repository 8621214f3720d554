"""--reader: a user's function that yields the rows of one file."""

import datetime
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import zephon_prep
from tests.support.datasets import assert_rows, write_shard
from tests.support.http_server import FileServer
from tests.support.readers import read_with_loader
from zephon_prep.errors import PrepError
from zephon_prep.operations.submit.bundle import JOB_FILE, Bundle

READER = b"""
import os

def read(path):
    for line in open(path):
        yield {"name": os.path.basename(path), "text": line.strip(), "raw": line.encode()}
"""
TRANSFORM = b"def run(batch):\n    return batch.select(['text'])\n"


@pytest.fixture
def reader(data, tmp_path):
    write_shard(data / "a.log", b"one\ntwo\n")
    return f"{write_shard(tmp_path / 'code/lines.py', READER)}:read"


def read_texts(out):
    return [row["text"] for row in read_with_loader(out)]


def build_rows(data, out, rows, **options):
    write_shard(data / "a.log", b"")
    zephon_prep.build(data, out, reader=lambda path: rows, **options)
    return read_with_loader(out)


def test_reader_is_tracked_like_a_transform(data, out, reader, tmp_path):
    zephon_prep.build(data, out, reader=reader)
    assert read_with_loader(out)[0] == {"name": "a.log", "text": "one", "raw": b"one\n"}
    with pytest.raises(PrepError, match='requires the reader "lines.py:read"'):
        zephon_prep.reindex(out)
    with pytest.raises(PrepError, match="--rebuild"):
        zephon_prep.build(data, out)
    write_shard(tmp_path / "code/lines.py", READER.replace(b"strip()", b"strip().upper()"))
    zephon_prep.reindex(out, reader=reader)
    [chunk] = [path for path in out.glob("*.bin") if path.name in (out / "index.json").read_text()]
    chunk.unlink()
    zephon_prep.verify(out, repair=True, reader=reader)
    assert read_texts(out) == ["ONE", "TWO"]


@pytest.mark.parametrize("engine", ["local", "ray"])
def test_remote_file_with_a_transform(data, out, reader, tmp_path, engine, request):
    transform = write_shard(tmp_path / "other/clean.py", TRANSFORM.replace(b"'text'", b"'name', 'text'"))
    options = {"ray_address": request.getfixturevalue("ray_head").address} if engine == "ray" else {}
    with FileServer(data) as server:
        zephon_prep.build(f"{server.url}/a.log", out, reader=reader, transform=f"{transform}:run", **options)
    assert read_with_loader(out) == [{"name": "a.log", "text": text} for text in ("one", "two")]


def test_submitted_job_has_the_digests_of_a_local_one(data, out, reader, tmp_path):
    transform = write_shard(tmp_path / "other/clean.py", TRANSFORM)
    options = {"sources": [str(data)], "out": str(out), "reader": reader, "transform": f"{transform}:run"}
    zephon_prep.build(**options)
    receipts = set(out.glob("_prep/receipts/*"))
    for path in out.glob("*.bin"):
        path.unlink()
    (bundle := tmp_path / "bundle").mkdir()
    Bundle(bundle).pack(options)
    for path in (transform, tmp_path / "code/lines.py"):
        path.unlink()
    command = [sys.executable, "-m", "zephon_prep", "build", "--job", JOB_FILE]
    subprocess.run(command, cwd=bundle, env=os.environ | {"PYTHONPATH": str(bundle)}, check=True)
    assert set(out.glob("_prep/receipts/*")) == receipts
    assert read_texts(out) == ["one", "two"]


def test_other_files_must_be_declared(data, out, reader, tmp_path):
    prefix = write_shard(tmp_path / "prefix.txt", b"a")

    def read(path):
        yield {"text": prefix.read_text()}

    with pytest.raises(PrepError, match=r"the reader reads .*prefix\.txt"):
        zephon_prep.build(data, out, reader=read)
    for text in ("a", "b"):
        prefix.write_text(text)
        zephon_prep.build(data, out, reader=read, transform_input=prefix)
        assert read_texts(out) == [text]


def test_changed_reader_cannot_move_held_out_rows(data, out, reader, tmp_path):
    write_shard(data / "a.log", b"\n".join(b"%d" % number for number in range(50)))
    for _ in range(2):
        zephon_prep.build(data, out, reader=reader, val_fraction=0.5)
    write_shard(tmp_path / "code/lines.py", READER.replace(b"line.strip()", b"line"))
    with pytest.raises(PrepError, match="move rows"):
        zephon_prep.reindex(out, reader=reader)


def test_held_out_shards_are_checked_through_the_reader(data, out):
    def read(path):
        with open(path) as file:
            return [{"text": text, "raw": b"x", "irregular": {text: 1}} for text in file.read().split()]

    write_shard(data / "a.log", b"one two")
    write_shard(data / "b.log", b"three four")
    zephon_prep.build(data, out, reader=read, val_shards=1)
    write_shard(data / "a.log", b"one two three")
    write_shard(data / "b.log", b"four five")
    with pytest.raises(PrepError, match="held out"):
        zephon_prep.reindex(out, reader=read)


def test_values_are_exact(data, out):
    date = datetime.datetime(2020, 1, 2, 3, 4, 5, 6)
    rows = [
        {"a": {"x": 1}, "b": 2**70, "c": "2020-01-01", "d": {"bytes": b"\0", "path": None}, "e": [b"x"], "f": date},
        {"a": {"y": [None]}, "b": 1, "c": None, "d": None, "e": [], "g": float("nan")},
    ]
    actual = build_rows(data, out, rows)
    assert_rows(actual, rows)
    assert [row["a"] for row in actual] == [row["a"] for row in rows]
    assert list(actual[0]) == list("abcdefg")


def test_dicts_batches_and_dataframes_keep_their_order(data, out, reader):
    def read(path):
        import pandas as pd

        row = {"id": 0, "tags": []}
        for _ in range(2):  # one dict, modified after it was yielded
            yield row
            row["id"] += 1
            row["tags"].append("x")
        yield pa.table({"id": [2]})
        yield {"id": 3}
        yield pd.DataFrame({"id": [4]})

    zephon_prep.build(data, out, reader=read)
    assert_rows(
        read_with_loader(out), [{"id": 0, "tags": []}, {"id": 1, "tags": ["x"]}, *({"id": i} for i in (2, 3, 4))]
    )


def test_bad_rows_leave_the_columns_aligned(data, out):
    rows = [{"raw": b"%d" % index, "number": str(index), "text": b"x"} for index in range(3000)]
    rows[5]["number"], rows[1700]["text"], rows[2900]["extra"] = "five", b"\xff", "\ud800"
    actual = build_rows(data, out, rows, cast={"number": "int64", "text": "string"}, max_bad_rows=3)
    kept = [index for index in range(3000) if index not in (5, 1700, 2900)]
    assert_rows(actual, [{"raw": b"%d" % index, "number": index, "text": "x"} for index in kept])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"a": b"x"}, {"a": "x"}], "no exact Arrow type"),
        ([{"a": {1: "x"}}], "not a string"),
        ([{"a": {"b": b"x"}}, {"a": {"c": b"x"}}], "differ in their keys"),
        ([{"a": np.zeros((1, 2))}, {"a": np.zeros((2, 1))}], "differ in shape"),
        ([{1: "x"}], "must be strings"),
        (["text"], "gave str"),
        (None, "gave NoneType"),
        (1, "(?s)failed on .*a.log.*TypeError"),
    ],
)
def test_invalid_result_is_an_error(data, out, rows, message):
    with pytest.raises(PrepError, match=message):
        build_rows(data, out, rows)
