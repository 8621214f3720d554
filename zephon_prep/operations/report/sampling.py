"""Read a sample of bounded size, spread over a dataset, and measure its fields."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from zephon_prep.formats.decoding import Rows
from zephon_prep.operations.inspect.blocks import RowRange, locate_row, read_ranges
from zephon_prep.operations.inspect.documents import has_tokens, measure_documents
from zephon_prep.reader import Dataset
from zephon_prep.reader.formatting import decode_rows, to_arrow
from zephon_prep.reader.gather import RowSelection, materialize_rows
from zephon_prep.reader.io.registry import get_format
from zephon_prep.schema.kinds import is_list
from zephon_prep.sources.shards import sample_evenly

MAX_RANGES = 32
RANGE_ROWS = 256
RANGE_BYTES = 256 << 10  # unless the format's smallest block is larger
TOTAL_BYTES = 48 << 20  # one range is read even if it is larger
MAX_RANGE_BYTES = 256 << 20
MAX_FIELDS = 40
SHOWN_ROWS = 6


@dataclass
class DatasetSample:
    row_count: int = 0
    range_count: int = 0
    shown_rows: dict[int, Any] = field(default_factory=dict)  # by index
    measurements: dict[tuple[str, str], list[Any]] = field(default_factory=lambda: defaultdict(list))  # by path, unit
    null_counts: dict[str, int] = field(default_factory=lambda: defaultdict(int))


def sample_dataset(dataset: Dataset) -> DatasetSample:
    """Return a sample of the first MAX_FIELDS fields. It is empty if no rows can be read within MAX_RANGE_BYTES."""
    ranges, names = _select_ranges(dataset), dataset.schema.names if dataset.schema else []
    columns = names[:MAX_FIELDS] if len(names) > MAX_FIELDS else None
    sample = DatasetSample(sum(rows.stop - rows.start for rows in ranges), len(ranges))
    shown_positions, position = set(sample_evenly(list(range(sample.row_count)), SHOWN_ROWS)), 0
    for rows, parts in zip(ranges, read_ranges(dataset, ranges, columns), strict=True):
        row_index = int(dataset.row_offsets[rows.chunk_index]) + rows.start
        for part in parts:
            for offset in sorted(shown - position for shown in shown_positions if 0 <= shown - position < len(part)):
                sample.shown_rows[row_index + offset] = decode_rows(part[offset : offset + 1])[0]
            (_measure_tokens if has_tokens(dataset) else _measure_fields)(sample, part, dataset)
            position, row_index = position + len(part), row_index + len(part)
    return sample


def _select_ranges(dataset: Dataset) -> list[RowRange]:
    """Return as many evenly spaced ranges as fit in TOTAL_BYTES."""
    sizes: dict[RowRange, int] = {}
    for index in range(MAX_RANGES):
        chunk_index, offset = locate_row(dataset, len(dataset) * (2 * index + 1) // (2 * MAX_RANGES))
        chunk = dataset.listing.shards[chunk_index]
        block_rows = get_format(dataset).get_block_edges(dataset, chunk)[1]
        row_count = block_rows * max(1, min(RANGE_ROWS, RANGE_BYTES // chunk.row_size) // block_rows)
        start = offset - offset % row_count
        rows = RowRange(chunk_index, start, min(start + row_count, chunk.row_count))
        is_read_whole = dataset.listing.layout.whole_file_zstd
        sizes[rows] = chunk.decoded_size if is_read_whole else (rows.stop - start) * chunk.row_size
    ranges = [rows for rows, size in sizes.items() if size <= MAX_RANGE_BYTES]
    for count in range(len(ranges), 1, -1):
        if _count_bytes(selected := sample_evenly(ranges, count), sizes, dataset) <= TOTAL_BYTES:
            return selected
    return ranges[len(ranges) // 2 :][:1]


def _count_bytes(ranges: list[RowRange], sizes: dict[RowRange, int], dataset: Dataset) -> int:
    if dataset.listing.layout.whole_file_zstd:  # each chunk is decompressed once
        ranges = list({rows.chunk_index: rows for rows in ranges}.values())
    return sum(sizes[rows] for rows in ranges)


def _measure_tokens(sample: DatasetSample, rows: Rows, dataset: Dataset) -> None:
    if not dataset.block_size:
        batch = _convert_to_batch(rows)
        if "loss_mask" in batch.schema.names:
            trained_counts = [pc.sum(mask.values).as_py() for mask in batch["loss_mask"]]
            sample.measurements["Trained tokens in a row", ""] += trained_counts
        rows = batch.select(["seq_lengths"])
    for lengths in (measure_documents(row, dataset) for row in decode_rows(rows)):
        sample.measurements["Document within a row", "tokens"] += lengths
        sample.measurements["Documents in a row", ""].append(len(lengths))


def _measure_fields(sample: DatasetSample, rows: Rows, dataset: Dataset) -> None:
    for path, array in islice(_iter_leaves(_convert_to_batch(rows).to_struct_array()), MAX_FIELDS):
        data_type = array.type
        sample.null_counts[path] += array.null_count
        if pa.types.is_integer(data_type) or pa.types.is_floating(data_type):
            sample.measurements[path, ""] += array.to_pylist()
        elif pa.types.is_string(data_type) or pa.types.is_large_string(data_type):
            sample.measurements[path, "characters"] += pc.utf8_length(array).to_pylist()
        elif pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type):
            sample.measurements[path, "bytes"] += pc.binary_length(array).to_pylist()
        elif is_list(data_type):
            sample.measurements[path, "items"] += array.value_lengths().to_pylist()


def _convert_to_batch(rows: Rows) -> pa.RecordBatch:
    return to_arrow(materialize_rows(rows) if isinstance(rows, RowSelection) else rows)


def _iter_leaves(structs: pa.StructArray, prefix: str = "") -> Iterator[tuple[str, pa.Array]]:
    for name, member in zip(structs.type.names, structs.flatten(), strict=True):
        if pa.types.is_struct(member.type):
            yield from _iter_leaves(member, f"{prefix}{name}.")
        else:
            yield prefix + name, member
