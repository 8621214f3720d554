"""Deduplication and decontamination: [corpus] [update] [repeats], and only if named, [memory], which needs 15 GB."""

import os
import random
import subprocess
import sys
from itertools import count
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from tests.benchmarks import inputs
from tests.benchmarks.corpus import reorder_words
from tests.benchmarks.harness import (
    OURS,
    ROUNDS,
    WORK,
    Timing,
    create_empty_output,
    format_verdict,
    get_output_path,
    print_table_header,
    print_table_row,
    time_contenders,
    time_process,
)
from tests.support.datasets import read_index

PEER_ENVIRONMENT = WORK / "daft-environment"
PEER_SCRIPT = Path(__file__).with_name("deduplication_peer.py")
ITEM_COUNT = 20_000
PLANTED_ITEM_COUNT = 200  # taken from the corpus
SHARD_COUNT = 100
SHARD_SIZES = (35_000_000, 10_000_000)  # a shard over half the chunk size is a unit; smaller ones share units
PAGE_COUNT = 1_000_000
PAGE_WORDS = 60
MAX_WORKER_BYTES = 600_000_000


def prepare():
    create_peer_environment()
    get_evaluation_set()
    for shard_bytes in SHARD_SIZES:
        get_shards(shard_bytes)
    for kind in ("distinct", "copies", "variants"):
        get_pages(kind)


def create_peer_environment():
    """Install Daft, which needs an older pyarrow than we do."""
    uv = os.environ.get("UV", "uv")
    subprocess.run(
        [uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, PEER_ENVIRONMENT], check=True
    )
    subprocess.run([uv, "pip", "install", "--quiet", "--python", PEER_ENVIRONMENT, "daft"], check=True)


def read_texts():
    """Return the texts of the corpus's first shard, whose words are in their original order."""
    return pq.read_table(min(inputs.get_distinct_prose("parquet").iterdir()), columns=["text"])["text"].to_pylist()


def iter_distinct_rows():
    texts, ids = read_texts(), count()
    for stride in count(1):
        yield from ({"id": next(ids), "text": reorder_words(text, stride)} for text in texts)


def get_evaluation_set():
    """Multiple-choice items of about 100 words."""

    def write(directory):
        rng, texts = random.Random(0), read_texts()
        words = " ".join(rng.sample(texts, 500)).split()
        with (directory / "test.jsonl").open("wb") as file:
            for index in range(ITEM_COUNT):
                question = rng.choice(texts).split()[:60] if index < PLANTED_ITEM_COUNT else rng.choices(words, k=60)
                choices = [" ".join(rng.choices(words, k=rng.randint(1, 20))) for _ in range(4)]
                file.write(orjson.dumps({"question": " ".join(question), "choices": choices, "answer": "B"}) + b"\n")

    return inputs.get_or_create("evaluation-set", write)


def get_shards(shard_bytes):
    """SHARD_COUNT JSONL shards, and one more."""

    def write(directory):
        rows = iter_distinct_rows()
        for index in range(SHARD_COUNT + 1):
            with (directory / f"part-{index:03d}.jsonl").open("wb") as file:
                while file.tell() < shard_bytes:
                    file.write(orjson.dumps(next(rows)) + b"\n")

    return inputs.get_or_create(f"shards-{shard_bytes}", write)


