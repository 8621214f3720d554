"""Write sources, run the command, and read datasets back through the outside readers."""

import hashlib
import json
import math
import random
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import fork_server

COMMAND = [sys.executable, "-m", "zephon_prep"]


def encode_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def write_shard(path, rows):
    """Rows as JSONL or Parquet, by the path's suffix; bytes as they are."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(rows, bytes):
        path.write_bytes(rows)
    elif path.suffix == ".parquet":
        pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), path, row_group_size=500)
    else:
        path.write_bytes(encode_jsonl(rows))
    return path


def make_documents(count, start=0, length=200):
    """Rows with distinct ids, and text that compresses about as prose does."""
    rng = random.Random(start)
    return [{"id": index, "text": rng.randbytes(length // 2).hex()} for index in range(start, start + count)]


def run_cli(*arguments, **settings):
    """Any of `settings` but `cwd` starts a new interpreter, as does Ray, which cleans up when the interpreter exits."""
    arguments = list(map(str, arguments))
    if settings.keys() <= {"cwd"} and not {"ray", "--ray-address", "submit"} & set(arguments):
        result = fork_server.run_command(arguments, **settings)
    else:
        result = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, **settings)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def run_json(*arguments, **settings):
    result = run_cli(*arguments, "--json", **settings)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def read_index(out):
    return json.loads((Path(out) / "index.json").read_bytes())


def hash_chunks(out):
    """Each published chunk's name, with the checksum of what is really stored."""
    names = [chunk["filename"] for chunk in read_index(out)["chunks"]]
    return [(name, hashlib.sha256((Path(out) / name).read_bytes()).hexdigest()) for name in names]


def snapshot_files(directory):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in Path(directory).rglob("*") if path.is_file()}


def snapshot_data(directory):
    """As `snapshot_files`, without the run records, to which every command adds one."""
    return {path: state for path, state in snapshot_files(directory).items() if not path.match("_prep/runs/*")}


def read_stored_batches(out):
    """Straight from the chunks, where a test is not about any reader."""
    for chunk in read_index(out)["chunks"]:
        content = pa.py_buffer((Path(out) / chunk["filename"]).read_bytes())
        yield from pa.ipc.open_file(content[4 * (chunk["chunk_size"] + 2) : -12]).read_all().to_batches()


def read_stored_rows(out):
    return [row for batch in read_stored_batches(out) for row in batch.to_pylist()]


def read_with_litdata(out, keep=lambda row: row, **settings):
    import litdata

    return list(map(keep, litdata.StreamingDataset(str(out), shuffle=False, **settings)))


def read_with_zephon(out, keep=lambda row: row, **settings):
    from zephon.debug import DatasetInspector
    from zephon.io import Dataset

    dataset = Dataset.from_path("test", str(out))
    with DatasetInspector(dataset, **settings) as samples:
        shards = zip(dataset.ids(), dataset.counts(), strict=True)
        return [keep(row) for shard, count in shards for row in samples.read_many(shard, list(range(count)))]


def is_equivalent(actual, expected):
    """Equal but for the two changes allowed: a missing key reads as None, and an integer may be the equal float."""
    if isinstance(expected, dict):
        return isinstance(actual, dict) and all(
            is_equivalent(actual.get(key), expected.get(key)) for key in {*actual, *expected}
        )
    if isinstance(expected, list | tuple):
        return (
            type(actual) is type(expected)
            and len(actual) == len(expected)
            and all(map(is_equivalent, actual, expected, strict=True))
        )
    if isinstance(expected, float) and math.isnan(expected):
        return isinstance(actual, float) and math.isnan(actual)
    return actual == expected and (type(actual) is type(expected) or (type(expected), type(actual)) == (int, float))


def assert_rows(actual, expected):
    assert len(actual) == len(expected)
    for index, (row, expected_row) in enumerate(zip(actual, expected, strict=True)):
        assert is_equivalent(row, expected_row), f"row {index}: {str(row)[:500]} is not {str(expected_row)[:500]}"


def assert_both_read(out, expected):
    assert_rows(read_with_litdata(out), expected)
    assert_rows(read_with_zephon(out), expected)
