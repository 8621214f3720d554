"""The interface of a stage."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from zephon_prep.catalog.records import Receipt
from zephon_prep.engines.engine import Work
from zephon_prep.engines.scheduler import SourceTask
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.state import BuildContext, SplitBuild
from zephon_prep.pipeline.task import TaskOutput, estimate_memory
from zephon_prep.storage import Entry


class StageInputChangedError(Exception):
    """The recipes, units or receipts that a stage was planned from have changed, so the stages start again."""


class PendingOutput[Input](NamedTuple):
    """An output that has no reusable receipt."""

    split: SplitBuild
    output: TaskOutput
    input: Input


class Stage[Input](ABC):
    """Plans tasks from the receipts of earlier stages. `run_stage` calls the methods in the order given here."""

    name: str  # stored in receipts
    description: str  # shown by the progress meter

    def __init__(self, context: BuildContext) -> None:
        self.context = context

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return True

    @abstractmethod
    def plan(self, split: SplitBuild) -> dict[str, Input]:
        """Return the input of each task in output order, by a key that covers everything its output depends on."""

    def is_reusable(self, split: SplitBuild, task_input: Input, receipt: Receipt) -> bool:
        """Return whether a receipt with the right key and intact files is still valid."""
        return True

    def restore_inputs(self, pending: Sequence[PendingOutput[Input]]) -> bool:
        """Write again any scratch files that the tasks read, and return whether the plan may have changed."""
        return False

    def count_workers(self, pending_count: int) -> int:
        """Return how many workers this stage and those after it can use."""
        return pending_count

    def check_plan(self, splits: Sequence[SplitBuild], pending: Sequence[PendingOutput[Input]]) -> None:
        """Raise StageInputChangedError if the reused receipts or the inputs need other rules."""
        return

    def check_inputs(self, pending: Sequence[PendingOutput[Input]]) -> list[Entry]:
        """Raise PrepError for faults that can be found before any task runs, and return the sources to be read."""
        return []

    @abstractmethod
    def create_tasks(self, pending: Sequence[PendingOutput[Input]]) -> list[SourceTask[object]]:
        """Return tasks whose work returns a TaskResult. One task may write several outputs."""

    def record_result(self, splits: Sequence[SplitBuild], result: object) -> bool:
        """Note a task's result, and return whether this pass can be published. May raise StageInputChangedError."""
        return True

    def finish_tasks(self, splits: Sequence[SplitBuild]) -> None:
        """Raise StageInputChangedError if the results need other rules. The failures of tasks are then not reported."""
        return

    def validate(self, splits: Sequence[SplitBuild]) -> None:
        """Raise PrepError for faults that no single task can detect."""
        return


def create_task(work: Work, label: str, input_bytes: int, recipe: Recipe) -> SourceTask[object]:
    """Return a task that reads no sources, and holds its input in memory."""
    return SourceTask(lambda storage: work, label, input_bytes, estimate_memory(max(input_bytes, recipe.chunk_size)))
