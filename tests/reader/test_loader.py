"""Arguments, checkpoints and batch formats."""

import gc
import subprocess
import sys
import threading
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pytest

from tests.reader.writers import get_ids, make_memory_dataset, make_numbered_dataset, make_rank_loaders, write_tables
from tests.support.servers import wait_until
from zephon_prep import UsageError
from zephon_prep.reader import Dataset, DatasetInspector, Loader

NANOSECONDS = 1_700_000_000_123_456_789


def make_special_types_dataset(directory):
    timestamp_type = pa.timestamp("ns")
    table = pa.table(
        {
            "when": pa.array([NANOSECONDS, NANOSECONDS + 1], timestamp_type),
            "events": pa.array([[{"at": NANOSECONDS}, None], None], pa.list_(pa.struct([("at", timestamp_type)]))),
            "image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12, dtype="f4").reshape(2, 2, 3)),
            "count": pa.array([2**62 + 1, None]),
            "text": ["a", "b"],
            "scores": [[0.5, None], None],
        }
    )
    return Dataset.from_path("special", write_tables(directory, [table]))


def test_every_format_preserves_nanoseconds_tensors_and_large_integers(out):
    dataset = make_special_types_dataset(out)
    rows, arrow, frame = (
        next(iter(Loader(dataset, 2, shuffle=False, batch_format=name))) for name in ("rows", "arrow", "pandas")
    )
    [arrays] = Loader(dataset, 2, shuffle=False, batch_format="numpy", columns=["when", "image"])
    instant = np.datetime64(NANOSECONDS, "ns")
    assert arrow.schema == dataset.schema
    assert rows[0]["when"] == arrays["when"][0] == frame["when"][0] == instant
    assert [row["events"] for row in rows] == list(frame["events"]) == [[{"at": instant}, None], None]
    for image in (rows[1]["image"], arrays["image"][1], frame["image"][1], DatasetInspector(dataset)[1]["image"]):
        assert image.dtype == "f4" and image.tolist() == [[6, 7, 8], [9, 10, 11]]
    assert [row["count"] for row in rows] == list(frame["count"]) == [2**62 + 1, None]


