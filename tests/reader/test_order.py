"""The Loader's guarantees about order, over seeded random shapes of dataset."""

import hashlib
import json
import random
from itertools import chain, islice, pairwise

import numpy as np
import pyarrow as pa
import pytest

from tests.reader.writers import (
    get_ids,
    join_batches,
    make_memory_dataset,
    make_numbered_dataset,
    make_rank_loaders,
    rewrite_index,
    write_tables,
)
from zephon_prep import UsageError
from zephon_prep.reader import Dataset, Loader
from zephon_prep.reader.order.hashing import make_hashes


def make_random_run(seed):
    rng = random.Random(seed)
    batch = rng.choice([1, 4, 6, 12, 24, 36])
    sizes = [rng.choice([0, 1, 5, 30, 90]) for _ in range(rng.randint(0, 14))] + [batch]
    rng.shuffle(sizes)
    settings = {"seed": seed, "shuffle": rng.random() < 0.8, "drop_last": rng.random() < 0.5}
    world_sizes = [size for size in range(1, 13) if batch % size == 0]
    return rng, make_memory_dataset(sizes), batch, world_sizes, settings | {"lanes": rng.choice([1, 3, 5, 16])}


@pytest.mark.parametrize("seed", range(20))
def test_every_world_size_gives_the_same_batches_and_each_row_once(seed, small_windows):
    _, dataset, batch, world_sizes, settings = make_random_run(seed)
    expected = join_batches(make_rank_loaders(dataset, batch, 1, **settings))
    for world_size in world_sizes[1:]:
        assert join_batches(make_rank_loaders(dataset, batch, world_size, **settings)) == expected
    row_ids = list(chain(*get_ids(expected)))
    assert len(row_ids) == len(set(row_ids)) == len(dataset) - settings["drop_last"] * (len(dataset) % batch)
    assert len(expected) == len(Loader(dataset, batch, **settings))
    assert settings["shuffle"] or row_ids == list(range(len(row_ids)))


@pytest.mark.parametrize("seed", range(20))
def test_any_chain_of_resumes_equals_the_uninterrupted_run(seed, small_windows):
    rng, dataset, batch, world_sizes, settings = make_random_run(seed)
    uninterrupted = Loader(dataset, batch, **settings)
    expected = [*uninterrupted, *uninterrupted, *uninterrupted]
    actual, state = [], Loader(dataset, batch, **settings).state_dict()
    while state["epoch"] < 3:
        loaders = make_rank_loaders(dataset, batch, rng.choice(world_sizes), **settings)
        for loader in loaders:
            loader.load_state_dict(state)
            loader.set_epoch(state["epoch"])
        actual += join_batches(loaders, rng.randint(1, len(uninterrupted) + 1))
        [text] = {json.dumps(loader.state_dict()) for loader in loaders}
        assert len(text) < 400
        state = json.loads(text)
    assert actual == expected


@pytest.mark.parametrize("batch_format", ["rows", "arrow"])
def test_arrow_chunks_keep_the_order_guarantees(out, small_windows, batch_format):
    dataset = make_numbered_dataset(out, [700, 1, 256, 1300, 513, 90])

    def read_ids(world_size, step):
        loaders = make_rank_loaders(dataset, 48, world_size, drop_last=False, batch_format=batch_format)
        for loader in loaders:
            loader.load_state_dict(loader.state_dict() | {"step": step})
        return get_ids(
            join_batches(
                [map(pa.RecordBatch.to_pylist, loader) if batch_format == "arrow" else loader for loader in loaders]
            )
        )

    expected = read_ids(1, 0)
    assert sorted(chain(*expected)) == list(range(len(dataset)))
    assert read_ids(3, 0) == expected
    assert read_ids(24, 41) == expected[41:]


