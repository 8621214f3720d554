"""Long strings, bytes and lists, which are shuffled by reference, read the same as values that are copied."""

import random

import numpy as np
import pyarrow as pa
import pytest

from tests.reader.writers import write_tables
from zephon_prep import PrepError
from zephon_prep.reader import Dataset, Loader, column_views
from zephon_prep.reader.io import prefetch
from zephon_prep.reader.order import windows

SCHEMA = pa.schema(
    {
        "text": pa.string(),
        "id": pa.int64(),
        "data": pa.binary(),
        "input_ids": pa.list_(pa.field("element", pa.uint16())),
    }
)


def make_table(start, stop, max_length=3000):
    """The values include nulls, empty ones, and those of up to 12 bytes, which a view holds inline."""
    rng = random.Random(start)

    def make_row(index):
        length = rng.choice([0, 3, 6, 7, max_length, max_length])
        row = {"text": "é" * length, "data": rng.randbytes(length)}
        row = {name: value for name, value in row.items() if rng.random() < 0.9}
        return row | {"id": index, "input_ids": [None, index, *range(length // 8)][:length]}

    return pa.Table.from_pylist(list(map(make_row, range(start, stop))), SCHEMA)


@pytest.mark.parametrize("has_other_schema", [False, True])
@pytest.mark.parametrize("settings", [{}, {"shuffle": False}, {"lanes": 2, "rank": 1, "world_size": 8}])
def test_batches_equal_the_stored_rows(out, data, monkeypatch, settings, has_other_schema):
    monkeypatch.setattr(windows, "WINDOW_BYTES", 1 << 20)
    tables = [make_table(0, 700), make_table(700, 1000, max_length=20), make_table(1000, 1300)]
    datasets, stored = [Dataset.from_path("a", write_tables(out, tables))], pa.concat_tables(tables).to_pylist()
    if has_other_schema:
        other = make_table(1300, 1600).select(["id", "text"])
        datasets.append(Dataset.from_path("b", write_tables(data, [other])))
        stored += other.to_pylist()
    as_rows, as_arrow = (list(Loader(datasets, 40, batch_format=name, **settings)) for name in ("rows", "arrow"))
    for rows, batch in zip(as_rows, as_arrow, strict=True):
        batch.validate(full=True)
        assert batch.schema == SCHEMA and rows == [stored[row["id"]] for row in rows]
        assert batch.to_pylist() == [dict.fromkeys(SCHEMA.names) | row for row in rows]
    monkeypatch.setattr(prefetch, "create_views", lambda batches: batches)
    assert list(Loader(datasets, 40, **settings)) == as_rows


def test_take_equals_that_of_arrow_on_a_slice():
    [batch] = make_table(0, 100).slice(7).to_batches()
    [views] = column_views.create_views([batch])
    assert views.schema.types[::2] == [pa.string_view(), pa.binary_view()]
    for row_indices in (np.random.default_rng(0).permutation(90), np.arange(0)):
        taken = column_views.take_batch_rows(views[3:], row_indices)
        taken.validate(full=True)
        assert column_views.copy_views(taken).equals(batch[3:].take(row_indices))


def test_views_of_more_than_two_gibibytes_are_rejected_before_they_are_copied():
    [views] = column_views.create_views([pa.record_batch({"text": ["x" * 2**20]})])
    with pytest.raises(PrepError, match=r'too large for one Arrow batch \(field "text" has 2,147,483,648 bytes'):
        column_views.copy_views(column_views.take_batch_rows(views, np.zeros(2048, np.int64)))
