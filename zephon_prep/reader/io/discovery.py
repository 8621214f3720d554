"""Discover the dataset at a URL from its index, an earlier version or its raw shards, or report why there is none."""

import logging
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from zephon_prep.errors import NotFoundError, PrepError, ShardError, UsageError, format_count, format_list, quote_name
from zephon_prep.formats.checksums import list_checkable_algorithms
from zephon_prep.formats.listing import ShardListing, parse_listing
from zephon_prep.formats.litdata.index import INDEX_NAME
from zephon_prep.formats.registry import parse_shard_name
from zephon_prep.formats.zephon_index import ZEPHON_NAME
from zephon_prep.reader.io.registry import FILE_FORMATS, RAW_FORMATS
from zephon_prep.reader.io.snapshot import INDEX_NAMES, read_index
from zephon_prep.sources.file_filters import find_sidecars, get_skip_reason, is_hidden
from zephon_prep.sources.patterns import is_glob
from zephon_prep.storage import Entry, Storage, urls

log = logging.getLogger("zephon_prep")


def discover_dataset(
    url: str, storage: Storage, fmt: str | None, version: int | None, block_size: int | None, allow_unlisted: bool
) -> tuple[str, ShardListing, dict[str, Entry]]:
    """Return the dataset's directory, its shards, and by name the entries of the files that must not change."""
    location = urls.redact_url(url)
    if fmt not in (None, *FILE_FORMATS):
        raise UsageError(f"fmt is {fmt!r}, but must be one of {', '.join(FILE_FORMATS)}.")
    if version is not None and not hasattr(version, "__index__"):
        raise UsageError(f"version is {version!r}, but must be a whole number.")
    if block_size is not None and block_size < 1:
        raise UsageError(f"block_size is {block_size}, but must be at least 1.")
    name = urls.get_path(url).rpartition("/")[2]
    if name in INDEX_NAMES:
        url = _get_directory(url)
    elif version is None and parse_shard_name(name) and (entry := _stat_file(url, storage)):
        return _get_directory(url), _scan_shards([entry], storage, fmt, location), _key_by_name([entry])
    listing = read_index(url, storage, block_size)
    if version is not None and not (listing and listing.stamp and listing.stamp.version == version):
        listing = _read_earlier_version(url, storage, listing, version, block_size)
    if listing is None:
        entries = _list_raw_shards(url, storage, fmt, allow_unlisted)
        listing = _scan_shards(entries, storage, fmt, location)
        log.warning(
            "%s has no index, so %s had to be scanned. Run `zephon-prep index %s` once to avoid the scan.",
            *(location, format_count(len(listing.shards), "shard"), location),
        )
        return url, listing, _key_by_name(entries)
    if fmt not in (None, listing.format):
        raise UsageError(f"fmt is {quote_name(fmt or '')}, but the index of {location} lists {listing.format} shards.")
    if listing.format not in RAW_FORMATS and not _needs_pinning(url, listing):
        return url, listing, {}
    files = _list_indexed_directory(url, storage, listing)
    if listing.format in RAW_FORMATS and not allow_unlisted:
        _reject_unlisted_shards(location, files, listing, fmt)
    return url, listing, {shard.name: files[shard.name] for shard in listing.shards if shard.name in files}


def _needs_pinning(url: str, listing: ShardListing) -> bool:
    """Return whether the chunks' current entries are needed to detect that one is replaced later."""
    if urls.get_scheme(url) == "hf":  # a branch can move
        return True
    if listing.layout.whole_file_zstd and not urls.get_scheme(url):  # litdata replaces these with decompressed files
        return False
    return not all(list_checkable_algorithms(shard.hashes or {}) for shard in listing.shards)


def _list_indexed_directory(url: str, storage: Storage, listing: ShardListing) -> dict[str, Entry]:
    """Return entries by relative path. Where listing fails, return those of the indexed shards without a checksum."""
    if not urls.is_http(url):
        for is_recursive in (True, False) if listing.format in RAW_FORMATS else (False,):
            with suppress(ShardError):  # a subdirectory may be unreadable, or all listing forbidden
                return _list_files(url, storage, is_recursive)
    names = [shard.name for shard in listing.shards if not list_checkable_algorithms(shard.hashes or {})]
    entries = storage.stat_many([urls.join(url, name) for name in names])
    return {name: entry for name, entry in zip(names, entries, strict=True) if isinstance(entry, Entry)}


def _list_files(url: str, storage: Storage, is_recursive: bool) -> dict[str, Entry]:
    if not is_recursive:
        return _key_by_name(storage.list_files(url))
    entries = storage.list_files(url, descend=lambda directory: not is_hidden(directory.rpartition("/")[2]))
    return {entry.url.removeprefix(url.rstrip("/") + "/"): entry for entry in entries}


