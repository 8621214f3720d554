"""A held-out row never reaches train without --rebuild."""

import gzip
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from tests.support.datasets import encode_jsonl, make_documents, read_stored_rows, write_shard
from zephon_prep import PrepError, build, gc, reindex, rollback, verify

FIXTURES = Path(__file__).parents[2] / "fixtures" / "format-1"
ROWS = make_documents(12)


def get_ids(path):
    return [row["id"] for row in read_stored_rows(path)]


def write_shards(data, rows, size, suffix="jsonl"):
    for index, start in enumerate(range(0, len(rows), size)):
        write_shard(data / f"part-{index}.{suffix}", rows[start : start + size])


def divide_anew(data):
    write_shards(data, ROWS, 4)
    write_shard(data / "part-3.jsonl", make_documents(3, 100))


def convert_to_parquet(data):
    write_shard(data / "part-3.jsonl", make_documents(3, 100))
    write_shard(
        data / "new.parquet", [{"text": row["text"], "extra": None, "id": float(row["id"])} for row in ROWS[9:]]
    )


def compress(data):
    write_shard(data / "part-3.jsonl.gz", gzip.compress(encode_jsonl(ROWS[9:])))
    (data / "part-3.jsonl").unlink()


def rotate(data):
    (data / "part-3.jsonl").rename(data / "part-4.jsonl")
    write_shard(data / "part-3.jsonl", make_documents(3, 100))


def uppercase_text(batch):
    return batch.set_column(batch.schema.get_field_index("text"), "text", pc.utf8_upper(batch["text"]))


@pytest.mark.parametrize("change", [divide_anew, convert_to_parquet, compress, rotate])
def test_rows_that_leave_the_held_out_shards_for_train_stop_the_run(data, out, change):
    write_shards(data, ROWS, 3)
    build(data, out, val_shards=2, columns=["id"], format=["jsonl", "parquet"])
    change(data)
    for path in (out, out / "train"):
        with pytest.raises(PrepError, match=r"(?s)held out are now in these train shards.*--rebuild.*: \d rows"):
            reindex(path, allow_removed=True)
    assert get_ids(out / "train") == list(range(6))
    build(data, out, val_shards=2, columns=["id"], rebuild=True, allow_removed=True)
    assert not reindex(out).published and not set(get_ids(out / "train")) & set(get_ids(out / "val"))


def test_a_copy_in_train_stops_the_run_once_the_held_out_shard_is_removed(data, out):
    write_shards(data, ROWS, 3)
    build(data, out, val_shards=2)
    shutil.copy(data / "part-3.jsonl", data / "copy.jsonl")
    reindex(out)
    (data / "part-3.jsonl").unlink()
    with pytest.raises(PrepError, match=r"copy\.jsonl: 3 rows"):
        reindex(out, allow_removed=True)


def test_rows_that_left_long_ago_cannot_come_back_to_train(data, out):
    write_shards(data, ROWS, 3)
    build(data, out, val_shards=2)
    (data / "part-3.jsonl").unlink()
    reindex(out, allow_removed=True)
    gc(out, keep=1)
    write_shard(data / "later.jsonl", [*make_documents(2, 100), ROWS[10]])
    with pytest.raises(PrepError, match=r"later\.jsonl: 1 row"):
        reindex(out)
    (data / "later.jsonl").unlink()
    write_shard(data / "part-3.jsonl", ROWS[9:])
    reindex(out)
    assert get_ids(out / "val") == list(range(6, 12))


def test_a_rollback_across_a_rebuild_restores_the_earlier_rule(data, out):
    write_shards(data, ROWS, 3)
    build(data, out, val_shards=1)
    build(data, out, val_shards=2, rebuild=True)
    rollback(out, 1)
    reindex(out, release=True)
    assert get_ids(out / "val") == [9, 10, 11]


def test_a_dataset_without_a_record_makes_one_only_from_unchanged_held_out_shards(data, out):
    write_shards(data, ROWS, 3)
    build(data, out, val_shards=2)
    shutil.rmtree(out / "train" / "_prep" / "held-out")
    rotate(data)
    with pytest.raises(PrepError, match="no record of its held-out rows"):
        reindex(out)
    (data / "part-4.jsonl").rename(data / "part-3.jsonl")
    assert not reindex(out).published
    rotate(data)
    with pytest.raises(PrepError, match="now in these train shards"):
        reindex(out)


