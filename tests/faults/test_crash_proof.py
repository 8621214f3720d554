"""Each command is killed, meets a failure, or is paused while gc runs, at every one of its writes in turn."""

import os
import random
import shutil
from itertools import count
from pathlib import Path

import pytest

import zephon_prep
from tests.support.datasets import hash_chunks, run_cli, write_shard
from tests.support.tokens import make_prose, save_tokenizer, train_tokenizer
from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.output import OutputState, get_directory
from zephon_prep.storage import Storage

RECIPES = {
    "plain": {},
    "splits": {"val_shards": 1},
    "shuffled-tokens": {"shuffle": 1, "block_size": 16, "val_fraction": 0.3},
}
CASES = [
    *((command, "plain", "crash") for command in ("build", "reindex", "rollback", "gc")),
    *((command, "splits", "crash") for command in ("reindex", "rollback", "gc")),
    ("reindex", "shuffled-tokens", "crash"),
    *(("reindex", recipe, "pause") for recipe in RECIPES),
    ("rollback", "plain", "pause"),
]


def prepare(command, recipe, data, out):
    """Bring `out` to the state before `command`, and return the command's arguments."""

    def write_sources(start):
        for index in range(2):
            write_shard(data / f"{index}.jsonl", make_prose(40, start + 100 * index))

    write_sources(0)
    if command == "build":
        out.mkdir()
        return ["build", data, "--out", out, "--chunk-size", "8kB"]
    tokenizer = (
        {"tokenizer": save_tokenizer(train_tokenizer(), data.parent / "tokenizer")}
        if "block_size" in RECIPES[recipe]
        else {}
    )
    zephon_prep.build(data, out, chunk_size="8kB", **RECIPES[recipe], **tokenizer)
    write_sources(1000)
    if command != "reindex":
        zephon_prep.reindex(out)
    return {"reindex": ["reindex", out], "rollback": ["rollback", out, 1], "gc": ["gc", out, "--keep", 1]}[command]


def read_published(out):
    """Return each split's chunks with their actual checksums, after checking that every kept version is whole."""
    state = OutputState.read(DatasetDirectory(str(out), Storage()))
    for split, head in state.heads.items():
        directory = get_directory(state.root, split)
        for note in directory.list_kept_versions(head.version):
            for chunk in directory.read_version(note.id).chunks:
                assert (out / split / chunk.filename).stat().st_size == chunk.chunk_bytes
    return state.number, {split: hash_chunks(out / split) for split in state.heads}


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("command", "recipe", "fault"), CASES)
def test_readers_see_a_whole_version_and_a_rerun_converges(data, out, tmp_path, command, recipe, fault):
    arguments, counter, rng = prepare(command, recipe, data, out), tmp_path / "writes", random.Random(command)
    start, (_, before) = shutil.copytree(out, tmp_path / "start"), read_published(out)
    assert run_cli(*arguments).returncode == 0
    expected_number, after = read_published(out)
    for nth in count(1):
        shutil.rmtree(out)
        # Records are copied last, as they were written: a chunk newer than its receipt would be checksummed.
        shutil.copytree(start, out)
        for receipt in out.rglob("_prep/receipts/*"):
            os.utime(receipt)
        counter.write_bytes(b"")
        sabotage = {
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent / "saboteur"), os.environ.get("PYTHONPATH", "")]),
            "BREAK_IN": str(out),
            "BREAK_AT": str(nth),
            "BREAK_HOW": rng.choice(["kill", "fail"]) if fault == "crash" else fault,
            "BREAK_COUNTER": str(counter),
        }
        result = run_cli(*arguments, env=os.environ | sabotage)
        _, actual = read_published(out)
        for split, chunks in after.items():
            assert actual.get(split) == chunks or (actual.get(split) == before.get(split) and result.returncode != 0)
        if result.returncode and (command, fault) == ("rollback", "pause"):
            assert "chunks are missing" in result.stderr or "has no version 1" in result.stderr  # gc has deleted it
            continue
        assert result.returncode == 0 or (fault == "crash" and run_cli(*arguments).returncode == 0), result.stderr
        assert read_published(out) == (expected_number, after)
        if counter.stat().st_size < nth:
            break
    assert nth > 4