def _reject_unlisted_shards(location: str, paths: Collection[str], listing: ShardListing, fmt: str | None) -> None:
    listed = {shard.name for shard in listing.shards}
    is_json_metadata = any(ZEPHON_NAME.fullmatch(name) for name in listed)  # the rule of `zephon-prep index`
    unlisted = [
        path
        for path in _get_shard_names(paths)
        if path not in listed
        and (name := parse_shard_name(path))
        and fmt in (None, name.format.name)
        and not (is_json_metadata and path.lower().endswith(".json"))
    ]
    if unlisted:
        raise PrepError(
            f"the index of {location} omits {format_count(len(unlisted), 'shard')}:{format_list(unlisted, 5)}\n"
            "Run `zephon-prep index` to add shards at the top level, or `zephon-prep build` to include subdirectories "
            "and other formats. Pass `fmt` to read one format, or allow_unlisted=True to read only the indexed shards."
        )


def _key_by_name(entries: list[Entry]) -> dict[str, Entry]:
    return {urls.get_path(entry.url).rpartition("/")[2]: entry for entry in entries}


def _get_shard_names(names: Collection[str]) -> list[str]:
    """Return the names of the data files, in Zephon's order."""
    return sorted({name for name in names if get_skip_reason(name) is None} - find_sidecars(names))


def _read_earlier_version(
    url: str, storage: Storage, current: ShardListing | None, version: int, block_size: int | None
) -> ShardListing:
    from zephon_prep.catalog.directory import DatasetDirectory, encode_version_index

    directory = DatasetDirectory(url, storage)
    if current is None or current.stamp is None:
        raise UsageError(f"{directory} has no versions: only `zephon-prep build` makes them. Omit `version`.")
    history = {note.number: note for note in directory.read_version(current.stamp.version_id).history}
    if version not in history:
        raise UsageError(f"{directory} has no version {version}; its latest is {current.stamp.version}.")
    removed_error = PrepError(
        f"version {version} of {directory} was removed by `zephon-prep gc`. `zephon-prep versions` lists the others."
    )
    if not _stat_file(directory.get_version_path(history[version].id), storage):
        raise removed_error
    index = encode_version_index(directory.read_version(history[version].id), 0)
    listing = parse_listing(index, str(directory), block_size)
    # Fail before training starts: gc may have been stopped between a version's chunks and its record.
    replaced = {shard.name for shard in listing.shards} - {shard.name for shard in current.shards}
    entries = storage.stat_many([directory.get_path(name) for name in replaced])
    if any(isinstance(entry, NotFoundError) for entry in entries):
        raise removed_error
    return listing


def _list_raw_shards(url: str, storage: Storage, fmt: str | None, allow_unlisted: bool) -> list[Entry]:
    location = urls.redact_url(url)
    if urls.is_http(url):
        raise NotFoundError(f"{location} has no {INDEX_NAME}, and an HTTP directory cannot be listed. Check the URL.")
    paths = _list_files(url, storage, is_recursive=True)
    files = {name: entry for name, entry in paths.items() if "/" not in name}
    if any(name.startswith("chunk-") and name.endswith(".bin") for name in files):
        raise PrepError(
            f"{location} holds litData chunks but no {INDEX_NAME}. Finish the build, or run `zephon-prep index`."
        )
    names = _get_shard_names(files)
    indexes = [path for path in paths if path.endswith(f"/{INDEX_NAME}") and not is_hidden(path)]
    subdirectories = sorted({urls.get_parent(path) for path in [*_get_shard_names(paths), *indexes] if "/" in path})
    choices = format_list([urls.redact_url(urls.join(url, directory)) for directory in subdirectories])
    if names and subdirectories and not allow_unlisted:
        raise PrepError(
            f"{location} holds shards, and more in these directories, which a reader does not enter:{choices}\n"
            "Join them all with `zephon-prep build`, or pass allow_unlisted=True to read only the top level."
        )
    if names and fmt in (None, *RAW_FORMATS):
        return [files[name] for name in names]
    if subdirectories:
        raise PrepError(f"{location} holds the splits {', '.join(subdirectories[:10])}. Open one of them:{choices}")
    if not paths and is_glob(location):
        raise NotFoundError(
            f"there is no dataset at {location}. Name a directory or shard; only `build` takes patterns."
        )
    raise NotFoundError(
        f"there is no dataset at {location}: found no {INDEX_NAME}{'' if names else ', Parquet or JSONL'}."
    )


def _scan_shards(entries: list[Entry], storage: Storage, fmt: str | None, location: str) -> ShardListing:
    by_format: dict[str, list[Entry]] = {}
    for entry in entries:
        if parsed_name := parse_shard_name(urls.get_path(entry.url)):
            by_format.setdefault(parsed_name.format.name, []).append(entry)
    if fmt is None and len(by_format) > 1:
        raise UsageError(f'{location} holds both Parquet and JSONL. Choose with fmt="parquet" or fmt="jsonl".')
    format_name = fmt or next(iter(by_format))
    if format_name not in by_format:
        raise UsageError(f"fmt is {quote_name(format_name)}, but {location} holds only {', '.join(by_format)}.")
    with ThreadPoolExecutor(storage.connections) as pool:
        scan_shard = RAW_FORMATS[format_name].scan_shard
        shards = storage.map(lambda entry: scan_shard(entry, storage, pool), by_format[format_name], remote=True)
    return ShardListing(format_name, shards)


def _stat_file(url: str, storage: Storage) -> Entry | None:
    try:
        return storage.stat(url)
    except NotFoundError:
        return None


def _get_directory(url: str) -> str:
    address, query = urls.split_query(url)
    return urls.get_parent(address) + query
