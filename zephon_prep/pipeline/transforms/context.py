"""The `context` argument of a transform."""

import inspect
import operator
from annotationlib import Format
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from zephon_prep.catalog.accounting import BUILT_IN_REASONS
from zephon_prep.pipeline.removals import RemovalRecorder
from zephon_prep.pipeline.transforms.transform import Function, is_dataframe
from zephon_prep.sources.shards import Shard

MAX_REASON_LENGTH = 100
MAX_REASON_COUNT = 100  # in a task; each is stored for each shard


class TransformContext:
    """Describes one batch, and records what the transform did with its rows.

    `shard_name` is the shard's path relative to its source, and `shard_location` its absolute path or URL.
    """

    def __init__(self, shard: Shard, removals: RemovalRecorder, reasons: set[str], reserved: Collection[str]) -> None:
        """`reasons` collects those that the task has used. `reserved` are those of the recipe's other options."""
        self.shard_name, self.shard_location = shard.name, shard.entry.location
        self.removed_row_count = self.merged_row_count = 0
        self._removals, self._reasons, self._reserved = removals, reasons, reserved

    def filter_rows(self, batch: Any, mask: Any, reason: str) -> Any:
        """Return the rows of `batch` for which `mask` is true. The others are counted and sampled under `reason`."""
        mask = mask if isinstance(mask, pa.Array | pa.ChunkedArray) else pa.array(mask)
        if len(mask) != len(batch) or mask.type not in (pa.bool_(), pa.null()):
            raise ValueError(f"mask must be {len(batch):,} booleans, but has {len(mask):,} values of type {mask.type}")
        is_kept = np.array(mask.to_pylist(), dtype=bool)  # a null is false
        indices = np.flatnonzero(~is_kept)
        self.count_removed_rows(len(indices), reason)
        if len(indices) and self._removals.needs_samples(reason):
            rows = pa.Table.from_pandas(batch, preserve_index=False) if is_dataframe(batch) else batch
            if isinstance(rows, pa.Table):
                rows = pa.concat_batches(rows.to_batches())
            self._removals.sample_rows(reason, rows, indices, self.shard_location)
        if not len(indices):
            return batch
        return batch[is_kept] if is_dataframe(batch) else batch.filter(mask.cast(pa.bool_()))

    def count_removed_rows(self, row_count: int, reason: str) -> None:
        """Record that the transform leaves `row_count` rows out of its result, for `reason`."""
        self._check_reason(reason)
        row_count = _convert_count(row_count)
        self._removals.count_rows(reason, row_count, self.shard_location)
        self.removed_row_count += row_count

    def count_merged_rows(self, row_count: int) -> None:
        """Record that merging made the result `row_count` rows shorter."""
        self.merged_row_count += _convert_count(row_count)

    def _check_reason(self, reason: str) -> None:
        if not isinstance(reason, str) or not reason.strip() or len(reason) > MAX_REASON_LENGTH:
            raise ValueError(f"reason must be a string of 1 to {MAX_REASON_LENGTH} characters")
        if reason in BUILT_IN_REASONS or reason in self._reserved:
            raise ValueError(f"the reason {reason!r} belongs to an option of the build. Choose another.")
        self._reasons.add(reason)
        if len(self._reasons) > MAX_REASON_COUNT:
            raise ValueError(f"a transform may use at most {MAX_REASON_COUNT} reasons, and {reason!r} is one more")


def takes_context(function: Function) -> bool:
    """Return whether `function` has a parameter `context` after the batch. One with a default is the user's own."""
    try:
        parameters = list(inspect.signature(function, annotation_format=Format.STRING).parameters.values())
    except ValueError:  # native code may have no signature
        return False
    return any(parameter.name == "context" and parameter.default is parameter.empty for parameter in parameters[1:])


def _convert_count(row_count: int) -> int:
    if (count := operator.index(row_count)) < 0:
        raise ValueError(f"row_count must not be negative, but is {count}")
    return count
