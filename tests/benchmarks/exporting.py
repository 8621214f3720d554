"""Each export format beside a plain build of the same rows: [prose] [nested]"""

import sys
from functools import partial

from tests.benchmarks import inputs
from tests.benchmarks.harness import (
    OURS,
    get_directory_size,
    get_output_path,
    print_table_header,
    print_table_row,
    time_contenders,
)

MAX_PARQUET_RATIO = 1.5
SOURCES = {"prose": partial(inputs.get_prose, "jsonl"), "nested": inputs.get_nested_rows}


def prepare():
    for get_sources in SOURCES.values():
        get_sources()


def create_export_command(format_name, out):
    return [*OURS, "export", get_output_path("build"), "--to", format_name, "--out", out]


def measure_exports(name, sources):
    contenders = {"build": lambda out: [*OURS, "build", sources, "--out", out]}
    timings = time_contenders(contenders | {key: partial(create_export_command, key) for key in ("parquet", "jsonl")})
    for key, timing in timings.items():
        ratio = timing.seconds / timings["build"].seconds
        verdict = f" (target at most {MAX_PARQUET_RATIO}x: {'met' if ratio <= MAX_PARQUET_RATIO else 'MISSED'})"
        sizes = (f"{size / 1e6:,.0f} MB" for size in (get_directory_size(get_output_path(key)), timing.peak_bytes))
        print_table_row(name, key, f"{timing.seconds:.2f} s", f"{ratio:.2f}x" + verdict * (key == "parquet"), *sizes)


def main():
    print_table_header("Input", "Output", "Time", "Relative to the build", "Size", "Peak memory")
    for name in sys.argv[1:] or SOURCES:
        measure_exports(name, SOURCES[name]())


if __name__ == "__main__":
    main()
