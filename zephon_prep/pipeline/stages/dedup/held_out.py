"""Record the signatures of all rows that were ever held out, so that their copies stay out of the training splits."""

import re
from collections.abc import Sequence
from functools import partial

from zephon_prep.catalog.files import read_task_input, store_file
from zephon_prep.catalog.records import Receipt, StoredFile, Version, compute_digest
from zephon_prep.engines.engine import ProgressCallback
from zephon_prep.engines.grouping import group_by_bytes
from zephon_prep.engines.scheduler import SourceTask
from zephon_prep.errors import PrepError
from zephon_prep.pipeline.stages.base import PendingOutput, Stage, create_task
from zephon_prep.pipeline.stages.dedup.signatures import SIGNATURES, SignatureSegment
from zephon_prep.pipeline.stages.dedup.signing import SignatureStage
from zephon_prep.pipeline.state import SplitBuild
from zephon_prep.pipeline.task import TaskOutput, TaskResult

MAX_TASK_BYTES = 64 << 20
_TRAINING_WORD = re.compile(r"(?<![a-z])(pre)?train", re.I)
_HELD_OUT_WORD = re.compile(r"(?<![a-z])(test|val|dev|eval)", re.I)
_SIGNATURE_OPTIONS = ("dedup", "dedup_key", "similarity", "text_field", "messages_field")


def is_training_split(split: SplitBuild) -> bool:
    """Return whether the name is like train or train_sft, and unlike train_eval. A dataset without splits counts."""
    return not split.name or bool(_TRAINING_WORD.search(split.name) and not _HELD_OUT_WORD.search(split.name))


def order_splits(splits: Sequence[SplitBuild]) -> list[SplitBuild]:
    """Return splits such as test first and the training splits last, so that a held-out copy is kept."""
    return sorted(
        splits, key=lambda split: (is_training_split(split), not _HELD_OUT_WORD.search(split.name), split.name)
    )


def list_segments(split: SplitBuild, stage: str = SignatureStage.name) -> list[SignatureSegment]:
    receipts = split.get_receipts(stage)
    return [SignatureSegment(split.directory, file) for receipt in receipts for file in receipt.get_files(SIGNATURES)]


def list_held_out_segments(splits: Sequence[SplitBuild]) -> list[SignatureSegment]:
    return [segment for split in splits if not is_training_split(split) for segment in list_segments(split)]


def list_later_records(target: Version, current: Version) -> list[Receipt]:
    """Return the records of held-out rows that a rollback from `current` to `target` must keep."""
    settings = [(version.generation, *map(version.job.get, _SIGNATURE_OPTIONS)) for version in (target, current)]
    if settings[0] != settings[1]:
        return []
    restored = _get_records(target)
    return [receipt for key, receipt in _get_records(current).items() if key not in restored]


def _get_records(version: Version) -> dict[str, Receipt]:
    return {receipt.key: receipt for receipt in version.receipts if receipt.stage == HeldOutSignatureStage.name}


class HeldOutSignatureStage(Stage[list[StoredFile]]):
    """A training split records the signatures of all splits. While there is none, each split records its own."""

    name, description = "held-out", "recording held-out rows"
    is_enabled = staticmethod(SignatureStage.is_enabled)

    def plan(self, split: SplitBuild) -> dict[str, list[StoredFile]]:
        if split.recorded_keys:
            return {}
        splits, inputs = self.context.splits, self._get_published_files(split)
        if is_training_split(split):
            self._check_returning_split(split)
            files = self._list_files(splits)
        else:
            files = [] if any(map(is_training_split, splits)) else self._list_files([split])
        recorded = {file for group in inputs.values() for file in group}
        new_files = (file for file in dict.fromkeys(files) if file not in recorded)
        groups = group_by_bytes(new_files, lambda file: file.size, MAX_TASK_BYTES)
        return inputs | {compute_digest(self.name, group): group for group in groups}

    def create_tasks(self, pending: Sequence[PendingOutput[list[StoredFile]]]) -> list[SourceTask[object]]:
        tasks, sources = [], self._find_stored_segments()
        for split, output, files in pending:
            missing = [file for file in files if not split.finder.has_file(file)]
            if any(file not in sources for file in missing):
                raise PrepError(
                    f"{split.directory} has lost its record of rows that were held out, so --dedup could let their "
                    "copies into train. Restore _prep/files/, or run `build` with --rebuild."
                )
            copies = [sources[file] for file in missing if sources[file].directory != split.directory]
            tasks.append(
                create_task(
                    partial(_copy_signatures, output, files, copies), "the held-out signatures", 0, output.recipe
                )
            )
        return tasks

    def _get_published_files(self, split: SplitBuild) -> dict[str, list[StoredFile]]:
        records = _get_records(split.head.version) if split.head and not self.context.options.rebuild else {}
        return {key: receipt.files for key, receipt in records.items()}

    def _list_files(self, splits: Sequence[SplitBuild]) -> list[StoredFile]:
        """Return the signatures that `splits` have recorded, and those of their current held-out rows."""
        recorded = [file for split in splits for files in self._get_published_files(split).values() for file in files]
        return recorded + [segment.file for segment in list_held_out_segments(splits)]

    def _find_stored_segments(self) -> dict[StoredFile, SignatureSegment]:
        recorded = [
            SignatureSegment(split.directory, file)
            for split in self.context.splits
            for files in self._get_published_files(split).values()
            for file in files
            if split.finder.has_file(file)
        ]
        return {segment.file: segment for segment in [*recorded, *list_held_out_segments(self.context.splits)]}

    def _check_returning_split(self, split: SplitBuild) -> None:
        """Raise PrepError if the training split `split` was removed, and with it the only complete record."""
        version = split.head.version if split.head else None
        if not (version and version.removed and version.job.get("dedup")):
            return
        others = filter(is_training_split, self.context.splits)
        if version.generation == self.context.generation and not any(map(self._get_published_files, others)):
            raise PrepError(
                f"{split.directory} was removed with its record of rows that were held out, so --dedup could let "
                "their copies into it. Roll back to a version that has this split, or run `build` with --rebuild."
            )


def _copy_signatures(
    output: TaskOutput, files: list[StoredFile], sources: Sequence[SignatureSegment], _: ProgressCallback
) -> TaskResult:
    directory = output.directory
    directory.storage.map(
        lambda source: store_file(directory, SIGNATURES, read_task_input(*source)), sources, directory.is_remote
    )
    return output.store_receipt(Receipt(output.key, files=files))
