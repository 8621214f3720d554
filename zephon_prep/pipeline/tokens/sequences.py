"""Token sequences as flat NumPy arrays, and their Arrow forms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from zephon_prep.schema.values import from_numpy, view_values

INPUT_IDS, SEQ_LENGTHS, LOSS_MASK = "input_ids", "seq_lengths", "loss_mask"

type Integers = npt.NDArray[np.int64]


@dataclass(frozen=True)
class TokenSequences:
    lengths: Integers  # [sequence]
    columns: dict[str, npt.NDArray[Any]]  # [token]: INPUT_IDS, and for conversations LOSS_MASK

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def ids(self) -> npt.NDArray[Any]:
        return self.columns[INPUT_IDS]

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        columns = {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns}
        return cls(np.concatenate([part.lengths for part in parts]), columns)

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch) -> Self:
        lengths = np.diff(view_values(batch.column(0).offsets)).astype(np.int64, copy=False)
        return cls(lengths, {name: view_values(batch.column(name).flatten()) for name in batch.schema.names})

    def to_batch(self) -> pa.RecordBatch:
        """Return a row for each sequence, which is the form that passes between operators."""
        offsets = from_numpy(compute_offsets(self.lengths))
        arrays = [pa.LargeListArray.from_arrays(offsets, from_numpy(values)) for values in self.columns.values()]
        return pa.RecordBatch.from_arrays(arrays, list(self.columns))

    def to_packed_rows(self, sequence_counts: Integers) -> pa.RecordBatch:
        """Return the stored form, in which row i joins the next `sequence_counts[i]` sequences."""
        row_offsets = compute_offsets(sequence_counts)
        token_offsets = compute_offsets(self.lengths)[row_offsets]
        arrays = {name: _create_list_array(token_offsets, values) for name, values in self.columns.items()}
        lengths = _create_list_array(row_offsets, self.lengths.astype(np.int32))
        return pa.RecordBatch.from_pydict({INPUT_IDS: arrays[INPUT_IDS], SEQ_LENGTHS: lengths} | arrays)

    def split(self, sequence_count: int) -> tuple[TokenSequences, TokenSequences]:
        """Return views of the first `sequence_count` sequences, and of the others."""
        first, rest = np.split(self.lengths, [sequence_count])
        offset, items = first.sum(), self.columns.items()
        return (
            TokenSequences(first, {name: values[:offset] for name, values in items}),
            TokenSequences(rest, {name: values[offset:] for name, values in items}),
        )

    def take(self, indices: Integers) -> TokenSequences:
        offsets, lengths, columns = compute_offsets(self.lengths), self.lengths[indices], {}
        for name, values in self.columns.items():
            # Arrow copies a binary value at once, but a list item by item.
            buffers = [None, pa.py_buffer(offsets * values.itemsize), pa.py_buffer(values)]
            taken = pa.Array.from_buffers(pa.large_binary(), len(self), buffers).take(from_numpy(indices))
            columns[name] = np.frombuffer(taken.buffers()[2], values.dtype, int(lengths.sum()))
        return TokenSequences(lengths, columns)

    def divide(self, max_length: int) -> tuple[TokenSequences, Integers]:
        """Cut each longer sequence into pieces of `max_length` and a rest. Also return the first piece of each."""
        piece_counts = -(-self.lengths // max_length)
        offsets = compute_offsets(piece_counts)
        lengths = np.full(offsets[-1], max_length, np.int64)
        lengths[offsets[1:] - 1] = self.lengths - (piece_counts - 1) * max_length
        return TokenSequences(lengths, self.columns), offsets[:-1]


def compute_offsets(lengths: Integers) -> Integers:
    return np.cumulative_sum(lengths, dtype=np.int64, include_initial=True)


def _create_list_array(offsets: Integers, values: npt.NDArray[Any]) -> pa.ListArray:
    return pa.ListArray.from_arrays(from_numpy(offsets.astype(np.int32)), from_numpy(values))
