"""Data that a release stored keeps opening. The files in tests/fixtures/ are never regenerated.

Their sources were in a bucket, because an ETag survives a checkout and a modification time does not.
"""

import json
import shutil
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.datasets import encode_jsonl
from tests.support.fixtures import get_ids, read_rows, to_builtins, upload_sources
from zephon_prep import build, reindex, verify
from zephon_prep.reader import Dataset, Loader

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
LAYOUTS = ["arrow", "pytree", "tokens"]
SHAPED = ["val-shards", "val-fraction", "shuffle", "template", "fetched"]
CHECKPOINTS = json.loads((FIXTURES / "checkpoints.json").read_text())
REINDEX_OPTIONS = {"val-fraction": {"transform": f"{FIXTURES}/transforms/clean.py:uppercase_text"}}


def read_record(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


@pytest.fixture
def upload(bucket, s3_server):
    return upload_sources(s3_server, FIXTURES)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_reads_whole_and_its_checkpoint_resumes(layout):
    record = read_record(layout)
    assert verify(FIXTURES / layout).ok
    assert read_rows(FIXTURES / layout) == record["rows"]
    loader = Loader(Dataset.from_path(layout, FIXTURES / layout), global_batch_size=4, seed=7)
    loader.load_state_dict(record["checkpoint"])
    assert to_builtins(loader) == record["batches_after_checkpoint"]


@pytest.mark.parametrize("name", SHAPED)
def test_each_split_reads_whole(name):
    assert name == "fetched" or verify(FIXTURES / name).ok
    for split, expected in read_record(name)["rows"].items():
        assert read_rows(FIXTURES / name / split) == expected


@pytest.mark.parametrize("name", LAYOUTS + SHAPED)
def test_reindex_converts_nothing(name, upload, tmp_path):
    summary = reindex(shutil.copytree(FIXTURES / name, tmp_path / name), **REINDEX_OPTIONS.get(name, {})).to_dict()
    if name == "fetched":
        assert (summary["sources_fetched"], summary["sources_reused"]) == (0, 4)
    else:
        assert (summary["sources_converted"], summary["published"]) == (0, False)


@pytest.mark.parametrize("name", SHAPED)
def test_an_added_shard_joins_the_recorded_rows(name, upload, tmp_path):
    added = [{"id": number, "text": f"ADDED ROW {number}"} for number in range(900, 910)]
    upload("documents/4.jsonl", encode_jsonl(added))
    pq.write_table(pa.Table.from_pylist(added), tmp_path / "added.parquet")
    upload("templated/train-00002.parquet", (tmp_path / "added.parquet").read_bytes())
    path = shutil.copytree(FIXTURES / name, tmp_path / name)
    reindex(path, **REINDEX_OPTIONS.get(name, {}))
    added_by_split = {}
    for split, expected in read_record(name)["rows"].items():
        rows = read_rows(path / split)
        assert [row for row in rows if row not in added] == expected
        added_by_split[split] = [row for row in rows if row in added]
    assert sorted(chain(*added_by_split.values()), key=lambda row: row["id"]) == added
    assert name == "val-fraction" or not (added_by_split.get("val") or added_by_split.get("test"))
    assert name == "fetched" or verify(path).ok


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_takes_an_added_shard(layout, upload, tmp_path):
    upload("shards/2.jsonl", (FIXTURES / "sources/shards/0.jsonl").read_bytes())
    path = shutil.copytree(FIXTURES / layout, tmp_path / layout)
    assert reindex(path)["published"] and verify(path).ok
    expected, rows = read_record(layout)["rows"], read_rows(path)
    assert rows[: len(expected)] == expected and len(rows) > len(expected)


@pytest.mark.parametrize("name", [*LAYOUTS, "shuffle", "val-fraction"])
def test_missing_chunks_are_repaired(name, upload, tmp_path):
    path = shutil.copytree(FIXTURES / name, tmp_path / name)
    chunks = {chunk: chunk.read_bytes() for chunk in path.rglob("chunk-*")}
    for chunk in chunks:
        chunk.unlink()
    assert verify(path, repair=True, **REINDEX_OPTIONS.get(name, {})).ok
    assert {chunk: chunk.read_bytes() for chunk in path.rglob("chunk-*")} == chunks


def test_tokens_keep_their_partial_blocks_rule_until_a_rebuild(upload, tmp_path):
    upload("shards/2.jsonl", (FIXTURES / "sources/shards/0.jsonl").read_bytes())
    path = shutil.copytree(FIXTURES / "tokens", tmp_path / "tokens")
    options = reindex(path)["options"]
    assert not list(path.glob("_prep/files/*.remainder"))
    assert build(out=path, rebuild=True, **options).published and list(path.glob("_prep/files/*.remainder"))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_resumes_to_exactly_the_remaining_rows(name):
    record = CHECKPOINTS[name]
    loader = Loader([Dataset.from_path(path, FIXTURES / path) for path in record["datasets"]], **record["settings"])
    loader.load_state_dict(record["checkpoint"])
    actual = []
    for epoch in range(loader.epoch, record["checkpoint"]["epoch"] + 2):
        loader.set_epoch(epoch)
        actual += get_ids(loader)
    remaining, next_epoch = actual[: len(record["remaining_ids"])], actual[len(record["remaining_ids"]) :]
    assert remaining == record["remaining_ids"]
    if name == "unweighted-mixture":  # from the next epoch on, the shares are exact
        assert len(set(chain(*next_epoch))) == 70 // 6 * 6
    else:
        assert next_epoch == record["next_epoch_ids"]


def test_a_state_saved_during_a_released_epoch_resumes_that_epoch():
    record = CHECKPOINTS["unweighted-mixture"]
    datasets = [Dataset.from_path(path, FIXTURES / path) for path in record["datasets"]]
    first, second = Loader(datasets, **record["settings"]), Loader(datasets, **record["settings"])
    first.load_state_dict(record["checkpoint"])
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert get_ids(second) == record["remaining_ids"][1:]
