"""The types and keys of the fields that --set or a transform returns, and the counts of the rows that they remove."""

import pyarrow as pa
import pytest

from tests.support.datasets import read_stored_rows, write_shard
from zephon_prep import PrepError, build

pytest.importorskip("duckdb")

# With padding, each shard is a unit of its own.
GROUPINGS = pytest.mark.parametrize("padding", [0, 600_000], ids=["one unit", "two units"])


def write_two_shards(data, first, second, padding):
    for name, line in (("a", first), ("b", second)):
        write_shard(data / f"{name}.jsonl", line.encode() + b"\n" * (padding + 1))


@GROUPINGS
def test_a_type_conflict_of_a_computed_field_names_set(data, out, padding):
    write_two_shards(data, '{"m": {"v": 1}}', '{"m": {"v": "x", "w": 1}}', padding)
    with pytest.raises(PrepError, match=r'"v" is int64 .* but string .* that --set returned') as caught:
        build(data, out, set={"v": "m.v"}, chunk_size="1MB")
    assert "--cast" not in str(caught.value) and "transform" not in str(caught.value).replace(str(data), "")


def test_a_type_conflict_of_a_source_field_suggests_a_cast(data, out):
    write_shard(data / "a.jsonl", [{"id": 1, "pad": "a" * 600_000}])
    write_shard(data / "b.parquet", [{"id": "x"}])
    with pytest.raises(PrepError, match="--cast id=string"):
        build(data, out, set={"file": "_source"}, chunk_size="1MB")


def test_an_unsupported_type_of_a_computed_field_names_set(data, out):
    write_shard(data / "a.jsonl", [{"id": 1}])
    with pytest.raises(PrepError, match="the rows that --set made of"):
        build(data, out, set={"value": "union_value(number := id)"})


@GROUPINGS
def test_structs_whose_keys_differ_between_batches_are_not_padded(data, out, padding):
    def add_struct(batch):
        return batch.append_column("scores", pa.array([{key: 1} for key in batch["key"].to_pylist()]))

    write_two_shards(data, '{"key": "x"}', '{"key": "y"}', padding)
    with pytest.raises(PrepError, match=r'"scores" has different keys .* the transform made of .*a.jsonl and .*b.j'):
        build(data, out, transform=add_struct, chunk_size="1MB")


@GROUPINGS
def test_a_cast_to_struct_still_pads_under_a_transform(data, out, padding):
    write_two_shards(data, '{"m": {"x": 1}}', '{"m": {"y": 2}}', padding)
    build(data, out, transform=lambda batch: batch, cast={"m": "struct"}, chunk_size="1MB")
    assert [(row["m"].get("x"), row["m"].get("y")) for row in read_stored_rows(out)] == [(1, None), (None, 2)]


def test_the_counts_include_new_rows_that_change_no_chunk(data, out):
    for row_count in (10, 20):
        write_shard(data / "a.jsonl", [{"id": index} for index in range(row_count)])
        summary = build(data, out, transform=lambda batch: batch.slice(0, 1))
        assert (summary.rows_read, summary.rows_removed) == (row_count, {"transform": row_count - 1})
