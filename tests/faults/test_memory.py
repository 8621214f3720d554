"""A worker's memory stays bounded where decoded or padded rows are far larger than their source."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.datasets import read_index, write_shard
from tests.support.memory import run_with_memory_cap
from zephon_prep import PrepError, build


def build_with_memory_cap(data, out, **options):
    run_with_memory_cap(f"import zephon_prep; zephon_prep.build({str(data)!r}, {str(out)!r}, quiet=True, **{options})")
    return read_index(out)["zephon_prep"]["rows"]


@pytest.mark.parametrize(("names", "shuffle"), [(("a", "b"), 0), (("b", "a"), None)], ids=["shuffled", "vector-first"])
def test_a_wide_field_that_most_rows_lack(data, out, names, shuffle):
    write_shard(data / f"{names[0]}.parquet", pa.table({"id": pa.array([0] * 1_000_000, pa.int8())}))
    write_shard(
        data / f"{names[1]}.parquet", pa.table({"vector": pa.array([[0.5] * 1024], pa.list_(pa.float16(), 1024))})
    )
    assert build_with_memory_cap(data, out, shuffle=shuffle) == 1_000_001


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_parquet_dictionary_whose_large_value_repeats_after_short_ones(data, out, is_nested):
    indices = pa.array([0] * 50_000 + [1] * 1200, pa.int32())
    column = pa.DictionaryArray.from_arrays(indices, ["short", "x" * 1_000_000])
    column = pa.StructArray.from_arrays([column], ["body"]) if is_nested else column
    pq.write_table(
        pa.table({"text": column}), data / "a.parquet", store_schema=False, dictionary_pagesize_limit=1 << 24
    )
    assert build_with_memory_cap(data, out) == 51_200


def test_a_plain_parquet_column_whose_large_values_follow_short_ones(data, out):
    column = pa.chunked_array([pa.array(["short"] * 1_000_000), *[pa.array(["x" * 1_000_000] * 10)] * 100])
    pq.write_table(pa.table({"text": column}), data / "a.parquet", use_dictionary=False, write_batch_size=8)
    assert build_with_memory_cap(data, out) == 1_001_000


@pytest.mark.parametrize("wide_index", [0, 3000])
def test_one_row_with_thousands_of_keys_among_narrow_ones_is_not_padded(data, out, wide_index):
    lines = [json.dumps({"id": index}) for index in range(3000)]
    lines.insert(wide_index, json.dumps({"id": -1, "meta": {f"k{index}": 1 for index in range(9000)}}))
    write_shard(data / "a.jsonl", "\n".join(lines).encode())
    with pytest.raises(PrepError, match="too many distinct keys.*nearly all null.*--cast meta=json"):
        build(data, out, cast={"meta": "struct"})
    assert not list(out.glob("chunk-*")) and build(data, out).json_fields == ["meta"]
