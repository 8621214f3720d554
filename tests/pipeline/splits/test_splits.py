import shutil

import pyarrow as pa
import pytest

from tests.support.datasets import (
    encode_jsonl,
    hash_chunks,
    make_documents,
    read_with_zephon,
    run_cli,
    snapshot_data,
    write_shard,
)
from tests.support.readers import assert_all_read
from zephon_prep import PrepError, build, gc, reindex, rollback, verify, versions
from zephon_prep.pipeline.operators.split import compute_val_mask
from zephon_prep.sources.split_names import find_train_test_pair


def read_ids(out):
    return [row["id"] for row in read_with_zephon(out)]


def write_shards(directory, *indices):
    for index in indices:
        write_shard(directory / f"part-{index}.jsonl", make_documents(2, 2 * index))


def test_a_template_keeps_the_sources_splits(data, out):
    write_shard(data / "train" / "0.jsonl", make_documents(5))
    write_shard(data / "test" / "0.jsonl", make_documents(3, 5))
    output = run_cli("build", data / "{split}" / "{idx}.jsonl", "--out", out).stdout
    assert "train: version 1, 5 rows" in output and "test: version 1, 3 rows" in output
    assert_all_read(out / "train", make_documents(5))
    assert_all_read(out / "test", make_documents(3, 5))
    write_shard(data / "dev" / "0.jsonl", make_documents(1, 8))
    result = reindex(out)
    assert [name for name, split in result.splits.items() if split.published] == ["dev"]
    shutil.rmtree(data / "dev")
    with pytest.raises(PrepError, match="--allow-removed"):
        reindex(out)
    assert list(reindex(out, allow_removed=True).splits) == ["train", "test"]


def test_train_and_test_are_merged_only_on_request(data, out):
    write_shard(data / "train-00000-of-00001.jsonl", make_documents(2))
    write_shard(data / "test-00000-of-00001.jsonl", make_documents(2, 2))
    assert list(build(data, out.parent / "splits").splits) == ["train", "test"]
    with pytest.raises(PrepError, match=r"different splits.*\{split\}.*--merge-splits"):
        build([write_shard(data / name / "a.jsonl", make_documents(1)).parent for name in ("train", "test")], out)
    for name in ("train", "test"):
        shutil.rmtree(data / name)
    assert build(data, out, merge_splits=True).rows == 4 and not reindex(out).published


@pytest.mark.parametrize(
    ("names", "refused"),
    [
        ("train.jsonl test.jsonl", True),
        ("train/a.jsonl validation/b.parquet", True),
        ("en/c4-train.00000-of-01024.json.gz en/c4-validation.00000-of-00008.json.gz", True),
        ("train-00000-of-00002-a09b74b3ef9c3b56.parquet test-00000-of-00001-77a1c0ffee00d1e5.parquet", True),
        ("train/00.jsonl val.jsonl", True),
        ("train.jsonl validation_matched.jsonl", True),
        ("/home/dev/train/a.jsonl /home/dev/train/b.jsonl", False),
        ("Train_1.jsonl dev.jsonl", True),
        ("train-0.jsonl train-1.jsonl", False),
        ("test/a.jsonl dev/a.jsonl", False),
        ("train_times.jsonl test_scores.jsonl", False),
        ("constraint.jsonl contest.jsonl", False),
        ("sites/train/a.jsonl code/test/a.jsonl", False),
    ],
)
def test_detection_of_train_and_test_names(names, refused):
    assert bool(find_train_test_pair(names.split())) == refused


def test_held_out_shards_stay_the_same_when_sources_grow_or_move(data, out, tmp_path):
    write_shards(data, 0, 1, 2, 3)
    build(data, out, val_shards=2)
    assert_all_read(out / "val", make_documents(2, 4) + make_documents(2, 6))
    write_shards(data, 4, 5)
    result = reindex(out)
    assert (read_ids(out / "train"), read_ids(out / "val")) == ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7])
    assert (result.version, result.splits["val"].version) == (2, 1)
    build(data.rename(tmp_path / "moved"), out, val_shards=2, allow_removed=True)
    assert read_ids(out / "val") == [4, 5, 6, 7]


def test_only_the_last_of_two_shards_of_one_name_is_held_out(data, out):
    write_shard(data / "a" / "part.jsonl", make_documents(1))
    write_shard(data / "b" / "part.jsonl", make_documents(1, 1))
    build([data / "a", data / "b"], out, val_shards=1)
    assert (read_ids(out / "train"), read_ids(out / "val")) == ([0], [1])


def test_a_train_shard_of_the_same_name_never_replaces_a_lost_val_shard(data, out):
    write_shards(data / "a", 0, 1)
    write_shard(data / "b" / "part-0.jsonl", make_documents(1, 10))
    write_shard(data / "b" / "part-1.jsonl", make_documents(1, 11))
    build([data / "a", data / "b"], out, val_shards=2)
    (data / "b" / "part-1.jsonl").unlink()
    reindex(out, allow_removed=True)
    assert (read_ids(out / "train"), read_ids(out / "val")) == ([0, 1, 2, 3], [10])