def test_the_order_is_pinned(out):
    """If this fails, saved checkpoints would resume wrongly: restore the order, or raise STATE_FORMAT."""
    assert make_hashes(0, 2).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]  # SplitMix64's first outputs
    large = Dataset.from_path(
        "large", write_tables(out, [pa.table({"id": range(offset, offset + 30_000)}) for offset in range(9)])
    )
    runs = [
        Loader(large, 500, seed=3, lanes=2),
        Loader(make_memory_dataset([50, 7, 120] * 9), 24, seed=1, drop_last=False),
        Loader(
            [make_memory_dataset([99] * 9, "a"), make_memory_dataset([40], "b")],
            10,
            mixture={"a": 3, "b": 1},
            on_exhausted="repeat",
        ),
    ]
    digests = [hashlib.sha256(json.dumps(get_ids(islice(run, 200))).encode()).hexdigest()[:12] for run in runs]
    assert digests == ["84d15cd77c2b", "7dbc9fa5c3cb", "472aa66054eb"]


@pytest.mark.parametrize("seed", range(3))
def test_the_shuffle_mixes_chunks_and_separates_adjacent_rows(out, seed):
    rng = random.Random(seed)
    loader = Loader(make_numbered_dataset(out, [rng.randint(900, 1100) for _ in range(16)]), 64, seed=seed)
    batches = list(loader)
    assert np.mean([len({row["label"] for row in batch}) for batch in batches]) >= 15
    order = list(chain(*get_ids(batches)))
    assert np.mean([abs(first - second) == 1 for first, second in pairwise(order)]) < 0.005
    step_by_id = {number: offset // 64 for offset, number in enumerate(order)}
    assert np.mean([step_by_id.get(number + 1) == step for number, step in step_by_id.items()]) < 0.02
    next_epoch = list(chain(*get_ids(loader)))
    assert np.mean(np.equal(order, next_epoch)) < 0.01
    assert next_epoch != list(chain(*get_ids(Loader(loader.datasets, 64, seed=seed + 1))))


def test_one_small_chunk_is_shuffled_across_ranks(out):
    [first, _] = make_rank_loaders(make_numbered_dataset(out, [200]), 16, 2)
    row_ids = list(chain(*get_ids(first)))
    assert 30 < sum(number < 100 for number in row_ids) < 66


def test_dropped_rows_differ_between_epochs():
    loader = Loader(make_memory_dataset([100]), 32)
    assert len({frozenset(chain(*get_ids(loader))) for _ in range(4)}) == 4


def test_a_dataset_smaller_than_a_batch(out):
    dataset = make_numbered_dataset(out, [3])
    with pytest.raises(UsageError, match=r"3 rows, too few for one batch of 8.*drop_last=False"):
        Loader(dataset, 8)
    assert sorted(*get_ids(join_batches(make_rank_loaders(dataset, 8, 8, drop_last=False)))) == [0, 1, 2]
    batches = [
        batch for loader in make_rank_loaders(dataset, 8, 8, drop_last=False, batch_format="arrow") for batch in loader
    ]
    assert [batch.schema for batch in batches] == [dataset.schema] * 8


def test_a_resume_opens_only_what_it_still_needs(out, opened_shards):
    loader = Loader(make_numbered_dataset(out, [20] * 192), 32, rank=1, world_size=4)
    loader.load_state_dict(loader.state_dict() | {"step": len(loader) - 2})
    labels = {row["label"] for batch in loader for row in batch}
    assert sorted(opened_shards) == sorted(labels)


def test_ten_billion_rows_resume_without_a_replay(out, opened_shards):
    index = json.loads((write_tables(out, [pa.table({"id": range(50_000)})]) / "index.json").read_text())
    index["chunks"] *= 200_000
    index["zephon_prep"]["rows"] = 10**10
    rewrite_index(out, index)
    loader = Loader(Dataset.from_path("huge", out), 1024, rank=5, world_size=16)
    loader.load_state_dict(loader.state_dict() | {"epoch": 7, "step": 9_000_000})
    assert len(next(iter(loader))) == 64
    assert len(opened_shards) <= 12
