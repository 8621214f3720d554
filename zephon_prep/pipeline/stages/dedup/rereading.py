"""The base of the stages that need the rows of signed units."""

from abc import abstractmethod
from collections.abc import Sequence

from zephon_prep.catalog.records import Receipt
from zephon_prep.errors import PrepError
from zephon_prep.pipeline.source_changes import must_read_again
from zephon_prep.pipeline.stages.base import PendingOutput, Stage, StageInputChangedError
from zephon_prep.pipeline.stages.dedup.signing import SignatureStage
from zephon_prep.pipeline.stages.dedup.stored_rows import SignedUnit
from zephon_prep.pipeline.stages.runner import create_scratch_check, run_stage
from zephon_prep.pipeline.state import SplitBuild
from zephon_prep.pipeline.task import TaskOutput
from zephon_prep.storage import Entry


def list_signed_units(split: SplitBuild) -> list[SignedUnit]:
    return [
        SignedUnit(unit, receipt, TaskOutput(split.name, receipt.stage, unit.key, split.recipe, split.directory))
        for unit, receipt in zip(split.units, split.get_receipts(SignatureStage.name), strict=True)
    ]


class RereadingStage[Input](Stage[Input]):
    is_enabled = staticmethod(SignatureStage.is_enabled)

    @abstractmethod
    def list_units(self, task_input: Input) -> Sequence[SignedUnit]: ...

    def is_reusable(self, split: SplitBuild, task_input: Input, receipt: Receipt) -> bool:
        """Unless a unit's rows were stored, its key does not show a change in a field that is not compared."""
        units = (signed.unit for signed in self.list_units(task_input) if signed.receipt.key_digest)
        entries = (part.shard.entry for unit in units if not unit.unreadable_reason for part in unit.parts)
        return not any(must_read_again(entry, self.context.options) for entry in entries)

    def restore_inputs(self, pending: Sequence[PendingOutput[Input]]) -> bool:
        """Sign again the units whose stored rows are gone, so that rows and signatures come from the same run."""
        units, splits = self._list_pending_units(pending), self.context.splits
        if not any(signed.receipt.scratch for signed in units):
            return False
        has_scratch = {split.name: create_scratch_check(split) for split in splits}
        if not (stale := [signed for signed in units if not has_scratch[signed.output.split](signed.receipt)]):
            return False
        run_stage(SignatureStage(self.context), splits, restored_keys={signed.unit.key for signed in stale})
        receipts = {split.name: split.aggregator.receipts for split in splits}
        if any(receipts[signed.output.split][signed.unit.key] != signed.receipt for signed in stale):
            raise StageInputChangedError  # as with a nondeterministic transform
        return False

    def check_inputs(self, pending: Sequence[PendingOutput[Input]]) -> list[Entry]:
        units = [signed.unit for signed in self._list_pending_units(pending) if signed.receipt.key_digest]
        if reason := next(filter(None, (unit.unreadable_reason for unit in units)), None):
            raise PrepError(reason)
        return [part.shard.entry for unit in units for part in unit.parts]

    def _list_pending_units(self, pending: Sequence[PendingOutput[Input]]) -> list[SignedUnit]:
        return [signed for item in pending for signed in self.list_units(item.input)]
