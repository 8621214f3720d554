import subprocess
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from tests.support.datasets import (
    COMMAND,
    assert_rows,
    hash_chunks,
    make_documents,
    read_index,
    read_with_zephon,
    run_json,
    write_shard,
)
from tests.support.readers import assert_all_read, read_with_every_reader, read_with_loader
from tests.support.servers import kill_tree, wait_until
from tests.support.tokens import encode_stream, make_prose, save_tokenizer, train_tokenizer
from zephon_prep import PrepError, build, gc, verify
from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.lease import Lease
from zephon_prep.pipeline.stages import shuffle, spills
from zephon_prep.storage import Storage

LABELS, ROWS = 6, 3000
OPTIONS = {"shuffle": 7, "chunk_size": "200kB"}
FLAGS = ["--shuffle", "7", "--chunk-size", "200kB"]


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """One label in each shard, and each shard a unit."""
    directory = tmp_path_factory.mktemp("labelled")
    for label in range(LABELS):
        rows = [
            row | {"label": label, "rare": None if row["id"] % 2999 else 1}
            for row in make_documents(ROWS, label * ROWS)
        ]
        write_shard(directory / f"{label}.{'jsonl' if label % 2 else 'parquet'}", rows)
    return directory


@pytest.fixture(scope="module")
def reference(labelled, tmp_path_factory):
    out = tmp_path_factory.mktemp("reference")
    build(labelled, out, **OPTIONS)
    return out


def list_spills(out):
    return list(out.glob("_prep/shuffle/*.spill"))


def test_every_chunk_has_the_mix_of_the_whole(reference):
    rows = read_with_zephon(reference)
    assert_all_read(reference, rows)
    expected = [row for label in range(LABELS) for row in make_documents(ROWS, label * ROWS)]
    assert sorted(({"id": row["id"], "text": row["text"]} for row in rows), key=lambda row: row["id"]) == expected
    sizes = [chunk["chunk_size"] for chunk in read_index(reference)["chunks"]]
    assert len(sizes) > 15 and not list_spills(reference)
    for labels in np.split(np.array([row["label"] for row in rows]), np.cumsum(sizes)[:-1]):
        mean = len(labels) / LABELS
        assert ((np.bincount(labels, minlength=LABELS) - mean) ** 2 / mean).sum() < 25.7  # p = 0.0001, 5 degrees
    ids = np.array([row["id"] for row in rows])
    assert abs(np.corrcoef(ids % ROWS, np.arange(len(ids)))[0, 1]) < 0.03 and 0.48 < (np.diff(ids) > 0).mean() < 0.52


def test_the_output_depends_only_on_the_seed(labelled, reference, tmp_path, ray_head, monkeypatch):
    run_json("build", labelled, "--out", tmp_path / "ray", *FLAGS, "--ray-address", ray_head.address)
    monkeypatch.setattr(spills, "SLOTS_PER_READER", 1)  # as if left by a run that had other sources
    build(labelled, tmp_path / "one", workers=1, **OPTIONS)
    assert hash_chunks(tmp_path / "ray") == hash_chunks(tmp_path / "one") == hash_chunks(reference)
    build(labelled, tmp_path / "one", **OPTIONS | {"shuffle": 8})
    assert not set(hash_chunks(tmp_path / "one")) & set(hash_chunks(reference))


def test_on_s3(labelled, reference, bucket, s3_server):
    run_json("build", labelled, "--out", f"{bucket}/out", *FLAGS, "--workers", 2)
    keys = [entry["Key"] for entry in s3_server.client().list_objects_v2(Bucket=bucket[5:])["Contents"]]
    assert {key[4:] for key in keys if key.endswith(".bin")} == {name for name, _ in hash_chunks(reference)}
    assert not [key for key in keys if "/shuffle/" in key]


def test_a_repeat_does_nothing_and_a_new_source_gives_what_a_fresh_build_does(data, out, tmp_path):
    write_shard(data / "a.jsonl", make_documents(500))
    build(data, out, **OPTIONS)
    repeated = build(data, out, **OPTIONS)
    assert (repeated.sources_converted, repeated.published) == (0, False)
    write_shard(data / "b.jsonl", make_documents(500, 500))
    assert build(data, out, **OPTIONS).rows == build(data, tmp_path / "fresh", **OPTIONS).rows == 1000
    assert hash_chunks(out) == hash_chunks(tmp_path / "fresh")


@pytest.mark.parametrize("receipts", [2, LABELS + 1], ids=["first pass", "second pass"])
def test_a_killed_shuffle_resumes(labelled, reference, out, receipts):
    process = subprocess.Popen([*COMMAND, "build", labelled, "--out", out, *FLAGS, "--workers", "1"])
    wait_until(lambda: len(list(out.glob("_prep/receipts/*.json"))) >= receipts, "receipts")
    kill_tree(process)
    receipt_times = {path: path.stat().st_mtime_ns for path in out.glob("_prep/receipts/*.json")}
    assert build(labelled, out, **OPTIONS).units_converted == max(0, LABELS - len(receipt_times))
    assert all(path.stat().st_mtime_ns == written for path, written in receipt_times.items())
    assert hash_chunks(out) == hash_chunks(reference) and not list_spills(out)


