"""`build`: convert shards to a litData dataset."""

import logging
import time
from collections.abc import Sequence
from itertools import chain
from typing import Any

from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.output import OutputState
from zephon_prep.catalog.publisher import Publisher, retry_until_published
from zephon_prep.engines.scheduler import Scheduler
from zephon_prep.errors import PrepError, UsageError
from zephon_prep.operations.build_summary import BuildResult, BuildSummary, create_summary
from zephon_prep.operations.discovery import check_groups, describe_unread_files, list_sources, validate_listing
from zephon_prep.operations.recording import RecordedCommand
from zephon_prep.options.build import BuildOptions
from zephon_prep.options.parsing import Location, merge_job_file, parse_options
from zephon_prep.pipeline.listing_rules import get_listing_rules, record_listing
from zephon_prep.pipeline.min_age import plan_stable_units
from zephon_prep.pipeline.packers.overlong import check_overlong_rows
from zephon_prep.pipeline.plan import MIN_UNIT_BYTES
from zephon_prep.pipeline.published_versions import (
    VersionPinnedError,
    check_published_versions,
    get_generation,
    get_rules,
)
from zephon_prep.pipeline.resources import WorkerResources
from zephon_prep.pipeline.splits.assignment import assign_splits
from zephon_prep.pipeline.splits.leak_check import check_held_out_rows
from zephon_prep.pipeline.stages.registry import run_stages
from zephon_prep.pipeline.stages.spills import delete_scratch
from zephon_prep.pipeline.state import BuildContext, SplitBuild
from zephon_prep.pipeline.version import create_version, store_version_files

log = logging.getLogger("zephon_prep")


def build(
    sources: Location | Sequence[Location] | None = None, out: Location | None = None, **options: Any
) -> BuildSummary:
    """Convert `sources` into a dataset at `out`, or bring that dataset up to date.

    The options are those of `zephon-prep build`, with underscores; `job` names a YAML file of them. A return means
    that the dataset is complete and exact. Otherwise PrepError is raised, and readers still see what they saw before.
    """
    options = merge_job_file(options, sources=sources, out=out)
    parsed = parse_options(BuildOptions, options)
    if str(options.get("chunk_size")).isdecimal() and int(parsed.chunk_size) < MIN_UNIT_BYTES:
        log.warning(
            "--chunk-size %s counts bytes, not rows, and makes many tiny files. The default is 64MB.", parsed.chunk_size
        )
    return run_build(parsed)


@RecordedCommand("build", hold_error=VersionPinnedError)
def run_build(options: BuildOptions, replayed_state: OutputState | None = None) -> BuildSummary:
    """`replayed_state` is the state of `options.out` if its job is being repeated. It may be that of a single split."""
    start_time, root = time.time(), DatasetDirectory(options.out, options.create_output_storage())
    resources = WorkerResources.resolve(options)
    with Publisher() as publisher, Scheduler(options) as scheduler:
        try:
            initial_state = replayed_state or OutputState.read(root)
            if (head := initial_state.heads.get("")) and head.version.split and not replayed_state:
                raise PrepError(f"{root} is one split of a dataset. Give the directory above it as --out.")
            rules = get_rules(next(iter(initial_state.current.values()), None), options.rebuild)
            generation = get_generation(initial_state, options.rebuild)
            context = BuildContext(options, resources, scheduler, publisher, rules, generation)
            states = chain([initial_state], iter(lambda: OutputState.read(root), None))
            result = retry_until_published(root, lambda: _attempt_build(context, next(states), initial_state))
        except UsageError, VersionPinnedError:
            raise
        except PrepError as error:
            published = f"Only {', '.join(publisher.published)} was" if publisher.published else "Nothing was"
            raise PrepError(f"{error}\n{published} published.") from None
    for split in () if options.dry_run else result.splits:
        receipts = [receipt for receipt in split.aggregator.receipts.values() if receipt.spills or receipt.scratch]
        if receipts or resources.list_broadcasts() or split.recipe.dedup:
            delete_scratch(split.directory, receipts if publisher.published else (), start_time)
    return create_summary(context, root, result, time.time() - start_time)


def _attempt_build(context: BuildContext, state: OutputState, initial_state: OutputState) -> BuildResult | None:
    """Build on `state`. Returns None if another run published first."""
    options = context.options
    check_published_versions(context, state, initial_state)

    # List.
    listing = list_sources(options, get_listing_rules(options, context.rules))
    published_sources = dict(source for version in state.current.values() for source in version.sources.items())
    warnings = validate_listing(listing, state.current.values(), options)
    warnings += describe_unread_files(listing, context.rules.formats)
    if evaluation_index := context.resources.evaluation_index:
        warnings += evaluation_index.warnings
    check_groups(listing, {} if options.rebuild else published_sources, options)
    context.listing_failures = listing.failures
    context.rules = record_listing(context, listing, state.current.values())

    # Assign splits, and plan the units of each.
    assignments, record = assign_splits(listing, state, published_sources, options)
    splits: dict[str, SplitBuild] = {}
    for key, (name, directory, shards, val_shards) in assignments.items():
        head = state.heads.get(key)
        units, deferred = plan_stable_units(shards, head, options, context.create_recipe(name))
        splits[key] = SplitBuild(context, name, directory, head, units, deferred, val_shards)

    # Run the stages. Every split is complete before any is published.
    run_stages(context, list(splits.values()))
    if options.dry_run:
        return BuildResult(listing, warnings, list(splits.values()), state.current, state.number)

    # Validate. The main split's version is created last: format 1 orders the versions of different splits by time.
    check_overlong_rows(options, [receipt for split in splits.values() for receipt in split.get_receipts()])
    check_held_out_rows(list(splits.values()), listing.shards)
    versions = dict(reversed([(key, create_version(split)) for key, split in reversed(splits.items())]))

    # Publish.
    number = context.publisher.publish(
        state, versions, record, prepare=lambda key: store_version_files(splits[key], versions[key])
    )
    return None if number is None else BuildResult(listing, warnings, list(splits.values()), versions, number)
