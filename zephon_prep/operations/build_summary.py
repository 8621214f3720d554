"""The summary of a build."""

from typing import Any, NamedTuple

import msgspec

from zephon_prep.catalog.accounting import count_rows, list_distinct_parts
from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.records import Receipt, Version, sum_token_counts
from zephon_prep.catalog.versions import get_rejects_path
from zephon_prep.errors import RowLocation, format_list
from zephon_prep.operations.summary import Summary
from zephon_prep.options.parsing import get_stored_options
from zephon_prep.pipeline.sampling.estimate import estimate_removals
from zephon_prep.pipeline.state import BuildContext, SplitBuild
from zephon_prep.pipeline.transforms.hub_models import describe_hub_commits
from zephon_prep.schema.arrays import observe_types
from zephon_prep.schema.json_shapes import JSON_KIND
from zephon_prep.schema.kinds import decode_schema
from zephon_prep.schema.observations import format_path
from zephon_prep.sources.shards import SourceListing
from zephon_prep.storage import urls


class BuildResult(NamedTuple):
    listing: SourceListing
    warnings: list[str]
    splits: list[SplitBuild]
    versions: dict[str, Version]  # by split; in a dry run, the current ones
    number: int | None  # of the output's version


class SplitSummary(msgspec.Struct):
    version: int
    published: bool
    rows: int
    chunks: int
    rejects: str | None
    documents: int | None = None
    tokens: int | None = None
    tokens_dropped: int | None = None


class BuildSummary(Summary, kw_only=True):
    """With splits, the counts are totals and `version` is that of the output as a whole."""

    operation = "build"
    out: str
    version: int | None = None
    published: bool = False
    dry_run: bool = False
    rows: int = 0  # in a token dataset, blocks
    rows_read: int = 0
    rows_removed: dict[str, int] = {}  # by reason
    rows_filtered: int = 0
    rows_added: int = 0
    rows_merged: int = 0
    rows_rejected: int = 0
    rejects: str | None = None
    documents: int | None = None
    tokens: int | None = None
    tokens_dropped: int | None = None
    documents_truncated: int = 0
    chunks: int = 0
    chunk_bytes: int = 0
    json_fields: list[str] = []  # stored as Arrow's JSON type
    splits: dict[str, SplitSummary] = {}
    sources: int
    sources_converted: int
    sources_reused: int
    source_bytes: int
    units: int
    units_converted: int
    plan: list[str] = []  # in a dry run, the units that would be converted
    rows_sampled: int = 0  # in a dry run with filters
    estimated_removals: dict[str, float] = {}  # by filter: its share of the source rows, from that sample
    skipped: dict[str, str]
    deferred: list[str] = []
    options: dict[str, Any]  # those that `reindex` repeats
    engine: str
    seconds: float = 0.0


def create_summary(context: BuildContext, root: DatasetDirectory, result: BuildResult, seconds: float) -> BuildSummary:
    options, published = context.options, context.publisher.published
    planned = [unit for split in result.splits for unit in split.units]
    units = {str(unit): unit for unit in planned}  # both splits of --val-fraction have the same units
    converted = {str(unit): unit for unit in planned if unit.key in context.scheduled_keys}
    source_count, converted_count = (
        len({part.shard.entry.url for unit in group.values() for part in unit.parts}) for group in (units, converted)
    )
    receipts = [receipt for version in result.versions.values() for receipt in version.receipts]
    parts, counts = list_distinct_parts(receipts), count_rows(result.versions.values())
    summary = BuildSummary(
        out=str(root),
        version=result.number,
        published=bool(published),
        dry_run=options.dry_run,
        rows_read=counts.read,
        rows_removed=counts.removed,
        rows_filtered=sum(part.filtered for part in parts),
        rows_added=counts.added,
        rows_merged=counts.merged,
        rows_rejected=sum(len(part.rejects) for part in parts),
        json_fields=sorted({name for version in result.versions.values() for name in _list_json_fields(version)}),
        sources=source_count,
        sources_converted=converted_count,
        sources_reused=source_count - converted_count,
        source_bytes=sum(unit.size for unit in units.values()),
        units=len(units),
        units_converted=len(converted),
        plan=list(converted) if options.dry_run else [],
        skipped=result.listing.skipped,
        deferred=list(dict.fromkeys(location for split in result.splits for location in split.deferred)),
        warnings=[*result.warnings, *_describe_changed_options(result.splits[0]), *describe_hub_commits(receipts)],
        options=get_stored_options(options),
        engine=context.scheduler.engine_name,
        seconds=round(seconds, 3),
    )
    if options.dry_run:
        summary.rows_sampled, summary.estimated_removals = estimate_removals(result.splits)
    summary.documents, summary.tokens, summary.tokens_dropped = _count_tokens(receipts)
    summary.documents_truncated = sum(receipt.truncated for receipt in receipts)
    for split in result.splits:
        if version := result.versions.get(split.name) or result.versions.get(""):
            note, rejects = version.note, get_rejects_path(split.directory, version)
            rejects = rejects and urls.redact_url(rejects)
            summary.rejects = summary.rejects or rejects
            summary.rows += note.rows
            summary.chunks += note.chunks
            summary.chunk_bytes += sum(chunk.stored_bytes for chunk in version.chunks)
            if split.name:
                is_published, tokens = split.name in published or "" in published, _count_tokens(version.receipts)
                summary.splits[split.name] = SplitSummary(
                    note.number, is_published, note.rows, note.chunks, rejects, *tokens
                )
    return summary


def _list_json_fields(version: Version) -> list[str]:
    observations = observe_types(list(decode_schema(version.schema)), RowLocation("the dataset", 0))
    return [format_path(path) for path, kind in observations if kind == JSON_KIND]


def _count_tokens(receipts: list[Receipt]) -> tuple[int, int, int] | tuple[None, None, None]:
    counts = sum_token_counts(receipts)
    return (counts.documents, counts.kept, counts.dropped) if counts.kept else (None, None, None)


def _describe_changed_options(split: SplitBuild) -> list[str]:
    """Return a warning if the options differ from the published ones: an omitted flag changes the dataset."""
    if split.head is None:
        return []
    version, transform = split.head.version, split.context.resources.transform
    previous = version.job | {"transform": version.transform or "unset"}
    current = get_stored_options(split.context.options) | {"transform": transform.label if transform else "unset"}
    changes = [
        f"--{name.replace('_', '-')} was {previous.get(name, 'unset')}, and is now {current.get(name, 'unset')}"
        for name in previous | current
        if name != "sources" and not name.endswith("_options") and previous.get(name) != current.get(name)
    ]
    advice = f"these options differ from those of version {version.note.number}, which `rollback` can restore:"
    return [advice + format_list(changes)] if changes else []
