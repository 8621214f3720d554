"""The reader beside litdata, on the same datasets: `python -m tests.benchmarks.reading [SECTION...]`.

Both readers fill the same batches. The section `zephon` runs only when it is named.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import pyarrow as pa

from tests.benchmarks import inputs
from tests.benchmarks.harness import (
    OURS,
    ROUNDS,
    Timing,
    format_verdict,
    print_table_header,
    print_table_row,
    time_process,
    warm_page_cache,
)
from tests.benchmarks.readers import BLOCK_SIZE, FIGURES_PREFIX, READER_COMMAND
from tests.reader.writers import write_litdata_tokens, write_synthetic_index, write_tables
from tests.support.servers import S3Server

VOCABULARY_SIZE, PACKED_ROW_TOKENS, MIXTURE_DATASET_COUNT = 50_257, 2048, 40


def build_dataset(name, get_source):
    def write(directory):
        subprocess.run([*OURS, "build", get_source(), "--out", directory, "--quiet"], check=True, capture_output=True)

    return inputs.get_or_create(f"read-{name}", write)


def get_prose_dataset():
    return build_dataset("prose", lambda: inputs.get_prose("parquet"))


def get_nested_dataset():
    return build_dataset("nested", inputs.get_nested_rows)


def get_binary_dataset():
    """2 GB of 100 kB values: more than the memory that the Loader may use."""

    def link_shards(directory):
        for index, shard in enumerate(4 * sorted(inputs.get_binary_values().iterdir())):
            os.link(shard, directory / f"part-{index}.parquet")

    return build_dataset("binary", lambda: inputs.get_or_create("binary-fourfold", link_shards))


def get_token_dataset():
    """As many 16-bit tokens as the prose corpus has."""

    def write(directory):
        rng = np.random.default_rng(0)
        documents = (rng.integers(VOCABULARY_SIZE, size=64 * BLOCK_SIZE, dtype=np.uint16) for _ in range(2000))
        write_litdata_tokens(directory, documents, BLOCK_SIZE, chunk_bytes="64MB")

    return inputs.get_or_create("read-tokens", write)


def get_packed_dataset():
    """Compressed Arrow chunks of packed tokens, whose ids have a Zipf distribution."""

    def make_table(rng, row_count=16_000):
        token_ids = (rng.zipf(1.2, row_count * PACKED_ROW_TOKENS) % VOCABULARY_SIZE).astype(np.uint16)
        input_ids = pa.ListArray.from_arrays(np.arange(row_count + 1, dtype=np.int32) * PACKED_ROW_TOKENS, token_ids)
        lengths = [[first, PACKED_ROW_TOKENS - first] for first in rng.integers(1, 2000, row_count).tolist()]
        return pa.table({"input_ids": input_ids, "seq_lengths": pa.array(lengths, pa.list_(pa.int32()))})

    rng = np.random.default_rng(0)
    return inputs.get_or_create(
        "read-packed", lambda directory: write_tables(directory, [make_table(rng) for _ in range(8)])
    )


def get_chat_datasets():
    """Return our dataset, which has JSON fields, and litdata's, which stores the messages as text."""
    from tests.benchmarks.formats import write_chat

    def write_with_litdata(directory):
        command = [sys.executable, "-m", "tests.benchmarks.format_peers", "chat", sources, directory]
        subprocess.run(command, check=True, capture_output=True)

    sources = inputs.get_or_create("read-chat-sources", write_chat)
    return build_dataset("chat", lambda: sources), inputs.get_or_create("read-chat-litdata", write_with_litdata)


def get_huge_dataset():
    table = pa.table({"id": range(50_000)})
    return inputs.get_or_create("read-huge", lambda directory: write_synthetic_index(directory, 200_000, table))


def prepare():
    get_prose_dataset()
    get_nested_dataset()
    get_binary_dataset()
    get_token_dataset()
    get_packed_dataset()
    get_chat_datasets()
    get_huge_dataset()


def measure_jobs(jobs, environment=None, rounds=ROUNDS):
    """Return the median of each figure for each job, which is (reader, workload, *paths). The jobs alternate."""
    runs = [[] for _ in jobs]
    for _ in range(rounds):
        for job, figures in zip(jobs, runs, strict=True):
            warm_page_cache(set(job))
            stdout = time_process([*READER_COMMAND, *job], timing := Timing(), env=environment)
            line = stdout.rpartition(FIGURES_PREFIX)[2].splitlines()[0]
            figures.append(json.loads(line) | {"peak_bytes": timing.peak_bytes})
    return [{name: statistics.median(each[name] for each in figures) for name in figures[0]} for figures in runs]


def measure_beside_litdata(workload, path, environment=None):
    return measure_jobs([("ours", workload, path), ("litdata", workload, path)], environment)


def measure_import(module):
    """Return the seconds that importing `module` takes, including the interpreter's start."""
    runs = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", f"import {module}"], check=True, capture_output=True)
        runs.append(time.perf_counter() - started)
    return statistics.median(runs)


