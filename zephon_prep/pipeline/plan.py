"""Divide shards into units by their names and sizes alone, so that no engine or worker count affects a chunk."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from zephon_prep.catalog.records import compute_digest
from zephon_prep.formats.registry import parse_source_name
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.sources.shards import Shard

MIN_UNIT_BYTES = 1_000_000
ASSUMED_COMPRESSION_RATIO = 3
MAX_MEAN_GROUP_LENGTH = 4096  # shards


class Part(NamedTuple):
    """A whole shard, or with `end` the rows that start in a range of its bytes."""

    shard: Shard
    start: int = 0
    end: int | None = None

    @property
    def size(self) -> int:
        return (self.shard.entry.size or 0) if self.end is None else self.end - self.start


class Unit(msgspec.Struct, gc=False):
    key: str
    parts: list[Part]
    unreadable_reason: str = ""  # set if only an existing receipt can provide the unit

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def __str__(self) -> str:
        first = self.parts[0]
        if first.end is not None:
            return f"{first.shard.entry.location} (bytes {first.start:,} to {first.end:,})"
        others = f" to {self.parts[-1].shard.entry.location}" if len(self.parts) > 1 else ""
        return first.shard.entry.location + others


def plan_units(shards: Sequence[Shard], recipe: Recipe) -> list[Unit]:
    return [create_unit(parts, recipe) for parts in _divide_shards(shards, get_unit_bytes(recipe))]


def get_unit_bytes(recipe: Recipe) -> int:
    return max(recipe.chunk_size, MIN_UNIT_BYTES)


def create_unit(parts: list[Part], recipe: Recipe) -> Unit:
    identities = [
        (shard.entry.location, shard.entry.identity, shard.name, shard.namesake, start, end, *_get_settings(shard))
        for shard, start, end in parts
    ]
    return Unit(compute_digest(recipe.compute_digest(), identities), parts)


def _divide_shards(shards: Sequence[Shard], unit_bytes: int) -> Iterator[list[Part]]:
    group: list[Part] = []
    for shard in shards:
        size = shard.entry.size
        decoded_size = _estimate_decoded_size(shard, unit_bytes)
        is_small = decoded_size < unit_bytes // 2
        if is_small:
            group.append(Part(shard))
        # Each small shard decides alone whether its group ends with it, so a new one changes only its own group.
        if not is_small or _hash_name(shard.name) < max(decoded_size / unit_bytes, 1 / MAX_MEAN_GROUP_LENGTH):
            yield from _split_large_group(group, unit_bytes)
            group = []
        if is_small:
            continue
        if size is None or size <= unit_bytes or shard.entry.requires_full_download or not _is_divisible(shard):
            yield [Part(shard)]
        else:
            count = -(-size // unit_bytes)
            yield from ([Part(shard, size * index // count, size * (index + 1) // count)] for index in range(count))
    yield from _split_large_group(group, unit_bytes)


def _is_divisible(shard: Shard) -> bool:
    name = parse_source_name(shard.name)
    return not shard.format and (name is None or (name.format.is_divisible and not name.is_compressed))


def _get_settings(shard: Shard) -> tuple[object, ...]:
    """Return what the listing added to `shard`. Without any, a key is that of format 1."""
    return (shard.format, shard.parameters, shard.partitions) if shard.format or shard.partitions else ()


def _split_large_group(group: list[Part], unit_bytes: int) -> Iterator[list[Part]]:
    """Split a group that is by chance far larger than a unit, since it would finish long after all others."""
    if sum(_estimate_decoded_size(part.shard, unit_bytes) for part in group) > 3 * unit_bytes // 2:
        middle = range(len(group) // 4, max(1, 3 * len(group) // 4))
        boundary = 1 + min(middle, key=lambda index: _hash_name(group[index].shard.name))
        yield from _split_large_group(group[:boundary], unit_bytes)
        yield from _split_large_group(group[boundary:], unit_bytes)
    elif group:
        yield group


def _estimate_decoded_size(shard: Shard, unit_bytes: int) -> int:
    name, size = parse_source_name(shard.name), shard.entry.size
    return unit_bytes if size is None else size * (1 if name and name.is_plain else ASSUMED_COMPRESSION_RATIO)


def _hash_name(name: str) -> float:
    """Return a number in [0, 1)."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) / 2**64
