"""Compute the summary of `inspect` from an index and a sample."""

import math
import statistics
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from zephon_prep.catalog.samples import RemovalSample
from zephon_prep.errors import PrepError, raise_failures
from zephon_prep.formats.base import Sample
from zephon_prep.formats.listing import ShardListing
from zephon_prep.formats.litdata.config import TokenizerInfo
from zephon_prep.operations.inspect import sampling
from zephon_prep.operations.inspect.documents import DecodedDocument
from zephon_prep.operations.inspect.sampling import compute_histogram
from zephon_prep.operations.summary import Summary
from zephon_prep.reader import Dataset
from zephon_prep.sources.shards import Shard
from zephon_prep.storage import Entry, Storage, urls


class InspectedRow(msgspec.Struct):
    index: int
    chunk: str
    shards: list[str]
    uncertainty: str | None  # if set, why the row may have come from only some of `shards`
    value: Any
    documents: list[DecodedDocument] | None = None  # in a token dataset


class InspectSummary(Summary, kw_only=True):
    operation = "inspecting"  # the released value
    path: str
    format: str  # litdata, parquet, jsonl, "jsonl and parquet", or splits
    version: int | None = None
    block_size: int | None = None
    tokenizer: TokenizerInfo | None = None
    rows: int = 0
    shards: int = 0
    shard_bytes: int = 0
    inflated_bytes: int = 0
    compression: list[str] = []
    compression_ratio: float | None = None
    estimated: list[str] = []  # the fields that were scaled up from the sample
    schema: dict[str, str] = {}
    row_groups: dict[str, int] | None = None  # in the footers that were read
    shard_sizes: list[dict[str, int]] = []
    text_field: str | None = None
    text_lengths: list[dict[str, int]] = []
    sampled_rows: int = 0
    head: list[Any] = []
    splits: dict[str, InspectSummary] = {}
    # Of a built dataset: read + added = written + removed + merged + rejected + in other splits.
    rows_read: int | None = None
    rows_added: int = 0
    rows_written: int | None = None  # in a token dataset, documents
    rows_removed: dict[str, int] = {}  # by reason
    rows_merged: int = 0
    rows_rejected: int = 0
    rows_in_other_splits: int = 0
    removed_samples: dict[str, list[RemovalSample]] | None = None  # with `removed`
    row: InspectedRow | None = None  # with `row`, which fills in few of the other fields


def summarize_dataset(dataset: Dataset, url: str, head: int) -> InspectSummary:
    listing, layout = dataset.listing, dataset.listing.layout
    sizes = [shard.size for shard in listing.shards]
    if layout.whole_file_zstd:  # the index gives decompressed sizes
        stored = dataset.storage.stat_many([urls.join(dataset.url, shard.name) for shard in listing.shards])
        raise_failures([entry for entry in stored if isinstance(entry, PrepError)])
        sizes = [entry.size or 0 for entry in stored if isinstance(entry, Entry)]
    head_rows, rows = sampling.sample_dataset(dataset, head)
    summary = _create_summary(url, dataset.format, sizes, head_rows, rows)
    summary.version, summary.block_size, summary.rows = dataset.version, dataset.block_size, len(dataset)
    summary.tokenizer = dataset.tokenizer
    summary.compression = [layout.ipc_compression or layout.compression or "uncompressed"]
    summary.inflated_bytes = sum(shard.decoded_size for shard in listing.shards)
    if not listing.stamp and rows and (layout.ipc_compression or layout.compression) and not layout.whole_file_zstd:
        summary.inflated_bytes = sampling.estimate_value_bytes(rows) * len(dataset) // len(rows)
        summary.estimated = ["inflated_bytes"]
    if dataset.block_size and rows:
        summary.schema = {"tokens": f"{rows[0].dtype}[{dataset.block_size}]"}
    else:
        summary.schema = _describe_types(dataset.schema or ())
    return summary


