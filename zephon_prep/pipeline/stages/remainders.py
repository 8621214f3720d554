"""The last stage of a token dataset: pack the partial blocks of all tasks together, so that few stay partial."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.files import read_task_input
from zephon_prep.catalog.records import StoredFile, compute_digest
from zephon_prep.engines.engine import ProgressCallback
from zephon_prep.engines.grouping import group_by_bytes
from zephon_prep.engines.scheduler import SourceTask
from zephon_prep.errors import RowLocation, StalePlanError, format_list
from zephon_prep.pipeline.chunk_writer import ChunkWriter
from zephon_prep.pipeline.operators.base import Batch, TaskContext
from zephon_prep.pipeline.operators.pack import REMAINDER, PackTokens
from zephon_prep.pipeline.packers.remainder_format import decode_remainder
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.resources import WorkerResources
from zephon_prep.pipeline.stages.base import PendingOutput, Stage, create_task
from zephon_prep.pipeline.state import SplitBuild
from zephon_prep.pipeline.task import TaskOutput, TaskResult
from zephon_prep.pipeline.tokens.sequences import TokenSequences

READ_GROUP_BYTES = 4 << 20


class RemainderStage(Stage[list[StoredFile]]):
    name, description = "remainders", "packing remainders"

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return recipe.pack_remainders

    def plan(self, split: SplitBuild) -> dict[str, list[StoredFile]]:
        remainders = [file for receipt in split.get_receipts() for file in receipt.get_files(REMAINDER)]
        return {compute_digest(self.name, split.recipe.compute_digest(), remainders): remainders} if remainders else {}

    def create_tasks(self, pending: Sequence[PendingOutput[list[StoredFile]]]) -> list[SourceTask[object]]:
        return [
            create_task(partial(_pack_remainders, output, remainders), "the token remainders", 0, output.recipe)
            for _, output, remainders in pending
        ]


def _pack_remainders(output: TaskOutput, remainders: Sequence[StoredFile], _: ProgressCallback) -> TaskResult:
    context = TaskContext(replace(output.recipe, pack_remainders=False), WorkerResources(), output.directory)
    return output.write_batches(ChunkWriter(context, output.stage, [PackTokens]), _read_sequences(output, remainders))


def _read_sequences(output: TaskOutput, remainders: Sequence[StoredFile]) -> Iterator[Batch]:
    directory, lost_names = output.directory, []
    for group in group_by_bytes(remainders, lambda remainder: remainder.size, READ_GROUP_BYTES):
        contents = directory.storage.map(partial(_read_remainder, directory), group, directory.is_remote)
        lost_names += [remainder.filename for remainder, data in zip(group, contents, strict=True) if not data]
        if lost_names:  # the rest is still checked, so that one more attempt suffices
            continue
        sequences = TokenSequences.concatenate([decode_remainder(content, output.recipe) for content in contents])
        yield Batch(sequences.to_batch(), RowLocation("the token remainders", 0))
    if lost_names:
        raise StalePlanError(f"these token remainders of {directory} are missing or corrupt:{format_list(lost_names)}")


def _read_remainder(directory: DatasetDirectory, remainder: StoredFile) -> bytes:
    """Return the content, which is empty if the file is missing or corrupt."""
    with suppress(StalePlanError):
        return read_task_input(directory, remainder)
    return b""
