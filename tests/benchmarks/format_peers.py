"""`litdata.optimize` fed by each format's usual library: python -m tests.benchmarks.format_peers FORMAT SOURCES OUT"""

import csv
import json
import sys
from pathlib import Path

from tests.benchmarks.peers import WORKERS


def read_csv(path):
    csv.field_size_limit(sys.maxsize)
    with open(path, newline="") as file:
        yield from csv.DictReader(file)


def read_arrow(path):
    import pyarrow as pa

    for batch in pa.ipc.open_stream(pa.memory_map(path)):
        yield from batch.to_pylist()


def read_json(path):
    import orjson

    yield from orjson.loads(Path(path).read_bytes())


def read_tar(path):
    import webdataset

    for sample in webdataset.WebDataset(path, shardshuffle=False, workersplitter=None, nodesplitter=None):
        yield {"key": sample["__key__"], "jpg": sample["jpg"], "txt": sample["txt"].decode()}


def read_file(path):
    return {"path": Path(path).name, "bytes": Path(path).read_bytes()}


def read_chat(path):
    """litdata needs one schema for all rows, so the messages are stored as JSON text."""
    with open(path, "rb") as lines:
        for row in map(json.loads, lines):
            yield {"id": row["id"], "messages": json.dumps(row["messages"])}


READERS = {
    "csv": read_csv,
    "arrow": read_arrow,
    "json": read_json,
    "tar": read_tar,
    "files": read_file,
    "chat": read_chat,
}

if __name__ == "__main__":
    import litdata

    name, sources, out = sys.argv[1:]
    paths = sorted(map(str, Path(sources).iterdir()))
    litdata.optimize(READERS[name], paths, out, chunk_bytes="64MB", compression="zstd", num_workers=WORKERS)
