"""`export`: write one version of a built dataset as Parquet, JSONL or Megatron files."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.publisher import retry_until_published
from zephon_prep.engines.scheduler import Scheduler, SourceTask
from zephon_prep.errors import NotFoundError, PrepError, ShardError, raise_failures
from zephon_prep.formats.litdata.config import Layout
from zephon_prep.formats.litdata.index import Chunk, get_decompressed_name
from zephon_prep.operations.export.directory import ExportDirectory, ExportedSplit, ExportManifest
from zephon_prep.operations.export.plan import DATA_FILE_NAME, ExportPlan, ExportUnit, SplitPlan, plan_export
from zephon_prep.operations.export.task import ExportTask
from zephon_prep.operations.summary import Summary
from zephon_prep.options.export import ExportOptions
from zephon_prep.options.parsing import Location, parse_options
from zephon_prep.sources.dataset_card import CARD_NAME
from zephon_prep.storage import Entry


class ExportSummary(Summary, kw_only=True):
    operation = "export"
    path: str
    out: str
    format: str
    version: int
    dry_run: bool = False
    rows: int = 0
    splits: dict[str, ExportedSplit] = {}
    files_written: int = 0
    files_reused: int = 0
    files_deleted: int = 0  # of an earlier export
    engine: str
    seconds: float = 0.0


def export(path: Location | None = None, out: Location | None = None, **options: Any) -> ExportSummary:
    """Write all splits of one version of the dataset `path` to `out`, as in `export("web", "files", to="parquet")`.

    The options are those of `zephon-prep export`, with underscores. A return means that `out` holds that version, and
    no other. After a failure, the same call writes only the files that are missing.
    """
    parsed, start_time = parse_options(ExportOptions, options, path=path, out=out), time.monotonic()
    with Scheduler(parsed) as scheduler:
        run = _ExportRun(parsed, scheduler)
        summary = retry_until_published(run.output_directory, run.attempt_export)
    summary.seconds = round(time.monotonic() - start_time, 3)
    return summary


class _ExportRun:
    def __init__(self, options: ExportOptions, scheduler: Scheduler) -> None:
        self.options, self.scheduler = options, scheduler
        connection_count = min(16, options.max_connections or 16)
        self.root = DatasetDirectory(
            options.path, options.create_storage(options.source_options, connections=connection_count)
        )
        self.output_directory = ExportDirectory(options.out, options.create_storage(options.out_options))
        self.plan: ExportPlan = plan_export(self.root, options)
        self.written_names: set[str] = set()
        self.deleted_names: set[str] = set()

    def attempt_export(self) -> ExportSummary | None:
        """Return None if another run wrote the manifest first."""
        directory, plan = self.output_directory, self.plan
        sizes = directory.list_sizes()
        # Read after the listing, so that the files of a run that starts meanwhile do not seem foreign.
        previous, snapshot = directory.read_manifest()
        recorded_sizes = previous.file_sizes if previous else {}
        finished = {name: size for name, size in sizes.items() if recorded_sizes.get(name, size) == size}
        has_card = bool(previous and previous.has_card) or any(split.name != split.stem for split in plan.splits)
        manifest = self._create_manifest(finished, has_card, is_complete=True)
        directory.check_replaceable(previous, manifest, sizes)
        pending = [
            (split, unit) for split in plan.splits for unit in split.units if not finished.keys() >= {*unit.names}
        ]
        stale_names = self._find_stale_names(sizes)
        self.written_names.update(name for _, unit in pending for name in unit.names)
        self.deleted_names.update(name for name in stale_names if not _is_marker(name))
        is_current = manifest == previous and not (pending or stale_names) and (CARD_NAME in sizes or not has_card)
        if is_current or self.options.dry_run:
            return self._summarize(manifest)

        entries = _find_chunk_entries(plan, pending)  # a missing chunk must not cost the earlier export
        if not directory.replace_manifest(self._create_manifest(recorded_sizes, has_card, is_complete=False), snapshot):
            return None
        markers = directory.write_markers(plan, sizes)
        if has_card:
            directory.write_card(plan)
        directory.delete_files(set(stale_names).difference(markers))
        self._run_tasks(pending, entries)
        return self._complete_export(markers, has_card)

    def _complete_export(self, markers: Sequence[str], has_card: bool) -> ExportSummary | None:
        directory = self.output_directory
        sizes = directory.list_sizes()
        snapshot = directory.check_ownership(self.plan.id)
        if not sizes.keys() >= {*self.plan.file_names}:
            return None
        directory.delete_files(set(self._find_stale_names(sizes)).difference(markers))  # from a superseded run's tasks
        directory.delete_files(markers)
        manifest = self._create_manifest(sizes, has_card, is_complete=True)
        return self._summarize(manifest) if directory.replace_manifest(manifest, snapshot) else None

    def _run_tasks(
        self, pending: Sequence[tuple[SplitPlan, ExportUnit]], entries: Mapping[str, Mapping[str, Entry]]
    ) -> None:
        tasks = []
        for split, unit in pending:
            unit_entries = {chunk.filename: entries[split.name][chunk.filename] for chunk in unit.chunks}
            layout, schema = msgspec.convert(split.version.config, Layout), split.version.schema
            create_work = partial(
                ExportTask, unit, unit_entries, layout, schema, split.format, self.output_directory, self.plan.id
            )
            tasks.append(SourceTask(create_work, unit, sum(chunk.stored_bytes for chunk in unit.chunks)))
        if tasks:
            sources = [entry for split_entries in entries.values() for entry in split_entries.values()]
            outcomes = self.scheduler.run_source_tasks(tasks, "exporting", self.root.storage, sources, self.options.out)
            raise_failures([outcome for _, outcome in outcomes if isinstance(outcome, ShardError)])

    def _find_stale_names(self, sizes: Mapping[str, int]) -> list[str]:
        """Return the markers, and the files of other exports."""
        return sorted(set(filter(DATA_FILE_NAME.fullmatch, sizes)).difference(self.plan.file_names))

    def _create_manifest(self, sizes: Mapping[str, int], has_card: bool, is_complete: bool) -> ExportManifest:
        plan, splits = self.plan, {}
        for split in plan.splits:
            files = {name: sizes[name] for name in split.file_names if name in sizes}
            splits[split.name] = ExportedSplit(split.version.note.rows, split.pattern, files)
        return ExportManifest(
            plan.id, self.options.to, str(self.root), plan.version_number, is_complete, splits, has_card
        )

    def _summarize(self, manifest: ExportManifest) -> ExportSummary:
        return ExportSummary(
            path=manifest.dataset,
            out=str(self.output_directory),
            format=manifest.format,
            version=manifest.version,
            dry_run=self.options.dry_run,
            rows=sum(split.rows for split in manifest.splits.values()),
            splits=manifest.splits,
            files_written=len(self.written_names),
            files_reused=len(self.plan.file_names) - len(self.written_names),
            files_deleted=len(self.deleted_names),
            engine=self.scheduler.engine_name,
        )


def _is_marker(name: str) -> bool:
    return bool((match := DATA_FILE_NAME.fullmatch(name)) and match["marker"])


def _find_chunk_entries(
    plan: ExportPlan, pending: Sequence[tuple[SplitPlan, ExportUnit]]
) -> dict[str, dict[str, Entry]]:
    """Return the files of the `pending` chunks, by split and name."""
    return {
        split.name: _stat_chunks(split, [chunk for owner, unit in pending if owner is split for chunk in unit.chunks])
        for split in plan.splits
    }


def _stat_chunks(split: SplitPlan, chunks: Sequence[Chunk]) -> dict[str, Entry]:
    directory, entries = split.directory, {}
    results = directory.storage.stat_many([directory.get_path(chunk.filename) for chunk in chunks])
    for chunk, result in zip(chunks, results, strict=True):
        if isinstance(result, NotFoundError):  # litdata replaces a local zstd chunk with the decompressed one
            [result] = directory.storage.stat_many([directory.get_path(get_decompressed_name(chunk.filename))])
        if result is None or isinstance(result, NotFoundError):
            raise PrepError(f"{directory}/{chunk.filename} is missing. Restore it with `zephon-prep verify --repair`.")
        if isinstance(result, ShardError):
            raise result
        entries[chunk.filename] = result
    return entries
