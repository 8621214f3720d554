"""`build` and `fetch` from a server that adds 50 ms to each request and limits each connection to 20 MB/s."""

import filecmp
import sys

from tests.benchmarks import inputs
from tests.benchmarks.harness import (
    OURS,
    format_verdict,
    get_directory_size,
    get_output_path,
    print_table_header,
    print_table_row,
    time_contenders,
)
from tests.support.datasets import read_index
from tests.support.http_server import FileServer

KINDS = ["parquet", "jsonl"]
REQUESTS_LOOP = """
import multiprocessing, os, sys, requests

def download(url):
    with requests.get(url, stream=True, timeout=30) as response:
        response.raise_for_status()
        with open(os.path.join(sys.argv[1], url.rpartition("/")[2]), "wb") as file:
            for block in response.iter_content(1 << 20):
                file.write(block)

os.makedirs(sys.argv[1])
with multiprocessing.get_context("fork").Pool(4) as pool:
    pool.map(download, sys.argv[2:], chunksize=1)
"""


def prepare():
    inputs.get_prose("jsonl")


def serve_directory(directory):
    return FileServer(directory, latency=0.05, bytes_per_second=20e6)


def list_urls(server):
    return [f"{server.url}/{path.name}" for path in sorted(server.directory.iterdir())]


def time_builds(kind):
    directory = inputs.get_prose(kind)
    with serve_directory(directory) as server:
        timings = time_contenders(
            {
                "disk": lambda out: [*OURS, "build", directory, "--out", out],
                "http": lambda out: [*OURS, "build", *list_urls(server), "--out", out],
            }
        )
    assert read_index(get_output_path("http"))["chunks"] == read_index(get_output_path("disk"))["chunks"]
    disk, http = timings["disk"].seconds, timings["http"].seconds
    max_seconds = 1.5 * disk + 2
    return f"{disk:.2f} s", f"{http:.2f} s", f"{max_seconds:.2f} s: {'met' if http <= max_seconds else 'MISSED'}"


def time_fetches(kind):
    directory = inputs.get_prose(kind)
    with serve_directory(directory) as server:
        timings = time_contenders(
            {
                "loop": lambda out: [sys.executable, "-c", REQUESTS_LOOP, out, *list_urls(server)],
                "fetch": lambda out: [*OURS, "fetch", *list_urls(server), "--out", out],
            }
        )
    for name in timings:
        assert all(filecmp.cmp(path, get_output_path(name) / path.name, shallow=False) for path in directory.iterdir())
    loop, fetch = timings["loop"].seconds, timings["fetch"].seconds
    return f"{loop:.2f} s", f"{fetch:.2f} s", format_verdict(loop / fetch, 2)


def main(names=()):
    tables = {
        "building": (time_builds, "`build` from disk", "`build` over HTTP", "Allowed"),
        "fetching": (time_fetches, "`requests`, 4 processes", "`fetch`", "Speed-up"),
    }
    for name, (measure, *columns) in tables.items():
        if not names or name in names:
            print_table_header("Input", "MB", *columns)
            for kind in KINDS:
                print_table_row(
                    f"prose-{kind}", f"{get_directory_size(inputs.get_prose(kind)) / 1e6:.0f}", *measure(kind)
                )


if __name__ == "__main__":
    main(sys.argv[1:])
