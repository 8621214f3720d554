"""`build` on each further input format, beside `litdata.optimize`: python -m tests.benchmarks.formats [NAME...]"""

import io
import random
import sys
import tarfile
from itertools import cycle, islice

import orjson
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from tests.benchmarks import inputs
from tests.benchmarks.building import create_own_command
from tests.benchmarks.harness import (
    format_verdict,
    get_directory_size,
    get_output_path,
    print_table_header,
    print_table_row,
    time_contenders,
)
from tests.support.datasets import read_index

PEERS = [sys.executable, "-m", "tests.benchmarks.format_peers"]
SHARD_COUNT = 4
IMAGE_COUNT, IMAGE_BYTES = 20_000, 20_000
TOOLS = {
    "get_weather": lambda rng: {"city": rng.choice(["Oslo", "Lima", "Pune"]), "days": rng.randint(1, 7)},
    "set_level": lambda rng: {"level": rng.choice([3, 0.5, "high"])},
    "search": lambda rng: {"terms": ["river", "stone"][: rng.randint(1, 2)], "filters": {"year": rng.randint(1, 30)}},
    "stop": lambda rng: {},
}


def read_tables():
    return map(pq.read_table, sorted(inputs.get_prose("parquet").iterdir())[:SHARD_COUNT])


def write_csv(directory):
    for index, table in enumerate(read_tables()):
        pyarrow.csv.write_csv(table, directory / f"part-{index}.csv")


def write_arrow(directory):
    for index, table in enumerate(read_tables()):
        with pa.ipc.new_stream(directory / f"part-{index}.arrow", table.schema) as writer:
            writer.write_table(table, max_chunksize=1000)


def write_json(directory):
    for index, table in enumerate(read_tables()):
        (directory / f"part-{index}.json").write_bytes(orjson.dumps(table.to_pylist(), option=orjson.OPT_INDENT_2))


def write_tar(directory, shard_count=SHARD_COUNT, image_count=IMAGE_COUNT):
    rng = random.Random(0)
    for shard in range(shard_count):
        with tarfile.open(directory / f"part-{shard}.tar", "w") as archive:
            for index in range(shard, image_count, shard_count):
                for suffix, data in {"jpg": rng.randbytes(IMAGE_BYTES), "txt": b"Photo number %d." % index}.items():
                    member = tarfile.TarInfo(f"{index:08d}.{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


def write_files(directory):
    rng = random.Random(0)
    for index in range(IMAGE_COUNT):
        (directory / f"{index:08d}.jpg").write_bytes(rng.randbytes(IMAGE_BYTES))


def write_chat(directory):
    rng, texts = random.Random(0), cycle(next(read_tables())["text"].to_pylist())

    def make_row(index):
        name = rng.choice(list(TOOLS))
        call = {"type": "function", "function": {"name": name, "arguments": TOOLS[name](rng)}}
        messages = [
            {"role": "user", "content": next(texts)[:200]},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "name": name, "content": next(texts)[:200]},
            {"role": "assistant", "content": next(texts)[:600]},
        ]
        return {"id": index, "messages": messages}

    for shard in range(SHARD_COUNT):
        rows = map(make_row, range(60_000 * shard, 60_000 * (shard + 1)))
        (directory / f"part-{shard}.jsonl").write_bytes(b"".join(orjson.dumps(row) + b"\n" for row in rows))


def write_large_json(directory):
    body = orjson.dumps(next(read_tables()).to_pylist())[1:-1]
    with (directory / "all.json").open("wb") as file:
        file.writelines([b"[", *islice(cycle([body, b","]), 2 * (2 * 10**9 // len(body)) + 1), b"]"])


CASES = {
    "csv": (write_csv, 4),
    "arrow": (write_arrow, 4),
    "json": (write_json, 4),
    "tar": (write_tar, 4),
    "files": (write_files, 4),
    "chat": (write_chat, 5),
}
LARGE_FILES = {"large-json": write_large_json, "large-tar": lambda directory: write_tar(directory, 1, 5 * IMAGE_COUNT)}


def prepare():
    for name, (write, _) in CASES.items():
        inputs.get_or_create(name, write)
    for name, write in LARGE_FILES.items():
        inputs.get_or_create(name, write)


def count_rows(contender):
    return sum(chunk["chunk_size"] for chunk in read_index(get_output_path(contender))["chunks"])


def compare_builds(name):
    write, target = CASES[name]
    sources = inputs.get_or_create(name, write)
    contenders = {
        "ours": create_own_command(sources, *["--format", "files"] * (name == "files")),
        "litdata": lambda out: [*PEERS, name, sources, out],
    }
    timings = time_contenders(contenders, order=["ours", "litdata", "ours"])
    assert count_rows("ours") == count_rows("litdata")
    own, peer = timings["ours"], timings["litdata"]
    cells = f"{peer.seconds:.2f} s", f"{own.seconds:.2f} s", format_verdict(peer.seconds / own.seconds, target)
    print_table_row(name, f"{get_directory_size(sources) / 1e6:.0f}", *cells, f"{own.peak_bytes / 1e6:.0f} MB")


def main(names=()):
    print_table_header("Input", "MB", "litdata", "zephon-prep", "Speed-up", "Largest process")
    for name in (name for name in names or CASES if name in CASES):
        compare_builds(name)
    for name in (name for name in names or LARGE_FILES if name in LARGE_FILES):
        sources = inputs.get_or_create(name, LARGE_FILES[name])
        timing = time_contenders({"ours": create_own_command(sources)}, rounds=1)["ours"]
        memory = f"{timing.peak_bytes / 1e6:.0f} MB (target 600 MB: {'met' if timing.peak_bytes < 6e8 else 'MISSED'})"
        print_table_row(name, f"{get_directory_size(sources) / 1e6:.0f}", "", f"{timing.seconds:.2f} s", "", memory)


if __name__ == "__main__":
    main(sys.argv[1:])
