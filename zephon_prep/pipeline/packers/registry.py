"""The packers, by the name that a recipe stores."""

from zephon_prep.pipeline.packers.base import Packer
from zephon_prep.pipeline.packers.best_fit import BestFitPacker
from zephon_prep.pipeline.packers.concat import ConcatPacker
from zephon_prep.pipeline.packers.unpacked import IdentityPacker

PACKERS: dict[str, type[Packer]] = {"concat": ConcatPacker, "best-fit": BestFitPacker, "none": IdentityPacker}
