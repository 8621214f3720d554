"""Apply the directory rules to the files of one directory or glob, in order: layouts, configs, formats, splits."""

import re
from collections.abc import Collection

from zephon_prep.errors import quote_name
from zephon_prep.formats.litdata.index import INDEX_NAME
from zephon_prep.sources import file_filters
from zephon_prep.sources.content import needs_content
from zephon_prep.sources.dataset_card import CARD_NAME, choose_config, match_config, read_configs
from zephon_prep.sources.file_selection import get_name_format, select_listed_files
from zephon_prep.sources.layouts.loose_files import resolve_loose_files
from zephon_prep.sources.layouts.registry import resolve_layout
from zephon_prep.sources.shards import DirectoryContents, Shard, SourceListing
from zephon_prep.sources.sidecars import has_sidecar_name
from zephon_prep.sources.split_names import find_hub_splits, infer_splits
from zephon_prep.storage import urls

BUILT_DATASET = "a built dataset"
_CHUNK_PATH = re.compile(r"(.*/)?chunk-[^/]*\.bin", re.S)


def select_shards(contents: DirectoryContents, listing: SourceListing) -> list[Shard]:
    """Return the shards of `contents`, and record in `listing` what was skipped."""
    contents = _exclude_nested_datasets(contents, listing)
    has_reader = contents.rules.has_reader
    card = None if contents.rules.selects_all else contents.files.get(CARD_NAME)
    shards = None if has_reader else resolve_layout(contents)
    configs = read_configs(card, contents.storage) if card else []
    splits: dict[str, str | None] = {}
    prefix = ""
    # A layout's own index says more than a README, unless that offers a choice.
    if card and configs and (shards is None or len(configs) > 1 or contents.rules.config):
        config = choose_config(configs, contents.rules.config, card.location)
        splits, prefix = match_config(config, contents.files, card.location), config.prefix
        listing.has_config = True
        contents = _keep_files(contents, splits, f"not in the config {quote_name(config.name)}", listing)
        shards = shards and [shard for shard in shards if shard.name in splits]
    if shards is None and not has_reader:
        shards = resolve_loose_files(contents)
    if shards is None and card and not configs and (hub_splits := find_hub_splits(contents.files)):
        contents = _keep_files(contents, hub_splits, "not in the Hub's layout data/SPLIT-N-of-M", listing)
    if shards is None:
        shards = select_listed_files(contents.files, contents.rules, contents.storage, listing)
        listing.directories.append(shards)
    else:
        _report_resolved_layout(contents, shards, listing)
    if "{split" not in (contents.pattern or ""):
        if not any(splits.values()):
            splits = {**infer_splits((shard for shard in shards if not shard.split), prefix)}
        for shard in shards:
            shard.split = splits.get(shard.name) or shard.split
    return shards


def _report_resolved_layout(contents: DirectoryContents, shards: list[Shard], listing: SourceListing) -> None:
    listing.formats.update(filter(None, (shard.format or get_name_format(shard.name) for shard in shards)))
    used = {shard.entry.url for shard in shards}
    for name, entry in contents.files.items():
        if entry.url not in used and not _CHUNK_PATH.fullmatch(name):
            reason = "metadata" if has_sidecar_name(name) else "not a shard of this directory's layout"
            listing.skipped[entry.location] = file_filters.get_non_data_reason(name) or reason


def _keep_files(
    contents: DirectoryContents, names: Collection[str], reason: str, listing: SourceListing
) -> DirectoryContents:
    for name, entry in contents.files.items():
        if name not in names:
            listing.skipped[entry.location] = file_filters.get_non_data_reason(name) or reason
    return contents._replace(files={name: entry for name, entry in contents.files.items() if name in names})


def _exclude_nested_datasets(contents: DirectoryContents, listing: SourceListing) -> DirectoryContents:
    """Leave out the built datasets in subdirectories, unless the source holds no other shards."""
    chunk_directories = {match[1] or "" for name in contents.files if (match := _CHUNK_PATH.fullmatch(name))}
    nested = tuple(sorted(prefix for prefix in chunk_directories if prefix and prefix + INDEX_NAME in contents.files))
    if not nested:
        return contents
    files = {name: entry for name, entry in contents.files.items() if not name.startswith(nested)}
    rules = contents.rules
    reads_chunks = not rules.has_reader and (not rules.formats or "litdata" in rules.formats)
    if reads_chunks and (set(rules.formats) == {"litdata"} or not any(map(_may_hold_rows, files))):
        return contents
    listing.skipped |= {f"{urls.redact_url(contents.url)}/{prefix}": BUILT_DATASET for prefix in nested}
    return contents._replace(files=files)


def _may_hold_rows(name: str) -> bool:
    if file_filters.get_non_data_reason(name) or (has_sidecar_name(name) and get_name_format(name) == "json"):
        return False
    return bool(get_name_format(name)) or needs_content(name)
