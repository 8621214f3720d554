"""Class transforms, chains, --batch-rows, the context and merged rows."""

import os
import random
from collections import Counter

import pyarrow as pa
import pytest

from tests.support.datasets import hash_chunks, make_documents, read_stored_rows, run_cli, run_json, write_shard
from zephon_prep import PrepError, UsageError, build, reindex, verify
from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.samples import read_samples
from zephon_prep.pipeline.transforms.arrow_scalars import create_scalar
from zephon_prep.pipeline.transforms.chain import resolve_code
from zephon_prep.pipeline.transforms.context import takes_context
from zephon_prep.pipeline.transforms.missing_rows import find_removed_rows, has_merged_rows
from zephon_prep.pipeline.transforms.transform import find_transform
from zephon_prep.storage import Storage

EVEN = b"""
import pyarrow.compute as pc

def run(batch):
    return batch.filter(pc.equal(pc.bit_wise_and(batch["id"], 1), 0))
"""
DOUBLE = b"""
import pyarrow as pa

class Double:
    def __call__(self, batch):
        return pa.concat_batches([batch, batch])
"""


def read_version(out):
    directory = DatasetDirectory(str(out), Storage())
    return directory, directory.read_head().version


def get_sampled_ids(out):
    samples = read_samples({"": read_version(out)})
    return {reason: [sample.row.values["id"] for sample in items] for reason, items in samples.items()}


@pytest.mark.spawns_workers
def test_a_class_is_constructed_once_in_a_worker_that_runs_several_tasks(data, out):
    class Tag:
        def __init__(self):
            self.instance = os.urandom(8).hex()

        def __call__(self, batch):
            return pa.table({"instance": [self.instance] * len(batch)})

    write_shard(data / "a.jsonl", make_documents(3000, length=1000))
    assert build(data, out, transform=Tag, chunk_size="1MB", workers=1).units > 1
    assert len({row["instance"] for row in read_stored_rows(out)}) == 1


def test_a_class_that_cannot_be_used_is_reported(data, out):
    class NeedsArgument:
        def __init__(self, threshold): ...

    class NotCallable: ...

    write_shard(data / "a.jsonl", make_documents(3))
    with pytest.raises(PrepError, match="(?s)NeedsArgument could not be constructed.*threshold"):
        build(data, out, transform=NeedsArgument)
    with pytest.raises(PrepError, match="NotCallable is a class without"):
        build(data, out, transform=NotCallable)


def test_a_chain_runs_in_order_and_is_passed_again(data, out, tmp_path):
    write_shard(data / "a.jsonl", make_documents(4))
    even, double = write_shard(tmp_path / "a" / "f.py", EVEN), write_shard(tmp_path / "b" / "f.py", DOUBLE)
    chain = [f"{even}:run", f"{double}:Double"]
    result = run_json("build", data, "--out", out, "--transform", chain[0], "--transform", chain[1])
    assert [row["id"] for row in read_stored_rows(out)] == [0, 2, 0, 2]
    assert (result["rows_removed"], result["rows_added"]) == ({"transform": 2}, 2)
    assert not reindex(out, transform=tuple(chain)).published
    with pytest.raises(UsageError, match="f.py:run, then f.py:Double"):
        reindex(out)
    with pytest.raises(PrepError, match="With fewer"):
        reindex(out, transform=chain[1])
    before = hash_chunks(out)
    (out / before[0][0]).unlink()
    with pytest.raises(PrepError, match="not as it was"):
        verify(out, repair=True, transform=chain[::-1])
    assert verify(out, repair=True, transform=chain).ok and hash_chunks(out) == before


def test_a_chain_of_one_keeps_its_digest_and_label(tmp_path):
    name = f"{write_shard(tmp_path / 'f.py', EVEN)}:run"
    chain, expected = resolve_code([name], None)[0], find_transform(name)
    assert (chain.digest, chain.label) == (expected.digest, "f.py:run")


