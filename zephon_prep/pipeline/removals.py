"""Count the rows that a task removes, and keep a few of them for review."""

from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.records import PartRecord, Receipt
from zephon_prep.catalog.samples import SAMPLES_PER_REASON, RemovalSample, SampledRow, shorten_value, store_samples
from zephon_prep.schema.values import from_numpy, to_python_values


class RemovalRecorder:
    """Counts in `records`, by shard. Without them, as after a shuffle, it counts in the receipt."""

    def __init__(self, records: Mapping[str, PartRecord] | None = None) -> None:
        self._records = records
        self._counts: dict[str, int] = {}
        self._samples: list[RemovalSample] = []
        self._sample_counts: Counter[str] = Counter()

    def remove_rows(
        self, rows: pa.RecordBatch, is_kept: npt.NDArray[np.bool_], reason: str, shard: str, is_sampled: bool = True
    ) -> pa.RecordBatch:
        """Return the rows for which `is_kept` is true, and record the others."""
        if not len(indices := np.flatnonzero(~is_kept)):
            return rows
        self.count_rows(reason, len(indices), shard)
        if is_sampled:
            self.sample_rows(reason, rows, indices, shard)
        return rows.take(from_numpy(np.flatnonzero(is_kept)))

    def count_rows(self, reason: str, row_count: int, shard: str) -> None:
        counts = self._counts if self._records is None else self._records[shard].removed
        if row_count:
            counts[reason] = counts.get(reason, 0) + row_count

    def needs_samples(self, reason: str) -> bool:
        return self._sample_counts[reason] < SAMPLES_PER_REASON

    def sample_rows(self, reason: str, rows: pa.RecordBatch, indices: npt.NDArray[np.intp], shard: str) -> None:
        """Keep the first of the removed rows at `indices`, unless `reason` has enough samples."""
        for index in indices[: SAMPLES_PER_REASON - self._sample_counts[reason]].tolist():
            self._samples.append(RemovalSample(reason, create_sampled_row(rows, index, shard)))
            self._sample_counts[reason] += 1

    def update_receipt(self, receipt: Receipt, directory: DatasetDirectory, fields: Collection[str] | None) -> None:
        """Store the samples with only `fields`, or all fields if that is None."""
        receipt.removed |= self._counts
        if fields is not None:
            for sample in self._samples:
                sample.row.values = {name: value for name, value in sample.row.values.items() if name in fields}
        if self._samples:
            receipt.files.append(store_samples(directory, self._samples))


def create_sampled_row(rows: pa.RecordBatch, index: int, shard: str) -> SampledRow:
    row = rows.slice(index, 1)
    values = zip(row.schema.names, row.columns, strict=True)
    return SampledRow(shard, {name: shorten_value(to_python_values(column, True)[0]) for name, column in values})
