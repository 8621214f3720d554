"""`batch_format="causal_lm"`: token rows as the keyword arguments of a causal language model.

transformers starts a new document wherever `position_ids` do not rise by one, but only if it gets no `attention_mask`
and `use_cache=False`. So padding is one more document, whose labels are all ignored. FlashAttention does not look at
the `position_ids` of several rows, and needs the cumulative lengths.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from zephon_prep.errors import PrepError, UsageError, quote_name
from zephon_prep.formats.litdata.token_blocks import get_token_type
from zephon_prep.reader.dataset import Dataset
from zephon_prep.reader.document_ends import DocumentDelimiter
from zephon_prep.reader.order.hashing import IntArray

CAUSAL_LM = "causal_lm"
IGNORE_INDEX = -100  # the label that torch's cross entropy skips


class _TokenRows(NamedTuple):
    """Concatenated rows, without padding."""

    token_ids: npt.NDArray[Any]
    loss_mask: npt.NDArray[np.uint8] | None
    row_edges: IntArray
    document_ends: IntArray  # the offset after each document. A row's end also ends its last document


@dataclass(frozen=True)
class ConcatLayout:
    """Blocks of one token stream."""

    block_size: int
    delimiter: DocumentDelimiter

    @property
    def eos_token_id(self) -> int:
        return self.delimiter.eos_token_id

    def read_rows(self, blocks: npt.NDArray[Any]) -> _TokenRows:
        row_edges = np.arange(0, blocks.size + 1, self.block_size)
        return _TokenRows(blocks.ravel(), None, row_edges, self.delimiter.find_block_ends(blocks))


@dataclass(frozen=True)
class PackedLayout:
    """Arrow rows with `input_ids`, `seq_lengths` and, for conversations, `loss_mask`."""

    block_size: int  # 0 if rows are only padded to the longest of their batch
    eos_token_id: int
    schema: pa.Schema  # only rows of one schema are gathered together

    def read_rows(self, rows: pa.RecordBatch) -> _TokenRows:
        token_ids, row_edges = _view_items(rows["input_ids"])
        loss_mask = _view_items(rows["loss_mask"])[0] if "loss_mask" in self.schema.names else None
        return _TokenRows(token_ids, loss_mask, row_edges, _view_items(rows["seq_lengths"])[0].cumsum())


class CausalLMFormatter:
    """Datasets with equal layouts are gathered together. `format_batch` merges the rows of all layouts."""

    def __init__(
        self, datasets: Sequence[Dataset], eos_token_id: int | None, cu_seq_lens: bool, pad_last: bool
    ) -> None:
        if not find_spec("torch"):
            raise PrepError('batch_format="causal_lm" makes torch tensors, but torch is not installed.')
        layouts = [_find_layout(dataset, eos_token_id) for dataset in datasets]
        self.layouts = list(dict.fromkeys(layouts))
        self.layout_of_dataset = np.array([self.layouts.index(layout) for layout in layouts])
        self.has_cu_seq_lens, self._has_label_count = cu_seq_lens, pad_last
        self._min_width = max(layout.block_size for layout in layouts)

    def format_batch(self, parts: Sequence[Any], layout_of_row: IntArray, real_row_count: int) -> dict[str, Any]:
        """`parts` has the rows of each layout. The rows after the first `real_row_count` get no loss."""
        import torch

        rows_by_layout = {index: self.layouts[index].read_rows(part) for index, part in enumerate(parts) if len(part)}
        width = max([self._min_width, *(int(np.diff(rows.row_edges).max()) for rows in rows_by_layout.values())])
        shape = len(layout_of_row), width
        input_ids, labels = np.empty(shape, np.int64), np.empty(shape, np.int64)
        boundaries = [np.arange(shape[0] + 1) * width]  # of rows and documents, in the flattened batch
        for index, rows in rows_by_layout.items():
            row_starts = np.flatnonzero(layout_of_row == index) * width
            _copy_rows(rows, row_starts, self.layouts[index].eos_token_id, input_ids, labels)
            shifts = row_starts - rows.row_edges[:-1]  # [row] -> from its offsets to the batch's
            row_of_document = rows.row_edges[1:].searchsorted(rows.document_ends)
            boundaries += [rows.row_edges[1:] + shifts, rows.document_ends + shifts[row_of_document]]
        edges = np.sort(np.concatenate(boundaries))
        edges = np.concatenate([edges[:1], edges[1:][edges[1:] > edges[:-1]]])
        starts, lengths = edges[:-1], edges[1:] - edges[:-1]
        labels.ravel()[starts] = IGNORE_INDEX  # a first token would be predicted from the previous document
        labels[real_row_count:] = IGNORE_INDEX
        position_ids = (starts % max(1, width)).repeat(lengths).reshape(shape)
        np.subtract(np.arange(width), position_ids, out=position_ids)
        arrays = {"input_ids": input_ids, "labels": labels, "position_ids": position_ids}
        batch: dict[str, Any] = {name: torch.from_numpy(array) for name, array in arrays.items()} | {"use_cache": False}
        if self._has_label_count:  # the divisor of the loss, which would be NaN on a rank that has only padding
            batch["num_items_in_batch"] = max(1, int(np.count_nonzero(labels != IGNORE_INDEX)))
        if self.has_cu_seq_lens:
            batch |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.from_numpy(edges.astype(np.int32)))
            batch |= dict.fromkeys(["max_length_q", "max_length_k"], int(lengths.max(initial=0)))
        return batch


def _find_layout(dataset: Dataset, eos_token_id: int | None) -> ConcatLayout | PackedLayout:
    name, tokenizer, packing = quote_name(dataset.name), dataset.tokenizer, dataset.listing.layout.packing
    if packing and tokenizer and not dataset.block_size:
        block_size = packing.block_size if packing.method == "best-fit" else None
        return PackedLayout(block_size or 0, tokenizer.eos_token_id, dataset.recorded_schema)
    if not dataset.block_size or (dtype := get_token_type(dataset.listing.layout)).kind not in "iu":
        raise UsageError(
            f'batch_format="causal_lm" needs token ids, but dataset {name} has none. Build with --tokenizer.'
        )
    if tokenizer:
        if eos_token_id not in (None, tokenizer.eos_token_id):
            raise UsageError(f"eos_token_id is {eos_token_id}, but dataset {name} records {tokenizer.eos_token_id}.")
        return ConcatLayout(dataset.block_size, DocumentDelimiter.from_tokenizer(tokenizer))
    if eos_token_id is None:
        raise UsageError(f"dataset {name} records no end token, so its documents cannot be found. Pass eos_token_id=N.")
    if eos_token_id > np.iinfo(dtype).max:
        raise UsageError(f"eos_token_id is {eos_token_id}, which the {dtype} tokens of dataset {name} cannot hold.")
    return ConcatLayout(dataset.block_size, DocumentDelimiter(eos_token_id))


def _view_items(column: pa.ListArray) -> tuple[npt.NDArray[Any], IntArray]:
    """Return the items of all lists, and the offset of each list in them. Unlike `flatten`, it calls no kernel."""
    offsets = np.from_dlpack(column.offsets).astype(np.int64)
    return np.from_dlpack(column.values)[offsets[0] : offsets[-1]], offsets - offsets[0]


def _copy_rows(
    rows: _TokenRows, row_starts: IntArray, pad_token_id: int, input_ids: IntArray, labels: IntArray
) -> None:
    """Write each row and its padding into `input_ids` and `labels`, at its flat offset in `row_starts`."""
    width, token_ids, all_ids, all_labels = input_ids.shape[1], rows.token_ids, input_ids.ravel(), labels.ravel()
    token_labels = token_ids
    if rows.loss_mask is not None:  # arithmetic has no branches, so it is faster than `np.where`
        token_labels = np.subtract(token_ids, IGNORE_INDEX, dtype=np.int64)
        token_labels *= rows.loss_mask != 0
        token_labels += IGNORE_INDEX
    if token_ids.size == input_ids.size:
        all_ids[:], all_labels[:] = token_ids, token_labels
        return
    for offset, (start, stop) in zip(row_starts.tolist(), pairwise(rows.row_edges.tolist()), strict=True):
        tokens, padding = slice(offset, offset + stop - start), slice(offset + stop - start, offset + width)
        all_ids[tokens], all_labels[tokens] = token_ids[start:stop], token_labels[start:stop]
        all_ids[padding], all_labels[padding] = pad_token_id, IGNORE_INDEX
