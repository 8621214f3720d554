"""`inspect`: describe a dataset, a directory of splits, raw shards or one file."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.records import Version
from zephon_prep.catalog.splits import list_splits
from zephon_prep.errors import NotFoundError, PrepError, raise_failures
from zephon_prep.formats.listing import ShardInfo, ShardListing
from zephon_prep.formats.litdata.arrow_format import read_chunk_metadata
from zephon_prep.formats.litdata.index import INDEX_NAME
from zephon_prep.formats.registry import parse_source_name
from zephon_prep.operations.index.recovery import ANY_CHUNK_NAME
from zephon_prep.operations.inspect.removals import add_removals, read_stored_version
from zephon_prep.operations.inspect.summary import InspectSummary, summarize_dataset, summarize_shards
from zephon_prep.options.maintenance import InspectOptions
from zephon_prep.options.parsing import parse_options
from zephon_prep.options.values import map_location
from zephon_prep.reader import Dataset
from zephon_prep.reader.io.registry import FILE_FORMATS, RAW_FORMATS
from zephon_prep.reader.io.snapshot import read_index
from zephon_prep.sources.directory_rules import BUILT_DATASET
from zephon_prep.sources.listing import list_shards
from zephon_prep.sources.shards import DEFAULT_RULES
from zephon_prep.storage import Storage, urls

_CHUNK_FORMATS = FILE_FORMATS.keys() - RAW_FORMATS.keys()  # only their index describes them

type _BuiltDatasets = dict[str, tuple[DatasetDirectory, Version]]  # by redacted URL


def inspect(path: str | os.PathLike[str] | None = None, **options: Any) -> InspectSummary:
    """Describe `path` from its index and a sample, without writing to it."""
    parsed = parse_options(InspectOptions, options, path=path)
    url, storage = map_location(parsed.path, urls.make_absolute), parsed.create_storage()
    if parsed.row is not None:
        from zephon_prep.operations.inspect.row import inspect_row  # imports the pipeline

        return inspect_row(url, storage, parsed.row, parsed.tokenizer)
    built: _BuiltDatasets = {}
    summary = _inspect_location(url, storage, parsed.head, built)
    for split in summary.splits.values():
        if split.path in built:
            add_removals(split, {"": built[split.path]}, with_samples=False)
    # Datasets that were built separately may have read the same shards, so they have no common total.
    if summary.path in built or (built and all(version.split for _, version in built.values())):
        add_removals(summary, built, parsed.removed)
    elif parsed.removed:
        raise PrepError(f"--removed needs one dataset that `zephon-prep build` wrote, and {summary.path} is not one.")
    for part in (summary, *summary.splits.values()):
        part.compression_ratio = round(part.inflated_bytes / part.shard_bytes, 2) if part.shard_bytes else None
    return summary


def _inspect_location(url: str, storage: Storage, head: int, built: _BuiltDatasets) -> InspectSummary:
    """Return the summary of `url`, and add to `built` the versions that it describes."""
    if url.startswith("@"):
        source_listing = list_shards([url], storage, rules=DEFAULT_RULES)
        raise_failures([*source_listing.failures, *source_listing.report_gaps(allow_missing=False)[0]])
        if not source_listing.shards:
            raise PrepError(f"{urls.redact_url(url[1:])} lists no shards.")
        return summarize_shards(url[1:], source_listing.shards, None, storage, head)
    name = urls.get_path(url).rpartition("/")[2]
    if ANY_CHUNK_NAME.fullmatch(name):
        return summarize_dataset(_open_chunk(url, name, storage), url, head)
    if name == INDEX_NAME:
        return _inspect_location(urls.get_parent(url), storage, head, built)
    listing = None if parse_source_name(name) else read_index(url, storage, None)
    if listing and listing.format in _CHUNK_FORMATS:
        dataset = Dataset(name, url, listing, storage)
        if version := read_stored_version(dataset):
            built[dataset.path] = DatasetDirectory(url, storage), version
        return summarize_dataset(dataset, url, head)
    if not (listing or parse_source_name(name)) and "" not in (splits := list_splits(DatasetDirectory(url, storage))):
        return _inspect_splits(url, splits, storage, head, built)
    sources = [urls.join(url, shard.name) for shard in listing.shards] if listing and urls.is_http(url) else [url]
    source_listing = list_shards(sources, storage, rules=DEFAULT_RULES)
    raise_failures(source_listing.failures)
    if any(shard.format not in _CHUNK_FORMATS for shard in source_listing.shards):
        return summarize_shards(url, source_listing.shards, listing, storage, head)
    paths = [path + INDEX_NAME * (reason == BUILT_DATASET) for path, reason in source_listing.skipped.items()]
    skipped_paths = [path.removeprefix(urls.redact_url(url)).split("/") for path in paths]
    if subdirectories := [segments[1] for segments in skipped_paths if segments[2:] == [INDEX_NAME]]:
        return _inspect_splits(url, subdirectories, storage, head, built)
    if any(ANY_CHUNK_NAME.fullmatch(segments[-1]) for segments in skipped_paths):
        raise PrepError(f"{urls.redact_url(url)} contains litData chunks but no index. Run `zephon-prep index` on it.")
    raise PrepError(f"found no dataset or shards in {urls.redact_url(url)}.")


def _open_chunk(url: str, name: str, storage: Storage) -> Dataset:
    directory = urls.get_parent(url)
    listing = read_index(directory, storage, None)
    if listing and (shards := [shard for shard in listing.shards if shard.name == name]):
        return Dataset(name, directory, msgspec.structs.replace(listing, shards=shards), storage)
    if (entry := storage.stat(url)) is None:
        raise NotFoundError(f"{urls.redact_url(url)} is a directory, not a chunk.")
    with ThreadPoolExecutor(1) as pool, storage.open(entry, pool) as file:
        chunk = read_chunk_metadata(file, entry.location)
        listing = ShardListing("litdata", [ShardInfo(name, chunk.row_count, file.size, file.size)])
    listing.layout.ipc_compression = "zstd" if chunk.is_compressed else None
    return Dataset(name, directory, listing, storage)


def _inspect_splits(
    url: str, names: Iterable[str], storage: Storage, head: int, built: _BuiltDatasets
) -> InspectSummary:
    summary = InspectSummary(path=urls.redact_url(url), format="splits")
    summary.splits = {name: _inspect_location(urls.join(url, name), storage, head, built) for name in names}
    for total in ("rows", "shards", "shard_bytes", "inflated_bytes"):
        setattr(summary, total, sum(getattr(split, total) for split in summary.splits.values()))
    summary.warnings = [warning for split in summary.splits.values() for warning in split.warnings]
    return summary
