"""`rollback`: publish an earlier version again, and hold it."""

import os
from itertools import chain
from typing import Any

import msgspec

from zephon_prep.catalog.directory import DatasetDirectory, Head
from zephon_prep.catalog.output import OutputState, get_directory
from zephon_prep.catalog.publisher import Publisher, retry_until_published, select_changed
from zephon_prep.catalog.records import Version
from zephon_prep.catalog.splits import Splits
from zephon_prep.catalog.versions import check_chunks_exist, create_note, get_history
from zephon_prep.engines.scheduler import Scheduler
from zephon_prep.errors import PrepError, format_list
from zephon_prep.operations.recording import RecordedCommand
from zephon_prep.operations.summary import Summary
from zephon_prep.options.maintenance import RollbackOptions
from zephon_prep.options.models import EngineOptions
from zephon_prep.options.parsing import parse_options
from zephon_prep.pipeline.reuse import ReceiptFinder
from zephon_prep.pipeline.stages.dedup.held_out import list_later_records


class RollbackSummary(Summary, kw_only=True):
    operation = "rollback"
    restores: int
    version: int  # the new version
    rows: int
    published: bool
    dry_run: bool


def rollback(path: str | os.PathLike[str] | None = None, version: int | None = None, **options: Any) -> RollbackSummary:
    """Publish `version`'s chunks as the next version. Builds then publish nothing until one is given `release`."""
    return _run_rollback(parse_options(RollbackOptions, options, path=path, version=version))


@RecordedCommand("rollback")
def _run_rollback(options: RollbackOptions) -> RollbackSummary:
    root = DatasetDirectory(options.path, options.create_storage())
    state = OutputState.read_published(root)
    version_ids, rule = _find_version(state, options.version)
    # Every split is checked before any is changed.
    targets = {name: _read_intact_version(get_directory(root, name), id, options) for name, id in version_ids.items()}
    record = Splits(list(targets), rule, next(iter(targets.values())).val_shards) if state.record else None
    states = chain([state], iter(lambda: OutputState.read_published(root), None))

    def attempt_rollback() -> int | None:
        state = next(states)
        if (target := targets.get("")) and target.split and target.generation != state.heads[""].version.generation:
            raise PrepError(
                f"a --rebuild lies between version {options.version} of {root} and its current one, so its rows may "
                "now be in another split. Roll back the directory that holds the splits."
            )
        versions = {name: _create_restored_version(target, state.heads[name]) for name, target in targets.items()}
        if options.dry_run:
            return (state.number or 0) + bool(select_changed(state, versions))
        return publisher.publish(state, versions, record, restores=options.version)

    with Publisher() as publisher:
        number = retry_until_published(root, attempt_rollback)
    is_list_unchecked = any(
        version.job.get("drop") and name in targets and targets[name].recipe != version.recipe
        for name, version in state.current.items()
    )
    warning = (
        f"version {options.version} may hold rows that the current --drop lists name, since `rollback` does not apply "
        "them. To remove those rows, run `reindex --release`."
    )
    return RollbackSummary(
        warnings=[warning] if is_list_unchecked else [],
        restores=options.version,
        version=number,
        rows=sum(target.note.rows for target in targets.values()),
        published=bool(publisher.published),
        dry_run=options.dry_run,
    )


def _find_version(state: OutputState, number: int) -> tuple[dict[str, str], str]:
    """Return the version id of each split, and the rule that divided them."""
    if state.record:
        kept = {version.number: (version.version_ids, version.rule) for version in state.list_kept_versions()}
    else:
        kept = {note.number: ({"": note.id}, "") for note in state.root.list_kept_versions(state.heads[""].version)}
    if number not in kept:
        choices = f"it keeps versions {min(kept)} to {max(kept)}" if kept else "gc has deleted parts of all of them"
        if len(kept) == 1:
            choices = f"it keeps only version {min(kept)}"
        raise PrepError(f"{state.root} has no version {number}; {choices}.")
    return kept[number]


def _read_intact_version(directory: DatasetDirectory, version_id: str, options: RollbackOptions) -> Version:
    version = directory.read_version(version_id)
    check_chunks_exist(directory, version)
    with Scheduler(EngineOptions(engine="local", quiet=options.quiet)) as scheduler:
        finder = ReceiptFinder(directory, [], scheduler, read_only=True)
        finder.read_stored_receipts(version.receipts)
        corrupt = finder.find_corrupt_chunks(version.receipts)
    if corrupt:
        raise PrepError(f"these chunks of {directory} do not match their checksums:{format_list(sorted(corrupt))}")
    return version


def _create_restored_version(target: Version, head: Head) -> Version:
    note = create_note(head, target.receipts)
    note.restores = target.note.number
    receipts = [*target.receipts, *list_later_records(target, head.version)]
    return msgspec.structs.replace(target, note=note, history=get_history(head), receipts=receipts, held=True)
