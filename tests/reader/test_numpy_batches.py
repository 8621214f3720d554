"""A field's type in a numpy or torch batch follows from the schema, whatever values the batch holds."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from tests.reader.writers import make_rank_loaders, write_tables, write_with_litdata
from tests.support.datasets import write_shard
from zephon_prep import PrepError, build
from zephon_prep.reader import Dataset, Loader
from zephon_prep.reader.torch import TorchLoader

ROWS = [
    {"score": 0.5, "ids": [1, 2], "text": "a", "id": 0},
    {"score": 1.5, "ids": [3, 4], "text": "b", "id": 1},
    {"score": None, "ids": [5], "text": None, "id": 2},
    {"score": 2.0, "ids": None, "text": "d", "id": 3},
]


def make_loader(path, **settings):
    return Loader(Dataset.from_path("test", path), 2, shuffle=False, batch_format="numpy", **settings)


@pytest.mark.parametrize("source", ["built", "a.parquet", "a.jsonl"])
def test_types_are_equal_in_every_batch(source, data, out):
    path = write_shard(data / ("a.jsonl" if source == "built" else source), ROWS)
    if source == "built":
        path = build(path, out).out
    first, second = make_loader(path)
    for batch in (first, second):
        dtypes = {name: (str(array.dtype), array.shape) for name, array in batch.items()}
        assert dtypes == {
            "score": ("float64", (2,)),
            "ids": ("object", (2,)),
            "text": ("object", (2,)),
            "id": ("int64", (2,)),
        }
        assert batch["ids"][0].dtype == np.int64
    np.testing.assert_equal(second["score"], [np.nan, 2.0])
    assert (second["ids"][0].tolist(), second["ids"][1]) == ([5], None)
    for batch in TorchLoader(make_loader(path)):
        assert [type(batch[name]) for name in ("score", "ids", "text")] == [torch.Tensor, list, list]
        assert isinstance(batch["ids"][0], torch.Tensor)


def test_fixed_size_lists_tensors_and_times_hold_nulls_as_nan(out):
    storage = pa.array([[1, 2], None], pa.list_(pa.float32(), 2))
    table = pa.table(
        {
            "vector": pa.array([[1, None], None], storage.type),
            "tensor": pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), [2, 1]), storage),
            "time": pa.array([5, None], pa.timestamp("s")),
            "nested": [[[1], [2, 3]], []],
        }
    )
    [batch] = make_loader(write_tables(out, [table]))
    assert batch["vector"].dtype == batch["tensor"].dtype == np.float32
    np.testing.assert_equal(batch["vector"], [[1, np.nan], [np.nan, np.nan]])
    np.testing.assert_equal(batch["tensor"], [[[1], [2]], [[np.nan], [np.nan]]])
    assert np.isnat(batch["time"]).tolist() == [False, True]
    assert [[inner.tolist() for inner in row] for row in batch["nested"]] == [[[1], [2, 3]], []]


@pytest.mark.parametrize(
    "values",
    [
        pa.array([1, None]),
        pa.array([True, None]),
        pa.array([[1], [None]]),
        pa.array([[1], None], pa.list_(pa.int8(), 1)),
    ],
    ids=lambda values: str(values.type),
)
def test_a_null_that_the_dtype_cannot_hold_names_the_field_and_the_remedy(values, out):
    with pytest.raises(PrepError, match='field "label" holds a null.*--cast label=float64'):
        list(make_loader(write_tables(out, [pa.table({"label": values})])))


@pytest.mark.parametrize(("first", "later"), [(1, 0.5), (1, "7"), (1, [1]), (1, True), ([1], ["7"]), ([1], [True])])
def test_a_row_that_contradicts_the_sample_is_an_error(first, later, data):
    write_shard(data / "0.jsonl", [{"label": first}] * 256 + [{"label": later}] * 2)
    with pytest.raises(PrepError, match='field "label" is'):
        list(make_loader(data))


def describe_batch(batch):
    if isinstance(batch, pa.RecordBatch):
        return str(batch.schema)
    return str({name: values.dtype for name, values in batch.items()} if isinstance(batch, dict) else list(batch))


@pytest.mark.parametrize("batch_format", ["arrow", "numpy", "pandas"])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_raw_shards_with_different_fields_give_batches_of_one_schema(suffix, batch_format, data, small_windows):
    write_shard(data / f"0.{suffix}", [{"score": 1}] * 49)
    write_shard(data / f"1.{suffix}", [{"late": "x", "score": 0.5}] * 48)
    dataset, settings = Dataset.from_path("raw", data), {"shuffle": False, "drop_last": False}
    loaders = make_rank_loaders(dataset, 2, 2, batch_format=batch_format, **settings)
    [description] = {describe_batch(batch) for loader in loaders for batch in loader}
    assert "late" in description


@pytest.mark.parametrize("batch_format", ["arrow", "numpy", "pandas"])
def test_a_field_that_is_absent_from_the_sample_is_an_error(batch_format, data):
    write_shard(data / "0.jsonl", [{"id": 1}] * 256 + [{"id": 2, "late": "x"}] * 2)
    dataset = Dataset.from_path("raw", data)
    with pytest.raises(PrepError, match='field "late" .*`columns`'):
        list(Loader(dataset, 2, batch_format=batch_format))
    assert len(list(Loader(dataset, 2, batch_format=batch_format, columns=["id"]))) == 129


def test_an_empty_batch_has_the_fields_of_all_datasets(tmp_path):
    datasets = [Dataset.from_path(name, write_tables(tmp_path / name, [pa.table({name: [0.5]})])) for name in "ab"]
    batches = [
        batch for loader in make_rank_loaders(datasets, 4, 4, drop_last=False, batch_format="arrow") for batch in loader
    ]
    assert [batch.schema.names for batch in batches] == [["a", "b"]] * 4


def test_variable_length_arrays_are_never_stacked(data, out):
    write_shard(data / "a.jsonl", [{"ids": [1, 2]}, {"ids": [3, 4]}, {"ids": [5]}, {"ids": [6, 7]}])
    build(data, out, layout="pytree")
    assert [batch["ids"].shape for batch in make_loader(out)] == [(2,), (2,)]


def test_litdata_tuples_keep_their_structure(out):
    write_with_litdata(out, [(np.full((2, 3), index, "f4"), index) for index in range(4)])
    _, (images, labels) = make_loader(out)
    assert (images.shape, images.dtype, labels.tolist()) == ((2, 2, 3), np.float32, [2, 3])