def test_no_transform_or_column_selection_moves_a_row_of_a_fraction(data, out):
    write_shard(data / "a.jsonl", make_documents(200))
    build(data, out, val_fraction=0.2)
    expected = get_ids(out / "val")
    for options in ({"transform": uppercase_text}, {"transform": lambda batch: batch, "columns": ["id"]}):
        build(data, out, val_fraction=0.2, **options)
        assert get_ids(out / "val") == expected
    assert read_stored_rows(out / "val")[0] == {"id": expected[0]}
    next((out / "val").glob("chunk-*")).unlink()
    assert not verify(out, repair=True, transform=lambda batch: batch).warnings


@pytest.mark.parametrize(
    "make_key", [int, float, lambda index: {"user": index, "tags": ["a"]}, lambda index: [index, 1]], ids=range(4)
)
def test_a_key_of_any_type_keeps_equal_values_together_across_formats(data, out, make_key):
    write_shard(data / "a.jsonl", [{"id": index, "key": make_key(index)} for index in range(100)])
    write_shard(data / "b.parquet", [{"id": index + 100, "key": make_key(index)} for index in range(100)])
    with pytest.raises(PrepError, match='"text", which is missing.*--val-key'):
        build(data, out, val_fraction=0.3)
    build(data, out, val_fraction=0.3, val_key="key", columns=["id"])
    ids = get_ids(out / "val")
    assert 30 < len(ids) < 90 and ids[len(ids) // 2 :] == [index + 100 for index in ids[: len(ids) // 2]]
    for change in ({"val_key": "id"}, {"val_key": "key", "cast": {"key": "json"}}):
        with pytest.raises(PrepError, match="would move rows.*--rebuild"):
            build(data, out, val_fraction=0.3, columns=["id"], **change)


def test_the_hash_of_other_types_is_pinned_and_null_keys_go_to_train():
    from zephon_prep.pipeline.operators.split import compute_val_mask

    numbers = compute_val_mask(pa.array([*range(20), None]), 0.5).tolist()
    assert numbers == [*compute_val_mask(pa.array(list(map(str, range(20)))), 0.5).tolist(), False]


def test_a_format_1_fraction_needs_rebuild_for_another_transform(out):
    shutil.copytree(FIXTURES / "val-fraction", out)
    with pytest.raises(PrepError, match="changing the transform.*would move rows.*--rebuild"):
        reindex(out, transform=uppercase_text)
    with pytest.raises(PrepError, match="would move rows.*--rebuild"):
        job = {"sources": "s3://format-1/documents", "val_fraction": 0.5, "text_field": "title", "val_key": "text"}
        build(out=out, transform=f"{FIXTURES}/transforms/clean.py:uppercase_text", **job)


def test_val_alone_cannot_gain_rows_that_train_has_no_record_of(data, out):
    write_shards(data, ROWS, 3)
    build(data, out, val_shards=1)
    assert not reindex(out / "val").published
    write_shard(data / "part-3.jsonl", [*ROWS[9:], *make_documents(2, 100)])
    with pytest.raises(PrepError, match="Reindex the directory that holds the splits"):
        reindex(out / "val")


def test_rows_of_a_deferred_held_out_shard_cannot_enter_train(data, out):
    write_shards(data, ROWS, 3)
    build(data, out, val_shards=1)
    write_shard(data / "part-3.jsonl", ROWS[10:])
    os.utime(write_shard(data / "moved.jsonl", ROWS[9:10]), (0, 0))
    with pytest.raises(PrepError, match="now in these train shards"):
        reindex(out, min_age="1h")


def test_one_split_cannot_be_rolled_back_across_a_rebuild(data, out):
    write_shard(data / "a.jsonl", make_documents(100))
    build(data, out, val_fraction=0.1)
    build(data, out, val_fraction=0.5, rebuild=True)
    with pytest.raises(PrepError, match="Roll back the directory that holds the splits"):
        rollback(out / "train", 1)


def test_merging_published_splits_needs_rebuild(data, out):
    write_shard(data / "train.jsonl", make_documents(50))
    write_shard(data / "test.jsonl", make_documents(10, 50))
    build(data / "{split}.jsonl", out, val_fraction=0.3)
    with pytest.raises(PrepError, match="--merge-splits would move rows.*--rebuild"):
        build(data / "{split}.jsonl", out, val_fraction=0.3, merge_splits=True, allow_removed=True)
