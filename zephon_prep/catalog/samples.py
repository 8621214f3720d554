"""The samples of removed rows that a dataset keeps for review."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from zephon_prep.catalog.accounting import TRANSFORM
from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.files import read_intact_file, store_file
from zephon_prep.catalog.records import Receipt, StoredFile, Version

SAMPLES = "samples"  # the kind of their files
SAMPLES_PER_REASON = 3
MAX_TEXT_LENGTH = 2000
MAX_ITEM_COUNT = 50


class SampledRow(msgspec.Struct):
    shard: str
    values: dict[str, Any]  # as `shorten_value` returns them


class RemovalSample(msgspec.Struct, omit_defaults=True):
    reason: str
    row: SampledRow
    match: SampledRow | None = None  # the earlier row that a duplicate matched


def shorten_value(value: Any) -> Any:
    """Return a JSON value of bounded size that shows `value`."""
    match value:
        case str():
            return value if len(value) <= MAX_TEXT_LENGTH else f"{value[:MAX_TEXT_LENGTH]}… ({len(value):,} characters)"
        case bytes():
            return f"({len(value):,} bytes)"
        case dict():
            return {str(key): shorten_value(item) for key, item in list(value.items())[:MAX_ITEM_COUNT]}
        case list() | tuple():
            return [*map(shorten_value, value[:MAX_ITEM_COUNT]), *["…"] * (len(value) > MAX_ITEM_COUNT)]
        case None | int():
            return value
        case float() if math.isfinite(value):
            return value
    return shorten_value(str(value))


def store_samples(directory: DatasetDirectory, samples: Sequence[RemovalSample]) -> StoredFile:
    return store_file(directory, SAMPLES, msgspec.json.encode(samples), rows=len(samples))


def read_samples(versions: Mapping[str, tuple[DatasetDirectory, Version]]) -> dict[str, list[RemovalSample]]:
    """Return the first samples for each reason, from a directory and version for each split. It reads a few files."""
    samples: dict[str, list[RemovalSample]] = defaultdict(list)
    read_counts: dict[str, int] = defaultdict(int)
    seen: set[StoredFile] = set()
    for directory, version in versions.values():
        for receipt in version.receipts:
            if not (files := [file for file in receipt.get_files(SAMPLES) if file not in seen]):
                continue
            reasons = _list_reasons(receipt)
            if reasons and all(max(len(samples[name]), read_counts[name]) >= SAMPLES_PER_REASON for name in reasons):
                continue
            seen.update(files)
            for reason in reasons:
                read_counts[reason] += 1
            for data in filter(None, (read_intact_file(directory, file) for file in files)):
                for sample in msgspec.json.decode(data, type=list[RemovalSample]):
                    samples[sample.reason].append(sample)
    return {reason: items[:SAMPLES_PER_REASON] for reason, items in samples.items() if items}


def _list_reasons(receipt: Receipt) -> set[str]:
    reasons = {*receipt.removed, *(reason for part in receipt.parts for reason in part.removed)}
    return reasons | {TRANSFORM for part in receipt.parts if part.filtered}
