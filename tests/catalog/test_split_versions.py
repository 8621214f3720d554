"""A version of a directory of splits names one state of all of them."""

import shutil
from pathlib import Path

import pytest

from tests.support.datasets import make_documents, read_stored_rows, run_cli, write_shard
from zephon_prep import PrepError, build, gc, reindex, rollback, verify, versions
from zephon_prep.reader import Dataset


def read_first_ids(out, *splits):
    return [read_stored_rows(out / split)[0]["id"] for split in splits]


def update_splits(data, out, **first_ids):
    for split, first_id in first_ids.items():
        write_shard(data / f"{split}.jsonl", make_documents(2, first_id))
    return build(data / "{split}.jsonl", out, release=True, allow_removed=True).version


def list_states(out):
    return {entry.version: entry.splits for entry in versions(out).output_versions}


def test_rollback_restores_the_state_just_before_an_update_also_after_gc(data, out):
    numbers = [
        update_splits(data, out, train=10, test=20),
        update_splits(data, out, test=21),
        update_splits(data, out, test=22),
    ]
    assert [*numbers, update_splits(data, out, train=11), update_splits(data, out)] == [1, 2, 3, 4, 4]
    gc(out, keep=2)
    assert list_states(out) == {3: {"train": 1, "test": 3}, 4: {"train": 2, "test": 3}}
    assert "train 2, test 3" in run_cli("versions", out).stdout.splitlines()[-1]
    with pytest.raises(PrepError, match="keeps versions 3 to 4"):
        rollback(out, 2)
    assert rollback(out, 3).version == 5 and read_first_ids(out, "train", "test") == [10, 22]
    assert "rolled back to version 3" in reindex(out).warnings[0]
    assert not rollback(out, 3).published


def test_rollback_removes_a_split_that_was_added_and_restores_one_that_was_removed(data, out):
    update_splits(data, out, train=10)
    update_splits(data, out, test=20)
    rollback(out, 1)
    with pytest.raises(PrepError, match="split that was removed"):
        Dataset.from_path("test", out / "test")
    assert update_splits(data, out) == 4 and read_first_ids(out, "test") == [20]
    (data / "test.jsonl").unlink()
    with pytest.raises(PrepError, match="--allow-removed"):
        reindex(out)
    assert list(reindex(out, allow_removed=True).splits) == ["train"] and verify(out).ok
    with pytest.raises(PrepError, match="split that was removed"):
        Dataset.from_path("test", out / "test")
    rollback(out, 4)
    assert read_first_ids(out, "train", "test") == [10, 20]
    update_splits(data, out)
    gc(out, keep=1)
    assert not list((out / "test").glob("chunk-*")) and not reindex(out).published


def test_an_update_of_a_single_split_is_a_version(data, out):
    update_splits(data, out, train=10, test=20)
    write_shard(data / "test.jsonl", make_documents(2, 21))
    reindex(out / "test")
    assert update_splits(data, out, train=11, test=22) == 3
    rollback(out, 2)
    assert read_first_ids(out, "train", "test") == [10, 21]


def test_format_1_keeps_its_numbers(out):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1" / "template", out)
    assert list_states(out) == {1: {"train": 1, "test": 1}, 2: {"train": 2, "test": 2}}
    assert rollback(out, 1).version == 3
    assert [len(read_stored_rows(out / split)) for split in ("train", "test")] == [12, 5]
    gc(out, keep=2)
    assert list(list_states(out)) == [2, 3] and verify(out).ok
