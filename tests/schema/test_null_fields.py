"""A field that is only null in some batches or shards takes its type from the others, at any depth."""

import pyarrow as pa
import pytest

from tests.support.datasets import assert_rows, write_shard
from tests.support.readers import read_with_loader
from zephon_prep import build
from zephon_prep.reader import Dataset, Loader
from zephon_prep.schema.arrays import conform_batch

CALLS = [{"name": "search", "arguments": ["a"]}]


def make_chat(index, calls=None, length=1):
    turns = [{"role": "user", "content": "x" * length, "calls": None}, {"role": "bot", "content": "y", "calls": calls}]
    return {"id": index, "turns": turns}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("options", [{}, {"chunk_size": "1MB"}, {"chunk_size": "1MB", "shuffle": 1}], ids=str)
def test_shards_in_one_task_or_several(data, out, suffix, options):
    shards = [
        [make_chat(start + index, calls, 3000) for index in range(300)] for start, calls in [(0, None), (300, CALLS)]
    ]
    for index, rows in enumerate(shards):
        write_shard(data / f"{index}.{suffix}", rows)
    build(data, out, **options)
    [batch] = Loader(Dataset.from_path("chat", out), 600)
    for rows in (read_with_loader(out), batch):
        assert_rows(sorted(rows, key=lambda row: row["id"]), shards[0] + shards[1])


def test_a_later_batch_of_one_file(data, out):
    rows = [*(make_chat(index, length=900) for index in range(3000)), make_chat(3000, CALLS)]
    build(write_shard(data / "a.jsonl", rows), out)
    assert_rows(read_with_loader(out), rows)


@pytest.mark.parametrize(
    "make_type",
    [pa.list_, pa.large_list, pa.list_view, lambda item: pa.list_(item, 2), lambda item: pa.map_(pa.string(), item)],
)
def test_every_kind_of_list_widens_beside_a_field_that_stays_null(make_type):
    narrow, wide = (pa.struct({"kept": pa.null(), "set": kind, "id": pa.int8()}) for kind in (pa.null(), pa.string()))
    items = [{"kept": None, "set": None, "id": index} for index in range(2)]
    row = list(zip("ab", items, strict=True)) if pa.types.is_map(make_type(narrow)) else items
    batch = pa.record_batch({"rows": pa.array([row, row, None, row], make_type(narrow))}).slice(1)
    is_plain = make_type in (pa.large_list, pa.list_view)
    actual = conform_batch(batch, pa.schema({"rows": pa.list_(wide) if is_plain else make_type(wide)}))
    actual.validate(full=True)
    assert actual.to_pylist() == batch.to_pylist()
