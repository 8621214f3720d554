import random
from collections import Counter
from itertools import chain

import numpy as np
import pyarrow as pa
import pytest

from tests.reader.writers import (
    join_batches,
    make_memory_dataset,
    make_rank_loaders,
    rewrite_index,
    write_litdata_tokens,
    write_synthetic_index,
    write_tables,
)
from tests.support.datasets import make_documents, read_index, run_cli, write_shard
from zephon_prep import PrepError, UsageError
from zephon_prep.reader import Dataset, Loader
from zephon_prep.reader.io import prefetch
from zephon_prep.reader.order.exact_schedule import ExactSchedule
from zephon_prep.reader.order.windows import DatasetOrder


def make_random_mixture(seed):
    rng = random.Random(seed)
    names = "abcd"[: rng.randint(2, 4)]
    datasets = [make_memory_dataset([rng.randint(20, 60) for _ in range(rng.randint(1, 8))], name) for name in names]
    mixture = {name: rng.choice([1, 2, 3.3, 7]) for name in names}
    settings = {"seed": seed, "mixture": mixture, "on_exhausted": ["stop", "repeat"][seed % 2], "shuffle": seed % 5 > 0}
    return rng, datasets, rng.choice([4, 12, 20]), settings


@pytest.mark.parametrize("seed", range(12))
def test_weights_hold_in_every_range_and_the_policy_is_kept(seed, small_windows):
    _, datasets, batch, settings = make_random_mixture(seed)
    batches = list(Loader(datasets, batch, **settings))
    margins = []
    for dataset in datasets:
        share = settings["mixture"][dataset.name] / sum(settings["mixture"].values())
        drift = np.cumsum([0, *(sum(row["from"] == dataset.name for row in rows) - share * batch for rows in batches)])
        assert drift.max() - drift.min() <= 2.5  # the error of the worst range, in rows
        use_counts = Counter(row["id"] for row in chain(*batches) if row["from"] == dataset.name)
        counts = [use_counts[number] for number in range(len(dataset))]
        assert max(counts) - min(counts) <= 1
        assert max(counts) == 1 if settings["on_exhausted"] == "stop" else min(counts) >= 1
        margins.append(abs(len(dataset) - use_counts.total()) - share * batch)
    assert min(margins) <= 2  # the epoch ends within a step of the dataset that decides it


@pytest.mark.parametrize("seed", range(12))
def test_mixtures_resume_exactly_on_any_world_size(seed, small_windows):
    rng, datasets, batch, settings = make_random_mixture(seed)
    expected = join_batches(make_rank_loaders(datasets, batch, 1, **settings))
    before, after = make_rank_loaders(datasets, batch, 2, **settings), make_rank_loaders(datasets, batch, 4, **settings)
    actual = join_batches(before, rng.randint(1, len(expected)))
    for loader in after:
        loader.load_state_dict(before[1].state_dict())
    for loader in after:
        loader.set_epoch(0)
    assert actual + join_batches(after) == expected


def test_every_rank_sees_every_dataset():
    for loader in make_rank_loaders(
        [make_memory_dataset([400], "a"), make_memory_dataset([400], "b")], 2, 2, mixture={"a": 1, "b": 1}
    ):
        assert 150 < sum(row["from"] == "a" for [row] in loader) < 250


def test_rows_keep_their_own_schema_and_arrow_batches_widen(tmp_path):
    tables = {"web": pa.table({"id": range(40), "url": ["u"] * 40}), "code": pa.table({"id": range(40, 80)})}
    datasets = [Dataset.from_path(name, write_tables(tmp_path / name, [table])) for name, table in tables.items()]
    rows = sorted(chain(*Loader(datasets, 8)), key=lambda row: row["id"])
    assert rows == tables["web"].to_pylist() + tables["code"].to_pylist()
    for settings in ({}, {"columns": ["id", "url"]}):
        batch = next(iter(Loader(datasets, 8, batch_format="arrow", **settings))).to_pylist()
        assert [row["url"] for row in batch] == ["u" if row["id"] < 40 else None for row in batch]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mixture": {"a": 1}}, 'no weight for "b"'),
        ({"mixture": {"a": 1, "b": 1, "c": 1}}, 'names "c"'),
        ({"mixture": {"a": 1, "b": -1}}, "at least 0"),
        ({"mixture": {"a": 1, "b": float("nan")}}, "at least 0"),
        ({"mixture": {"a": 1, "b": 1e-9}}, "below 1 in"),
        ({"mixture": {"a": 0, "b": 0}}, "every weight"),
        ({"mixture": {"a": 1, "b": 1}}, 'too few for one batch.*on_exhausted="repeat"'),
        ({"mixture": {"a": 1, "b": 1}, "drop_last": False}, "needs drop_last=True"),
    ],
)
def test_a_mixture_that_is_invalid_is_rejected(settings, message):
    with pytest.raises(UsageError, match=message):
        Loader([make_memory_dataset([100], "a"), make_memory_dataset([2], "b")], 16, **settings)


def test_batches_of_columns_have_one_schema_on_every_rank(tmp_path):
    def make_dataset(name, **columns):
        return Dataset.from_path(name, write_tables(tmp_path / name, [pa.table(columns)]))

    common, rare = make_dataset("common", id=range(9000)), make_dataset("rare", id=[0.5] * 9, extra=["x"] * 9)
    settings = {"mixture": {"common": 1000, "rare": 1}, "batch_format": "arrow", "world_size": 8}
    schemas = {batch.schema for rank in range(8) for batch in Loader([common, rare], 8, rank=rank, **settings)}
    assert schemas == {pa.schema({"id": pa.float64(), "extra": pa.string()})}
    with pytest.raises(PrepError, match='"extra" is string .* but binary'):
        Loader([rare, make_dataset("raw", extra=[b"x"] * 9)], 2, batch_format="numpy")


