"""`build` beside `litdata.optimize` and a bare loop; then on a running Ray cluster, and at ten times the input."""

import hashlib
import os
import shutil
import sys

from tests.benchmarks import inputs
from tests.benchmarks.harness import (
    OURS,
    WORK,
    format_verdict,
    get_directory_size,
    get_output_path,
    print_table_header,
    print_table_row,
    time_contenders,
)
from tests.benchmarks.peers import rows_of
from tests.support.datasets import read_index, read_stored_batches
from tests.support.servers import RayHead

PEERS = [sys.executable, "-m", "tests.benchmarks.peers"]
ORDER = ["ours", "bare", "ours", "litdata", "ours"]  # a short run is the noisier, so it is timed more often
CASES = {
    "prose-parquet": (lambda: inputs.get_prose("parquet"), 5),
    "prose-jsonl": (lambda: inputs.get_prose("jsonl"), 5),
    "nested": (inputs.get_nested_rows, 15),
    "gzip": (inputs.get_gzipped_prose, 4),
    "small-jsonl": (lambda: inputs.get_small_files("jsonl"), 4),
    "small-parquet": (lambda: inputs.get_small_files("parquet"), 4),
    "binary": (inputs.get_binary_values, 4),
}


def prepare():
    for make, _ in CASES.values():
        make()


def create_own_command(sources, *flags):
    return lambda out: [*OURS, "build", sources, "--out", out, *flags]


def compute_fingerprint(rows):
    """Of the rows in any order, since litdata does not keep it."""
    total = count = 0
    for row in rows:
        values = repr([hashlib.md5(value).digest() if isinstance(value, bytes) else value for value in row.values()])
        total += hash(values)
        count += 1
    return count, total


def dataset_rows(out):
    return (row for batch in read_stored_batches(out) for row in batch.to_pylist())


def compare_with_litdata(names):
    print_table_header(
        "Input", "MB", "litdata", "Bare loop", "zephon-prep", "Speed-up", "Output size", "Largest process"
    )
    for name in names:
        make, target = CASES[name]
        sources = make()
        contenders = {
            peer: lambda out, peer=peer, sources=sources: [*PEERS, peer, sources, out] for peer in ("litdata", "bare")
        }
        timings = time_contenders({"ours": create_own_command(sources), **contenders}, order=ORDER)
        expected = compute_fingerprint(row for path in sources.iterdir() for row in rows_of(str(path)))
        for contender in ("ours", "litdata"):
            assert compute_fingerprint(dataset_rows(get_output_path(contender))) == expected, (
                f"{contender} changed the rows of {name}"
            )
        print_table_row(
            name,
            f"{get_directory_size(sources) / 1e6:.0f}",
            *(f"{timings[contender].seconds:.2f} s" for contender in ("litdata", "bare", "ours")),
            format_verdict(timings["litdata"].seconds / timings["ours"].seconds, target),
            f"{get_directory_size(get_output_path('ours')) / get_directory_size(get_output_path('litdata')) - 1:+.1%}",
            f"{timings['ours'].peak_bytes / 1e6:.0f} MB",
        )


def on_ray():
    print_table_header("Input", "Local engine", "Running Ray cluster", "Allowed")
    os.environ.setdefault("RAY_AUTH_TOKEN", "token-of-the-benchmark-cluster")
    with RayHead(dashboard=False) as head:
        for name in ("prose-parquet", "prose-jsonl"):
            sources = CASES[name][0]()
            joined = lambda out, sources=sources: [*OURS, "build", sources, "--out", out, "--ray-address", head.address]  # noqa: E731
            timings = time_contenders({"ours": create_own_command(sources), "ray": joined})
            assert read_index(get_output_path("ours"))["chunks"] == read_index(get_output_path("ray"))["chunks"]
            local, ray = timings["ours"].seconds, timings["ray"].seconds
            allowed = 1.25 * local + 2
            print_table_row(
                name, f"{local:.2f} s", f"{ray:.2f} s", f"{allowed:.2f} s: {'met' if ray <= allowed else 'MISSED'}"
            )


def tenfold():
    print_table_header("Input", "MB", "zephon-prep", "Largest process")
    for name in ("prose-parquet", "prose-jsonl"):
        links = WORK / "tenfold"
        shutil.rmtree(links, ignore_errors=True)
        links.mkdir()
        for copy in range(10):
            (links / str(copy)).symlink_to(CASES[name][0]())
        timing = time_contenders({"ours": create_own_command(links)}, rounds=1)["ours"]
        size = 10 * get_directory_size(CASES[name][0]())
        print_table_row(
            f"{name}, ten times", f"{size / 1e6:.0f}", f"{timing.seconds:.1f} s", f"{timing.peak_bytes / 1e6:.0f} MB"
        )


def main(names=()):
    if cases := [name for name in names or CASES if name in CASES]:
        compare_with_litdata(cases)
    for extra in (on_ray, tenfold):
        if not names or extra.__name__ in names:
            extra()


if __name__ == "__main__":
    main(sys.argv[1:])
