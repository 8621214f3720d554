"""What each export format holds, and what it refuses."""

import json
import math
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.formats.parquet.test_returned_types import IPC_VALUES, PARQUET_VALUES, write_table
from tests.support.datasets import make_documents, write_shard
from tests.support.tokens import END, encode_stream, get_token_id, make_prose, save_tokenizer, train_tokenizer
from zephon_prep import PrepError, build, export
from zephon_prep.operations.export.jsonl import JsonlExport
from zephon_prep.operations.export.megatron import MegatronExport
from zephon_prep.reader import Dataset, Loader

TENSOR = pa.fixed_shape_tensor(pa.float32(), [2, 3])
EMPTY = pa.struct([])
MORE_VALUES = {
    "nested_empty": (pa.map_(pa.string(), pa.list_(pa.struct({"a": EMPTY}))), [("k", [{"a": {}}, {"a": None}, None])]),
    "nested_interval": (pa.list_(pa.month_day_nano_interval()), [(1, -2, 3)]),
    "no_items": (pa.list_(pa.int8(), 0), []),
    "no_bytes": (pa.binary(0), b""),
    "seconds": (pa.time32("s"), 1),
    "small_decimal": (pa.decimal128(38, -3), Decimal(1000)),
    "pair": (pa.list_(pa.uint64(), 2), [2**64 - 1, None]),
    "nothing": (pa.null(), None),
}
JSON_ROWS = [
    {"id": 2**63 - 1, "text": 'é\u2028"\n\0', "score": 0.1, "mixed": {"a": 2**70}, "tags": [], "meta": {"x": {}}},
    {"id": -1, "text": None, "score": 1e300, "mixed": ["b", None], "tags": [True, None], "meta": None},
]


def load_rows(path):
    return [
        row for batch in Loader(Dataset.from_path("test", path), 100, shuffle=False, drop_last=False) for row in batch
    ]


def export_and_build(data, tmp_path, format_name="parquet", **options):
    """Return a dataset built from `data`, and one built from its export."""
    build(data, tmp_path / "first", **options)
    export(tmp_path / "first", tmp_path / "files", to=format_name)
    build(tmp_path / "files", tmp_path / "second")
    return tmp_path / "first", tmp_path / "second"


def test_parquet_holds_every_stored_type(data, tmp_path):
    values = PARQUET_VALUES | IPC_VALUES | MORE_VALUES
    columns = {name: pa.array([value, None], data_type) for name, (data_type, value, *_) in values.items()}
    columns["tensor"] = TENSOR.wrap_array(pa.array([range(6), None], TENSOR.storage_type))
    features = {"info": {"features": {"label": {"names": ["a", "b"], "_type": "ClassLabel"}}}}
    metadata = {"origin": "test", "huggingface": json.dumps(features)}
    write_table(data / "a.arrow", pa.table({"label": [0, 1], **columns}, metadata=metadata))
    first, second = export_and_build(data, tmp_path)
    np.testing.assert_equal(load_rows(second), load_rows(first))
    schema = Dataset.from_path("second", second).schema
    assert (schema.field("tensor").type, schema.field("interval").type) == (TENSOR, pa.month_day_nano_interval())
    assert schema.metadata == {key.encode(): value.encode() for key, value in metadata.items()}


@pytest.mark.parametrize("format_name", ["parquet", "jsonl"])
def test_json_fields_and_chunks_with_different_schemas(data, tmp_path, format_name):
    write_shard(data / "a.jsonl", early := make_documents(200))
    write_shard(data / "b.jsonl", JSON_ROWS)
    first, second = export_and_build(data, tmp_path, format_name, chunk_size="10kB")
    expected = [dict.fromkeys(JSON_ROWS[0]) | row for row in early] + JSON_ROWS
    assert load_rows(first) == load_rows(second) == expected
    if format_name == "jsonl":
        [path] = tmp_path.glob("files/data/*")
        assert list(map(json.loads, path.read_bytes().splitlines())) == expected


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_the_pytree_layout(data, tmp_path, compression):
    tensors = TENSOR.wrap_array(pa.array([range(6), range(1, 7)], TENSOR.storage_type))
    columns = {"text": ["a", "b"], "meta": [{"n": 1}, {"n": 2}], "ids": [[1, 2], []], "tensor": tensors}
    write_shard(data / "a.parquet", pa.table(columns | {"json": pa.array(["[1]", '{"a":2}'], pa.json_())}))
    first, second = export_and_build(data, tmp_path, layout="pytree", compression=compression)
    np.testing.assert_equal(load_rows(second), load_rows(first))


def test_parquet_refuses_a_time_that_it_cannot_count(data, tmp_path):
    write_table(data / "a.arrow", pa.table({"time": pa.array([2**62], pa.timestamp("s"))}))
    with pytest.raises(PrepError, match='cannot hold the field "time"'):
        export_and_build(data, tmp_path)


@pytest.mark.parametrize(
    "data_type",
    [pa.binary(), pa.timestamp("us"), pa.decimal128(3, 1), pa.uuid(), pa.map_(pa.string(), pa.int8()), TENSOR],
    ids=str,
)
def test_jsonl_refuses_a_type_at_any_depth(data_type):
    with pytest.raises(PrepError, match=r'cannot hold the field "a\.b"'):
        JsonlExport(pa.schema({"a": pa.list_(pa.struct({"b": data_type}))}), {})


