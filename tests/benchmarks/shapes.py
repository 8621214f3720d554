"""`build` beside the bare loop, and the Loader beside litdata, on shapes of data unlike the corpus."""

import math
import random
import sys

import pyarrow as pa
import pyarrow.parquet as pq

from tests.benchmarks import inputs
from tests.benchmarks.building import PEERS, create_own_command
from tests.benchmarks.harness import (
    get_directory_size,
    get_output_path,
    print_table_header,
    print_table_row,
    time_contenders,
)
from tests.benchmarks.reading import measure_jobs
from tests.support.datasets import encode_jsonl, read_index


def define_jsonl_shape(make_row, row_count, shard_count=2):
    def write(directory):
        rng = random.Random(0)
        for shard in range(shard_count):
            (directory / f"{shard}.jsonl").write_bytes(
                encode_jsonl(make_row(rng) for _ in range(row_count // shard_count))
            )

    return write, row_count


def make_wide_row(rng):
    return {f"column_{index}": rng.randrange(1000) if index % 2 else f"v{rng.randrange(1000)}" for index in range(500)}


def make_deep_row(rng, depth=20):
    return {"n": rng.randrange(1000), "next": [make_deep_row(rng, depth - 1)] if depth else None}


def make_cjk_row(rng):
    return {"text": "".join(map(chr, rng.choices(range(0x4E00, 0x5600), k=1500)))}


def make_nan_row(rng):
    return {"text": rng.randbytes(80).hex(), "score": math.nan if rng.random() < 0.05 else rng.random()}


def make_sparse_row(rng):
    return {"id": rng.getrandbits(64), "m": {f"key_{rng.randrange(1000)}": rng.random() for _ in range(5)}}


def write_single_file(directory):
    with (directory / "all.jsonl").open("wb") as file:
        for shard in sorted(inputs.get_prose("jsonl").iterdir()):
            file.write(shard.read_bytes())


def write_single_row_group(directory):
    table = pa.concat_tables(map(pq.read_table, sorted(inputs.get_prose("parquet").iterdir())))
    pq.write_table(table, directory / "all.parquet", row_group_size=len(table), compression="zstd")


SHAPES = {
    "1 MB": define_jsonl_shape(make_cjk_row, 260, shard_count=1),
    "500 columns": define_jsonl_shape(make_wide_row, 16_000),
    "40 levels deep": define_jsonl_shape(make_deep_row, 200_000),
    "CJK text": define_jsonl_shape(make_cjk_row, 30_000),
    "NaN in 5% of rows": define_jsonl_shape(make_nan_row, 400_000),
    "1,000 sparse keys": define_jsonl_shape(make_sparse_row, 50_000),
    "50,000 small files": define_jsonl_shape(make_cjk_row, 50_000, shard_count=50_000),
    "one 1 GB JSONL file": (write_single_file, None),
    "one 1 GB row group": (write_single_row_group, None),
}
READERS, RATE_COLUMNS = ["ours", "litdata"], ["Loader, rows/s", "litdata, rows/s"]
NO_BARE_LOOP = {"NaN in 5% of rows"}  # Arrow's parser refuses NaN


def get_sources(name):
    return inputs.get_or_create("shape-" + "-".join(name.replace(",", "").replace("%", "").split()), SHAPES[name][0])


def prepare():
    for name in SHAPES:
        get_sources(name)


def main(names=()):
    print_table_header(
        "Input", "MB", "Bare loop", "Its largest process", "zephon-prep", "Its largest process", *RATE_COLUMNS
    )
    prose_rows = sum(pq.read_metadata(shard).num_rows for shard in inputs.get_prose("parquet").iterdir())
    for name in names or SHAPES:
        sources = get_sources(name)
        bare = {} if name in NO_BARE_LOOP else {"bare": lambda out, sources=sources: [*PEERS, "bare", sources, out]}
        timings = time_contenders({"ours": create_own_command(sources), **bare})
        assert read_index(get_output_path("ours"))["zephon_prep"]["rows"] == (SHAPES[name][1] or prose_rows)
        cells = {
            contender: [f"{timing.seconds:.1f} s", f"{timing.peak_bytes / 1e6:.0f} MB"]
            for contender, timing in timings.items()
        }
        read_rates = [
            f"{figures['rows_per_second']:,.0f}"
            for figures in measure_jobs(
                [(contender, "rows", get_output_path("ours")) for contender in READERS], rounds=1
            )
        ]
        print_table_row(
            name,
            f"{get_directory_size(sources) / 1e6:.0f}",
            *cells.get("bare", ["fails", ""]),
            *cells["ours"],
            *read_rates,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
