"""Decide which files are shards, by their formats, and give a reason for each that is not."""

import re
from collections.abc import Collection, Mapping

from zephon_prep.errors import PrepError, format_list
from zephon_prep.formats.registry import SOURCE_FORMATS, parse_source_name
from zephon_prep.sources import file_filters
from zephon_prep.sources.content import SINGLE_OBJECT, detect_formats, needs_content
from zephon_prep.sources.duplicates import strip_codec_suffix
from zephon_prep.sources.shards import ListingRules, Shard, SourceListing
from zephon_prep.sources.sidecars import find_sidecar_files, has_sidecar_name, reject_single_objects
from zephon_prep.storage import Entry, Storage, urls

NEW_FORMAT = "a format that the dataset was not built from"
OTHER_FORMAT = "not selected by --format"
UNKNOWN_FORMAT = "not a known format"
_UNSUPPORTED_ROWS = re.compile(r"\.(avro|orc|tfrecords?|lance|mds|vortex)$", re.I)


def get_name_format(name: str) -> str | None:
    """Return the format that a suffix names. That of .json is "json", although such a file may hold JSONL."""
    if (parsed := parse_source_name(name)) is None:
        return None
    return "json" if strip_codec_suffix(name).lower().endswith(".json") else parsed.format.name


def select_listed_files(
    files: Mapping[str, Entry], rules: ListingRules, storage: Storage, listing: SourceListing
) -> list[Shard]:
    """Return the shards among the `files` of a directory, and add the other files to `listing.skipped`."""
    reasons = {name: reason for name in files if (reason := file_filters.get_non_data_reason(name))}
    visible = [name for name in files if name not in reasons]
    formats = {name: format_name for name in visible if (format_name := get_name_format(name))}
    detected: dict[str, str] = {}
    if rules.has_reader:
        formats = {name: formats.get(name, "reader") for name in visible}
    else:
        unknown = [name for name in visible if name not in formats and files[name].size and needs_content(name)]
        for name, content in zip(unknown, detect_formats([files[name] for name in unknown], storage), strict=True):
            if content == SINGLE_OBJECT and has_sidecar_name(name):
                formats[name] = "json"
            elif content:
                formats[name] = detected[name] = "jsonl" if content == SINGLE_OBJECT else content
        detected |= _find_declared_tables([name for name in visible if name not in formats], formats.values(), rules)
        formats |= detected
    reasons |= _find_sidecars(files, formats, rules, storage)
    shards, unsupported = [], []
    for name, entry in files.items():
        if reason := reasons.get(name) or _get_format_reason(name, formats.get(name), rules):
            listing.skipped[entry.location] = reason
            if reason == UNKNOWN_FORMAT and _UNSUPPORTED_ROWS.search(strip_codec_suffix(name)):
                unsupported.append(entry.location)
        elif rules.has_reader:
            shards.append(Shard(entry, name, format="reader"))
        else:
            listing.formats.add(formats[name])
            # A shard without a suffix is planned in byte ranges unless it has a format.
            is_whole = name in detected and not SOURCE_FORMATS[formats[name]].is_divisible
            shards.append(Shard(entry, name, format=formats[name] if is_whole else None))
    if unsupported and not rules.formats:
        raise PrepError(
            "these files hold rows in a format that is not supported. Read them with --reader, or leave them out "
            f"with --format or a glob:{format_list(unsupported)}"
        )
    if not rules.is_explicit:
        listing.skipped |= dict.fromkeys(unsupported, NEW_FORMAT)
    return shards


def select_named_files(
    shards: list[Shard], filtered: list[Shard], rules: ListingRules, storage: Storage, listing: SourceListing
) -> None:
    """Set the formats of `shards`, which were named one by one, and add those to leave out to `listing.skipped`.

    Only `filtered` can be left out: a shell may have expanded a pattern to them.
    """
    if not rules.has_reader and "files" in rules.formats and rules.is_explicit:
        for shard in shards:
            shard.format, shard.parameters = "files", {"path": shard.name}
        listing.formats.update(["files"] if shards else [])
        return
    files = {urls.split_query(shard.entry.url)[0]: shard.entry for shard in filtered}
    formats = {url: get_name_format(url) or "" for url in files}
    reasons = {}
    if len({*map(urls.get_parent, files)}) < len(files):  # the recorded formats do not apply to named files
        reasons = _find_sidecars(files, formats, rules if rules.is_explicit else rules._replace(formats=()), storage)
    for url, entry in files.items():
        is_other = rules.is_explicit and formats[url] and _get_format_reason(url, formats[url], rules)
        if reason := reasons.get(url) or is_other:
            listing.skipped[entry.location] = reason
    paths = {id(shard): urls.get_path(shard.entry.url) for shard in shards}
    declared = _find_declared_tables(paths.values(), list(map(get_name_format, paths.values())), rules)
    for shard in shards:
        if rules.has_reader:
            shard.format = "reader"
        elif format_name := declared.get(paths[id(shard)]):
            shard.format = format_name
            listing.formats.add(format_name)
        elif shard.entry.location not in listing.skipped and (name := get_name_format(urls.get_path(shard.entry.url))):
            listing.formats.add(name)


def _find_declared_tables(
    names: Collection[str], present_formats: Collection[str | None], rules: ListingRules
) -> dict[str, str]:
    """Return the format of the .txt and suffixless `names`, if --format is CSV or TSV and no suffix says so."""
    if not rules.is_explicit or list(rules.formats) not in (["csv"], ["tsv"]):
        return {}
    [format_name] = rules.formats
    if format_name in present_formats:
        return {}
    unknown = (name for name in names if not get_name_format(name))
    return {name: format_name for name in unknown if needs_content(name) or name.lower().endswith(".txt")}


def _find_sidecars(
    files: Mapping[str, Entry], formats: Mapping[str, str], rules: ListingRules, storage: Storage
) -> dict[str, str]:
    selected = [name for name, format_name in formats.items() if not _get_format_reason(name, format_name, rules)]
    reasons = find_sidecar_files(files, formats, selected, storage)
    if not rules.has_reader:
        reject_single_objects({name: files[name] for name in selected if name not in reasons}, storage)
    return reasons


def _get_format_reason(name: str, format_name: str | None, rules: ListingRules) -> str | None:
    if format_name is None:
        return UNKNOWN_FORMAT
    if rules.has_reader or not rules.formats or format_name in rules.formats:
        return None
    if not rules.is_explicit:
        return NEW_FORMAT
    return None if "jsonl" in rules.formats and get_name_format(name) == "json" else OTHER_FORMAT
