"""Collect what the report shows. Apart from the current version's record, no read grows with the dataset."""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from zephon_prep.catalog.accounting import count_rows
from zephon_prep.catalog.output import OutputState, get_directory
from zephon_prep.catalog.records import Version, sum_token_counts
from zephon_prep.catalog.runs import read_runs
from zephon_prep.catalog.samples import SampledRow, read_samples
from zephon_prep.errors import PrepError, format_count
from zephon_prep.formats.listing import parse_listing
from zephon_prep.operations.inspect.documents import DecodedDocument, decode_documents, has_tokens, load_decoder
from zephon_prep.operations.report import charts, sampling
from zephon_prep.operations.report.values import CellFormatter, RowCell, mark_differences
from zephon_prep.operations.runs import describe_run, format_time
from zephon_prep.operations.versions import describe_versions, format_changes, format_flag, get_options
from zephon_prep.options.values import list_values
from zephon_prep.reader import Dataset

MAX_RUNS = 10
MAX_LISTED_VERSIONS = 6
MAX_CHARTED_VERSIONS = 60
MAX_HISTOGRAMS = 12
MAX_OPTION_VALUES = 20
MAX_SHOWN_TOKENS = 1024


class RowCard(NamedTuple):
    title: str
    cells: list[RowCell]
    documents: list[DecodedDocument] | None = None
    is_truncated: bool = False


class RemovalGroup(NamedTuple):
    title: str
    row_count: int
    rows: list[RowCard]
    pairs: list[tuple[RowCard, RowCard]]  # the earlier row, and its duplicate


class SplitOverview(NamedTuple):
    name: str
    version: int
    rows: int
    chunks: int
    size: int


class VersionOverview(NamedTuple):
    number: int
    created: str
    rows: int
    remarks: list[str]


def collect_content(state: OutputState, tokenizer: str | None, warnings: list[str]) -> dict[str, Any]:
    """Return the template's variables. The sample is of the main split."""
    if not (versions := state.current):
        raise PrepError(f"{state.root} is a split that was removed. `zephon-prep rollback` can restore it.")
    split, version = next(iter(versions.items()))
    directory, totals = get_directory(state.root, split), count_rows(versions.values())
    listing = parse_listing(state.heads[split].index.data, str(directory))
    dataset = Dataset(split, directory.url, listing, directory.storage)
    with ThreadPoolExecutor() as pool:  # so that the requests of the sections overlap
        sample = pool.submit(sampling.sample_dataset, dataset)
        removals = pool.submit(_collect_removals, state, totals.removed)
        history = pool.submit(_collect_versions, state, split)
        records = pool.submit(read_runs, state.root, MAX_RUNS)
        decode = load_decoder(dataset, version, tokenizer, warnings) if has_tokens(dataset) else None
    cards, formatter = [], CellFormatter()
    for index, row in sample.result().shown_rows.items():
        if decode:
            is_truncated = len(row["input_ids"] if isinstance(row, dict) else row) > MAX_SHOWN_TOKENS
            documents = decode_documents(row, dataset, decode, MAX_SHOWN_TOKENS)
            cards.append(RowCard(f"Row {index:,}", [], documents, is_truncated))
        else:
            cards.append(RowCard(f"Row {index:,}", formatter.format_row(row)))
    histograms = (charts.create_histogram(*key, values) for key, values in sample.result().measurements.items())
    receipts = [receipt for split_version in versions.values() for receipt in split_version.receipts]
    return {
        "name": str(state.root).rpartition("/")[2],
        "location": str(state.root),
        "version_number": state.number,
        "is_held": version.held,
        "published": format_time(max(split_version.note.created for split_version in versions.values())),
        "generated": format_time(time.time()),
        "source_count": len({part.location for receipt in receipts for part in receipt.parts}),
        "tokenizer": dataset.tokenizer,
        "token_count": sum_token_counts(receipts).kept,
        "totals": totals,
        "funnel": charts.create_funnel(totals),
        "removals": removals.result(),
        "splits": [_describe_split(split_version) for split_version in versions.values()],
        "versions": history.result(),
        "version_bars": [charts.ChartBar(f"version {item.number}", item.rows) for item in history.result()],
        "max_listed_versions": MAX_LISTED_VERSIONS,
        "runs": [describe_run(record) for record in reversed(records.result())],
        "sample": sample.result(),
        "histograms": list(filter(None, histograms))[:MAX_HISTOGRAMS],
        "cards": cards,
        "fields": list(islice(_iter_fields(dataset.schema or ()), sampling.MAX_FIELDS + 1)),
        "max_fields": sampling.MAX_FIELDS,
        "options": list(_iter_options(version)),
        "warnings": warnings,
    }


def _describe_split(version: Version) -> SplitOverview:
    note, size = version.note, sum(chunk.stored_bytes for chunk in version.chunks)
    return SplitOverview(version.split, note.number, note.rows, note.chunks, size)


def _collect_removals(state: OutputState, removed: dict[str, int]) -> list[RemovalGroup]:
    versions = {name: (get_directory(state.root, name), version) for name, version in state.current.items()}
    samples, groups, formatter = read_samples(versions), [], CellFormatter()

    def create_card(row: SampledRow) -> RowCard:
        return RowCard("/".join(row.shard.split("/")[-2:]), formatter.format_row(row.values))

    for reason in filter(samples.__contains__, charts.select_reasons(removed)):
        rows = [create_card(sample.row) for sample in samples[reason] if not sample.match]
        pairs = [(create_card(sample.match), create_card(sample.row)) for sample in samples[reason] if sample.match]
        for earlier, duplicate in pairs:
            mark_differences(earlier.cells, duplicate.cells)
        groups.append(RemovalGroup(charts.get_reason_title(reason), removed[reason], rows, pairs))
    return groups


def _collect_versions(state: OutputState, split: str) -> list[VersionOverview]:
    """Return the last versions of the whole output, oldest first, with the changes of its main split."""
    main = state.heads[split].version
    kept = get_directory(state.root, split).list_kept_versions(main)
    entries = describe_versions(state, split, kept[-MAX_LISTED_VERSIONS - 1 :])
    notes = {note.id: note for head in state.heads.values() for note in [*head.version.history, head.version.note]}
    history = [(version.number, version.created, version.version_ids) for version in state.list_versions()]
    history = history or [(note.number, note.created, {split: note.id}) for note in notes.values()]
    overviews = []
    for number, created, version_ids in history[-MAX_CHARTED_VERSIONS:]:
        remarks = []
        if entry := entries.pop(version_ids.get(split, ""), None):
            shard_counts = {"added": entry.sources_added, "changed": entry.sources_changed}
            shard_counts["removed"] = entry.sources_removed
            remarks = [f"{format_count(count, 'shard')} {verb}" for verb, count in shard_counts.items() if count]
            remarks += [f"restores version {entry.restores}"] if entry.restores else []
            remarks += format_changes(msgspec.structs.asdict(entry))
        row_count = sum(notes[version_id].rows for version_id in version_ids.values() if version_id in notes)
        overviews.append(VersionOverview(number, format_time(created), row_count, remarks))
    return overviews


def _iter_fields(fields: Iterable[pa.Field], prefix: str = "") -> Iterator[tuple[str, str]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _iter_fields(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, str(field.type)


def _iter_options(version: Version) -> Iterator[tuple[str, str]]:
    for name, option in get_options(version).items():
        values = list_values(option)
        yield from ((format_flag(name), value) for value in values[:MAX_OPTION_VALUES])
        if len(values) > MAX_OPTION_VALUES:
            yield format_flag(name), f"and {len(values) - MAX_OPTION_VALUES:,} more"
