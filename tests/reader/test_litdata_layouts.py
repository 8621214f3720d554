"""Every layout, written by litdata itself."""

import pickle
from collections import OrderedDict
from itertools import chain

import numpy as np
import pyarrow as pa
import pytest

from tests.reader.writers import (
    join_batches,
    make_rank_loaders,
    read_all_rows,
    rewrite_index,
    write_litdata_tokens,
    write_with_litdata,
)
from tests.support.datasets import read_index, read_with_litdata, snapshot_files
from zephon_prep import PrepError
from zephon_prep.reader import Dataset, DatasetInspector, Loader

COMPRESSIONS = {
    "plain": {},
    "whole-file": {"compression": "zstd", "compression_level": "chunk"},
    "framed": {"compression": "zstd", "compression_batch_size": 100},
    "per-sample": {"compression": "zstd", "compression_level": "sample"},
}


def assert_dataset_rows(directory, expected, **settings):
    before = snapshot_files(directory)
    dataset = pickle.loads(pickle.dumps(Dataset.from_path("litdata", directory, **settings)))
    np.testing.assert_equal(read_all_rows(dataset), expected)
    with DatasetInspector(dataset) as inspector:
        for index in (0, 1, len(expected) // 2, -1):
            np.testing.assert_equal(inspector[index], expected[index])
    assert snapshot_files(directory) == before
    return dataset


def make_nested_item(number, as_tensor=np.asarray):
    return {
        "id": number,
        "pair": (f"é{number}", number / 2, number % 2 == 0),
        "inner": {"flat": np.arange(number % 5, dtype="u2"), "grid": np.full((2, 3), number, "f4")},
        "tensors": (as_tensor(np.arange(3) + number), as_tensor(np.full((2, 2), number % 7, "u1"))),
        "blob": bytes([number % 256]) * (number % 4),
    }


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_nested_pytrees(out, compression):
    import torch

    write_with_litdata(
        out, (make_nested_item(number, torch.from_numpy) for number in range(700)), **COMPRESSIONS[compression]
    )
    dataset = assert_dataset_rows(out, [make_nested_item(number) for number in range(700)])
    row = DatasetInspector(dataset)[3]
    assert (type(row["pair"]), row["tensors"][1].dtype, row["inner"]["flat"].dtype) == (tuple, "u1", "u2")
    shuffled = join_batches(make_rank_loaders(dataset, 20, 2, columns=["blob", "id"]))
    assert sorted(row["id"] for row in chain(*shuffled)) == list(range(700))
    assert list(shuffled[0][0]) == ["blob", "id"]


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_arrow_chunks_that_differ_in_schema(out, compression):
    rows = [{"id": number, "tags": ["a"] * (number % 3), "meta": {"x": number / 2}} for number in range(900)]
    rows[300:600] = [row | {"extra": "only here"} for row in rows[300:600]]
    dataset = assert_dataset_rows(write_with_litdata(out, rows, compression=compression), rows)
    assert dataset.schema == pa.Table.from_pylist(rows[301:]).schema
    assert sorted(chain(*Loader(dataset, 30)), key=lambda row: row["id"]) == rows
    assert sum(row["extra"] is not None for row in read_all_rows(dataset, columns=["extra"])) == 300


def test_json_leaves_beside_arrays(out):
    values = {
        "words": ["a", "é"],
        "numbers": [1, -(2**62)],
        "floats": [0.5],
        "flags": [True, False],
        "records": [{"a": 1, "b": "x", "c": None, "d": 0.5, "e": True}] * 2,
        "lists": [[1], [2, 3]],
    }
    items = [{"array": np.ones(2), **values} for _ in range(3)]
    assert "json" in read_index(write_with_litdata(out, items))["config"]["data_format"]
    assert_dataset_rows(out, items)


@pytest.mark.parametrize("item", [7, "text", (1, np.arange(2)), OrderedDict(b=np.ones(1), a=2)])
def test_items_that_are_not_plain_dicts(out, item):
    assert_dataset_rows(write_with_litdata(out, [item] * 3), read_with_litdata(out))


def test_numpy_and_arrow_batches_of_pytrees(out):
    dataset = Dataset.from_path("a", write_with_litdata(out, [{"id": n, "grid": np.full((2, 3), n)} for n in range(8)]))
    [arrays], [arrow] = (Loader(dataset, 8, batch_format=name) for name in ("numpy", "arrow"))
    assert arrays["grid"].shape == (8, 2, 3) and (arrays["grid"][:, 0, 0] == arrays["id"]).all()
    assert (arrow["grid"].to_numpy_ndarray() == arrays["grid"]).all()


def make_token_documents(dtype="u2"):
    return [np.arange(start, start + 100, dtype=dtype) for start in range(0, 5000, 100)]


@pytest.mark.parametrize("compression", ["plain", "whole-file"])
def test_tokens(out, compression):
    from litdata import TokensLoader

    write_litdata_tokens(out, make_token_documents(), 33, chunk_size=1000, **COMPRESSIONS[compression])
    blocks = [np.arange(start, start + 33) for chunk in range(0, 5000, 1000) for start in range(chunk, chunk + 990, 33)]
    dataset = assert_dataset_rows(out, blocks)
    batches = list(Loader(dataset, 6))
    assert {(batch.shape, batch.dtype.name, batch.flags.writeable) for batch in batches} == {((6, 33), "uint16", True)}
    np.testing.assert_equal(sorted(np.concatenate(batches), key=min), blocks)
    np.testing.assert_equal(np.array(join_batches(make_rank_loaders(dataset, 6, 3))), batches)
    # litdata may decompress the chunks in place.
    np.testing.assert_equal(read_with_litdata(out, item_loader=TokensLoader(33)), blocks)
    assert_dataset_rows(out, blocks)


def test_a_copy_that_litdata_decompressed_in_place(out):
    items = [make_nested_item(number) for number in range(400)]
    stored = snapshot_files(write_with_litdata(out, items, **COMPRESSIONS["whole-file"]))
    read_with_litdata(out)
    assert snapshot_files(out) != stored
    assert_dataset_rows(out, items)


def test_tokens_without_a_recorded_block_size_require_the_argument(out):
    import torch
    from litdata import TokensLoader

    write_with_litdata(
        out, map(torch.from_numpy, make_token_documents("i4")), chunk_size=1000, item_loader=TokensLoader()
    )
    with pytest.raises(PrepError, match="block_size=N"):
        Dataset.from_path("tokens", out)
    assert_dataset_rows(out, list(np.arange(5000).reshape(-1, 50)), block_size=50)


def test_token_datasets_of_two_widths_mix(tmp_path):
    datasets = [
        Dataset.from_path(
            dtype, write_litdata_tokens(tmp_path / dtype, make_token_documents(dtype), 50, chunk_size=1000)
        )
        for dtype in ("u2", "u4")
    ]
    blocks = np.concatenate(list(Loader(datasets, 8)))
    assert blocks.dtype == "u4" and sorted(blocks[:, -1]) == sorted([*range(49, 5000, 50)] * 2)


def test_media_is_decoded_by_litdata(out):
    from PIL import Image

    write_with_litdata(out, [{"image": Image.new("RGB", (4, 3), (number, 0, 0)), "id": number} for number in range(3)])
    for actual, expected in zip(read_all_rows(Dataset.from_path("media", out)), read_with_litdata(out), strict=True):
        assert np.array_equal(actual["image"], expected["image"])


def test_pickle_is_rejected_unless_allowed(out):
    items = [{"id": number, "value": {number, -1}, "array": np.ones(1)} for number in range(3)]
    dataset = Dataset.from_path("pickled", write_with_litdata(out, items))
    with pytest.raises(PrepError, match="allow_pickle=True"):
        read_all_rows(dataset)
    assert read_all_rows(dataset, columns=["id"]) == [{"id": 0}, {"id": 1}, {"id": 2}]
    assert_dataset_rows(out, items, allow_pickle=True)


def test_encryption_is_rejected_with_its_algorithm(out):
    from litdata.utilities.encryption import FernetEncryption

    write_with_litdata(out, range(3), encryption=FernetEncryption("password"))
    with pytest.raises(PrepError, match=r"is encrypted \(fernet\)"):
        Dataset.from_path("secret", out)


def test_older_indexes_omit_the_header_from_the_size(out):
    index = read_index(write_with_litdata(out, range(5)))
    index["chunks"][0]["chunk_bytes"] -= 4 * (5 + 2)
    rewrite_index(out, index)
    assert_dataset_rows(out, list(range(5)))
