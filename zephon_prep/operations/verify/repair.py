"""Repair a dataset by running its stages again, without the receipts of its corrupt chunks.

A chunk's name is a digest of its content, so a source that has changed since cannot overwrite what was published.
"""

from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.publisher import Publisher, retry_until_published
from zephon_prep.catalog.records import Receipt, Rules, Version
from zephon_prep.engines.scheduler import Scheduler
from zephon_prep.errors import PrepError
from zephon_prep.formats.litdata.index import get_decompressed_name
from zephon_prep.options.build import BuildOptions
from zephon_prep.pipeline.listing_rules import get_listing_rules
from zephon_prep.pipeline.plan import Part, Unit, create_unit
from zephon_prep.pipeline.published_versions import get_rules
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.resources import WorkerResources
from zephon_prep.pipeline.stages.registry import run_stages
from zephon_prep.pipeline.stages.spills import delete_scratch
from zephon_prep.pipeline.state import BuildContext, SplitBuild
from zephon_prep.sources.listing import list_shards

_CHANGED = "no longer gives the recorded chunks: it, or pyarrow, has changed. Run `zephon-prep reindex`."


def repair_chunks(
    directory: DatasetDirectory, version: Version, corrupt: Collection[str], options: BuildOptions, scheduler: Scheduler
) -> list[str]:
    """Write the `corrupt` chunks of `version` again, and return the reasons why any could not be."""
    with Publisher() as publisher:
        rules = get_rules(version, rebuild=False)
        context = BuildContext(
            options, WorkerResources.resolve(options), scheduler, publisher, rules, runs_preflight=False
        )
        recipe = context.create_recipe(version.split)
        _check_recipe(recipe, version, directory)
        publisher.acquire_lease(directory)
        unit_receipts = [receipt for receipt in version.receipts if receipt.parts]
        keys = [receipt.key for receipt in unit_receipts]
        units = dict(zip(keys, _recreate_units(unit_receipts, options, recipe, rules), strict=True))

        def attempt_repair() -> set[str]:
            split = SplitBuild(context, version.split, directory, None, list(units.values()))
            split.finder.is_intact |= dict.fromkeys(corrupt, False)
            for receipt in version.receipts:
                split.recorded_keys.setdefault(receipt.stage, []).append(receipt.key)
                # Intact receipts count for the current sources, whatever has changed. They are not stored as such.
                if ((unit := units.get(receipt.key)) and unit.unreadable_reason) or split.finder.has_files(receipt):
                    split.aggregator.add(replace(receipt, key=unit.key) if unit else receipt)
            run_stages(context, [split])
            return {chunk.filename for receipt in context.fresh_receipts.values() for chunk in receipt.chunks}

        try:
            unrepaired, reasons = set(corrupt) - retry_until_published(directory, attempt_repair), []
        except PrepError as error:
            unrepaired, reasons = set(), [str(error)]
        for name in directory.list_sizes().keys() & corrupt:
            if (copy := get_decompressed_name(name)) != name:
                directory.storage.delete(directory.get_path(copy))  # or litdata would keep reading it
    delete_scratch(directory)
    for receipt in version.receipts:
        if any(chunk.filename in unrepaired for chunk in receipt.chunks):
            unit = units.get(receipt.key)
            reasons.append((unit and unit.unreadable_reason) or f"{unit or 'some source'} {_CHANGED}")
    return list(dict.fromkeys(reasons))


def _check_recipe(recipe: Recipe, version: Version, directory: DatasetDirectory) -> None:
    if tokens := recipe.tokens:
        recorded = version.config["tokenizer"]
        if (recorded["sha256"], recorded.get("overrides_sha256")) != (tokens.tokenizer_sha256, tokens.overrides_sha256):
            raise PrepError(
                f"this is not the tokenizer that {directory} was built with: its tokenizer.json, or the overrides "
                "in its tokenizer_config.json, differ. Pass the original with --tokenizer, or run `reindex`."
            )
        if recorded.get("chat_template_sha256") != tokens.chat_template_sha256:
            raise PrepError(
                f"this is not the chat template that {directory} was built with. "
                "Pass the original with --chat-template, or run `reindex`."
            )
    if recipe.compute_digest() != version.recipe:
        raise PrepError(
            f"the transform is not as it was when {directory} was built, so it cannot repair it. "
            "Pass the code of that time, or convert the sources again with `zephon-prep reindex`."
        )


def _recreate_units(receipts: Sequence[Receipt], options: BuildOptions, recipe: Recipe, rules: Rules) -> Iterator[Unit]:
    """Yield the unit of each receipt, from the sources as they are now."""
    listing = list_shards(
        options.sources, options.create_source_storage(), options.out, None, True, get_listing_rules(options, rules)
    )
    shards = {shard.entry.location: shard for shard in listing.shards}
    for receipt, following in zip(receipts, [*receipts[1:], None], strict=True):
        if missing := [part.location for part in receipt.parts if part.location not in shards]:
            yield Unit(receipt.key, [], f"{missing[0]} is gone, so its chunks cannot be made again.")
            continue
        parts, first = [Part(shards[part.location]) for part in receipt.parts], receipt.parts[0]
        end = following.parts[0].start if following and following.parts[0].location == first.location else None
        if first.start or end:
            parts = [Part(parts[0].shard, first.start, end or parts[0].shard.entry.size)]
        yield create_unit(parts, recipe)
