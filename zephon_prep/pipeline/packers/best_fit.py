"""--packing best-fit: fill blocks with whole sequences. Only a sequence that is longer than a block is divided.

Sequences are packed a window at a time. The emptiest rows of a window are not written: their sequences join the next
window, and those of a task's last window become its remainder.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from zephon_prep.pipeline.packers.base import Packer
from zephon_prep.pipeline.packers.bin_packing import assign_bins
from zephon_prep.pipeline.tokens.sequences import TokenSequences
from zephon_prep.pipeline.tokens.settings import Tokens
from zephon_prep.splitmix import mix

# Changing one of these changes the output.
WINDOW_TOKENS = 1 << 22
MIN_WINDOW_BLOCKS = 4
MAX_REMAINDER_TOKENS = 1 << 18  # small, since one task packs the remainders of all
MIN_FILL = 0.99


class BestFitPacker(Packer):
    def __init__(self, tokens: Tokens, keeps_remainder: bool) -> None:
        super().__init__(tokens, keeps_remainder)
        assert tokens.block_size
        self._block_size = tokens.block_size
        self._window_tokens = max(WINDOW_TOKENS, MIN_WINDOW_BLOCKS * tokens.block_size)
        self._buffer: list[TokenSequences] = []
        self._buffered_tokens = self._row_count = 0

    def pack_sequences(self, sequences: TokenSequences) -> Iterator[pa.RecordBatch]:
        pieces, _ = sequences.divide(self._block_size)
        while (free_tokens := self._window_tokens - self._buffered_tokens) <= len(pieces.ids):
            first, pieces = pieces.split(int(pieces.lengths.cumsum().searchsorted(free_tokens)) + 1)
            self._buffer.append(first)
            yield self._pack_window(self._window_tokens // 4)
        self._buffer.append(pieces)
        self._buffered_tokens += len(pieces.ids)

    def flush(self) -> Iterator[pa.RecordBatch]:
        if self._buffered_tokens:
            yield self._pack_window(max(MAX_REMAINDER_TOKENS, self._block_size) if self.keeps_remainder else 0)

    def get_remainder(self) -> TokenSequences | None:
        return TokenSequences.concatenate(self._buffer) if self._buffered_tokens else None

    def _pack_window(self, max_deferred_tokens: int) -> pa.RecordBatch:
        """Return the rows for the buffer, and leave in it up to `max_deferred_tokens` from the emptiest rows."""
        window = TokenSequences.concatenate(self._buffer)
        bins = assign_bins(window.lengths, self._block_size)  # [sequence]
        fills = np.bincount(bins, window.lengths)  # [bin]
        by_fill = np.argsort(fills, kind="stable")
        is_deferred = (fills[by_fill] < MIN_FILL * self._block_size) & (fills[by_fill].cumsum() <= max_deferred_tokens)
        written = np.sort(by_fill[~is_deferred])
        # Bins are numbered by the length of their longest sequence, so rows take a pseudorandom order instead.
        written = written[np.argsort(mix(np.arange(len(written), dtype=np.uint64) + np.uint64(self._row_count + 1)))]
        row_indices = np.full(len(fills), len(written))  # [bin]; deferred bins come last
        row_indices[written] = np.arange(len(written))
        sequence_counts = np.bincount(bins)[written]
        packed_indices, deferred_indices = np.split(
            np.argsort(row_indices[bins], kind="stable"), [sequence_counts.sum()]
        )
        self._buffer = [window.take(deferred_indices)]
        self._buffered_tokens = len(self._buffer[0].ids)
        self._row_count += len(written)
        return window.take(packed_indices).to_packed_rows(sequence_counts)
