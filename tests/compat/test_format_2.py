"""The stored forms that format 2 added keep opening. The files in tests/fixtures/ are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.datasets import encode_jsonl
from tests.support.fixtures import get_ids, read_rows, upload_sources
from zephon_prep import reindex, report, runs, verify
from zephon_prep.reader import Dataset, Loader

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-2"
RECORDS = json.loads((FIXTURES / "datasets.json").read_text())


@pytest.fixture
def upload(bucket, s3_server):
    return upload_sources(s3_server, FIXTURES)


@pytest.mark.parametrize("name", RECORDS)
def test_each_dataset_reads_whole_and_is_up_to_date(name, upload, tmp_path):
    path = shutil.copytree(FIXTURES / name, tmp_path / name)
    assert verify(path).ok
    assert {split: read_rows(path / split) for split in RECORDS[name]["rows"]} == RECORDS[name]["rows"]
    summary = reindex(path)
    assert (summary["sources_converted"], summary["published"]) == (0, False)
    assert summary["rows_removed"] == RECORDS[name]["rows_removed"]


@pytest.mark.parametrize("name", RECORDS)
def test_missing_chunks_are_repaired(name, upload, tmp_path):
    path = shutil.copytree(FIXTURES / name, tmp_path / name)
    chunks = {chunk: chunk.read_bytes() for chunk in path.rglob("chunk-*") if chunk.parent.name != "test"}
    for chunk in chunks:
        chunk.unlink()
    assert verify(path, repair=True).ok and {chunk: chunk.read_bytes() for chunk in chunks} == chunks


def test_stored_signatures_match_the_rows_of_a_new_shard(upload, tmp_path):
    """Row 211 is a variant of a row whose held-out shard is gone, and row 200 is held out."""
    lines = [line for path in FIXTURES.glob("sources/web/*/*") for line in path.read_bytes().splitlines()]
    copies = [row for row in map(json.loads, lines) if row["id"] in (0, 200, 211)]
    upload("web/train/2.jsonl", encode_jsonl([*copies, {"id": 900, "text": "a new row"}]))
    reindex(path := shutil.copytree(FIXTURES / "near", tmp_path / "near"))
    expected = [row["id"] for row in RECORDS["near"]["rows"]["train"]]
    assert len(copies) == 3 and [row["id"] for row in read_rows(path / "train")] == [*expected, 900]


def test_run_records_and_samples_are_shown(tmp_path):
    assert [run["operation"] for run in runs(FIXTURES / "near").to_dict()["runs"]] == ["build", "reindex"]
    report(FIXTURES / "near", out=tmp_path / "report.html")
    removed_row = json.loads((FIXTURES / "sources/web/train/0.jsonl").read_bytes().splitlines()[7])
    assert removed_row["text"] in (tmp_path / "report.html").read_text()


def test_a_checkpoint_with_a_schedule_and_a_change_resumes():
    record = json.loads((FIXTURES / "checkpoint.json").read_text())
    schedule = {int(step): weights for step, weights in record["settings"]["mixture"].items()}
    datasets = [Dataset.from_path(path, FIXTURES / path) for path in record["datasets"]]
    loader = Loader(datasets, **record["settings"] | {"mixture": schedule})
    loader.load_state_dict(record["checkpoint"])
    assert (get_ids(loader), get_ids(loader)) == (record["remaining_ids"], record["next_epoch_ids"])
