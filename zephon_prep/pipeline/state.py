"""The driver's state during a build: what all splits share, and the plan and receipts of each."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from zephon_prep.catalog.directory import DatasetDirectory, Head
from zephon_prep.catalog.publisher import Publisher
from zephon_prep.catalog.records import CURRENT_RULES, Receipt, Rules
from zephon_prep.engines.scheduler import Scheduler
from zephon_prep.errors import ShardError
from zephon_prep.options.build import BuildOptions
from zephon_prep.pipeline.aggregator import ReceiptAggregator
from zephon_prep.pipeline.plan import Unit, create_unit
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.resources import WorkerResources
from zephon_prep.pipeline.reuse import ReceiptFinder


@dataclass
class BuildContext:
    options: BuildOptions
    resources: WorkerResources
    scheduler: Scheduler
    publisher: Publisher
    rules: Rules = CURRENT_RULES
    generation: int = 0
    runs_preflight: bool = True  # otherwise an invalid shard fails only its own task
    listing_failures: Sequence[ShardError] = ()  # reported together with those of the conversion
    scheduled_keys: set[str] = field(default_factory=set)  # of the tasks that were run, or in a dry run would be
    fresh_receipts: dict[str, Receipt] = field(default_factory=dict)  # written by this run
    splits: Sequence[SplitBuild] = ()  # the main one first
    discarded_pass_count: int = 0  # conversions that found further JSON fields

    def create_recipe(self, split: str) -> Recipe:
        return self.resources.create_recipe(self.options, self.rules, split)


@dataclass(eq=False)
class SplitBuild:
    """One dataset that a build writes: the whole output, whose name is "", or one of its splits."""

    context: BuildContext
    name: str
    directory: DatasetDirectory
    head: Head | None
    units: list[Unit]
    deferred: list[str] = field(default_factory=list)  # by --min-age
    val_shards: dict[str, str] = field(default_factory=dict)
    stage_keys: dict[str, list[str]] = field(default_factory=dict)  # the receipt keys of each stage that has run
    recorded_keys: dict[str, list[str]] = field(default_factory=dict)  # the same, of a version that is being repaired

    @property
    def is_updated_alone(self) -> bool:
        """Whether this is one split of an output, and the others are not part of the build."""
        return bool(self.name) and self.directory.url.rstrip("/") == self.context.options.out.rstrip("/")

    @cached_property
    def recipe(self) -> Recipe:
        return self.context.create_recipe(self.name)

    @cached_property
    def aggregator(self) -> ReceiptAggregator:
        return ReceiptAggregator(self.units, self.recipe)

    @cached_property
    def finder(self) -> ReceiptFinder:
        published = self.head.version.receipts if self.head else []
        return ReceiptFinder(self.directory, published, self.context.scheduler, self.context.options.dry_run)

    def apply_rules(self) -> None:
        """Key the units by the recipe of the context's current rules, and forget the receipts of the earlier keys."""
        for name in ("recipe", "aggregator", "finder"):
            self.__dict__.pop(name, None)
        self.stage_keys.clear()
        self.units = [replace(unit, key=create_unit(unit.parts, self.recipe).key) for unit in self.units]

    def get_receipts(self, *stages: str) -> list[Receipt]:
        """Return the receipts of the finished tasks of `stages`, by default of all, in output order."""
        receipts = self.aggregator.receipts
        return [
            receipts[key] for stage in stages or self.stage_keys for key in self.stage_keys[stage] if key in receipts
        ]