def format_seconds(seconds, max_seconds=None):
    limit = f" (target {max_seconds} s: {'met' if seconds < max_seconds else 'MISSED'})" if max_seconds else ""
    return f"{seconds:.2f} s{limit}"


def print_comparison(title, ours, peer, target=None):
    ratio, memory = ours["rows_per_second"] / peer["rows_per_second"], ours["peak_bytes"]
    print_table_row(
        title,
        *(f"{figures['rows_per_second']:,.0f}" for figures in (ours, peer)),
        format_verdict(ratio, target) if target else f"{ratio:.1f}x",
        *(format_seconds(figures[name]) for name in ("cpu_seconds", "first_batch_seconds") for figures in (ours, peer)),
        f"{memory / 1e6:,.0f} MB" + (" (target 1 GB: MISSED)" if memory > 1e9 else ""),
    )


def compare_prose():
    jobs = [("ours", "rows"), ("ours", "arrow"), ("litdata", "rows")]
    dicts, arrow, peer = measure_jobs([(*job, get_prose_dataset()) for job in jobs])
    print_comparison("prose as dicts", dicts, peer, 2)
    print_comparison("prose as Arrow batches", arrow, peer, 2.5)


def compare_nested_rows():
    print_comparison("short nested rows as dicts", *measure_beside_litdata("rows", get_nested_dataset()), 4)


def compare_large_values():
    print_comparison("100 kB values as dicts", *measure_beside_litdata("rows", get_binary_dataset()), 1.2)


def compare_cold_cache():
    with tempfile.TemporaryDirectory() as directory, S3Server(directory) as server:
        url, client = server.new_bucket(), server.client()
        for path in get_prose_dataset().glob("*.*"):
            client.upload_file(str(path), url.removeprefix("s3://"), f"prose/{path.name}")
        figures = measure_beside_litdata("rows", f"{url}/prose", os.environ | server.environment)
        print_comparison("prose from S3, cold cache", *figures, 2)


def compare_token_blocks():
    jobs = [("ours", "tokens"), ("litdata", "token-views"), ("litdata", "tokens")]
    ours, views, arrays = measure_jobs([(*job, get_token_dataset()) for job in jobs])
    print_comparison("2,049-token blocks; litdata's stay unread views of its file", ours, views, 3)
    print_comparison("2,049-token blocks; litdata's are stacked into arrays too", ours, arrays)


def compare_single_rows():
    print_comparison("random single rows", *measure_beside_litdata("single", get_prose_dataset()), 2)


def compare_chat_rows():
    ours, peer = get_chat_datasets()
    print_comparison("chat rows as dicts", *measure_jobs([("ours", "rows", ours), ("litdata", "chat", peer)]), 2)


def compare_zephon_pipeline():
    jobs = [(reader, "rows", get_prose_dataset()) for reader in ("ours", "zephon")]
    print_comparison("prose, beside Zephon's Pipeline", *measure_jobs(jobs))


def print_packed_token_rate():
    [figures] = measure_jobs([("ours", "arrow", get_packed_dataset())])
    print_table_header("Work", "Million tokens/s")
    print_table_row("packed tokens as Arrow batches", f"{figures['rows_per_second'] * PACKED_ROW_TOKENS / 1e6:,.0f}")


def print_start_times():
    prose = get_prose_dataset()
    jobs = [
        ("ours", "first", prose),
        ("litdata", "first", prose),
        ("ours", "first", *[prose] * MIXTURE_DATASET_COUNT),
        ("ours", "resume", prose),
        ("litdata", "resume", prose),
        ("ours", "resume", get_huge_dataset()),
    ]
    first, peer_first, mixture, resume, peer_resume, huge = (each["first_batch_seconds"] for each in measure_jobs(jobs))
    print_table_header("Start", "zephon-prep", "litdata")
    print_table_row("first batch of 1 dataset", format_seconds(first), format_seconds(peer_first))
    print_table_row(f"first batch of a mixture of {MIXTURE_DATASET_COUNT} datasets", format_seconds(mixture), "")
    print_table_row("resume in mid-epoch, to the first batch", format_seconds(resume), format_seconds(peer_resume))
    print_table_row("the same with 200,000 chunks, 10 billion rows", format_seconds(huge, 3), "")
    ours, peer = measure_import("zephon_prep.reader"), measure_import("litdata")
    print_table_row("import", format_seconds(ours, 0.3), format_seconds(peer))


DEFAULT_SECTIONS = {
    "prose": compare_prose,
    "nested": compare_nested_rows,
    "large": compare_large_values,
    "s3": compare_cold_cache,
    "tokens": compare_token_blocks,
    "single": compare_single_rows,
    "chat": compare_chat_rows,
    "packed": print_packed_token_rate,
    "start": print_start_times,
}
SECTIONS = DEFAULT_SECTIONS | {"zephon": compare_zephon_pipeline}


def main(names=()):
    columns = "zephon-prep, rows/s", "Peer, rows/s", "Ratio", "Our CPU time", "Peer's", "Our first batch", "Peer's"
    print_table_header("Work", *columns, "Our peak memory")
    for name in names or DEFAULT_SECTIONS:
        SECTIONS[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