def summarize_shards(
    url: str, shards: list[Shard], index: ShardListing | None, storage: Storage, head: int
) -> InspectSummary:
    entries = [shard.entry for shard in shards]
    outcomes = sampling.sample_shards(entries, storage, head, {shard.entry.url: shard for shard in shards})
    samples = [sample for sample in outcomes if isinstance(sample, Sample)]
    failures = [str(error) for error in outcomes if isinstance(error, PrepError)]
    if not samples:
        raise_failures(failures)
    rows = [row for sample in samples for row in sample.rows]
    formats = " and ".join(sorted({sample.format for sample in samples}))
    sizes = [entry.size or (samples[0].stored_bytes if len(entries) == 1 else 0) for entry in entries]
    summary = _create_summary(url, formats, sizes, rows[:head], rows)
    summary.warnings = [*failures, *(problem for sample in samples for problem in sample.problems[:1])]
    summary.schema = _describe_types(field for sample in samples for field in sample.fields)
    summary.compression = sorted({codec for sample in samples for codec in sample.codecs})
    is_exact = len(samples) == len(entries) and all(sample.is_exact for sample in samples)
    scale = 1 if is_exact else summary.shard_bytes / max(1, sum(sample.stored_bytes for sample in samples))
    summary.rows = round(scale * sum(sample.row_count for sample in samples))
    summary.inflated_bytes = round(scale * sum(sample.decoded_bytes for sample in samples))
    summary.estimated = [] if is_exact else ["rows", "inflated_bytes"]
    if index:
        top_level = [entry for entry in entries if urls.is_http(url) or urls.get_parent(entry.url) == url]
        present = {(entry.url, entry.size) for entry in top_level}
        if present != {(urls.join(url, shard.name), shard.size) for shard in index.shards}:
            summary.warnings.append("index.json does not match these shards. Run `zephon-prep index`.")
        elif len(present) < len(entries):
            summary.warnings.append("index.json covers only the top-level shards; readers ignore subdirectories.")
        elif not is_exact:
            summary.rows, summary.estimated = sum(shard.row_count for shard in index.shards), ["inflated_bytes"]
    if groups := [count for sample in samples for count in sample.group_rows or ()]:
        summary.row_groups = {
            "shards": sum(sample.group_rows is not None for sample in samples),
            "count": len(groups),
            "min_rows": min(groups),
            "median_rows": statistics.median_low(groups),
            "max_rows": max(groups),
        }
    return summary


def _create_summary(url: str, kind: str, sizes: list[int], head_rows: list[Any], rows: list[Any]) -> InspectSummary:
    text_field, lengths = sampling.measure_text_lengths(rows)
    return InspectSummary(
        path=urls.redact_url(url),
        format=kind,
        shards=len(sizes),
        shard_bytes=sum(sizes),
        shard_sizes=compute_histogram(sizes),
        text_field=text_field,
        text_lengths=compute_histogram(lengths),
        sampled_rows=len(rows),
        head=convert_to_json(head_rows),
    )


def _describe_types(fields: Iterable[pa.Field]) -> dict[str, str]:
    """Return the type of each field; if shards differ, all of its types."""
    types: dict[str, dict[str, None]] = {}
    for field in fields:
        types.setdefault(field.name, {})[str(field.type)] = None
    return {name: " | ".join(kind for kind in kinds if kind != "null") or "null" for name, kinds in types.items()}


def convert_to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "mM":  # `tolist` would give bare integers
        return convert_to_json(list(value)) if isinstance(value, np.ndarray) and value.ndim else str(value)
    if hasattr(value, "tolist"):
        return convert_to_json(value.tolist())
    if isinstance(value, dict):
        return {str(key): convert_to_json(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_json(item) for item in value]
    if isinstance(value, bytes):
        return f"<{len(value):,} bytes: {value[:16].hex()}{'...' * (len(value) > 16)}>"
    is_json_scalar = (
        value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    )
    return value if is_json_scalar else str(value)
