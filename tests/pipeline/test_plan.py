import random

from zephon_prep.pipeline.plan import plan_units
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.sources.shards import Shard
from zephon_prep.storage import Entry

RECIPE = Recipe(64_000_000, 1)


def make_shard(name, size):
    return Shard(Entry(f"/data/{name}", size, "tag"), name)


def test_units_cover_every_byte_once_and_in_order():
    rng = random.Random(0)
    suffixes = ["jsonl", "parquet", "json.gz"]
    shards = [make_shard(f"{index}.{rng.choice(suffixes)}", int(10 ** rng.uniform(0, 9))) for index in range(2000)]
    covered = {}
    for unit in plan_units(shards, RECIPE):
        for part in unit.parts:
            assert covered.get(part.shard.name, 0) == part.start
            assert part.end is None or not part.shard.name.endswith(".gz")
            covered[part.shard.name] = part.start + part.size
    assert list(covered.items()) == [(shard.name, shard.entry.size) for shard in shards]


def test_a_new_small_file_changes_only_adjacent_units():
    shards = [make_shard(f"{index}.jsonl", 500_000) for index in range(20_000)]
    before = plan_units(shards, RECIPE)
    assert max(unit.size for unit in before) <= 96_000_000
    after = plan_units([*shards[:7000], make_shard("new.jsonl", 500_000), *shards[7000:]], RECIPE)
    assert len(before) > 100
    assert 1 <= len({unit.key for unit in after} - {unit.key for unit in before}) <= 4