def test_finding_the_fields_of_a_mixture_uses_only_the_given_cache(data, tmp_path):
    shards = [write_shard(data / name / "0.jsonl.gz", make_documents(8)) for name in "ab"]
    datasets = [Dataset.from_path(shard.parent.name, shard) for shard in shards]
    assert len(list(Loader(datasets, 4, batch_format="arrow", cache_dir=tmp_path / "cache"))) == 4
    assert not (tmp_path / "default-cache").exists()


@pytest.mark.parametrize("seed", range(20))
def test_without_weights_an_epoch_has_every_row_once_on_any_world_size(seed, small_windows):
    rng = random.Random(seed)
    sizes = [[rng.choice([1, 7, 90]) for _ in range(rng.randint(1, 4))] for _ in range(rng.randint(1, 6))]
    datasets = [make_memory_dataset(shards, f"dataset-{index}") for index, shards in enumerate([[40], *sizes])]
    batch, settings = rng.choice([4, 12, 20]), {"seed": seed, "drop_last": seed % 2 > 0, "shuffle": seed % 5 > 0}
    expected, row_count = join_batches(make_rank_loaders(datasets, batch, 1, **settings)), sum(map(len, datasets))
    rows = [(row["from"], row["id"]) for row in chain(*expected)]
    assert len(set(rows)) == len(rows) == row_count - row_count % batch * settings["drop_last"]
    before, after = make_rank_loaders(datasets, batch, 2, **settings), make_rank_loaders(datasets, batch, 4, **settings)
    actual = join_batches(before, rng.randrange(len(expected)))
    for loader in after:
        loader.load_state_dict(before[1].state_dict())
    assert actual + join_batches(after) == expected


def test_a_small_dataset_does_not_shorten_the_epoch_of_a_large_one(out):
    large = Dataset.from_path("large", write_synthetic_index(out, 200, pa.table({"id": range(100_000)})))
    assert len(Loader([large, make_memory_dataset([130])], 1024)) == 20_000_130 // 1024


@pytest.mark.parametrize("row_counts", [[20_000_000, 130], [10**12, 3 * 10**11 + 7, 5], [8000] * 2, [3000] * 5])
@pytest.mark.parametrize("batch", [16, 1024])
def test_without_weights_each_dataset_is_spread_over_the_epoch(row_counts, batch):
    schedule = ExactSchedule(row_counts, batch, lanes=16, drop_last=False, pad_last=False)
    assert schedule.count_rows_before(schedule.steps).sum(axis=1).tolist() == row_counts
    for step in random.Random(0).choices(range(schedule.steps - 1), k=20):
        before, after = schedule.count_rows_before(step), schedule.count_rows_before(step + 1)
        assert np.abs(before.sum(axis=1) - schedule.shares * step * batch).max() <= 16
        feeds = schedule.get_feeds(range(step, step + 1), range(batch))[0]
        assert np.bincount(feeds, minlength=before.size).tolist() == (after - before).ravel().tolist()
        dataset, lane = divmod(feeds[-1], 16)
        steps, slots = schedule.locate_rows(dataset, lane, after[dataset, lane] - 1, after[dataset, lane])
        assert (steps[0], slots[0]) == (step, batch - 1)


def test_a_state_without_weights_is_rejected_by_a_mixture_with_equal_shares():
    datasets = [make_memory_dataset([40], "a"), make_memory_dataset([40], "b")]
    with pytest.raises(UsageError, match="there was no mixture"):
        Loader(datasets, 4, mixture={"a": 1, "b": 1}).load_state_dict(Loader(datasets, 4).state_dict())


def test_datasets_of_different_tokenizers_are_rejected_and_inspect_shows_each(tmp_path):
    def make_dataset(name, tokenizer):
        index = read_index(write_litdata_tokens(tmp_path / name, np.arange(80, dtype="u2")[None], 4))
        index["config"]["tokenizer"] = {"name": tokenizer, "sha256": tokenizer * 9, "vocab_size": 80, "eos_token_id": 0}
        rewrite_index(tmp_path / name, index)
        return Dataset.from_path(name, tmp_path / name)

    web, books, code = make_dataset("web", "gpt2"), make_dataset("books", "gpt2"), make_dataset("code", "pythia")
    assert len(Loader([web, books], 4)) == 10
    with pytest.raises(UsageError, match='"web" was tokenized with gpt2 .* but "code" with pythia'):
        Loader([web, code], 4)
    assert "Tokenizer: pythia (80 tokens" in run_cli("inspect", tmp_path / "code").stdout


def test_the_first_batch_computes_few_windows_of_other_feeds(monkeypatch):
    lanes, iter_windows = [], DatasetOrder.iter_windows

    def record_lane(order, lane, first):
        lanes.append(lane)
        yield from iter_windows(order, lane, first)

    monkeypatch.setattr(DatasetOrder, "iter_windows", record_lane)
    monkeypatch.setattr(prefetch, "MAX_AHEAD_BYTES", 1)
    next(iter(Loader([make_memory_dataset([64], f"d{index}") for index in range(40)], 16)))
    assert 16 <= len(lanes) <= 32  # of 640
