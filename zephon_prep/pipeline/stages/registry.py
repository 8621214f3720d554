"""The stages of a build, in order."""

from collections.abc import Sequence
from typing import Any

from zephon_prep.pipeline.stages.base import Stage, StageInputChangedError
from zephon_prep.pipeline.stages.convert import ConvertStage
from zephon_prep.pipeline.stages.dedup.held_out import HeldOutSignatureStage
from zephon_prep.pipeline.stages.dedup.match import MatchStage
from zephon_prep.pipeline.stages.dedup.samples import DuplicateSampleStage
from zephon_prep.pipeline.stages.dedup.signing import SignatureStage
from zephon_prep.pipeline.stages.dedup.write import DeduplicateStage
from zephon_prep.pipeline.stages.json_rules import (
    TransformFailedError,
    add_remaining_fields,
    drop_regular_fields,
)
from zephon_prep.pipeline.stages.remainders import RemainderStage
from zephon_prep.pipeline.stages.runner import run_stage
from zephon_prep.pipeline.stages.shuffle import GatherStage, ScatterStage
from zephon_prep.pipeline.state import BuildContext, SplitBuild

STAGES: list[type[Stage[Any]]] = [
    ConvertStage,
    ScatterStage,
    SignatureStage,
    HeldOutSignatureStage,
    MatchStage,
    DuplicateSampleStage,
    DeduplicateStage,
    GatherStage,
    RemainderStage,
]


def run_stages(context: BuildContext, splits: Sequence[SplitBuild]) -> None:
    context.splits = splits
    drop_regular_fields(context, splits)
    while True:  # each repetition has more JSON fields, or more stored rows
        try:
            for stage in STAGES:
                if stage.is_enabled(splits[0].recipe):
                    run_stage(stage(context), splits)
        except StageInputChangedError:
            continue
        except TransformFailedError as error:
            add_remaining_fields(context, splits, str(error))
        else:
            return
