"""Sample a dataset or raw shards: the first rows of a few evenly spaced shards."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import numpy as np

from zephon_prep.errors import ShardError
from zephon_prep.formats.base import Sample
from zephon_prep.formats.registry import open_shard, parse_source_name
from zephon_prep.reader import Dataset, DatasetInspector
from zephon_prep.sources.shards import Shard, sample_evenly
from zephon_prep.storage import Entry, Storage, urls

MAX_SAMPLED_SHARDS = 8
MAX_SAMPLED_FOOTERS = 64
ROWS_PER_SHARD = 256


def sample_shards(
    entries: Sequence[Entry], storage: Storage, head: int, shards: Mapping[str, Shard] | None = None
) -> list[Sample | ShardError]:
    """Return samples in shard order. Concatenated, their rows begin with the first `head` rows of `entries`.

    `shards` has, by URL, those whose format only the listing knows.
    """
    shards = shards or {}
    with ThreadPoolExecutor(storage.connections) as pool:
        samples: list[Sample | ShardError] = []
        while len(samples) < len(entries) and head > 0:
            samples.append(
                first := _read_sample(entries[len(samples)], shards, storage, pool, max(head, ROWS_PER_SHARD))
            )
            head -= len(first.rows) if isinstance(first, Sample) else head
        remaining = list(entries[len(samples) :])
        reads_only_footers = all(
            not entry.requires_full_download and (name := parse_source_name(entry.url)) and name.format.has_footer
            for entry in remaining
        )
        selected = sample_evenly(remaining, MAX_SAMPLED_FOOTERS if reads_only_footers else MAX_SAMPLED_SHARDS)
        with_rows = set(sample_evenly(selected, MAX_SAMPLED_SHARDS))

        def read_sample(entry: Entry) -> Sample | ShardError:
            return _read_sample(entry, shards, storage, pool, ROWS_PER_SHARD if entry in with_rows else 0)

        return samples + storage.map(read_sample, selected, remote=bool(urls.get_scheme(entries[0].url)))


def sample_dataset(dataset: Dataset, head: int) -> tuple[list[Any], list[Any]]:
    """Return the first `head` rows, and a sample. Checksums are not verified, which would read whole chunks."""
    counts = dataset.counts().tolist()
    selected = sample_evenly([shard for shard, count in enumerate(counts) if count], MAX_SAMPLED_SHARDS)
    with DatasetInspector(dataset, verify=False) as rows:
        parts = dataset.storage.map(
            lambda shard: rows.read_many(shard, range(min(ROWS_PER_SHARD, counts[shard]))),
            selected,
            bool(urls.get_scheme(dataset.url)),
        )
        return [rows[index] for index in range(min(head, len(dataset)))], [row for part in parts for row in part]


def estimate_value_bytes(value: Any) -> int:
    """Estimate the uncompressed size of `value`."""
    if isinstance(value, dict | list | tuple):
        return sum(map(estimate_value_bytes, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str | bytes):
        return len(value.encode(errors="replace") if isinstance(value, str) else value)
    return int(getattr(value, "nbytes", 8))


def measure_text_lengths(rows: Sequence[Any]) -> tuple[str | None, list[int]]:
    """Return the field with the most text, and its lengths in characters."""
    lengths = defaultdict(list)
    for row in rows:
        for name, value in row.items() if isinstance(row, dict) else [("", row)]:
            if isinstance(value, str):
                lengths[str(name)].append(len(value))
    return max(lengths.items(), key=lambda item: sum(item[1]), default=(None, []))


def compute_histogram(values: Sequence[int], bin_count: int = 8) -> list[dict[str, int]]:
    """Return up to `bin_count` bins. They grow geometrically if `values` span orders of magnitude."""
    if not values:
        return []
    low, high = min(values), max(values) + 1
    bin_count = max(1, min(bin_count, 20 * (high - low) // high))  # no bin narrower than 5%
    space = np.geomspace(max(1, low), high, bin_count + 1) if high > 20 * max(1, low) else None
    inner = (np.linspace(low, high, bin_count + 1) if space is None else space)[1:-1]
    edges = sorted({low, *map(int, inner), high})
    counts = np.histogram(values, edges)[0].tolist()
    return [{"from": edges[index], "to": edges[index + 1] - 1, "count": count} for index, count in enumerate(counts)]


def _read_sample(
    entry: Entry, shards: Mapping[str, Shard], storage: Storage, pool: Executor, row_count: int
) -> Sample | ShardError:
    try:
        with storage.open(entry, pool) as file:
            shard = shards.get(entry.url) or Shard(entry, "")
            return open_shard(file, entry.location, shard.format, shard.parameters).read_sample(row_count)
    except ShardError as error:
        return error
