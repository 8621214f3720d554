"""Decide for each row whether an earlier row matches it, and store the drop list of each group of rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from xxhash import xxh3_128_hexdigest

from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.files import read_task_input, store_file
from zephon_prep.catalog.records import Receipt, StoredFile, compute_digest
from zephon_prep.catalog.samples import SAMPLES_PER_REASON
from zephon_prep.engines.engine import ProgressCallback
from zephon_prep.engines.grouping import group_by_bytes
from zephon_prep.engines.scheduler import SourceTask
from zephon_prep.errors import PrepError
from zephon_prep.pipeline.stages.base import PendingOutput, Stage, create_task
from zephon_prep.pipeline.stages.dedup.candidates import Inbox, SignatureGroup, exchange_candidates, read_candidates
from zephon_prep.pipeline.stages.dedup.held_out import (
    HeldOutSignatureStage,
    is_training_split,
    list_held_out_segments,
    list_segments,
    order_splits,
)
from zephon_prep.pipeline.stages.dedup.matching import Matcher
from zephon_prep.pipeline.stages.dedup.signatures import read_signatures
from zephon_prep.pipeline.stages.dedup.signing import SignatureStage
from zephon_prep.pipeline.state import SplitBuild
from zephon_prep.pipeline.task import TaskOutput, TaskResult

DROP_LIST = "drops"  # the kind of file, which has a bit for each row of a group
MAX_GROUP_RECORDS = 1_200_000  # rows times bands, which bounds a task's memory
MAX_GROUP_FILES = 128


class DropListSlice(NamedTuple):
    """The part of a group's drop list that belongs to one signature file."""

    file: StoredFile
    start: int
    row_count: int
    digest: str

    def read_mask(self, directory: DatasetDirectory) -> npt.NDArray[np.bool_]:
        bits = np.unpackbits(np.frombuffer(read_task_input(directory, self.file), np.uint8))
        mask = bits[self.start : self.start + self.row_count].view(np.bool_)
        if _compute_mask_digest(mask) != self.digest:  # a repair keeps the drop lists, although a unit may have changed
            raise PrepError(f"the sources of {directory} no longer fit its drop lists. Run `zephon-prep reindex`.")
        return mask


def _compute_mask_digest(mask: npt.NDArray[np.bool_]) -> str:
    return xxh3_128_hexdigest(mask.tobytes())


def iter_drop_lists(split: SplitBuild) -> Iterator[DropListSlice]:
    """Yield the drop list of each signature file of `split`."""
    segments = iter(list_segments(split))
    for receipt in split.get_receipts(MatchStage.name):
        start = 0
        for digest, segment in zip(receipt.drop_digests, segments, strict=False):
            yield DropListSlice(receipt.files[0], start, segment.file.rows, digest)
            start += segment.file.rows


class MatchStage(Stage[int]):
    """A task's input is the index of a group. Its key covers only the rows up to its own."""

    name, description = "match", "matching"
    is_enabled = staticmethod(SignatureStage.is_enabled)

    def plan(self, split: SplitBuild) -> dict[str, int]:
        if split.recorded_keys and split.name:  # a repair sees neither the other splits nor the rows once held out
            return dict.fromkeys(split.recorded_keys[self.name], -1)
        return {group.digest: index for index, (owner, group) in enumerate(self._groups) if owner is split}

    def create_tasks(self, pending: Sequence[PendingOutput[int]]) -> list[SourceTask[object]]:
        main, indices = self.context.splits[0], [item.input for item in pending]
        if min(indices) < 0:
            raise PrepError(f"{main.directory} has lost its drop lists. Reindex the directory that holds the splits.")
        groups = [group for _, group in self._groups[: max(indices) + 1]]
        inboxes = exchange_candidates(main, groups, self._matcher, groups[min(indices)].start)
        origin = next(group.start for owner, group in self._groups if owner)
        tasks = []
        for split, output, index in pending:
            work = _MatchTask(output, groups[index], inboxes[index], self._matcher, origin, is_training_split(split))
            tasks.append(create_task(work, f"group {index + 1:,} of --dedup", 0, output.recipe))
        return tasks

    @cached_property
    def _matcher(self) -> Matcher:
        dedup = self.context.splits[0].recipe.dedup
        assert dedup
        return Matcher(dedup)

    @cached_property
    def _groups(self) -> list[tuple[SplitBuild | None, SignatureGroup]]:
        """The groups in order, each with its split. The first, without one, have rows that were once held out."""
        splits = order_splits(self.context.splits)
        held_out = {segment.file for segment in list_held_out_segments(splits)}
        recorded = list_segments(splits[-1], HeldOutSignatureStage.name) if is_training_split(splits[-1]) else []
        former = [segment for segment in recorded if segment.file not in held_out]
        groups: list[tuple[SplitBuild | None, SignatureGroup]] = []
        start, digest = 0, compute_digest(self.name, splits[0].recipe.dedup)
        max_rows = MAX_GROUP_RECORDS // self._matcher.band_count
        for owner, all_segments in [(None, former), *((split, list_segments(split)) for split in splits)]:
            for segments in group_by_bytes(all_segments, lambda segment: segment.file.rows, max_rows, MAX_GROUP_FILES):
                role = None if owner is None else is_training_split(owner)
                digest = compute_digest(digest, role, [segment.file.filename for segment in segments])
                groups.append((owner, group := SignatureGroup(start, segments, digest)))
                start += group.row_count
        return groups


@dataclass(frozen=True)
class _MatchTask:
    output: TaskOutput
    group: SignatureGroup
    inbox: Inbox
    matcher: Matcher
    origin: int  # the position of the first row that is in a split
    is_training: bool

    def __call__(self, report_progress: ProgressCallback) -> TaskResult:
        signatures, start = read_signatures(self.group.segments), self.group.start
        matches = self.matcher.find_matches(signatures)
        is_dropped = matches >= 0
        matches += start - self.origin
        earlier, later, values = read_candidates(self.inbox, signatures.values.shape[1])
        is_match = self.matcher.verify_pairs(values, signatures.values[later - start])
        is_match &= self.is_training | (earlier >= self.origin)  # a row that was once held out displaces only train's
        is_dropped[later[is_match] - start] = True
        matches[later[is_match] - start] = earlier[is_match] - self.origin
        receipt = Receipt(self.output.key)
        receipt.files = [store_file(self.output.directory, DROP_LIST, np.packbits(is_dropped).data)]
        edges = accumulate((segment.file.rows for segment in self.group.segments), initial=0)
        masks = (is_dropped[first:stop] for first, stop in pairwise(edges))
        receipt.drop_digests = list(map(_compute_mask_digest, masks))
        sampled = np.flatnonzero(is_dropped & (matches >= 0))[:SAMPLES_PER_REASON].tolist()
        receipt.duplicate_pairs = [(index + start - self.origin, int(matches[index])) for index in sampled]
        return self.output.store_receipt(receipt)
