"""Run a stage: reuse receipts, schedule the remaining tasks, and report their failures.

Repair needs no code of its own, since a receipt whose files are missing or corrupt is not reusable.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import closing

from zephon_prep.catalog.directory import SCRATCH
from zephon_prep.catalog.records import Receipt
from zephon_prep.errors import ShardError, ShardErrorGroup, raise_failures
from zephon_prep.pipeline.stages.base import PendingOutput, Stage
from zephon_prep.pipeline.state import SplitBuild
from zephon_prep.pipeline.task import TaskOutput
from zephon_prep.storage import Entry


def run_stage[Input](
    stage: Stage[Input], splits: Sequence[SplitBuild], needs_scratch: bool = False, restored_keys: Collection[str] = ()
) -> None:
    """Give each of `splits` a receipt for every task of `stage`, or raise PrepError. A dry run only plans.

    With `needs_scratch`, or a key in `restored_keys`, a receipt is reused only if its scratch files still exist.
    """
    context = stage.context

    def find_pending_outputs() -> list[PendingOutput[Input]]:
        return [
            output for split in splits for output in _find_pending_outputs(stage, split, needs_scratch, restored_keys)
        ]

    pending = find_pending_outputs()
    if pending and stage.restore_inputs(pending):
        pending = find_pending_outputs()
    is_running = bool(pending) and not context.options.dry_run
    if is_running:
        # Workers start before any thread, so that they can be forks.
        context.scheduler.start_workers(stage.count_workers(len(pending)))
    stage.check_plan(splits, pending)
    sources = stage.check_inputs(pending)
    context.scheduled_keys.update(item.output.key for item in pending)
    failures = _run_tasks(stage, splits, pending, sources) if is_running else []
    stage.finish_tasks(splits)
    raise_failures([*context.listing_failures, *failures])
    if not context.options.dry_run:
        stage.validate(splits)


def create_scratch_check(split: SplitBuild) -> Callable[[Receipt], bool]:
    """List the scratch files, and return a function that tells whether those of a receipt exist."""
    sizes = split.directory.list_sizes(*SCRATCH)
    return lambda receipt: all(sizes.get(name) == size for name, size in receipt.get_scratch_sizes().items())


def _find_pending_outputs[Input](
    stage: Stage[Input], split: SplitBuild, needs_scratch: bool, restored_keys: Collection[str]
) -> list[PendingOutput[Input]]:
    """Plan `stage` for `split`, record the reusable receipts, and return the other outputs."""
    context, inputs, known = stage.context, stage.plan(split), split.aggregator.receipts

    def is_valid(receipt: Receipt) -> bool:
        if context.fresh_receipts.get(receipt.key) == receipt:
            return True
        return not context.options.rebuild and stage.is_reusable(split, inputs[receipt.key], receipt)

    def find_reusable(has_scratch: Callable[[Receipt], bool]) -> dict[str, Receipt]:
        receipts = {key: known[key] for key in inputs if key in known and has_scratch(known[key])}
        keys = [key for key in inputs if key not in receipts]
        return receipts | split.finder.find_reusable(keys, lambda receipt: is_valid(receipt) and has_scratch(receipt))

    reusable = find_reusable(lambda receipt: True)
    # Scratch files are deleted after publishing. If any task runs, the next stage reads those of all tasks.
    if (needs_scratch or len(reusable) < len(inputs)) and any(receipt.spills for receipt in reusable.values()):
        reusable = find_reusable(create_scratch_check(split))
    elif restored_keys:
        has_scratch = create_scratch_check(split)
        reusable = {
            key: receipt for key, receipt in reusable.items() if key not in restored_keys or has_scratch(receipt)
        }
    split.stage_keys[stage.name] = list(inputs)
    for receipt in reusable.values():
        split.aggregator.add(receipt)
    return [
        PendingOutput(split, TaskOutput(split.name, stage.name, key, split.recipe, split.directory), task_input)
        for key, task_input in inputs.items()
        if key not in reusable
    ]


def _run_tasks[Input](
    stage: Stage[Input], splits: Sequence[SplitBuild], pending: Sequence[PendingOutput[Input]], sources: Sequence[Entry]
) -> list[ShardError]:
    """Return the failures in task order. Stops early once nothing can be published, whatever the other tasks find."""
    context, options = stage.context, stage.context.options
    for split in dict.fromkeys(item.split for item in pending):
        context.publisher.acquire_lease(split.directory)
    aggregators, tasks = {split.name: split.aggregator for split in splits}, stage.create_tasks(pending)
    errors: dict[int, ShardError] = {}  # by the task's id
    awaited_keys: set[str] | None = None  # needed for the line numbers in the error message
    storage, directory = options.create_source_storage(), pending[0].split.directory.url
    with closing(context.scheduler.run_source_tasks(tasks, stage.description, storage, sources, directory)) as outcomes:
        for task, outcome in outcomes:
            if isinstance(outcome, ShardError):
                errors[id(task)] = outcome
                continue
            if not stage.record_result(splits, outcome):
                continue
            for name, receipt in outcome.receipts.items():
                context.fresh_receipts[receipt.key] = receipt
                (aggregator := aggregators[name]).add(receipt)
                if awaited_keys is not None:
                    awaited_keys.discard(receipt.key)
                elif aggregator.has_conflict or aggregator.reject_count > options.max_bad_rows:
                    awaited_keys = aggregator.find_preceding_slices() - aggregator.receipts.keys()
            if awaited_keys is not None and not awaited_keys:
                break
    failures = [
        failure
        for error in (errors[id(task)] for task in tasks if id(task) in errors)
        for failure in (error.args if isinstance(error, ShardErrorGroup) else [error])
    ]
    for aggregator in aggregators.values():
        failures = list(map(aggregator.make_absolute, failures))
    return failures
