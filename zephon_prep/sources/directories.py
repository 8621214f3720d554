"""List the shards below a directory: all of them, or those that a glob or a template matches."""

import os

from zephon_prep.errors import UsageError
from zephon_prep.sources import file_filters, gaps, patterns
from zephon_prep.sources.directory_rules import select_shards
from zephon_prep.sources.shards import DirectoryContents, ListingRules, Shard, SourceListing
from zephon_prep.sources.tables import reject_tables
from zephon_prep.storage import Entry, Storage, urls

OUTPUT_DIRECTORY = "the output directory"


def add_matches(
    listing: SourceListing,
    finder: gaps.GapFinder,
    storage: Storage,
    base: str,
    pattern: str | None,
    output: str | None,
    rules: ListingRules,
) -> None:
    if output and _is_same_directory(base, output) and pattern is None:
        raise UsageError(
            f"{urls.redact_url(base)} is both a source and the output. Choose another directory for --out."
        )
    if output and rules.detect_layouts and _resolve_links(base).startswith(_resolve_links(output) + "/"):
        raise UsageError(
            f"the source {urls.redact_url(base)} is inside the output. Choose another directory for --out."
        )
    template = pattern if pattern and patterns.is_template(pattern) else None
    match = patterns.compile_template(template) if template else patterns.compile_glob(pattern) if pattern else None
    prefix_length = len(base.rstrip("/")) + 1
    max_depth = template.count("/") if template else None
    directories, hidden_directories = [], []

    def should_descend(directory: str) -> bool:
        name = directory[prefix_length:]
        is_output = output is not None and _is_same_directory(directory, output)
        if is_output or file_filters.is_hidden(name.rpartition("/")[2]):
            hidden_directories.append(name)
            if match is None or match(name) is not None:
                listing.skipped[directory + "/"] = OUTPUT_DIRECTORY if is_output else file_filters.HIDDEN
            return False
        directories.append(name)
        if pattern and not template and "**" not in pattern and name.count("/") == pattern.count("/"):
            return match is not None and match(name) is not None
        return max_depth is None or name.count("/") < max_depth

    entries = list(storage.list_files(base, should_descend))
    entries.sort(key=lambda entry: patterns.get_natural_sort_key(entry.url[prefix_length:]))
    files = {entry.url[prefix_length:]: entry for entry in entries}
    if output and (in_output := [name for name, entry in files.items() if entry.url.startswith(output + "/")]):
        listing.skipped[urls.redact_url(output) + "/"] = OUTPUT_DIRECTORY
        for name in in_output:
            del files[name]
    fields = {name: result for name in files if (result := match(name) if match else {}) is not None}
    matched = {name: files[name] for name in fields}
    if rules.detect_layouts:
        hidden = {name for name in matched if any(map(file_filters.is_hidden, name.split("/")[:-1]))}
        listing.skipped |= {matched.pop(name).location: file_filters.HIDDEN for name in sorted(hidden)}
        reject_tables(base, files, directories + hidden_directories, matched, storage)
        shards = select_shards(DirectoryContents(base, matched, pattern, storage, rules), listing)
        candidates = [entry for name, entry in files.items() if not file_filters.get_non_data_reason(name)]
    else:
        shards, candidates = _select_indexable_shards(files, matched, listing)
    members = [] if template else list(filter(None, (gaps.parse_member(entry.url) for entry in candidates)))
    for shard in shards:
        if template and (shard_fields := fields.get(shard.name)):
            shard.split = str(shard_fields["split"]) if "split" in shard_fields else shard.split
            members += gaps.parse_template_members(shard.entry.url, base, template, shard_fields)
    finder.add_directory(members, {shard.entry.url for shard in shards if template or shard.format != "files"})
    if template:
        names = [*directories, *(entry.url[prefix_length:].rpartition("/")[0] for entry in entries)]
        listing.gaps.empty_splits += _find_empty_splits(urls.redact_url(base), template, names, shards)
    listing.shards += shards


def _select_indexable_shards(
    files: dict[str, Entry], matched: dict[str, Entry], listing: SourceListing
) -> tuple[list[Shard], list[Entry]]:
    """Return the JSONL and Parquet shards in `matched`, and the entries of those in all `files`."""
    sidecars = file_filters.find_sidecars(entry.url for entry in files.values())
    reasons = {
        name: reason
        for name, entry in files.items()
        if (reason := file_filters.get_skip_reason(name) or ("metadata" if entry.url in sidecars else None))
    }
    listing.skipped |= {entry.location: reasons[name] for name, entry in matched.items() if name in reasons}
    shards = [Shard(entry, name) for name, entry in matched.items() if name not in reasons]
    return shards, [entry for name, entry in files.items() if name not in reasons]


def _find_empty_splits(base: str, template: str, directories: list[str], shards: list[Shard]) -> list[str]:
    components = template.split("/")[:-1]
    depth = next((index + 1 for index, component in enumerate(components) if "{split}" in component), None)
    if depth is None:
        return []
    match = patterns.compile_template("/".join(components[:depth]))
    non_empty = {"/".join(shard.name.split("/")[:depth]) for shard in shards}
    present = {
        "/".join(directory.split("/")[:depth])
        for directory in directories
        if file_filters.get_non_data_reason(directory + "/a.jsonl") is None
    }
    return [f"{base}/{directory}" for directory in sorted(present - non_empty) if match(directory) is not None]


def _is_same_directory(first: str, second: str) -> bool:
    return first == second or _resolve_links(first) == _resolve_links(second)


def _resolve_links(url: str) -> str:
    return url if urls.get_scheme(url) else os.path.realpath(url)
