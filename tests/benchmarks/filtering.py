"""--where beside a plain build, and jobs/clean-web.yaml beside datatrove: [where] [clean-web]"""

import os
import sys
from itertools import islice
from pathlib import Path

import orjson
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tests.benchmarks import inputs
from tests.benchmarks.datatrove_environment import PYTHON, create_datatrove_environment
from tests.benchmarks.harness import (
    format_verdict,
    get_directory_size,
    get_output_path,
    print_table_header,
    print_table_row,
    time_contenders,
)
from tests.benchmarks.shaping import create_own_command, format_slowdown, print_comparison, read_ids

CLEAN_WEB = Path(__file__).parents[2] / "jobs" / "clean-web.yaml"
SAMPLE_ROWS = int(os.environ.get("BENCH_SAMPLE_ROWS", "500"))  # of each shard


def prepare():
    for row_count in (1, SAMPLE_ROWS):
        get_sample(row_count)
    create_datatrove_environment()


def get_sample(row_count):
    """Return a directory with the first `row_count` rows of each shard."""

    def write(directory):
        for shard in inputs.get_distinct_prose("jsonl").iterdir():
            with shard.open("rb") as lines:
                (directory / shard.name).write_bytes(b"".join(islice(lines, row_count)))

    return inputs.get_or_create(f"distinct-first-{row_count}", write)


def read_jsonl_ids(directory):
    return {orjson.loads(line)["id"] for path in directory.iterdir() for line in path.read_bytes().splitlines()}


def create_peer_command(sources):
    return lambda out: [PYTHON, "-m", "tests.benchmarks.datatrove_filters", sources, out]


def time_comparison():
    table = pq.read_table(inputs.get_distinct_prose("parquet"), columns=["id", "score"])
    kept = table.filter(pc.field("score") >= 2.6)["id"].to_pylist()
    for kind in ("jsonl", "parquet"):
        sources = inputs.get_distinct_prose(kind)
        timings = time_contenders(
            {"ours": create_own_command(sources, "--where", "score >= 2.6"), "plain build": create_own_command(sources)}
        )
        assert read_ids(get_output_path("ours")) == kept
        print_comparison(
            f"--where that keeps {len(kept) / len(table):.0%}, {kind}",
            timings,
            "plain build",
            format_slowdown(timings, 1.15),
        )


def time_clean_web():
    """datatrove runs once, on a sample. Its time is scaled to the corpus, apart from that of its start-up."""
    sources, sample = inputs.get_distinct_prose("jsonl"), get_sample(SAMPLE_ROWS)
    timing = time_contenders({"ours": create_own_command(sources, "--job", CLEAN_WEB)})["ours"]
    peers = time_contenders(
        {"start-up": create_peer_command(get_sample(1)), "datatrove": create_peer_command(sample)}, rounds=1
    )
    start_up, scale = peers["start-up"].seconds, get_directory_size(sources) / get_directory_size(sample)
    peer_seconds = start_up + (peers["datatrove"].seconds - start_up) * scale
    print_table_row(
        "clean-web.yaml",
        f"{timing.seconds:.1f} s",
        f"{timing.peak_bytes / 1e6:.0f} MB",
        f"datatrove: {peer_seconds:.0f} s, scaled from {get_directory_size(sample) / 1e6:.0f} MB",
        format_verdict(peer_seconds / timing.seconds, 50),
    )
    sampled, expected = read_jsonl_ids(sample), read_jsonl_ids(get_output_path("datatrove") / "rows")
    actual = sampled.intersection(read_ids(get_output_path("ours")))
    print(
        f"\nThe decisions agree on {1 - len(actual ^ expected) / len(sampled):.2%} of {len(sampled):,} rows. "
        f"Both keep {len(actual & expected):,}, only zephon-prep {len(actual - expected):,}, "
        f"and only datatrove {len(expected - actual):,}."
    )


def main():
    cases = {"where": time_comparison, "clean-web": time_clean_web}
    print_table_header("Job", "zephon-prep", "Largest process", "Beside", "Result")
    for name in sys.argv[1:] or cases:
        cases[name]()


if __name__ == "__main__":
    main()
