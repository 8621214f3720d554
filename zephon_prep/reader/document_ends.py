"""Find where documents end in concatenated tokens.

A tokenizer may write its end token as the start token too. In a run of adjacent ones, ends and starts then alternate.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from zephon_prep.formats.litdata.config import TokenizerInfo
from zephon_prep.reader.order.hashing import IntArray


@dataclass(frozen=True)
class DocumentDelimiter:
    """Its methods return the offset after each token that ends a document."""

    eos_token_id: int
    is_also_start: bool = False

    @classmethod
    def from_tokenizer(cls, tokenizer: TokenizerInfo) -> Self:
        return cls(tokenizer.eos_token_id, tokenizer.start_token_id == tokenizer.eos_token_id)

    def find_stream_ends(self, token_ids: npt.NDArray[Any], is_mid_document: bool) -> IntArray:
        """`is_mid_document` is whether the document of the first token has earlier tokens."""
        indices = np.flatnonzero(token_ids == self.eos_token_id)
        if not self.is_also_start:
            return indices + 1
        run_starts, run_lengths = _find_runs(indices, indices == 0)
        return _select_alternate(indices, run_starts + (run_starts == 0) * (not is_mid_document), run_lengths) + 1

    def find_block_ends(self, blocks: npt.NDArray[Any]) -> IntArray:
        """`blocks` is one block, or [block, token] in any order. Offsets are into its flattened form.

        A run begins with an end, unless the block's edge cuts it. It is then counted from its last, which is a start.
        """
        indices, block_size = np.flatnonzero(blocks == self.eos_token_id), blocks.shape[-1]
        if not self.is_also_start:
            return indices + 1
        run_starts, run_lengths = _find_runs(indices, indices % block_size == 0)
        return _select_alternate(indices, run_starts + run_lengths * (run_starts % block_size == 0), run_lengths) + 1


def _find_runs(indices: IntArray, is_cut: npt.NDArray[np.bool_]) -> tuple[IntArray, IntArray]:
    """Return the first value and the length of each run of consecutive `indices`. `is_cut` also begins a run."""
    firsts = np.flatnonzero(is_cut | (np.diff(indices, prepend=-2) != 1))
    return indices[firsts], np.diff(firsts, append=len(indices))


def _select_alternate(indices: IntArray, parities: IntArray, run_lengths: IntArray) -> IntArray:
    """Return the `indices` that have the parity of their run's entry in `parities`."""
    selected: IntArray = indices[(indices - np.repeat(parities, run_lengths)) % 2 == 0]
    return selected
