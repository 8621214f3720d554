"""jobs/topic_classifier.py beside Ray Data's map_batches, with one model thread for each CPU: [ROW_COUNT]"""

import os
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.benchmarks import inputs
from tests.benchmarks.harness import (
    OURS,
    format_verdict,
    get_output_path,
    print_table_header,
    print_table_row,
    time_contenders,
)
from tests.support.datasets import read_stored_rows
from tests.support.download_models import download_classifier, get_classifier_environment

TRANSFORM = f"{Path(__file__).parents[2] / 'jobs' / 'topic_classifier.py'}:TopicClassifier"
ROW_COUNT, SHARD_COUNT, BATCH_ROWS = 2048, 8, 32
ON_TOPIC_TEXT = "A bridge crosses the river. "


def prepare():
    download_classifier()
    get_shards(ROW_COUNT)


def get_shards(row_count):
    """The first rows of the prose corpus. Every other one starts with a sentence on the classifier's topic."""

    def write_shards(directory):
        batches = pq.ParquetFile(min(inputs.get_prose("parquet").iterdir())).iter_batches(row_count // SHARD_COUNT)
        for index, batch in zip(range(SHARD_COUNT), batches, strict=False):
            rows = batch.to_pylist()
            for row in rows[::2]:
                row["text"] = ON_TOPIC_TEXT + row["text"]
            pq.write_table(pa.Table.from_pylist(rows), directory / f"{index}.parquet")

    return inputs.get_or_create(f"classifier-{row_count}", write_shards)


def main(row_count=ROW_COUNT):
    sources = get_shards(int(row_count))
    flags = ["--transform", TRANSFORM, "--batch-rows", BATCH_ROWS, "--task-cpus", 1, "--chunk-size", "1MB"]
    peer = [sys.executable, "-m", "tests.benchmarks.classifying_peer"]
    timings = time_contenders(
        {
            "local": lambda out: [*OURS, "build", sources, "--out", out, *flags],
            "ray": lambda out: [*OURS, "build", sources, "--out", out, *flags, "--engine", "ray"],
            "Ray Data": lambda out: [*peer, sources, out, BATCH_ROWS],
        },
        env=os.environ | get_classifier_environment(),
    )
    expected = sorted(pq.read_table(get_output_path("Ray Data"))["id"].to_pylist())
    print_table_header("Engine", "zephon-prep", "Ray Data", "Rows kept", "Result")
    for engine in ("local", "ray"):
        assert expected and sorted(row["id"] for row in read_stored_rows(get_output_path(engine))) == expected
        ours, theirs = timings[engine].seconds, timings["Ray Data"].seconds
        kept = f"{len(expected):,} of {int(row_count):,}"
        print_table_row(engine, f"{ours:.1f} s", f"{theirs:.1f} s", kept, format_verdict(theirs / ours, 1))


if __name__ == "__main__":
    main(*sys.argv[1:])
