"""Transforms that load models from the Hugging Face Hub."""

import os
from pathlib import Path

import pytest

from tests.support.datasets import make_documents, read_stored_rows, run_json, write_shard
from tests.support.download_models import get_classifier_environment
from zephon_prep import PrepError, build

LOADER = b"""
from huggingface_hub import hf_hub_download

class Score:
    def __init__(self):
        path = hf_hub_download("team/model", "score.txt", revision="%s", local_files_only=True)
        self.score = int(open(path).read())

    def __call__(self, batch):
        return batch.append_column("score", [self.score] * len(batch))
"""


def test_the_classifier_example(data, out):
    texts = ["A bridge crosses the river near the mill.", "Interest rates rose by half a point.", None]
    write_shard(data / "a.jsonl", [{"id": index, "text": text} for index, text in enumerate(texts)])
    transform = f"{Path(__file__).parents[3]}/jobs/topic_classifier.py:TopicClassifier"
    flags = ["--transform", transform, "--batch-rows", 2, "--task-cpus", 1]
    result = run_json("build", data, "--out", out, *flags, env=os.environ | get_classifier_environment())
    assert (result["rows_removed"]["off_topic"], result["warnings"]) == (2, [])
    (row,) = read_stored_rows(out)
    assert row["id"] == 0 and row["relevance"] > 0


def test_a_dataset_never_mixes_two_commits_of_a_model(data, out, tmp_path, monkeypatch):
    def publish_model(commit, score):
        write_shard(tmp_path / "hub/models--team--model/refs/main", commit.encode())
        write_shard(tmp_path / f"hub/models--team--model/snapshots/{commit}/score.txt", b"%d" % score)

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    transform = f"{write_shard(tmp_path / 'score.py', LOADER % b'main')}:Score"
    first, second = "a" * 40, "b" * 40
    publish_model(first, 2)
    write_shard(data / "a.jsonl", make_documents(3, length=250_000))
    options = {"transform": transform, "chunk_size": "1MB"}
    assert f'revision="{first}"' in build(data, out, **options).warnings[0]
    publish_model(second, 1)
    assert f"team/model@main at commit {first}" in build(data, out, **options).warnings[0]
    write_shard(data / "b.jsonl", make_documents(3, length=250_000))
    with pytest.raises(PrepError, match=f"team/model@main has changed.*{first}.*{second}"):
        build(data, out, **options)
    build(data, out, rebuild=True, **options)
    assert [row["score"] for row in read_stored_rows(out)] == [1] * 6
    write_shard(tmp_path / "score.py", LOADER % first.encode())
    assert not build(data, out, **options).warnings
    assert [row["score"] for row in read_stored_rows(out)] == [2] * 6