def test_scratch_stays_for_an_overlapping_run_and_grows_with_the_units_alone(labelled, out, monkeypatch):
    repartition = shuffle.create_bucket_readers
    with Lease(DatasetDirectory(str(out), Storage()), "writer") as other:
        monkeypatch.setattr(
            shuffle, "create_bucket_readers", lambda *arguments: other.acquire() or repartition(*arguments)
        )
        build(labelled, out, **OPTIONS)
        assert len(list_spills(out)) == LABELS
    monkeypatch.undo()
    assert gc(out).chunks_deleted == 0 and not list_spills(out)
    assert build(labelled, out, **OPTIONS).units_converted == 0


def test_concurrent_runs(labelled, reference, out):
    runs = [subprocess.Popen([*COMMAND, "build", labelled, "--out", out, *FLAGS, "--workers", n]) for n in "12"]
    assert [run.wait() for run in runs] == [0, 0]
    assert hash_chunks(out) == hash_chunks(reference) and not list_spills(out)


@pytest.mark.parametrize(
    "corrupt", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[::-1])]
)
def test_lost_or_corrupt_scratch_is_rewritten(labelled, reference, out, monkeypatch, corrupt):
    repartition = shuffle.create_bucket_readers

    def corrupt_and_repartition(*arguments):
        corrupt(list_spills(out)[0])
        monkeypatch.undo()
        return repartition(*arguments)

    monkeypatch.setattr(shuffle, "create_bucket_readers", corrupt_and_repartition)
    build(labelled, out, **OPTIONS)
    assert hash_chunks(out) == hash_chunks(reference)


def test_repair(data, out):
    write_shard(data / "a.jsonl", make_documents(6000))
    build(data, out, **OPTIONS)
    before = hash_chunks(out)
    (out / before[-1][0]).unlink()
    assert verify(out, repair=True).ok and hash_chunks(out) == before and not list_spills(out)
    (out / before[0][0]).unlink()
    write_shard(data / "a.jsonl", make_documents(6000, 1))
    result = verify(out, repair=True)
    assert not result.ok and "no longer gives" in result.warnings[0]


def test_rows_of_different_shapes_are_kept_exactly(data, out):
    shapes = [{"x": 1, "deep": {"a": [1]}}, {"x": 0.5, "deep": {"b": {}}, "": "no name"}, {"late": [None, "a"]}]
    rows = [row | shapes[row["id"] // 4000] for row in make_documents(12_000)]
    for number in range(3):
        write_shard(data / f"{number}.jsonl", rows[4000 * number : 4000 * (number + 1)])
    build(data, out, **OPTIONS)
    assert_rows(sorted(read_with_loader(out), key=lambda row: row["id"]), rows)


def test_rows_without_fields(data, out):
    write_shard(data / "a.jsonl", [{}] * 5)
    assert build(data, out, shuffle=0).rows == 5


def test_pytree_items_are_shuffled_too_and_refused_early(data, out):
    write_shard(data / "a.parquet", pa.table({"x": [[n, n] for n in range(100)]}))
    build(data, out, shuffle=0, layout="pytree")
    for rows in read_with_every_reader(out):
        order = [int(row["x"][1]) for row in rows]
        assert order != sorted(order) == list(range(100))
    write_shard(data / "b.parquet", pa.table({"x": [[1]], "y": [["text"]]}))
    with pytest.raises(PrepError, match=r'"y" of .*b\.parquet'):
        build(data, out, shuffle=0, layout="pytree")


def test_documents_are_split_and_shuffled_before_they_are_packed(data, out, tmp_path):
    tokenizer, rows = train_tokenizer(), make_prose(400)
    write_shard(data / "a.jsonl", rows)
    file = save_tokenizer(tokenizer, tmp_path / "model")
    result = build(data, out, shuffle=1, val_fraction=0.2, tokenizer=file, block_size=1)

    def split_documents(ids):
        return [tuple(document) for document in np.split(ids, np.flatnonzero(np.equal(ids, ids[-1]))[:-1] + 1)]

    train_set, val_set = (split_documents(np.concatenate(read_with_zephon(out / split))) for split in ("train", "val"))
    expected = split_documents(encode_stream(tokenizer, rows))
    assert Counter(train_set + val_set) == Counter(expected) and not set(train_set) & set(val_set)
    assert train_set != [document for document in expected if document not in val_set]
    assert result.documents == 400 and not list(out.rglob("*.spill"))


@pytest.mark.parametrize("as_tokens", [True, False])
def test_all_options_together_give_the_same_chunks_on_ray(data, tmp_path, ray_head, as_tokens):
    for number in range(2):
        write_shard(data / f"{number}.jsonl", make_prose(4000, 4000 * number))
    code = write_shard(tmp_path / "steps.py", b"def trim(batch):\n    return batch.slice(3)")
    tokens = ["--tokenizer", save_tokenizer(train_tokenizer(), tmp_path / "model"), "--block-size", 32]
    flags = [
        *FLAGS,
        "--transform",
        f"{code}:trim",
        "--val-fraction",
        0.1,
        *(tokens if as_tokens else ["--layout", "pytree"]),
    ]
    run_json("build", data, "--out", tmp_path / "local", *flags)
    run_json("build", data, "--out", tmp_path / "ray", *flags, "--ray-address", ray_head.address)
    for split in ("train", "val"):
        assert hash_chunks(tmp_path / "local" / split) == hash_chunks(tmp_path / "ray" / split)
