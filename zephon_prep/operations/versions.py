"""`versions`: list the published versions of a directory."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import msgspec

from zephon_prep.catalog.accounting import count_rows
from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.output import OutputState, get_directory, get_version_ids
from zephon_prep.catalog.records import RowTotals, Version, VersionNote
from zephon_prep.operations.runs import format_time
from zephon_prep.operations.summary import Summary
from zephon_prep.options.maintenance import DirectoryOptions
from zephon_prep.options.parsing import parse_options
from zephon_prep.options.values import list_values

MAX_VALUE_LENGTH = 100
MAX_LISTED_CHANGES = 3  # for one option


class VersionEntry(msgspec.Struct):
    version: int
    split: str
    created: str
    rows: int
    chunks: int
    sources: int
    sources_added: int
    sources_changed: int
    sources_removed: int
    restores: int | None
    current: bool
    held: bool
    # read + added = written + removed + merged + rejected + in other splits
    rows_read: int
    rows_added: int
    rows_written: int  # in a token dataset, documents
    rows_removed: dict[str, int]  # by reason
    rows_merged: int
    rows_rejected: int
    rows_in_other_splits: int
    # Compared with the previous version, if that is kept.
    options_changed: dict[str, dict[str, Any]] = {}  # each with "from" and "to", where None is the default
    recipe_changed: bool = False  # also by the content of a transform, a list or a tokenizer
    rebuilt: bool = False


class OutputVersionEntry(msgspec.Struct):
    version: int
    created: str
    splits: dict[str, int]  # the version of each
    restores: int | None
    current: bool


class VersionsSummary(Summary, kw_only=True):
    operation = "versions"
    versions: list[VersionEntry]
    output_versions: list[OutputVersionEntry]  # of a directory of splits, as `rollback` and `gc --keep` count them


class _VersionOutline(msgspec.Struct):
    """What `versions` needs of a version, without its receipts."""

    options: dict[str, Any]
    recipe: str
    generation: int
    totals: RowTotals


def versions(path: str | os.PathLike[str] | None = None, **options: Any) -> VersionsSummary:
    """Return the versions that gc has not deleted, oldest first."""
    parsed = parse_options(DirectoryOptions, options, path=path)
    state = OutputState.read_published(DatasetDirectory(parsed.path, parsed.create_storage()))
    entries: dict[str, VersionEntry] = {}
    for split, head in state.heads.items():
        entries |= describe_versions(state, split, get_directory(state.root, split).list_kept_versions(head.version))
    current_ids = get_version_ids(state.current)
    output_versions = [
        OutputVersionEntry(
            version.number,
            format_time(version.created),
            {split: entries[version_id].version for split, version_id in version.version_ids.items()},
            version.restores,
            version.version_ids == current_ids,
        )
        for version in state.list_kept_versions()
    ]
    return VersionsSummary(versions=list(entries.values()), output_versions=output_versions)


def describe_versions(state: OutputState, split: str, notes: Sequence[VersionNote]) -> dict[str, VersionEntry]:
    """Return an entry for each of `notes`, by id. A version is read only if its options changed, or in format 1."""
    directory, current = get_directory(state.root, split), state.heads[split].version
    changes = [
        (previous.id, note.id)
        for previous, note in pairwise(notes)
        if note.number == previous.number + 1
        and not (note.settings_digest and note.settings_digest == previous.settings_digest)
    ]

    def read_version(version_id: str) -> _VersionOutline:
        version = current if version_id == current.note.id else directory.read_version(version_id)
        return _VersionOutline(get_options(version), version.recipe, version.generation, count_rows([version]))

    needed = list({note.id for note in notes if note.totals is None}.union(*changes))
    stored = dict(zip(needed, directory.storage.map(read_version, needed, directory.is_remote), strict=True))
    entries = {}
    for note in notes:
        totals, is_current = msgspec.structs.asdict(note.totals or stored[note.id].totals), note.id == current.note.id
        fields = msgspec.structs.asdict(note) | {f"rows_{name}": count for name, count in totals.items()}
        fields |= {"version": note.number, "created": format_time(note.created)}
        fields |= {"split": split, "current": is_current, "held": is_current and current.held}
        entries[note.id] = msgspec.convert(fields, VersionEntry)
    for previous_id, version_id in changes:
        entry, before, after = entries[version_id], stored[previous_id], stored[version_id]
        entry.recipe_changed, entry.rebuilt = before.recipe != after.recipe, after.generation > before.generation
        entry.options_changed = {
            name: {"from": before.options.get(name), "to": after.options.get(name)}
            for name in before.options | after.options
            if before.options.get(name) != after.options.get(name)
        }
    return entries


def get_options(version: Version) -> dict[str, Any]:
    """Return the options that built `version`, with the labels of its code."""
    labels = {"reader": version.reader, "transform": version.transform}
    return version.job | {name: label for name, label in labels.items() if label}


def format_changes(entry: Mapping[str, Any]) -> Iterator[str]:
    """Yield a line for each change of settings in `entry`, which has the fields of a VersionEntry."""
    if entry["rebuilt"]:
        yield "--rebuild"
    for name, change in entry["options_changed"].items():
        flag, before, after = format_flag(name), list_values(change["from"]), list_values(change["to"])
        before_set, after_set = set(before), set(after)
        added = [value for value in after if value not in before_set]
        removed = [value for value in before if value not in after_set]
        if len(before) == len(after) == 1:
            yield f"{flag} {_shorten_text(after[0])} (was {_shorten_text(before[0])})"
            continue
        for verb, values in (("added", added), ("removed", removed)):
            yield from (f"{verb} {flag} {_shorten_text(value)}".rstrip() for value in values[:MAX_LISTED_CHANGES])
            if len(values) > MAX_LISTED_CHANGES:
                yield f"{verb} {flag} ({len(values) - MAX_LISTED_CHANGES:,} more)"
        if not (added or removed):
            yield f"reordered {flag}"
    if entry["recipe_changed"] and not (entry["options_changed"] or entry["rebuilt"]):
        yield "the same options, but a changed drop list, evaluation set, input file, code or detected type"


def format_flag(name: str) -> str:
    return "source" if name == "sources" else "--" + name.replace("_options", "_option").replace("_", "-")


def _shorten_text(text: str) -> str:
    text = " ".join(text.split())
    return text[:MAX_VALUE_LENGTH] + "..." * (len(text) > MAX_VALUE_LENGTH)
