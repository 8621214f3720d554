"""The interface of an operator, and a chain of operators."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.records import PartRecord, Receipt
from zephon_prep.errors import RowLocation
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.removals import RemovalRecorder
from zephon_prep.pipeline.resources import WorkerResources
from zephon_prep.schema.observations import Schema
from zephon_prep.sources.shards import Shard


class Batch(NamedTuple):
    rows: pa.RecordBatch
    origin: RowLocation  # of the first source row
    is_val: bool = False


@dataclass
class TaskContext:
    """What the operators of one task share. Only a task that reads sources has schemas and records."""

    recipe: Recipe
    resources: WorkerResources
    directory: DatasetDirectory
    source_schema: Schema = field(default_factory=Schema)
    output_schema: Schema = field(default_factory=Schema)
    records: dict[str, PartRecord] = field(default_factory=dict)  # by shard
    shards: dict[str, Shard] = field(default_factory=dict)  # by location
    removals: RemovalRecorder = field(default_factory=RemovalRecorder)


class Operator(ABC):
    """Maps a batch to batches. It is created in the worker, once for each task, so `__init__` does any setup."""

    changes_schema = False

    def __init__(self, context: TaskContext) -> None:
        self.context, self.recipe = context, context.recipe

    @staticmethod
    @abstractmethod
    def is_enabled(recipe: Recipe) -> bool: ...

    @abstractmethod
    def apply(self, batch: Batch) -> Iterable[Batch]: ...

    def flush(self) -> Iterable[Batch]:
        """Return any buffered rows, after the task's last batch."""
        return ()

    def update_receipt(self, receipt: Receipt) -> None:
        """Store any further output, and record it in `receipt`."""
        return


class OperatorChain:
    def __init__(self, operator_types: Sequence[type[Operator]], context: TaskContext) -> None:
        self.operators = [create(context) for create in operator_types if create.is_enabled(context.recipe)]

    def apply(self, batches: Iterable[Batch], first: int = 0) -> Iterator[Batch]:
        """Pass `batches` through the operators from index `first` on."""
        if first == len(self.operators):
            yield from batches
        else:
            for batch in batches:
                yield from self.apply(self.operators[first].apply(batch), first + 1)

    def flush(self) -> Iterator[Batch]:
        for index, operator in enumerate(self.operators):
            yield from self.apply(operator.flush(), index + 1)

    def update_receipt(self, receipt: Receipt) -> None:
        for operator in self.operators:
            operator.update_receipt(receipt)