def test_a_refused_schema_writes_nothing_and_columns_avoids_it(data, tmp_path, out):
    write_shard(data / "a.parquet", [{"text": "a", "image": b"\xff"}])
    build(data, dataset := tmp_path / "dataset")
    with pytest.raises(PrepError, match=r'"image".*--columns'):
        export(dataset, out, to="jsonl")
    with pytest.raises(PrepError, match="only token ids"):
        export(dataset, out, to="megatron")
    with pytest.raises(PrepError, match='Did you mean "text"'):
        export(dataset, out, to="jsonl", columns=["txt"])
    assert not out.exists()
    export(dataset, out, to="jsonl", columns=["text"])
    assert [path.read_bytes() for path in out.glob("data/*")] == [b'{"text":"a"}\n']


@pytest.mark.parametrize(
    "column",
    [
        pa.array([[1.0, math.nan]]),
        pa.array([None, -math.inf], pa.float16()),
        *(pa.array([None, text], pa.json_()) for text in ('{"a": NaN}', "[1e999]", "not JSON")),
    ],
    ids=["NaN", "infinity", "JSON NaN", "JSON overflow", "invalid JSON"],
)
def test_jsonl_refuses_values_that_json_lacks(column, tmp_path):
    batch = pa.record_batch({"a": column})
    with (tmp_path / "a.jsonl").open("wb") as file, pytest.raises(PrepError, match='cannot hold the field "a'):
        JsonlExport(batch.schema, {}).write([[batch]], [file])


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer()


@pytest.fixture(scope="module")
def megatron():
    return pytest.importorskip("megatron.core.datasets.indexed_dataset")


def build_tokens(data, tmp_path, tokenizer, **options):
    """Build a token dataset in several tasks, each of several chunks. Return the ids of each document."""
    rows = make_prose(600)
    for start in range(0, len(rows), 200):  # the padding makes each shard a task of its own
        write_shard(data / f"{start}.jsonl", [row | {"padding": "x" * 5000} for row in rows[start : start + 200]])
    path = save_tokenizer(tokenizer, tmp_path / "tokenizer")
    summary = build(data, tmp_path / "tokens", tokenizer=path, chunk_size="8kB", **options)
    assert summary.units > 1
    return [encode_stream(tokenizer, [row]) for row in rows], summary


def read_sequences(megatron, index_paths, dtype=np.uint16):
    sequences = []
    for path in sorted(index_paths):
        dataset = megatron.IndexedDataset(str(path.with_suffix("")))
        assert dataset.index.dtype == dtype
        assert dataset.document_indices.tolist() == list(range(len(dataset) + 1))
        sequences += [dataset[index].tolist() for index in range(len(dataset))]
    return sequences


def test_token_blocks_as_parquet(data, tmp_path, out, tokenizer):
    build_tokens(data, tmp_path, tokenizer, block_size=64)
    export(tmp_path / "tokens", out, to="parquet")
    np.testing.assert_equal(pq.read_table(out / "data")["tokens"].to_pylist(), load_rows(tmp_path / "tokens"))


def test_megatron_gets_each_document_of_concatenated_blocks(data, tmp_path, out, tokenizer, megatron):
    documents, summary = build_tokens(data, tmp_path, tokenizer, block_size=64)
    assert export(tmp_path / "tokens", out, to="megatron", file_size=1).files_written > 4
    sequences = read_sequences(megatron, out.glob("data/*.idx"))
    assert np.concatenate(sequences).tolist() == np.concatenate(load_rows(tmp_path / "tokens")).tolist()
    assert not any(get_token_id(tokenizer, END) in sequence[:-1] for sequence in sequences)
    # Each task's last block, and the dataset's, may end within a document.
    assert sum(sequence not in documents for sequence in sequences) <= 2 * summary.units + 1


@pytest.mark.parametrize("packing", ["best-fit", "none"])
def test_megatron_gets_each_document_of_packed_rows(data, tmp_path, out, tokenizer, megatron, packing):
    documents, _ = build_tokens(data, tmp_path, tokenizer, block_size=512, packing=packing)
    export(tmp_path / "tokens", out, to="megatron", file_size=1)
    assert sorted(read_sequences(megatron, out.glob("data/*.idx"))) == sorted(documents)


def write_megatron(directory, segments, **tokenizer):
    export_format = MegatronExport(segments[0][0].schema, {"tokenizer": {"eos_token_id": 0, **tokenizer}})
    with (directory / "a.bin").open("wb") as data_file, (directory / "a.idx").open("wb") as index_file:
        export_format.write(segments, [data_file, index_file])
    return [directory / "a.idx"]


@pytest.mark.parametrize("vocab_size", [65_499, 65_500, 200_000])
@pytest.mark.parametrize(
    ("start_token_id", "expected"),
    [(None, [[0], [1, 2, 3, 4, 0], [0], [0], [5], [6, 0]]), (0, [[0, 1, 2, 3, 4, 0], [0, 0], [5], [6, 0]])],
)
def test_documents_span_batches_but_not_segments(tmp_path, megatron, vocab_size, start_token_id, expected):
    segments = [
        [pa.record_batch({"tokens": pa.array([block], pa.list_(pa.uint32(), len(block)))}) for block in blocks]
        for blocks in ([[0, 1], [2, 3], [4, 0, 0], [0, 5]], [[6, 0]])
    ]
    paths = write_megatron(tmp_path, segments, vocab_size=vocab_size, start_token_id=start_token_id)
    assert read_sequences(megatron, paths, megatron.DType.optimal_dtype(vocab_size)) == expected


def test_megatron_refuses_a_loss_mask():
    schema = pa.schema(dict.fromkeys(["input_ids", "seq_lengths", "loss_mask"], pa.list_(pa.int32())))
    with pytest.raises(PrepError, match="loss_mask"):
        MegatronExport(schema, {"tokenizer": {"vocab_size": 10, "eos_token_id": 0}})
