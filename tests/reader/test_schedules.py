"""Mixture schedules, and resumes with changed settings, over seeded random runs."""

import json
import random
from collections import Counter
from itertools import chain, islice

import pyarrow as pa
import pytest

from tests.reader.writers import join_batches, make_memory_dataset, make_rank_loaders, rewrite_index, write_tables
from tests.support.datasets import make_documents, write_shard
from zephon_prep import UsageError
from zephon_prep.reader import Dataset, Loader
from zephon_prep.reader.order import weighted_schedule

pytestmark = pytest.mark.usefixtures("small_windows")


@pytest.fixture(autouse=True)
def short_patterns(monkeypatch):
    """These tests create thousands of patterns."""
    monkeypatch.setattr(weighted_schedule, "PATTERN_SLOTS", 400)


def make_datasets(rng):
    """The last shards differ in size, so that no dataset has the fingerprint of another."""
    sizes = [[rng.randint(10, 40) for _ in range(rng.randint(2, 8))] + [index + 1] for index in range(4)]
    return [make_memory_dataset(shards, name) for shards, name in zip(sizes, "abcd", strict=True)]


def make_weights(rng, datasets):
    weights = {dataset.name: rng.choice([0, 1, 2, 3.3]) for dataset in datasets}
    return weights | {rng.choice(datasets).name: 2}


def make_schedule(rng, datasets):
    return {step: make_weights(rng, datasets) for step in [0, *rng.sample(range(1, 60), rng.randint(1, 4))]}


def get_keys(batches):
    return [(row["from"], row["id"]) for row in chain(*batches)]


def save_state(loaders):
    [text] = {json.dumps(loader.state_dict()) for loader in loaders}
    return json.loads(text)


def resume(state, settings, world_size=1, **options):
    loaders = make_rank_loaders(world_size=world_size, **settings)
    for loader in loaders:
        loader.load_state_dict(state, **options)
    return loaders


def read_steps(loaders, step_count):
    """Return the next `step_count` global batches, across epochs."""
    batches = []
    while len(batches) < step_count:
        batches += join_batches(loaders, step_count - len(batches))
    return batches


@pytest.mark.parametrize("seed", range(10))
def test_a_schedule_sets_the_weights_of_each_global_step_and_resumes_on_any_world_size(seed):
    rng = random.Random(seed)
    datasets, batch, policy = make_datasets(rng)[:3], rng.choice([4, 12]), ["stop", "repeat"][seed % 2]
    schedule = make_schedule(rng, datasets)
    settings = {"datasets": datasets, "batch": batch, "mixture": schedule, "on_exhausted": policy, "seed": seed}
    [loader], expected, epoch_starts = make_rank_loaders(world_size=1, **settings), [], []
    while len(expected) < 80:
        epoch_starts.append(len(expected))
        assert loader.global_step == len(expected)
        step_count, batches = len(loader), list(loader)
        assert len(batches) == step_count
        assert policy == "repeat" or max(Counter(get_keys(batches)).values()) == 1
        expected += batches
    for step, rows in enumerate(expected):
        weights = schedule[max(first_step for first_step in schedule if first_step <= step)]
        for name, weight in weights.items():
            row_count = sum(row["from"] == name for row in rows)
            assert abs(row_count - batch * weight / sum(weights.values())) <= (2 if weight else 0)

    actual, state = [], make_rank_loaders(world_size=1, **settings)[0].state_dict()
    while len(actual) < 80:
        loaders = resume(state, settings, rng.choice([1, 2, 4]))
        actual += read_steps(loaders, min(80 - len(actual), rng.randint(1, 30)))
        state = save_state(loaders)
    assert actual == expected[:80]
    for epoch in reversed(range(len(epoch_starts))):
        loader.set_epoch(epoch)
        assert (loader.global_step, next(iter(loader))) == (epoch_starts[epoch], expected[epoch_starts[epoch]])


def test_with_repeat_an_epoch_lasts_until_a_dataset_of_a_later_phase_is_read():
    datasets = [make_memory_dataset([20], "web"), make_memory_dataset([12], "math")]
    schedule = {0: {"web": 1, "math": 0}, 30: {"web": 0, "math": 1}}
    keys = get_keys(Loader(datasets, 4, mixture=schedule, on_exhausted="repeat"))
    assert Counter(keys) == {("web", index): 6 for index in range(20)} | {("math", index): 1 for index in range(12)}