def test_a_fraction_hashes_the_text_and_never_moves_a_row(data, out):
    rows = make_documents(3000, length=20)
    write_shard(data / "a.jsonl", encode_jsonl(rows) + b"broken\n")
    first = build(data, out, val_fraction=0.1, max_bad_rows=1)
    val = set(read_ids(out / "val"))
    assert (first.rows, first.rows_rejected, first.sources_converted) == (3000, 1, 1) and 240 < len(val) < 360
    assert_all_read(out / "train", [row for row in rows if row["id"] not in val])
    write_shard(data / "0.jsonl", [row | {"id": row["id"] + 3000} for row in rows])
    reindex(out)
    assert set(read_ids(out / "val")) == val | {index + 3000 for index in val}


def test_the_hash_is_pinned():
    texts = pa.array(["skipped", *(f"text {index}" for index in range(24))]).slice(1)
    assert compute_val_mask(texts, 0.25).nonzero()[0].tolist() == [1, 3, 5, 9, 16, 18]


def test_one_task_writes_both_splits_of_a_fraction(data, out):
    write_shard(data / "a.jsonl", make_documents(100))
    result = build(data, out, val_fraction=0.5, transform=lambda batch: batch.slice(10))
    assert (result.units_converted, result.rows, result.rows_filtered) == (1, 80, 20)


def test_val_can_be_held_out_of_the_sources_own_train(data, out):
    write_shard(data / "train.jsonl", make_documents(50))
    write_shard(data / "test.jsonl", make_documents(10, 50))
    result = build(data / "{split}.jsonl", out, val_fraction=0.3)
    assert list(result.splits) == ["train", "test", "val"] and read_ids(out / "test") == list(range(50, 60))
    assert sorted(read_ids(out / "train") + read_ids(out / "val")) == list(range(50))


def test_a_directory_keeps_its_rule(data, out, tmp_path):
    write_shards(data, 0, 1, 2)
    build(data, out, val_shards=1)
    build(data, tmp_path / "whole")
    before = snapshot_data(tmp_path)
    for directory, options, message in [
        (out, {"val_shards": 2}, "made with --val-shards 1"),
        (out, {"val_fraction": 0.5}, "made with --val-shards 1"),
        (out, {}, "made with --val-shards 1"),
        (out / "val", {}, "one split of a dataset"),
        (tmp_path / "whole", {"val_shards": 1}, "without splits"),
        (tmp_path / "new", {"val_shards": 3}, "leaves nothing"),
    ]:
        with pytest.raises(PrepError, match=message):
            build(data, directory, **options)
    assert snapshot_data(tmp_path) == before


def test_a_fault_in_one_split_publishes_neither(data, out):
    write_shards(data, 0, 1)
    write_shard(data / "part-2.jsonl", encode_jsonl(make_documents(1)) + b"broken\n")
    with pytest.raises(PrepError, match=r"part-2\.jsonl \(line 2\)"):
        build(data, out, val_shards=1)
    assert not list(out.rglob("index.json"))
    write_shards(data, 2)
    assert build(data, out, val_shards=1).sources_converted == 1


def test_an_empty_split_is_an_error(data, out):
    write_shards(data, 0)
    with pytest.raises(PrepError, match="none of the 2 rows for val"):
        build(data, out, val_fraction=1e-9)


@pytest.mark.parametrize("rule", [{"val_shards": 1}, {"val_fraction": 0.5}])
def test_maintenance_commands_take_the_output_or_one_split(data, out, tmp_path, rule):
    write_shards(data, 0, 1, 2, 3)
    build(data, out, **rule)
    first = {split: read_ids(out / split) for split in ("train", "val")}
    before = hash_chunks(out / "val")
    (out / "val" / before[0][0]).unlink()
    assert [problem.split for problem in verify(out).damage] == ["val"]
    assert verify(out, repair=True).ok and hash_chunks(out / "val") == before
    write_shards(data, *range(4, 9))
    copy = shutil.copytree(out / "val", tmp_path / "copy")
    reindex(copy)
    assert reindex(out / "train").version == 2 and read_ids(out / "val") == first["val"]
    reindex(out)
    assert read_ids(copy) == read_ids(out / "val") and sorted(read_ids(out / "train") + read_ids(copy)) == list(
        range(18)
    )
    assert {entry.split for entry in versions(out).versions} == {"train", "val"}
    write_shards(data, 9, 10, 11)
    reindex(out)
    assert rollback(out, 1).version == versions(out).output_versions[-1].version > 3 and reindex(out).held
    assert gc(out, keep=1).chunks_deleted and {split: read_ids(out / split) for split in first} == first
    assert reindex(out, release=True).rows == 24