def get_pages(kind):
    """PAGE_COUNT pages: "distinct" ones, "copies" of one, or "variants" of one that each have one word replaced."""

    def write(directory):
        rng, words = random.Random(0), sorted(set(" ".join(read_texts()[:500]).split()))
        page = rng.choices(words, k=PAGE_WORDS)

        def create_text():
            page_words = rng.choices(words, k=PAGE_WORDS) if kind == "distinct" else page.copy()
            if kind == "variants":
                page_words[rng.randrange(PAGE_WORDS)] = f"w{rng.getrandbits(32):x}"
            return " ".join(page_words)

        for shard_index in range(8):
            with (directory / f"part-{shard_index}.jsonl").open("wb") as file:
                file.writelines(orjson.dumps({"text": create_text()}) + b"\n" for _ in range(PAGE_COUNT // 8))

    return inputs.get_or_create(f"pages-{kind}", write)


def get_tenfold_corpus():
    def write(directory):
        rows = iter_distinct_rows()
        for index, shard in enumerate(sorted(inputs.get_distinct_prose("parquet").iterdir()) * 10):
            table = pa.Table.from_pylist([next(rows) for _ in range(pq.read_metadata(shard).num_rows)])
            pq.write_table(table, directory / f"part-{index:02d}.parquet", 1024, compression="zstd")

    return inputs.get_or_create("tenfold", write)


def create_build_command(source, *flags):
    return lambda out: [*OURS, "build", source, "--out", out, *flags]


def create_daft_command(method, source):
    return lambda out: [PEER_ENVIRONMENT / "bin" / "python", PEER_SCRIPT, method, source, out]


def count_output_rows(name):
    if name.startswith("Daft"):
        return sum(pq.read_metadata(path).num_rows for path in get_output_path(name).glob("*.parquet"))
    return sum(chunk["chunk_size"] for chunk in read_index(get_output_path(name))["chunks"])


def format_limit(ratio, limit):
    return f"takes {ratio:.2f}x (target {limit}x at most: {'met' if ratio <= limit else 'MISSED'})"


def print_result(job, timing, row_count, result=""):
    print_table_row(job, f"{timing.seconds:.1f} s", f"{timing.peak_bytes / 1e6:.0f} MB", f"{row_count:,}", result)


def measure_corpus():
    source = inputs.get_distinct_prose("parquet")
    contenders = {
        "Plain build": create_build_command(source),
        "Exact": create_build_command(source, "--dedup", "exact"),
        "Daft, exact": create_daft_command("exact", source),
        "Near": create_build_command(source, "--dedup", "near"),
        "Daft, near": create_daft_command("near", source),
        "Decontaminate": create_build_command(source, "--decontaminate", get_evaluation_set()),
    }
    timings = time_contenders(contenders, env=os.environ | {"DO_NOT_TRACK": "1"})
    seconds = {name: timing.seconds for name, timing in timings.items()}
    rows = {name: count_output_rows(name) for name in contenders}
    assert rows["Near"] <= rows["Exact"] == rows["Daft, exact"] < rows["Plain build"], rows
    assert rows["Decontaminate"] < rows["Plain build"], rows

    def format_slowdown(name, limit):
        return f"beside a plain build, {format_limit(seconds[name] / seconds['Plain build'], limit)}"

    results = {
        "Exact": format_slowdown("Exact", 1.5),
        "Daft, exact": f"our speed is {format_verdict(seconds['Daft, exact'] / seconds['Exact'], 1)}",
        "Daft, near": f"our speed is {format_verdict(seconds['Daft, near'] / seconds['Near'], 2)}",
        "Decontaminate": format_slowdown("Decontaminate", 2.5),
    }
    for name, timing in timings.items():
        print_result(name, timing, rows[name], results.get(name, ""))


def measure_update():
    for shard_bytes in SHARD_SIZES:
        source, full_build, update = get_shards(shard_bytes), Timing(), Timing()
        for _ in range(ROUNDS):
            command = create_build_command(source, "--dedup", "near")(create_empty_output("update"))
            time_process([*command, "--limit", SHARD_COUNT], full_build)
            row_count = count_output_rows("update")
            time_process([*command, "--limit", SHARD_COUNT + 1], update)
        assert count_output_rows("update") > row_count
        print_result(f"Near, {SHARD_COUNT} shards of {shard_bytes / 1e6:.0f} MB", full_build, row_count)
        result = format_limit(update.seconds / full_build.seconds, 0.1)
        print_result("One more shard", update, count_output_rows("update"), result)


def measure_repeats():
    kinds = ("distinct", "copies", "variants")
    timings = time_contenders({kind: create_build_command(get_pages(kind), "--dedup", "near") for kind in kinds})
    assert (count_output_rows("distinct"), count_output_rows("copies")) == (PAGE_COUNT, 1)
    for kind, timing in timings.items():
        result = "" if kind == "distinct" else format_limit(timing.seconds / timings["distinct"].seconds, 1)
        print_result(f"Near, {PAGE_COUNT:,} pages: {kind}", timing, count_output_rows(kind), result)


def measure_memory():
    for method in ("exact", "near"):
        timing = Timing()
        time_process(
            create_build_command(get_tenfold_corpus(), "--dedup", method)(create_empty_output("memory")), timing
        )
        result = (
            f"target {MAX_WORKER_BYTES / 1e6:.0f} MB: {'met' if timing.peak_bytes < MAX_WORKER_BYTES else 'MISSED'}"
        )
        print_result(f"{method.title()}, ten times the corpus", timing, count_output_rows("memory"), result)


def main():
    cases = {"corpus": measure_corpus, "update": measure_update, "repeats": measure_repeats, "memory": measure_memory}
    print_table_header("Job", "Time", "Largest process", "Rows kept", "Result")
    for name in sys.argv[1:] or ["corpus", "update", "repeats"]:
        cases[name]()


if __name__ == "__main__":
    main()