def test_a_distant_epoch_is_found_without_visiting_earlier_ones():
    datasets = [make_memory_dataset([40], "a"), make_memory_dataset([40], "b")]
    loader = Loader(datasets, 4, mixture={0: {"a": 1, "b": 1}, 10**12: {"a": 1, "b": 0}})
    loader.set_epoch(10**12 // 20 + 3)
    assert (loader.global_step, len(loader)) == (10**12 + 30, 10)


@pytest.mark.parametrize(
    ("mixture", "message"),
    [
        ({5: {"a": 1, "b": 1}}, "weights for step 0 too"),
        ({"0": {"a": 1, "b": 1}}, "a step of the mixture is '0'"),
        ({0: {"a": 1, "b": 1}, 5: {"a": 1}}, 'at step 5 gives no weight for "b"'),
        ({0: {"a": 1, "b": 1}, 5: 0.5}, "at step 5 must give the weights by name"),
        ({0: {"a": 1, "b": 1}, 5: {"a": 0, "b": 0}}, "every weight in the mixture at step 5 is 0"),
        ({0: {"a": 1, "b": 0}, 500: {"a": 0, "b": 1}}, '"b" has 3 rows, too few'),
    ],
)
def test_an_invalid_schedule_is_rejected(mixture, message):
    with pytest.raises(UsageError, match=message):
        Loader([make_memory_dataset([40], "a"), make_memory_dataset([3], "b")], 4, mixture=mixture)


def make_random_settings(rng, datasets, policies):
    selected = rng.sample(datasets, rng.randint(1, len(datasets)))
    settings = {"datasets": selected, "batch": rng.choice([4, 8, 12]), "lanes": rng.choice([1, 3, 16])}
    if make_mixture := rng.choice([None, make_weights, make_schedule]):
        return settings | {"mixture": make_mixture(rng, selected), "on_exhausted": rng.choice(policies)}
    return settings | {"drop_last": rng.random() < 0.5}


@pytest.mark.parametrize("seed", range(24))
def test_repeated_changes_repeat_no_row_and_resume_exactly_on_any_world_size(seed):
    rng = random.Random(seed)
    datasets, shared = make_datasets(rng), {"seed": seed, "shuffle": seed % 5 > 0}
    policies = ["stop", "repeat"] if seed % 4 == 0 else ["stop"]
    state, keys_by_epoch, step_count = Loader(datasets, 4, **shared).state_dict(), {}, 0
    for _ in range(6):
        settings = make_random_settings(rng, datasets, policies) | shared
        [unbroken] = resume(state, settings, allow_changes=True)
        assert unbroken.global_step == step_count
        epoch, remaining_steps = unbroken.epoch, len(unbroken) - unbroken.step
        expected, next_epoch = list(unbroken), list(islice(unbroken, 3))
        keys = keys_by_epoch.setdefault(epoch, [])
        assert len(expected) == remaining_steps > 0
        if "repeat" not in policies:
            assert max(Counter(keys + get_keys(expected)).values()) == 1

        loaders = resume(state, settings, rng.choice([2, 4]), allow_changes=True)
        actual = join_batches(loaders, min(remaining_steps, rng.randint(0, 7)))
        state = save_state(loaders)
        resumed = resume(state, settings, rng.choice([1, 2]))
        for loader in resumed:
            loader.set_epoch(epoch)
        assert actual + join_batches(resumed) == expected
        assert join_batches(resumed, 3) == next_epoch
        keys += get_keys(actual)
        step_count += len(actual)

    [last] = resume(state, {"datasets": datasets, "batch": 4, "drop_last": False} | shared, allow_changes=True)
    keys = keys_by_epoch.get(last.epoch, []) + get_keys(last)
    if "repeat" not in policies:  # no row is lost either
        assert sorted(keys) == [(dataset.name, index) for dataset in datasets for index in range(len(dataset))]


@pytest.mark.parametrize("seed", range(8))
def test_with_repeat_a_change_finishes_each_pass_before_the_next(seed):
    rng = random.Random(seed)
    datasets = [make_memory_dataset([50] * 6, "large"), make_memory_dataset([9, 14], "small")]
    state, keys = None, []
    for step_count in (rng.randint(1, 9), rng.randint(1, 9), None):
        mixture = {"large": 2, "small": rng.randint(1, 4)}
        loader = Loader(datasets, rng.choice([4, 12]), mixture=mixture, on_exhausted="repeat", lanes=1, seed=seed)
        loader.load_state_dict(state or loader.state_dict(), allow_changes=True)
        keys += get_keys(islice(loader, step_count))
        state = loader.state_dict()
    for dataset in datasets:
        counts = [keys.count((dataset.name, index)) for index in range(len(dataset))]
        assert 1 <= min(counts) >= max(counts) - 1


def test_new_weights_apply_from_the_next_step_and_padding_follows_the_unread_rows():
    datasets = [make_memory_dataset([50, 51], "a"), make_memory_dataset([70], "b")]
    first = Loader(datasets[0], 8)
    keys = get_keys(islice(first, 3))
    second = Loader(datasets, 4, mixture={"a": 1, "b": 3})
    second.load_state_dict(first.state_dict(), allow_changes=True)
    added_keys = get_keys(islice(second, 5))
    assert (second.step, Counter(name for name, _ in added_keys)) == (8, {"a": 5, "b": 15})
    third = Loader(datasets, 10, drop_last=False, pad_last=True)
    third.load_state_dict(second.state_dict(), allow_changes=True)
    keys += added_keys + get_keys(batch[: third.real_row_count] for batch in third)
    assert len(keys) == len(set(keys)) == 171


def test_allow_changes_without_a_change_keeps_the_order():
    dataset = make_memory_dataset([30, 30])
    loader = Loader(dataset, 4)
    next(iter(loader))
    [resumed] = resume(loader.state_dict(), {"datasets": dataset, "batch": 4}, allow_changes=True)
    assert resumed.state_dict() == loader.state_dict()
    assert list(resumed) == list(loader)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"shuffle": False}, "shuffle was True"),
        ({"datasets": make_memory_dataset([20, 21])}, "was 40 rows .* only in a state from the end of an epoch"),
        ({"datasets": make_memory_dataset([20, 20], "renamed"), "batch": 8}, '"renamed" was "memory"'),
    ],
)
def test_a_change_that_could_repeat_rows_is_accepted_only_between_epochs(change, message):
    settings = {"datasets": make_memory_dataset([20, 20]), "batch": 4}
    [loader] = make_rank_loaders(world_size=1, **settings)
    states = [loader.state_dict() for _ in loader] + [loader.state_dict()]
    with pytest.raises(UsageError, match=f"(?s)step 9 of an unfinished epoch.*{message}"):
        resume(states[-3], settings | change, allow_changes=True)
    [reference] = make_rank_loaders(world_size=1, **settings | change)
    for state in states[-2:]:
        [resumed] = resume(state, settings | change, allow_changes=True)
        reference.set_epoch(1)
        assert (resumed.epoch, resumed.global_step, list(resumed)) == (1, 10, list(reference))


