"""JSON arrays as sources."""

import codecs
import gzip
import io
import json
import random
import tracemalloc

import pytest

from tests.support.datasets import encode_jsonl, make_documents, read_stored_rows, write_shard
from tests.support.http_server import FileServer
from tests.support.readers import read_with_loader
from zephon_prep import PrepError, build
from zephon_prep.errors import DataError
from zephon_prep.formats.json_array.scanner import read_element_blocks

ROWS = [{**row, "text": row["text"] + 'é", ]}\\\n'} for row in make_documents(300)]
COMPACT = json.dumps(ROWS, separators=(",", ":")).encode()
PRETTY = json.dumps(ROWS, indent=4, ensure_ascii=False)


def scan_elements(content, read_bytes):
    blocks = read_element_blocks(io.BytesIO(content), "a.json", read_bytes)
    return [json.loads(line.decode()) for block in blocks for _, line in block.iter_lines()]


def make_value(rng, depth=0):
    def make_text():
        return "".join(rng.choices('\\\\\\"",[]{}: \né', k=rng.choice([0, 1, 3, 8, 70])))

    match rng.randrange(4 if depth < 3 else 2):
        case 0:
            return make_text()
        case 1:
            return rng.choice([None, True, 1, -2.5])
        case 2:
            return [make_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return {make_text(): make_value(rng, depth + 1) for _ in range(rng.randrange(3))}


def test_the_scanner_agrees_with_json_loads():
    rng = random.Random(0)
    for _ in range(1500):
        values = [make_value(rng) for _ in range(rng.randrange(5))]
        content = bytearray(json.dumps(values, indent=rng.choice([None, 1, "\t", 20])).encode())
        for _ in range(rng.choice([0, 0, 1, 2])):
            offset = rng.randrange(len(content) + 1)
            content[offset : offset + rng.choice([0, 1, 1000])] = rng.choice(
                [b"", *(bytes([c]) for c in b'\\",[]{}\n1')]
            )
        try:
            expected = json.loads(content)
        except ValueError:
            expected = None
        read_bytes = rng.choice([1, 7, 64, 4096])
        if isinstance(expected, list):
            assert scan_elements(content, read_bytes) == expected, content
        else:
            with pytest.raises((DataError, ValueError)):
                scan_elements(content, read_bytes)


def test_the_scanner_holds_one_block_at_a_time():
    stream = io.BytesIO(b"[" + b",".join([COMPACT[1:-1]] * 100) + b"]")
    tracemalloc.start()
    try:
        assert sum(block.row_count for block in read_element_blocks(stream, "a.json", 1 << 16)) == 100 * len(ROWS)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_every_spelling_gives_the_same_rows_locally_and_remotely(data, tmp_path):
    files = {
        "compact.json": COMPACT,
        "pretty.json": PRETTY.encode(),
        "windows.json": codecs.BOM_UTF8 + PRETTY.replace("\n", "\r\n").encode(),
        "utf-16.json": PRETTY.encode("utf-16"),
        "compressed.json.gz": gzip.compress(COMPACT),
        "misnamed.jsonl": b"\n" + COMPACT + b"\n",
        "empty.json": b"[ ]",
    }
    build([write_shard(data / name, content) for name, content in files.items()], tmp_path / "local")
    with FileServer(data) as server:
        build([f"{server.url}/{name}" for name in files], tmp_path / "remote")
    assert read_stored_rows(tmp_path / "local") == read_stored_rows(tmp_path / "remote") == ROWS * 6


def test_a_large_array_is_read_once_where_its_file_is_split(data, out):
    rows = make_documents(22_000)
    build(write_shard(data / "a.json", json.dumps(rows, indent=2).encode()), out, chunk_size="1MB")
    assert read_stored_rows(out) == rows


def test_elements_are_typed_as_lines_are(data, tmp_path):
    rows = [{"id": "007", "arguments": {"a": 1}}, {"id": 8, "arguments": {"b": [2.5]}}]
    build(write_shard(data / "a.json", json.dumps(rows, indent=2).encode()), tmp_path / "array")
    build(write_shard(data / "b.jsonl", encode_jsonl(rows)), tmp_path / "lines")
    assert read_stored_rows(tmp_path / "array") == read_stored_rows(tmp_path / "lines")
    assert read_with_loader(tmp_path / "array") == rows


@pytest.mark.parametrize("element", [b"5", b"null", b'[{"a": 1}]', b'{"a": }', b'{"a": 1, "b": "x\ny"}'])
def test_a_bad_element_is_named_by_its_number(data, out, element):
    path = write_shard(data / "a.json", b'[\n{"a": 1, "b": ""},\n\n%s,\n{"a": 3, "b": ""}]' % element)
    with pytest.raises(PrepError, match=r"a.json \(element 2\)"):
        build(path, out)
    build(path, out, max_bad_rows=1)
    assert [row["a"] for row in read_stored_rows(out)] == [1, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'[{"a": 1}, {"a": 2}', "truncated.*element 2"),
        (b'[{"a": 1}, {"a": "]', "truncated.*element 2"),
        (b'[{"a": 1}]\n[{"a": 2}]', "text after its JSON array"),
        (b'[{"a": 1},]', r"element 2\).*extra comma"),
        (b'[{"a": 1}}', r"element 1\).*closes no object"),
    ],
)
def test_an_invalid_array_fails_despite_max_bad_rows(data, out, content, message):
    with pytest.raises(PrepError, match=message):
        build(write_shard(data / "a.json", content), out, max_bad_rows=100)