def test_a_bundled_chain_needs_none_of_the_original_files(data, out, tmp_path):
    from zephon_prep.operations.submit.bundle import Bundle

    write_shard(data / "a.jsonl", make_documents(4))
    even, double = write_shard(tmp_path / "a" / "f.py", EVEN), write_shard(tmp_path / "b" / "f.py", DOUBLE)
    chain = [f"{even}:run", f"{double}:Double", f"{even}:run"]
    Bundle(tmp_path / "bundle").pack({"sources": [str(data)], "out": str(out), "transform": chain})
    even.unlink(), double.unlink()
    run_json("build", "--job", "job.yaml", cwd=tmp_path / "bundle", env=os.environ)
    assert [row["id"] for row in read_stored_rows(out)] == [0, 2, 0, 2]
    write_shard(even, EVEN), write_shard(double, DOUBLE)
    assert not build(data, out, transform=chain).published


def test_each_step_gets_full_batches_of_one_shard_and_split(data, out):
    for index in range(3):
        write_shard(data / f"{index}.jsonl", make_documents(100, 100 * index))

    def keep_even(batch, context):
        return context.filter_rows(batch, [row_id % 2 == 0 for row_id in batch["id"].to_pylist()], "odd")

    def describe_batch(batch, context):
        count, first_id = len(batch), batch["id"][0].as_py()
        return pa.table({"id": batch["id"], "batch": [first_id] * count, "shard": [context.shard_name] * count})

    result = build(data, out, transform=[keep_even, describe_batch], batch_rows=8, val_fraction=0.3, val_key="id")
    assert (result.units, result.rows, result.rows_removed) == (1, 150, {"odd": 150, "transform": 0})
    build(data, out.with_name("plain"), val_fraction=0.3, val_key="id")
    for split in ("train", "val"):
        rows, plain_rows = read_stored_rows(out / split), read_stored_rows(out.with_name("plain") / split)
        assert [row["id"] for row in rows] == [row["id"] for row in plain_rows if row["id"] % 2 == 0]
        assert all(row["shard"] == f"{row['id'] // 100}.jsonl" for row in rows)
        for index in range(3):
            *sizes, last_size = Counter(row["batch"] for row in rows if row["id"] // 100 == index).values()
            assert set(sizes) == {8} and last_size <= 8
    parts = read_version(out / "train")[1].receipts[0].parts
    assert [part.removed for part in parts] == [{"odd": 50}] * 3


def test_a_batch_joins_rows_whose_types_differ(data, out):
    write_shard(data / "a.jsonl", make_documents(12))

    def keep_first_row(batch):
        row_id = batch["id"][0].as_py()
        return pa.Table.from_pylist([{"x": 1} if row_id == 0 else {"x": 0.5, "tags": [{"a": row_id or None}]}])

    def add_size(batch):
        return batch.append_column("size", [len(batch)] * len(batch))

    build(data, out, transform=[keep_first_row, add_size], batch_rows=6)
    assert read_stored_rows(out) == [{"x": 1.0, "tags": None, "size": 2}, {"x": 0.5, "tags": [{"a": 6}], "size": 2}]


@pytest.mark.parametrize("transform_format", ["arrow", "pandas"])
def test_reasons_are_counted_and_sampled(data, out, transform_format):
    if transform_format == "pandas":
        pytest.importorskip("pandas")
    write_shard(data / "a.jsonl", make_documents(10))

    def remove_rows(batch, context):
        batch = context.filter_rows(batch, [None, False, *[True] * 8], "first two")
        context.count_removed_rows(1, "last")
        return batch[:7]

    result = build(data, out, transform=[remove_rows, lambda batch: batch[2:]], transform_format=transform_format)
    assert (result.rows, result.rows_filtered) == (5, 2)
    assert result.rows_removed == {"first two": 2, "last": 1, "transform": 2}
    assert get_sampled_ids(out) == {"first two": [0, 1], "transform": [2, 3]}


@pytest.mark.parametrize(
    ("report", "message"),
    [
        (
            lambda batch, context: context.count_removed_rows(1, "spam"),
            "counted 1 as removed or merged, but returned 3",
        ),
        (lambda batch, context: context.count_removed_rows(-1, "spam"), "must not be negative"),
        (lambda batch, context: context.count_removed_rows(0, "overlong"), "belongs to an option"),
        (lambda batch, context: [context.count_removed_rows(0, str(n)) for n in range(101)], "at most 100 reasons"),
        (lambda batch, context: context.filter_rows(batch, [1, 0, 1], "spam"), "mask must be 3 booleans"),
    ],
)
def test_a_wrong_report_stops_the_build(data, out, report, message):
    write_shard(data / "a.jsonl", make_documents(3))
    with pytest.raises(PrepError, match=message):
        build(data, out, transform=lambda batch, context: (report(batch, context), batch)[1])


def test_only_a_required_parameter_receives_the_context():
    assert takes_context(lambda batch, context: batch) and takes_context(lambda batch, *, context: batch)
    assert not any(map(takes_context, [lambda batch, context=512: batch, lambda context: context, pa.table, dict]))


def test_merged_rows_are_not_reported_as_removed(data, out, tmp_path):
    write_shard(data / "a.jsonl", [{"chat": index % 3, "text": f"message {index}"} for index in range(12)])
    code = b"""
import pyarrow as pa

def group(batch):
    return pa.table(batch).group_by("chat", use_threads=False).aggregate([("text", "list")])

def count(batch, context):
    context.count_merged_rows(len(batch) - 1)
    return pa.table({"chats": [len(batch)]})
"""
    path = write_shard(tmp_path / "chat.py", code)
    flags = ["build", data, "--out", out, "--transform", f"{path}:group", "--transform", f"{path}:count"]
    text, result = run_cli(*flags).stdout, run_json(*flags)
    assert "merged 11 rows" in text and "dropped" not in text
    assert (result["rows_merged"], result["rows_filtered"], result["rows_removed"]) == (11, 0, {"transform": 0})


TEXTS = [f"document {index} " * (index % 7 + 1) + "." for index in range(200)]
SHUFFLED = random.Random(0).sample(TEXTS, len(TEXTS))


@pytest.mark.parametrize(
    ("texts", "result", "expected"),
    [
        (TEXTS, {"text": ["\n".join(TEXTS[:100]), "\n".join(TEXTS[100:])], "id": [0, 100]}, True),
        (TEXTS, {"text": ["".join(SHUFFLED)]}, True),
        ([*TEXTS, None, ""], {"messages": [[{"role": "user", "content": text} for text in TEXTS]]}, True),
        (TEXTS, {"question": TEXTS[::2], "answer": TEXTS[1::2]}, True),
        (TEXTS, {"text": TEXTS[1:]}, False),
        (TEXTS, {"renamed": TEXTS[:-1]}, False),
        (TEXTS, {"text": [f"Question: {text}" for text in TEXTS[:150] + TEXTS[151:]]}, False),
        (TEXTS, {"text": [text.upper() * 2 for text in TEXTS[1:]]}, False),
        (TEXTS, {"length": [1, 2]}, False),
        ([*TEXTS, None, ""], {"text": TEXTS}, False),
        (TEXTS * 2, {"prompt": [f"Question: {text}" for text in TEXTS]}, False),
    ],
)
def test_the_rule_for_merged_rows(texts, result, expected):
    batch = pa.record_batch({"id": range(len(texts)), "text": texts})
    assert has_merged_rows(batch, [pa.record_batch(result)]) is expected


def test_removed_rows_are_identified_only_by_an_unchanged_column():
    batch = pa.record_batch({"group": [1, 1, 2, 2], "text": ["a", "b", "c", "d"]})
    assert find_removed_rows(batch, [batch[:1], batch[2:]]).tolist() == [1]
    assert find_removed_rows(batch, [pa.record_batch({"group": [1, 2], "text": ["A", "c"]})]).tolist() == []


@pytest.mark.parametrize("value", [True, False, 0, -(2**63), 2**63 - 1, 2.5, float("inf"), "", "a\0", "é", None, b"a"])
def test_a_scalar_equals_that_of_pyarrow(value):
    assert create_scalar(value).equals(pa.array([value])[0])


def test_an_arrow_filter_does_not_import_pandas(data, out, tmp_path):
    write_shard(data / "a.parquet", make_documents(4))
    code = (
        EVEN
        + b"""
def check(batch):
    import sys
    assert "pandas" not in sys.modules
    return batch.filter(pc.and_(pc.not_equal(batch["text"], "spam"), pc.less(batch["id"], 1.5)))
"""
    )
    path = write_shard(tmp_path / "f.py", code)
    flags = ["--transform", f"{path}:run", *["--transform", f"{path}:check"] * 2]
    assert run_json("build", data, "--out", out, *flags, env=os.environ)["rows"] == 1