def test_a_removed_dataset_cannot_return_with_other_content_in_the_same_epoch(data):
    def open_shard(start):
        return Dataset.from_path("raw", write_shard(data / str(start) / "0.jsonl", make_documents(40, start)))

    kept, state = make_memory_dataset([40]), None
    for datasets in ([kept, open_shard(100)], [kept]):
        loader = Loader(datasets, 4)
        loader.load_state_dict(state or loader.state_dict(), allow_changes=True)
        next(iter(loader))
        state = loader.state_dict()
    with pytest.raises(UsageError, match='unfinished epoch(?s:.*)dataset "raw"'):
        Loader([kept, open_shard(200)], 4).load_state_dict(state, allow_changes=True)


def test_another_schedule_needs_allow_changes_and_a_changed_state_survives_a_rename():
    datasets = [make_memory_dataset([60], "a"), make_memory_dataset([70], "b")]
    loader, weights = Loader(datasets, 4, mixture={"a": 1, "b": 1}), {0: {"a": 1, "b": 1}, 9: {"a": 1, "b": 3}}
    next(iter(loader))
    changed = Loader(datasets, 4, mixture=weights)
    with pytest.raises(UsageError, match="(?s)shares by step were.*allow_changes=True"):
        changed.load_state_dict(loader.state_dict())
    changed.load_state_dict(loader.state_dict(), allow_changes=True)
    renamed_weights = {step: {"c": phase["a"], "b": phase["b"]} for step, phase in weights.items()}
    renamed = Loader([make_memory_dataset([60], "c"), datasets[1]], 4, mixture=renamed_weights)
    renamed.load_state_dict(changed.state_dict())
    assert [index for _, index in get_keys(renamed)] == [index for _, index in get_keys(changed)]


def test_a_change_in_a_huge_dataset_replays_nothing(out, opened_shards):
    index = json.loads((write_tables(out, [pa.table({"id": range(5000)})]) / "index.json").read_text())
    index["chunks"] *= 20_000
    index["zephon_prep"]["rows"] = 10**8
    rewrite_index(out, index)
    dataset = Dataset.from_path("huge", out)
    state = Loader(dataset, 1024).state_dict() | {"step": 50_000}
    loader = Loader(dataset, 2048, rank=5, world_size=16)
    loader.load_state_dict(state, allow_changes=True)
    assert len(loader) == 50_000 + (10**8 - 50_000 * 1024) // 2048
    assert len(next(iter(loader))) == 128
    assert len(opened_shards) <= 12
    assert len(json.dumps(loader.state_dict())) < 1000
