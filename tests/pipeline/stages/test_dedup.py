"""--dedup: which rows are removed, and that an update equals a build from scratch."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from tests.support.datasets import assert_both_read, hash_chunks, read_stored_rows, run_cli, snapshot_files, write_shard
from tests.support.tokens import save_tokenizer, train_tokenizer
from zephon_prep import PrepError, UsageError, build, gc, reindex, rollback, verify
from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.samples import read_samples
from zephon_prep.pipeline.recipe import Dedup
from zephon_prep.pipeline.stages import exchange
from zephon_prep.pipeline.stages.dedup import match
from zephon_prep.pipeline.stages.dedup.matching import Matcher, sort_keys
from zephon_prep.pipeline.stages.dedup.signatures import compute_signatures
from zephon_prep.reader import Dataset, Loader
from zephon_prep.storage import Storage

PADDING = b"\n" * 600_000  # makes a shard a unit of its own
SMALL_UNITS = {"chunk_size": "1MB"}


def make_page(number, variant=0):
    """Variants of a page differ in their last word, so their Jaccard similarity is 0.98."""
    rng = random.Random(number)
    return " ".join([*(f"w{rng.randrange(10**6)}" for _ in range(100)), f"v{variant}"])


def write_unit(path, rows):
    return write_shard(path, "".join(json.dumps(row) + "\n" for row in rows).encode() + PADDING)


def write_pages(path, *numbers):
    return write_unit(path, [{"id": number, "text": make_page(number)} for number in numbers])


def read_ids(out):
    return [row["id"] for row in read_stored_rows(out)]


def read_duplicate_samples(out):
    directory = DatasetDirectory(str(out), Storage())
    return read_samples({"": (directory, directory.read_head().version)})


@pytest.fixture(params=["one group", "a group for each unit"])
def grouping(request, monkeypatch):
    if request.param != "one group":
        monkeypatch.setattr(match, "MAX_GROUP_FILES", 1)


@pytest.mark.parametrize("method", ["exact", "near"])
def test_the_first_occurrence_is_kept(data, out, method, grouping):
    shards = [[(1, 0), (2, 0), (1, 0)], [(3, 0), (2, 1), (1, 0)], [(3, 0), (2, 1), (4, 0)]]
    rows = [[{"id": 10 * i + j, "text": make_page(*page)} for j, page in enumerate(s)] for i, s in enumerate(shards)]
    for index, shard_rows in enumerate(rows):
        write_unit(data / f"{index}.jsonl", shard_rows)
    summary = build(data, out, dedup=method, **SMALL_UNITS)
    expected = [0, 1, 10, 11, 22] if method == "exact" else [0, 1, 10, 22]
    assert read_ids(out) == expected and summary.units == 3
    assert summary.rows_removed == {f"{method}_duplicate": 9 - len(expected)} and summary.rows_read == 9
    samples = read_duplicate_samples(out)[f"{method}_duplicate"]
    pairs = [(sample.row.values["id"], sample.match.values["id"], Path(sample.row.shard).name) for sample in samples]
    assert pairs[:2] == [(2, 0, "0.jsonl"), (12, 2, "1.jsonl") if method == "exact" else (11, 1, "1.jsonl")]
    assert not list(out.glob("_prep/shuffle/*")) and not reindex(out)["published"]


def test_litdata_and_zephon_read_the_result_and_the_summary_gives_the_count(data, out):
    write_shard(data / "a.parquet", [{"text": "a"}, {"text": "b"}])
    write_shard(data / "b.jsonl", [{"text": "b"}, {"text": "c"}])
    assert "25.0%  exact_duplicate" in run_cli("build", data, "--out", out, "--dedup", "exact").stdout
    assert_both_read(out, [{"text": text} for text in "abc"])


@pytest.mark.parametrize(
    ("method", "keys", "expected"),
    [
        ("exact", [None, None, "", "", "a", "A", "a"], [0, 1, 2, 4, 5]),
        ("near", [None, None, "One, two!", "one two", "three"], [0, 1, 2, 4]),
        ("exact", [1, 2, None, 1, None], [0, 1, 2, 4]),
        ("exact", [1, "1", {"a": 1, "b": 2}, {"b": 2, "a": 1}, "1", [1]], [0, 1, 2, 5]),
        ("exact", [float("nan"), float("inf"), 0.5, 0.5], [0, 1, 2]),
        ("near", [[{"content": make_page(1, variant)}] for variant in range(2)], [0]),
    ],
)
def test_keys_of_any_type(data, out, method, keys, expected):
    write_shard(data / "a.jsonl", [{"id": index, "key": key} for index, key in enumerate(keys)])
    build(data, out, dedup=method, dedup_key="key")
    assert read_ids(out) == expected


def test_a_shard_without_the_key_keeps_its_rows(data, out):
    write_unit(data / "a.jsonl", [{"id": 0}, {"id": 1}])
    write_unit(data / "b.jsonl", [{"id": 2, "text": "a"}, {"id": 3, "text": "a"}])
    build(data, out, dedup="near", **SMALL_UNITS)
    assert read_ids(out) == [0, 1, 2]


def test_invalid_options(data, out):
    write_pages(data / "a.jsonl", 1)
    with pytest.raises(PrepError, match='"txt", but no row has that field. Did you mean "text".*--dedup-key'):
        build(data, out, dedup="exact", dedup_key="txt")
    assert not list(out.glob("_prep/receipts/*"))
    with pytest.raises(PrepError, match='field "txt", which no row .* Did you mean "text"'):
        build(data, out, dedup="exact", dedup_key="txt", transform=lambda batch: batch)
    with pytest.raises(PrepError, match='compares text, but field "id" is int64'):
        build(data, out, dedup="near", dedup_key="id")
    for options in ({"dedup_key": "id"}, {"dedup": "exact", "similarity": 0.9}, {"dedup": "near", "columns": ["id"]}):
        with pytest.raises(UsageError):
            build(data, out, **options)
    build(data, out, dedup="exact")
    with pytest.raises(PrepError, match="was built with --dedup"):
        build(data, out)


def test_only_units_whose_drop_list_changed_are_written_again(data, out, grouping):
    write_pages(data / "b.jsonl", 1, 2)
    write_pages(data / "c.jsonl", 3, 4, 1)
    build(data, out, dedup="near", **SMALL_UNITS)
    receipts = {path: path.stat().st_mtime_ns for path in out.glob("_prep/receipts/*")}
    write_pages(data / "a.jsonl", 4, 5)
    assert reindex(out)["units_converted"] == 1 and read_ids(out) == [4, 5, 1, 2, 3]
    written = [path for path in out.glob("_prep/receipts/*") if receipts.get(path) != path.stat().st_mtime_ns]
    stages = [json.loads(path.read_bytes())["stage"] for path in written]
    assert (stages.count("convert"), stages.count("deduplicate")) == (1, 2)
    (data / "b.jsonl").unlink()
    gc(out, keep=1)
    reindex(out, allow_removed=True)
    assert read_ids(out) == [4, 5, 3, 1]


@pytest.mark.parametrize(
    ("seed", "options"),
    [(0, {"dedup": "exact"}), (1, {"dedup": "near"}), (2, {"dedup": "near", "shuffle": 1, "where": "id % 7 > 0"})],
)
def test_any_sequence_of_updates_equals_a_build_from_scratch(data, out, tmp_path, seed, options, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(match, "MAX_GROUP_FILES", 2)
    for step in range(8):
        paths = sorted(data.iterdir())
        if len(paths) > 2 and rng.random() < 0.3:
            rng.choice(paths).unlink()
        for _ in range(rng.randint(1, 2)):
            pages = [(rng.randrange(30), rng.randrange(2)) for _ in range(8)]
            write_unit(data / f"{rng.randrange(8)}.jsonl", [{"id": n, "text": make_page(n, v)} for n, v in pages])
        build(data, out, allow_removed=True, **options, **SMALL_UNITS)
        if rng.random() < 0.3:
            gc(out, keep=1)
        with monkeypatch.context() as patch:
            patch.setattr(match, "MAX_GROUP_FILES", 100)
            build(data, tmp_path / str(step), **options, **SMALL_UNITS)
        assert hash_chunks(out) == hash_chunks(tmp_path / str(step))


def test_merge_passes_of_the_exchange_change_nothing(data, out, monkeypatch):
    for index in range(7):
        write_pages(data / f"{index}.jsonl", index, index + 1, 0)
    monkeypatch.setattr(match, "MAX_GROUP_FILES", 1)
    monkeypatch.setattr(exchange, "count_merge_passes", lambda *counts: 1)
    build(data, out, dedup="near", **SMALL_UNITS)
    assert read_ids(out) == list(range(8))


def test_a_held_out_copy_wins_even_after_its_shard_is_removed(data, out, grouping):
    write_pages(data / "train" / "a.jsonl", 1, 2, 3)
    write_pages(data / "test" / "a.jsonl", 4)
    write_pages(data / "test" / "b.jsonl", 2, 5)
    options = {"dedup": "near", **SMALL_UNITS}
    build(data, out, **options)
    assert (read_ids(out / "train"), read_ids(out / "test")) == ([1, 3], [4, 2, 5])
    (data / "test" / "b.jsonl").unlink()
    reindex(out, allow_removed=True)
    gc(out, keep=1)
    write_pages(data / "train" / "b.jsonl", 5, 6)
    write_pages(data / "test" / "c.jsonl", 2)
    reindex(out)
    assert (read_ids(out / "train"), read_ids(out / "test")) == ([1, 3, 6], [4, 2])
    with pytest.raises(PrepError, match="compares all splits"):
        reindex(out / "train")
    with pytest.raises(PrepError, match="changing how --dedup compares"):
        build(data, out, similarity=0.99, **options)
    build(data, out, rebuild=True, **options)
    assert read_ids(out / "train") == [1, 3, 5, 6]


@pytest.mark.parametrize(("train", "held_out"), [("train_sft", "test_sft"), ("web", "test"), ("train", "train_eval")])
def test_a_held_out_copy_wins_whatever_the_splits_are_named(data, out, train, held_out):
    write_pages(data / train / "a.jsonl", 1, 2)
    write_pages(data / held_out / "a.jsonl", 2, 3)
    build(f"{data}/{{split}}/a.jsonl", out, dedup="exact")
    assert (read_ids(out / train), read_ids(out / held_out)) == ([1], [2, 3])


def test_rows_that_were_held_out_before_train_existed_stay_out_of_it(data, out):
    write_pages(data / "test" / "a.jsonl", 1, 2)
    write_pages(data / "val" / "a.jsonl", 3, 4)
    build(f"{data}/{{split}}/a.jsonl", out, dedup="exact")
    write_pages(data / "test" / "a.jsonl", 1, 4)
    write_pages(data / "val" / "a.jsonl", 3, 5)
    reindex(out)
    assert read_ids(out / "test") == [1, 4]
    gc(out, keep=1)
    write_pages(data / "train" / "a.jsonl", *range(7))
    reindex(out)
    assert read_ids(out / "train") == [0, 6] and not reindex(out)["published"]
    (data / "train").rename(moved := data.parent / "moved")
    reindex(out, allow_removed=True)
    moved.rename(data / "train")
    with pytest.raises(PrepError, match="was removed with its record"):
        reindex(out)
    build(f"{data}/{{split}}/a.jsonl", out, dedup="exact", rebuild=True)
    assert read_ids(out / "train") == [0, 2, 6]


def test_a_rollback_keeps_the_record_of_held_out_rows(data, out):
    write_pages(data / "train" / "a.jsonl", 1)
    write_pages(data / "test" / "a.jsonl", 2)
    build(data, out, dedup="exact")
    added = write_pages(data / "test" / "b.jsonl", 3)
    reindex(out)
    rollback(out, 1)
    gc(out, keep=1)
    added.unlink()
    write_pages(data / "train" / "b.jsonl", 3, 4)
    reindex(out, release=True)
    assert read_ids(out / "train") == [1, 4]


def test_a_new_shard_may_duplicate_one_that_min_age_defers(data, out):
    os.utime(write_pages(data / "a.jsonl", 1, 2), (1, 1))
    build(data, out, dedup="exact", **SMALL_UNITS)
    write_pages(data / "a.jsonl", 1, 2, 3)
    os.utime(write_pages(data / "b.jsonl", 2, 4), (1, 1))
    assert reindex(out, min_age="1h")["rows_removed"] == {"exact_duplicate": 1} and read_ids(out) == [1, 2, 4]
    reindex(out)
    assert read_ids(out) == [1, 2, 3, 4] and read_duplicate_samples(out)


def test_an_unpublished_build_resumes_without_running_any_task(data, out):
    write_pages(data / "a.jsonl", 1, 2, 1)
    build(data, out, dedup="exact")
    for path in (out / "index.json", out / "_prep" / "latest"):
        path.unlink()
    receipts = snapshot_files(out / "_prep" / "receipts")
    assert build(data, out, dedup="exact").published and snapshot_files(out / "_prep" / "receipts") == receipts


def test_naming_the_default_text_field_changes_no_key(data, out):
    write_pages(data / "a.jsonl", 1)
    assert run_cli("build", data, "--out", out, "--dedup", "exact", "--text-field", "text").returncode == 0
    assert not reindex(out)["units_converted"]


def test_refresh_writes_the_rows_again(data, out):
    """A file system without change times may hide an edit outside the key."""
    write_pages(data / "a.jsonl", 1, 2)
    build(data, out, dedup="exact")
    [receipt] = [path for path in out.glob("_prep/receipts/*") if b'"deduplicate"' in path.read_bytes()]
    stored_time = receipt.stat().st_mtime_ns
    assert not reindex(out, refresh=True)["published"] and receipt.stat().st_mtime_ns > stored_time


@pytest.mark.parametrize("options", [{}, {"shuffle": 1}])
def test_gc_keeps_only_the_receipts_of_the_version_and_of_touched_sources(data, out, options):
    for numbers in ([1, 2, 1], [3, 4, 3]):
        path = write_pages(data / "a.jsonl", *numbers)
        build(data, out, dedup="exact", **options)
    gc(out, keep=1)
    version = DatasetDirectory(str(out), Storage()).read_head().version
    assert {path.stem for path in out.glob("_prep/receipts/*")} == {receipt.key for receipt in version.receipts}
    os.utime(path, (1, 1))
    assert not reindex(out)["published"]
    gc(out, keep=1)
    receipts = set(out.glob("_prep/receipts/*"))
    assert not reindex(out)["units_converted"] and set(out.glob("_prep/receipts/*")) == receipts


def test_a_repair_does_not_apply_drop_lists_to_other_rows(data, out):
    write_pages(data / "train" / "a.jsonl", 1, 2)
    write_pages(data / "train" / "b.jsonl", 3, 3, 4, 5)
    write_pages(data / "test" / "a.jsonl", 6)
    build(data, out, dedup="exact", where="id > 0", **SMALL_UNITS)
    for name, _ in hash_chunks(out / "train"):
        (out / "train" / name).unlink()
    write_pages(data / "train" / "a.jsonl", 1)
    assert not verify(out, repair=True).ok
    reindex(out)
    assert read_ids(out / "train") == [1, 3, 4, 5]


def test_slices_bad_rows_and_a_json_field_that_is_found_late(data, out):
    rows = [{"id": index, "text": make_page(index % 3000), "meta": {"a": 1}} for index in range(4000)]
    rows[-1]["meta"] = [1]
    lines = [json.dumps(row) for row in rows]
    write_shard(data / "a.jsonl", "\n".join([*lines[:2000], "{bad", *lines[2000:]]).encode())
    summary = build(data, out, dedup="exact", max_bad_rows=1, **SMALL_UNITS)
    assert summary.units > 2 and summary.json_fields == ["meta"] and read_ids(out) == list(range(3000))
    assert (summary.rows_read, summary.rows_rejected, summary.rows_removed) == (4001, 1, {"exact_duplicate": 1000})


def test_a_dataset_as_the_source_of_a_pytree_dataset(data, out, tmp_path):
    write_pages(data / "a.jsonl", 1, 2, 1)
    write_pages(data / "b.jsonl", 2, 1)
    write_pages(data / "c.jsonl", 3)
    build(data, tmp_path / "source", **SMALL_UNITS)
    build(tmp_path / "source", out, dedup="near", layout="pytree", **SMALL_UNITS)
    assert_both_read(out, [{"id": number, "text": make_page(number)} for number in (1, 2, 3)])


def test_best_fit_with_a_shuffle_accounts_for_every_row(data, out, tmp_path):
    write_unit(data / "a.jsonl", [{"text": text} for text in ["a", "b", make_page(1), "a"]])
    write_unit(data / "b.jsonl", [{"text": text} for text in ["b", make_page(1)]])
    options = {"tokenizer": save_tokenizer(train_tokenizer(), tmp_path / "model"), "block_size": 16, **SMALL_UNITS}
    summary = build(data, out, dedup="exact", shuffle=1, packing="best-fit", **options)
    assert (summary.documents, summary.rows_removed) == (3, {"exact_duplicate": 3})


def test_with_val_fraction_no_variant_of_a_held_out_page_is_in_train(data, out):
    write_unit(data / "a.jsonl", [{"id": n, "text": make_page(n, v)} for v in range(3) for n in range(40)])
    summary = build(data, out, dedup="near", val_fraction=0.2)
    assert sorted(read_ids(out / "train") + read_ids(out / "val")) == list(range(40))
    assert summary.rows_removed == {"near_duplicate": 80} and len(read_ids(out / "val")) > 10


def test_a_transform_runs_once_and_may_be_nondeterministic(data, out, tmp_path):
    calls = tmp_path / "calls"
    calls.mkdir()

    def reorder_rows(batch):
        (calls / str(random.SystemRandom().random())).touch()
        return batch.take(np.random.default_rng().permutation(len(batch)))

    write_pages(data / "b.jsonl", *range(50))
    build(data, out, dedup="exact", transform=reorder_rows, **SMALL_UNITS)
    assert len(list(calls.iterdir())) == 1
    write_pages(data / "a.jsonl", *range(0, 50, 2))
    reindex(out, transform=reorder_rows)
    assert sorted(read_ids(out)) == list(range(50)) and len(list(calls.iterdir())) == 3


def test_a_source_that_changes_between_the_passes_is_hashed_again(data, out, monkeypatch):
    write_pages(data / "a.jsonl", 1, 1, 2)
    exchange_candidates = match.exchange_candidates

    def edit_source(*arguments):
        monkeypatch.undo()
        write_pages(data / "a.jsonl", 1, 3, 3)
        return exchange_candidates(*arguments)

    monkeypatch.setattr(match, "exchange_candidates", edit_source)
    build(data, out, dedup="exact")
    assert read_ids(out) == [1, 3]


def test_a_change_outside_the_key_is_written(data, out):
    write_shard(data / "a.jsonl", [{"id": 1, "text": "a"}])
    build(data, out, dedup="exact")
    write_shard(data / "a.jsonl", [{"id": 2, "text": "a"}])
    reindex(out)
    assert read_ids(out) == [2]


@pytest.mark.parametrize("options", [{}, {"val_fraction": 0.3}, {"shuffle": 2}])
def test_chunks_are_repaired_and_lost_files_are_written_again(data, out, options):
    write_pages(data / "a.jsonl", *range(20))
    write_pages(data / "b.jsonl", *range(10, 30))
    build(data, out, dedup="near", **options, **SMALL_UNITS)
    directory = out / "train" if "val_fraction" in options else out
    expected = hash_chunks(directory)
    (directory / expected[-1][0]).unlink()
    assert verify(out, repair=True).ok and hash_chunks(directory) == expected
    shutil.rmtree(directory / "_prep" / "files")
    assert not reindex(out)["published"] and hash_chunks(directory) == expected


def test_tokens_are_deduplicated_by_a_field_that_is_not_stored(data, out, tmp_path):
    rows = [{"url": f"u{index % 3}", "text": make_page(index)} for index in range(6)]
    write_shard(data / "a.jsonl", rows)
    write_shard(tmp_path / "distinct" / "a.jsonl", rows[:3])
    options = {"tokenizer": save_tokenizer(train_tokenizer(), tmp_path / "model"), "block_size": 16}
    assert build(data, out, dedup="exact", dedup_key="url", **options).documents == 3
    build(tmp_path / "distinct", tmp_path / "expected", **options)
    assert hash_chunks(out) == hash_chunks(tmp_path / "expected")
    assert read_duplicate_samples(out)["exact_duplicate"][0].row.values.keys() == {"text"}


def test_on_ray_and_s3(data, out, ray_head, bucket, monkeypatch):
    write_pages(data / "a.jsonl", 1, 2, 1)
    write_pages(data / "b.jsonl", 2, 3)
    flags = ["--dedup", "near", "--chunk-size", "1MB", "--where", "id > 0"]
    assert run_cli("build", data, "--out", out, "--ray-address", ray_head.address, *flags).returncode == 0
    monkeypatch.setattr(match, "MAX_GROUP_FILES", 1)
    build(data, bucket, dedup="near", where="id > 0", **SMALL_UNITS)
    loader = Loader(Dataset.from_path("a", bucket), 10, shuffle=False, drop_last=False)
    assert [row["id"] for batch in loader for row in batch] == read_ids(out) == [1, 2, 3]


def test_keys_that_differ_only_in_their_last_bits_are_sorted_stably():
    keys = np.random.default_rng(0).integers(0, 50, 1000).astype(np.uint64) + np.uint64(1 << 63)
    assert np.array_equal(sort_keys(keys), np.argsort(keys, kind="stable"))


@pytest.mark.parametrize("threshold", [0.5, 0.7, 0.8, 0.9])
def test_the_similarity_threshold(threshold):
    dedup = Dedup("near", "text", threshold)

    def compute_removed_share(similarity):
        shared = round(200 * similarity / (1 + similarity) * 2) + 4  # of the 204 words of each text
        texts = [
            " ".join(f"p{pair}w{index}" + f"s{side}" * (index >= shared) for index in range(204))
            for pair in range(500)
            for side in range(2)
        ]
        return np.mean(Matcher(dedup).find_matches(compute_signatures(pa.array(texts), dedup))[1::2] >= 0)

    assert (
        compute_removed_share(min(threshold + 0.15, 0.98)) >= 0.99 and compute_removed_share(threshold - 0.2) <= 0.002
    )
