"""Seeded corruption of the parsers' input gives a PrepError or the expected rows, under a memory limit."""

import json
import random
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.datasets import encode_jsonl, is_equivalent, make_documents, write_shard
from zephon_prep import PrepError, build, versions
from zephon_prep.pipeline.plan import Part
from zephon_prep.pipeline.unit_reader import UnitReader
from zephon_prep.reader import Dataset, Loader
from zephon_prep.schema.casts import Selection
from zephon_prep.sources.listing import list_shards
from zephon_prep.storage import Storage

ROWS = [{**row, "m": {"tags": ["a", "é"], "score": 0.5}} for row in make_documents(300, length=8)]
FRAGMENTS = [
    *(bytes([byte]) for byte in b'{}[]",:.\\/*?-019e\n\r\0\xff '),
    b"99999999999",
    b"null",
    b"..",
    b"**",
    b"{idx}",
]


def corrupt_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        offset = rng.randrange(len(content) + 1)
        content[offset : offset + rng.choice([0, 1, 1, 8, len(content)])] = rng.choice([b"", *FRAGMENTS])
    return bytes(content)


def create_jsonl_trial(directory):
    original = encode_jsonl(ROWS)

    def run_trial(rng):
        path = write_shard(directory / "a.jsonl", corrupt_bytes(original, rng))
        batches = list(UnitReader([Part(list_shards([str(path)], Storage()).shards[0])], Storage(), Selection(), 0))
        expected = [json.loads(line) for line in path.read_bytes().split(b"\n") if line.strip()]
        assert is_equivalent([row for batch in batches for row in batch.to_pylist()], expected)

    return run_trial


def create_list_trial(directory):
    write_shard(directory / "a.jsonl", ROWS)
    original = b"# shards\n" + b"0" * 64 + b"  a.jsonl\n"
    return lambda rng: list_shards(
        ["@" + str(write_shard(directory / "list.txt", corrupt_bytes(original, rng)))], Storage()
    )


def create_pattern_trial(directory):
    write_shard(directory / "train" / "s-00-of-01.jsonl", ROWS)
    original = [b"{split}/s-{idx:02d}-of-{total:02d}.jsonl", b"train/s-{00..03}-of-{01,02}.jsonl", b"**/s-[0-9]*.jsonl"]

    def run_trial(rng):
        pattern = corrupt_bytes(rng.choice(original), rng).decode(errors="surrogateescape")
        if ".." not in pattern.split("/"):  # stay inside the directory
            list_shards([f"{directory}/{pattern}"], Storage())

    return run_trial


def create_dataset_trial(directory):
    build(write_shard(directory / "a.jsonl", ROWS), directory / "original", chunk_size="8kB", quiet=True)
    files = sorted(path.relative_to(directory / "original") for path in (directory / "original").rglob("[!.]*.*"))

    def run_trial(rng):
        shutil.copytree(directory / "original", directory / "out", dirs_exist_ok=True)
        corrupt_path = directory / "out" / rng.choice([*files, *["index.json"] * len(files)])
        corrupt_path.write_bytes(corrupt_bytes(corrupt_path.read_bytes(), rng))
        loader = Loader(
            Dataset.from_path("d", str(directory / "out")), global_batch_size=50, shuffle=False, drop_last=False
        )
        assert [row for batch in loader for row in batch] == ROWS
        versions(directory / "out")

    return run_trial


TARGETS = {
    "jsonl": create_jsonl_trial,
    "list": create_list_trial,
    "pattern": create_pattern_trial,
    "dataset": create_dataset_trial,
}


@pytest.mark.parametrize("target", TARGETS)
def test_corrupt_input_raises_prep_error_or_gives_expected_rows(target, tmp_path):
    command = [sys.executable, "-m", "tests.faults.test_fuzz", target, tmp_path, "300"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr[-2000:]
    assert 0 < int(result.stdout) < 300, "every input was accepted, or every input was rejected"


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    run_trial, rejected_count = TARGETS[sys.argv[1]](Path(sys.argv[2])), 0
    for seed in range(int(sys.argv[3])):
        signal.alarm(60)
        try:
            run_trial(random.Random(seed))
        except PrepError:
            rejected_count += 1
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
    print(rejected_count)
