"""Tokens, large rows and single rows read the same with and without mappings and threads."""

import random
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pytest

from tests.reader.writers import write_litdata_tokens, write_tables
from zephon_prep.reader import Dataset, DatasetInspector, Loader
from zephon_prep.reader.io import prefetch, shard_content


def make_long_text_dataset(directory, zstd_level=1):
    rng = random.Random(0)
    rows = [{"id": n, "text": rng.randbytes(n % 3 * 20_000).hex(), "after": f"row {n}"} for n in range(300)]
    write_tables(directory, [pa.Table.from_pylist(rows)], zstd_level)
    return Dataset.from_path("long", directory), rows


def test_threads_do_not_change_token_batches(out):
    write_litdata_tokens(out, np.arange(60_010, dtype="u2").reshape(10, -1), 10, chunk_size=20_000)
    dataset = Dataset.from_path("tokens", out)
    single_threaded, multithreaded = (list(Loader(dataset, 7, drop_last=False, threads=threads)) for threads in (1, 3))
    assert [batch.tolist() for batch in single_threaded] == [batch.tolist() for batch in multithreaded]
    blocks = np.concatenate(multithreaded)
    assert len(set(blocks[:, 0].tolist())) == len(dataset) and (np.diff(blocks) == 1).all()


@pytest.mark.parametrize("zstd_level", [1, None])
@pytest.mark.parametrize("settings", [{}, {"columns": ["text", "id"], "rank": 1, "world_size": 32}])
def test_large_rows_equal_rows_read_as_small_ones(out, monkeypatch, zstd_level, settings):
    dataset, _ = make_long_text_dataset(out, zstd_level)
    as_rows, as_arrow = (
        list(Loader(dataset, 32, drop_last=False, batch_format=batch_format, **settings))
        for batch_format in ("rows", "arrow")
    )
    for module in (shard_content, prefetch):
        monkeypatch.setattr(module, "LARGE_ROW_BYTES", 1 << 30)
    expected = list(Loader(dataset, 32, drop_last=False, **settings))
    [chunk] = out.glob("*.bin")
    with chunk.open("r+b") as file:  # no batch may still point into the chunk
        file.write(bytes(chunk.stat().st_size))
    assert as_rows == expected == [batch.to_pylist() for batch in as_arrow]


@pytest.mark.parametrize("zstd_level", [1, None])
def test_a_single_row_is_found_anywhere_in_a_long_block(out, zstd_level):
    dataset, rows = make_long_text_dataset(out, zstd_level)
    for index in (0, 1, 2, 128, 254, 255, 256, 299):
        with DatasetInspector(dataset) as inspector:
            assert inspector[index] == rows[index]


@pytest.mark.parametrize("columns", [None, ["list", "text"], ["blank"]])
@pytest.mark.parametrize("extra_columns", [0, 200])
def test_single_rows_equal_those_of_whole_blocks(out, columns, extra_columns):
    rng = random.Random(0)
    values = {
        "nothing": lambda: None,
        "list": lambda: [{"word": "é" * rng.randrange(3), "flag": rng.random() < 0.5}] * rng.randrange(3),
        "bytes": lambda: rng.randbytes(rng.randrange(60)),
        "text": lambda: rng.randbytes(rng.randrange(200)).hex(),
        "blank": lambda: "",
        **{f"number {offset}": lambda: rng.randrange(9) for offset in range(extra_columns)},
    }
    rows = [
        {name: make_value() if rng.random() < 0.9 else None for name, make_value in values.items()} for _ in range(3000)
    ]
    dataset = Dataset.from_path("a", write_tables(out, [pa.Table.from_pylist(rows)]))
    with DatasetInspector(dataset, columns=columns) as inspector:
        for index in (block * 256 + row for row in (0, 1, 77, 183) for block in range(12)):
            assert inspector[index] == {name: rows[index][name] for name in columns or values}


def test_a_mount_that_cannot_map_files_is_read_by_copying(out, data, monkeypatch):
    write_litdata_tokens(data, np.arange(600, dtype="u2").reshape(10, -1), 10, chunk_size=200)
    datasets = [make_long_text_dataset(out, None)[0], Dataset.from_path("tokens", data)]
    expected = [list(Loader(dataset, 10)) for dataset in datasets]
    monkeypatch.setattr(pa, "memory_map", Mock(side_effect=OSError("No such device")))
    np.testing.assert_equal([list(Loader(dataset, 10)) for dataset in datasets], expected)
    assert pa.memory_map.called
