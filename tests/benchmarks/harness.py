"""Whole-process timing. Contenders alternate, so that a slow spell of the machine falls on all of them."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

WORK = Path(os.environ.get("BENCH_DIR", ".bench")).absolute()
ROUNDS = int(os.environ.get("BENCH_ROUNDS", "3"))
OURS = [sys.executable, "-m", "zephon_prep"]
# A process's peak memory starts at its parent's, so a small one starts each contender.
STOPWATCH = """
import resource, subprocess, sys, time
started = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=2)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


@dataclass
class Timing:
    runs: list = field(default_factory=list)
    peak_bytes: int = 0  # of the largest single process

    @property
    def seconds(self):
        return statistics.median(self.runs)


def time_process(command, timing, **settings):
    """Returns what the command printed."""
    with tempfile.TemporaryFile() as log:
        os.sync()  # what an earlier run left unwritten must not be charged to this one
        stopwatch = [sys.executable, "-S", "-c", STOPWATCH, *map(str, command)]
        result = subprocess.run(stopwatch, stdout=subprocess.PIPE, stderr=log, **settings)
        log.seek(0)
        said = log.read().decode(errors="replace")
    assert result.returncode == 0, said[-3000:]
    seconds, peak = map(float, result.stdout.split())
    timing.runs.append(seconds)
    timing.peak_bytes = max(timing.peak_bytes, peak * (1 if sys.platform == "darwin" else 1024))
    return said


def time_contenders(contenders, rounds=ROUNDS, order=None, **settings):
    """`contenders` maps a name to a function from an output directory to a command. Outputs stay in `output(name)`."""
    timings = {name: Timing() for name in contenders}
    for _ in range(rounds):
        for name in order or contenders:
            command = contenders[name]
            shutil.rmtree(get_output_path(name), ignore_errors=True)
            warm_page_cache(command(get_output_path(name)))
            time_process(command(get_output_path(name)), timings[name], **settings)
    return timings


def warm_page_cache(command):
    """Read the directories that a command names, so that no contender meets a colder page cache than another."""
    for directory in (argument for argument in command if isinstance(argument, Path) and argument.is_dir()):
        for path in directory.glob("*.*"):
            with path.open("rb", buffering=0) as file:
                while file.read(1 << 22):
                    pass


def get_output_path(name):
    return WORK / "out" / name


def create_empty_output(name):
    shutil.rmtree(get_output_path(name), ignore_errors=True)
    get_output_path(name).mkdir(parents=True)
    return get_output_path(name)


def get_directory_size(directory):
    return sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file())


def print_table_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_table_header(*names):
    print()
    print_table_row(*names)
    print_table_row(*["---"] * len(names))


def format_verdict(ratio, target):
    return f"{ratio:.2f}x (target {target}x: {'met' if ratio >= target else 'MISSED'})"