def test_reading_imports_no_large_library(out):
    make_special_types_dataset(out)
    script = f"""
import sys
from zephon_prep.reader import Dataset, DatasetInspector, Loader
dataset = Dataset.from_path("light", {str(out)!r})
assert [len(list(Loader(dataset, 2, batch_format=name))) for name in ("rows", "arrow")] == [1, 1]
assert len(list(Loader(dataset, 2, batch_format="numpy", columns=["when", "events", "image", "scores"]))) == 1
assert DatasetInspector(dataset)[0]["text"] == "a"
print(sorted({{"torch", "ray", "litdata", "pandas", "fsspec"}} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_columns_are_selected_in_order_and_unknown_names_are_rejected(out):
    dataset = make_numbered_dataset(out, [10])
    assert list(next(iter(Loader(dataset, 2, columns=["label", "id"])))[0]) == ["label", "id"]
    assert get_ids(Loader(dataset, 2, columns=["id"])) == get_ids(Loader(dataset, 2))
    with pytest.raises(UsageError, match=r'no column "txt". Did you mean "text"'):
        Loader(dataset, 2, columns=["txt"])


def test_rank_comes_from_the_environment_unless_it_is_given(monkeypatch):
    dataset = make_memory_dataset([32])
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert get_ids(Loader(dataset, 8, shuffle=False))[0] == [4, 5]
    assert get_ids(Loader(dataset, 8, shuffle=False, rank=1, world_size=2))[0] == [4, 5, 6, 7]
    assert get_ids(Loader(dataset, 8, shuffle=False, world_size=1))[0] == list(range(8))
    with pytest.raises(UsageError, match="Pass `rank` too"):
        list(Loader(dataset, 8, world_size=2))
    with pytest.raises(UsageError, match="multiple of world_size, 4"):
        list(Loader(dataset, 6))


@pytest.mark.parametrize(
    "settings",
    [{"seed": "1"}, {"lanes": 0}, {"batch_format": "torch"}, {"rank": 2, "world_size": 2}, {"cache_size": "lots"}],
)
def test_an_invalid_argument_is_reported(settings):
    with pytest.raises(UsageError, match=f"^{next(iter(settings))} is"):
        Loader(make_memory_dataset([8]), 2, **settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1. Pass seed=0"),
        ({"global_batch_size": 8}, "global_batch_size was 4 and is now 8"),
        ({"lanes": 2}, "lanes was 4"),
        ({"drop_last": False}, "drop_last was True"),
        ({"datasets": make_memory_dataset([20, 21])}, '"memory" was 40 rows .* and is now 41 rows'),
    ],
)
def test_a_state_from_another_order_is_rejected(change, message):
    settings = {"datasets": make_memory_dataset([20, 20]), "global_batch_size": 4}
    with pytest.raises(UsageError, match=message):
        Loader(**settings | change).load_state_dict(Loader(**settings).state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 3}, "has format 3"), ({"step": 11}, "has 10 steps"), ({"step": -1}, "not the state_dict")],
)
def test_a_corrupt_or_later_state_is_rejected(change, message):
    loader = Loader(make_memory_dataset([40]), 4)
    with pytest.raises(UsageError, match=message):
        loader.load_state_dict(loader.state_dict() | change)


def test_the_position_counts_batches_returned():
    loader = Loader(make_memory_dataset([40]), 4)
    first = list(islice(loader, 3))
    assert (loader.epoch, loader.step) == (0, 3)
    remaining = list(loader)
    assert (loader.epoch, loader.step) == (1, 0)
    loader.set_epoch(0)
    assert list(loader) == first + remaining


def test_a_loop_raises_after_a_seek():
    loader = Loader(make_memory_dataset([40]), 4)
    with pytest.raises(UsageError, match="was moved"):
        for _ in loader:
            loader.set_epoch(5)


def test_breaking_out_of_a_loop_stops_its_threads(out):
    before = set(threading.enumerate())
    for _ in Loader(make_numbered_dataset(out, [300] * 8), 8):
        assert set(threading.enumerate()) - before
        break
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before, "the threads to end", 10)


@pytest.mark.parametrize(
    "environment",
    [
        {"RANK": "1", "WORLD_SIZE": "2"},
        {"PMI_RANK": "1", "PMI_SIZE": "2"},
        {"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": "2"},
    ],
    ids=str,
)
def test_rank_is_resolved_when_a_loop_starts(environment, monkeypatch):
    loader = Loader(make_memory_dataset([8]), 4, shuffle=False)
    assert get_ids(loader) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert get_ids(loader) == [[2, 3], [6, 7]]


def test_loops_that_take_exactly_len_batches_get_complete_epochs():
    loader, reference = Loader(make_memory_dataset([16]), 4), Loader(make_memory_dataset([16]), 4)
    epochs = [get_ids(islice(loader, len(loader))) for _ in range(4)]
    assert epochs == [get_ids(reference) for _ in range(4)]
    assert len(set(map(str, epochs))) == 4


@pytest.mark.parametrize("step_count", range(1, 12))
@pytest.mark.parametrize("epoch_source", ["loader", "loader and set_epoch", "checkpoint"])
def test_a_resume_from_any_step_equals_the_uninterrupted_run(step_count, epoch_source):
    uninterrupted, resumed = Loader(make_memory_dataset([16]), 4), Loader(make_memory_dataset([16]), 4)
    steps = [(batch, epoch, uninterrupted.state_dict()) for epoch in range(3) for batch in uninterrupted]
    _, saved_epoch, state = steps[step_count - 1]
    resumed.load_state_dict(state)
    remaining = []
    for epoch in range(saved_epoch if epoch_source == "checkpoint" else resumed.epoch, 3):
        if epoch_source != "loader":
            resumed.set_epoch(epoch)
        remaining += resumed
    assert remaining == [batch for batch, _, _ in steps[step_count:]]


@pytest.mark.parametrize("sizes", [[9], [3], [16], [5, 6]], ids=str)
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("world_size", [1, 2, 8])
def test_pad_last_fills_the_last_batch_and_counts_its_real_rows(sizes, shuffle, world_size):
    datasets = [make_memory_dataset([size], f"dataset-{index}") for index, size in enumerate(sizes)]
    settings = {"shuffle": shuffle, "drop_last": False, "pad_last": True}
    loaders, real_rows, global_batches = make_rank_loaders(datasets, 8, world_size, **settings), [], []
    for batches in zip(*loaders, strict=True):
        assert {len(batch) for batch in batches} == {8 // world_size}
        global_batches.append(list(chain(*batches)))
        rows = [row for batch, loader in zip(batches, loaders, strict=True) for row in batch[: loader.real_row_count]]
        assert rows == global_batches[-1][: loaders[0].global_real_row_count]
        real_rows += [(row["from"], row["id"]) for row in rows]
    assert sorted(real_rows) == [(dataset.name, index) for dataset in datasets for index in range(len(dataset))]
    assert global_batches == list(Loader(datasets, 8, **settings))


def test_pad_last_needs_the_last_batch():
    with pytest.raises(UsageError, match="Pass drop_last=False"):
        Loader(make_memory_dataset([9]), 4, pad_last=True)
