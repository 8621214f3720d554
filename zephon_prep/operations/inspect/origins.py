"""Derive from a version's receipts the shards that a row came from."""

from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from zephon_prep.catalog.accounting import EXACT_DUPLICATE, NEAR_DUPLICATE
from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.files import read_intact_file
from zephon_prep.catalog.records import Receipt, Version
from zephon_prep.operations.inspect.blocks import RowRange, locate_row, read_ranges
from zephon_prep.pipeline.stages.dedup.signatures import SIGNATURES
from zephon_prep.reader import Dataset
from zephon_prep.reader.document_ends import DocumentDelimiter
from zephon_prep.reader.formatting import decode_rows


class RowOrigin(NamedTuple):
    shards: list[str]
    uncertainty: str | None = None  # if set, why the row may have come from only some of `shards`


def find_origin(dataset: Dataset, version: Version, row_index: int) -> RowOrigin:
    starts = list(accumulate((receipt.rows for receipt in version.receipts), initial=0))
    receipt_index = bisect_right(starts, row_index) - 1
    receipt, first_row = version.receipts[receipt_index], starts[receipt_index]
    source = next((other for other in version.receipts if other.key == receipt.input_key), receipt)
    if not source.parts:
        parts = (part for other in version.receipts for part in other.parts)
        shards = list(dict.fromkeys(part.location for part in parts if part.output_rows))
        reason = "its chunk packs the tokens that several tasks had left over"
        if "shuffle" in version.job:
            reason = "--shuffle does not record where a row came from"
        return RowOrigin(shards, reason if len(shards) > 1 else None)
    parts_with_rows = [part for part in source.parts if part.output_rows]
    shards = [part.location for part in parts_with_rows]
    if len(shards) == 1:
        return RowOrigin(shards)
    ends = list(accumulate(part.output_rows for part in parts_with_rows))
    written = _find_documents(dataset, version, first_row, row_index)
    kept = _list_kept_ordinals(DatasetDirectory(dataset.url, dataset.storage), version, source, receipt, ends[-1])
    if written is None or len(kept) != (receipt.tokens.documents if receipt.tokens else receipt.rows):
        return RowOrigin(shards, "one task read these shards together, and packed or removed rows across them")
    part_indices = np.unique(np.searchsorted(ends, kept[written], "right"))
    return RowOrigin([shards[index] for index in part_indices])


def _find_documents(dataset: Dataset, version: Version, first_row: int, row_index: int) -> slice | None:
    """Return which of a task's documents are in a row, or None if packing reordered them. It wrote from `first_row`."""
    if not dataset.tokenizer or version.job.get("packing") == "none":
        return slice(row_index - first_row, row_index - first_row + 1)
    if version.config.get("item_loader") != "TokensLoader":
        return None
    (first_chunk, _), (last_chunk, index_in_chunk) = locate_row(dataset, first_row), locate_row(dataset, row_index)
    counts, delimiter = dataset.counts().tolist(), DocumentDelimiter.from_tokenizer(dataset.tokenizer)
    counts[last_chunk], documents, is_mid_document, end_count = index_in_chunk + 1, slice(0), False, 0
    for chunk_index in range(first_chunk, last_chunk + 1):
        [[rows]] = read_ranges(dataset, [RowRange(chunk_index, 0, counts[chunk_index])])
        blocks = decode_rows(rows)
        ends = delimiter.find_stream_ends(blocks.ravel(), is_mid_document)
        # The documents of the first and the last token of the last block.
        first, last = end_count + ends.searchsorted([blocks[:-1].size, blocks.size - 1], "right")
        documents, is_mid_document, end_count = (
            slice(first, last + 1),
            blocks.size not in ends[-1:],
            end_count + len(ends),
        )
    return documents


def _list_kept_ordinals(
    directory: DatasetDirectory, version: Version, source: Receipt, receipt: Receipt, row_count: int
) -> npt.NDArray[np.intp]:
    """Return the ordinals of the rows of `source` that --dedup kept. Without the drop lists, return all."""
    if receipt.removed.keys().isdisjoint((EXACT_DUPLICATE, NEAR_DUPLICATE)):
        return np.arange(row_count)
    segments = ((other, file) for other in version.receipts if other.parts for file in other.get_files(SIGNATURES))
    masks = []
    for match in version.receipts:
        start = 0
        for _, (owner, file) in zip(match.drop_digests, segments, strict=False):
            if owner is source:
                if (data := read_intact_file(directory, match.files[0])) is None:
                    return np.arange(row_count)
                masks.append(np.unpackbits(np.frombuffer(data, np.uint8))[start : start + file.rows])
            start += file.rows
    return np.flatnonzero(np.concatenate(masks) == 0)
