"""Tensor shapes, schema metadata, and footers of old writers."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.datasets import make_documents, run_json, write_shard
from zephon_prep import build
from zephon_prep.errors import PrepError
from zephon_prep.reader import Dataset, Loader

TENSORS = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)


def read_rows(directory):
    dataset = Dataset.from_path("test", directory)
    return next(iter(Loader(dataset, len(dataset), shuffle=False)))


def create_labelled_field(name, data_type, extension_name, parameters):
    return pa.field(
        name, data_type, metadata={"ARROW:extension:name": extension_name, "ARROW:extension:metadata": parameters}
    )


def write_labels(path, names, **metadata):
    features = {
        "text": {"_type": "Value", "dtype": "string"},
        "label": {"_type": "ClassLabel", "names": names},
        "tags": {"_type": "List", "feature": {"_type": "ClassLabel", "names": ["O", "B"]}},
    }
    table = pa.Table.from_pylist([{**row, "label": row["id"] % 2, "tags": [1]} for row in make_documents(100)])
    metadata |= {"huggingface": json.dumps({"info": {"features": features}}), "pandas": '{"index_columns": ["id"]}'}
    write_shard(path, table.replace_schema_metadata(metadata))


def read_features(out):
    return json.loads(Dataset.from_path("test", out).schema.metadata[b"huggingface"])["info"]["features"]


@pytest.mark.parametrize("cast", [{}, {"image": "float32", "frames": "float32"}])
def test_tensors_of_every_writer_keep_their_shape(data, out, cast):
    flat = TENSORS.reshape(2, 6).tolist()
    writers = [
        (pa.list_(pa.uint8()), "ray.data.arrow_tensor", "[2, 3]", flat),
        (pa.large_list(pa.uint8()), "ray.data.arrow_tensor_v2", "[2, 3]", flat),
        (pa.large_list(pa.uint8()), "ray.data.arrow_tensor_v2", pickle.dumps((2, 3)), flat),
        (
            *(pa.list_(pa.list_(pa.uint8())), "datasets.features.features.Array2DExtensionType"),
            *('[[2, 3], "uint8"]', TENSORS.tolist()),
        ),
    ]
    for index, (data_type, name, parameters, values) in enumerate(writers):
        field = create_labelled_field("image", data_type, name, parameters)
        schema = pa.schema([field, ("frames", pa.list_(field))])
        write_shard(data / f"{index}.parquet", pa.table([[*values, None], [values, [], None]], schema=schema))
    write_shard(data / "arrow.parquet", pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS)}))
    build(data, out, cast=cast)
    rows = read_rows(out)
    np.testing.assert_equal([row["image"] for row in rows], [*TENSORS, None] * 4 + [*TENSORS])
    np.testing.assert_equal([row["frames"] for row in rows[:12]], [[*TENSORS], [], None] * 4)
    assert rows[0]["image"].dtype == rows[0]["frames"][0].dtype == (np.float32 if cast else np.uint8)
    np.testing.assert_equal(read_rows(data)[:12], rows[:12])


def test_a_tensor_cast_to_json_is_nested(data, out):
    write_shard(data / "a.parquet", pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS)}))
    build(data, out, cast={"image": "json"})
    assert [json.loads(row["image"]) for row in read_rows(out)] == TENSORS.tolist()


def test_a_tensor_of_another_shape_is_a_bad_row(data, out):
    field = create_labelled_field("image", pa.large_list(pa.int8()), "ray.data.arrow_tensor_v2", "[1, 2]")
    write_shard(data / "a.parquet", pa.table([[[1, 2], [3], [4, 5, 6]]], schema=pa.schema([field])))
    with pytest.raises(PrepError, match=r"row 2.*shape is not \[1, 2\]"):
        build(data, out)
    with pytest.raises(PrepError, match=r"a\.parquet.*shape is not \[1, 2\]"):
        read_rows(data)


def test_features_that_datasets_wrote(data, out):
    datasets = pytest.importorskip("datasets")

    features = datasets.Features(
        image=datasets.Array2D((2, 3), "uint8"),
        ragged=datasets.Array2D((None, 3), "uint8"),
        label=datasets.ClassLabel(names=["cat", "dog"]),
    )
    columns = {"image": TENSORS, "ragged": [TENSORS[0], TENSORS[1, :1]], "label": [0, 1]}
    datasets.Dataset.from_dict(columns, features).to_parquet(data / "a.parquet")
    build(data, out)
    rows = read_rows(out)
    assert rows[1]["image"].shape == (2, 3) and rows[1]["ragged"] == TENSORS[1, :1].tolist()
    schema = Dataset.from_path("test", out).schema
    labels = pa.schema([schema.field("label")], schema.metadata)
    assert datasets.Features.from_arrow_schema(labels)["label"].names == ["cat", "dog"]


@pytest.mark.parametrize("options", [{}, {"chunk_size": "20kB", "shuffle": 1}])
def test_metadata_that_shards_agree_on_survives_updates(data, out, options):
    write_labels(data / "a.parquet", ["cat", "dog"], license="CC0 é", part="a")
    build(data, out, **options)
    write_labels(data / "b.parquet", ["cat", "dog"], license="CC0 é", part="b")
    build(data, out, **options)
    metadata = Dataset.from_path("test", out).schema.metadata
    assert set(metadata) == {b"huggingface", b"license"} and metadata[b"license"].decode() == "CC0 é"
    assert read_features(out)["label"]["names"] == ["cat", "dog"]
    assert read_features(out)["tags"]["feature"]["names"] == ["O", "B"]


@pytest.mark.parametrize("options", [{"columns": ["text", "tags"]}, {"cast": {"label": "string"}}])
def test_features_of_dropped_and_cast_columns_are_dropped(data, out, options):
    write_labels(data / "a.parquet", ["cat", "dog"])
    build(data, out, **options)
    assert list(read_features(out)) == ["tags"]


@pytest.mark.parametrize(
    "options",
    [
        {"transform": lambda batch: pa.table({"label": batch["label"].cast("string"), "tags": batch["tags"]})},
        {"transform": lambda frame: frame[["tags"]], "transform_format": "pandas", "shuffle": 1},
    ],
)
def test_columns_that_a_transform_leaves_unchanged_keep_their_metadata(data, out, options):
    write_labels(data / "a.parquet", ["cat", "dog"], license="CC0")
    build(data, out, **options)
    assert list(read_features(out)) == ["tags"]
    assert Dataset.from_path("test", out).schema.metadata[b"license"] == b"CC0"


@pytest.mark.parametrize("chunk_size", ["64MB", "20kB"])
def test_different_class_names_are_an_error(data, out, chunk_size):
    write_labels(data / "a.parquet", ["cat", "dog"])
    write_labels(data / "b.parquet", ["dog", "cat"])
    with pytest.raises(PrepError, match=r'"label" is .*\["cat", "dog"\] in .*a\.parquet.*\["dog", "cat"\] in'):
        build(data, out, chunk_size=chunk_size)
    assert build(data, out, chunk_size=chunk_size, columns=["text", "tags"]).rows == 200


def test_a_footer_whose_row_count_is_zero(data, out, tmp_path):
    path = write_shard(data / "a.parquet", rows := make_documents(7))
    content = path.read_bytes()
    row_count_field = b"\x16\x0e\x19\x1c"  # in Thrift: num_rows is 7, then a list of one row group
    assert content.count(row_count_field) == 1
    path.write_bytes(content.replace(row_count_field, b"\x16\x00\x19\x1c"))
    assert pq.read_metadata(path).num_rows == 0
    build(data, out)
    assert read_rows(out) == read_rows(data) == rows
    assert run_json("inspect", data)["rows"] == 7
    run_json("index", data)
    assert json.loads((data / "index.json").read_bytes())["shards"][0]["num_rows"] == 7
    assert read_rows(data) == rows
