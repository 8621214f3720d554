"""What the published versions impose on a build: their rules, a rollback's hold, and changes that need --rebuild."""

import shlex

import msgspec

from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.output import OutputState, get_directory
from zephon_prep.catalog.records import CURRENT_RULES, Rules, Version
from zephon_prep.errors import PrepError, quote_name
from zephon_prep.options.build import BuildOptions
from zephon_prep.options.parsing import parse_options
from zephon_prep.options.transforms import list_transforms
from zephon_prep.options.values import list_values
from zephon_prep.pipeline.resources import get_dedup
from zephon_prep.pipeline.state import BuildContext
from zephon_prep.pipeline.transforms.chain import LABEL_SEPARATOR

_REMEDY = "If that is intended, run `build` with --rebuild."


class VersionPinnedError(PrepError):
    def __init__(self, directory: DatasetDirectory, restored_number: int | None) -> None:
        super().__init__(
            f"{directory} was rolled back to version {restored_number} and is held there, so nothing was published. "
            "Pass --release to end the hold."
        )


def get_rules(version: Version | None, rebuild: bool) -> Rules:
    """Return the rules for the version that follows `version`."""
    if version is None or rebuild:
        return CURRENT_RULES
    # Without a transform, the source row and the stored row have the same text.
    return version.rules if version.transform else msgspec.structs.replace(version.rules, split_source_rows=True)


def get_generation(state: OutputState, rebuild: bool) -> int:
    generation = next((version.generation for version in state.current.values()), 0)
    if not rebuild:
        return generation
    return 1 + max([generation, *(head.version.note.number for head in state.heads.values())])


def check_published_versions(context: BuildContext, state: OutputState, initial_state: OutputState) -> None:
    """Raise PrepError if this build must not replace the versions in `state`."""
    for name, version in state.current.items():
        directory, recipe = get_directory(state.root, name), context.create_recipe(version.split)
        is_new = name not in initial_state.current or initial_state.current[name].note.id != version.note.id
        if is_new and (version.recipe != recipe.compute_digest() or version.generation > context.generation):
            raise PrepError(f"another build has just published to {directory} with other options.")
        if version.held and (is_new or not context.options.release):
            if version.with_all_splits and (output_versions := state.list_versions()):
                raise VersionPinnedError(state.root, output_versions[-1].restores)
            raise VersionPinnedError(directory, version.note.restores)
        if context.options.rebuild:
            continue
        _check_removed_options(version, context.options, directory)
        if version.split and version.job.get("dedup") and _changes_dedup(version, context):
            raise PrepError(
                f"changing how --dedup compares rows could let copies of held-out rows into train. {_REMEDY}"
            )
        if recipe.val_fraction and recipe.reader and _changes_code(version, context):
            raise PrepError(
                f"with --reader, changing the reader, the transform, an input or the tokenizer could move rows "
                f"between the splits of {directory}. {_REMEDY}"
            )
        if recipe.val_fraction and _changes_split_key(version, context):
            subject = "its key's --cast" if context.rules.split_source_rows else "the transform or its input"
            raise PrepError(f"changing {subject} would move rows between the splits of {directory}. {_REMEDY}")


def _check_removed_options(version: Version, options: BuildOptions, directory: DatasetDirectory) -> None:
    previous = dict(version.job, transform=version.transform, reader=version.reader)
    if options.merge_splits and version.split and not previous.get("merge_splits"):
        raise PrepError(f"--merge-splits would move rows between the splits of {directory}. {_REMEDY}")
    if version.reader and options.reader is None:
        raise PrepError(
            f"{directory} was built with --reader {quote_name(version.reader)}. Without it, its sources would be "
            f"read differently. Pass it again. {_REMEDY}"
        )
    if version.transform and 0 < len(list_transforms(options.transform)) <= version.transform.count(LABEL_SEPARATOR):
        raise PrepError(
            f"{directory} was built with the transforms {quote_name(version.transform)}. With fewer, the data that "
            f"they removed would be published. Pass each again. {_REMEDY}"
        )
    names = ("transform", "columns", "tokenizer", "set", "where", "drop", "decontaminate", "dedup")
    omitted = {name: previous.get(name) for name in names if not getattr(options, name)}
    omitted["drop"] = {field: url for field, url in version.job.get("drop", {}).items() if field not in options.drop}
    if flags := [f"--{name} {shlex.quote(value)}" for name in names for value in list_values(omitted.get(name))]:
        alternative = "" if version.transform or version.reader else ", or run `reindex`, which repeats them"
        raise PrepError(
            f"{directory} was built with {' '.join(flags)}. Without these options, the data that they removed would be "
            f"published. Pass them again{alternative}. To build without them, run `build` with --rebuild."
        )


def _changes_split_key(version: Version, context: BuildContext) -> bool:
    options, key = context.options, context.options.split_field
    if context.rules.split_source_rows:
        previous, current = (
            {name: casts[name] for name in casts if name == key or name.startswith((f"{key}.", f"{key}["))}
            for casts in (version.job.get("cast", {}), options.cast)
        )
        return previous != current
    # The key is the transform's output. Only a digest of the earlier code is stored, inside that of the recipe.
    earlier = _get_earlier_options(version, options)
    names = ("columns", "cast", "transform_format", "text_field")
    if key != options.text_field or any(getattr(earlier, name) != getattr(options, name) for name in names):
        return True
    return context.resources.create_recipe(earlier, context.rules, version.split).compute_digest() != version.recipe


def _changes_dedup(version: Version, context: BuildContext) -> bool:
    return get_dedup(_get_earlier_options(version, context.options)) != get_dedup(context.options)


def _changes_code(version: Version, context: BuildContext) -> bool:
    """Return whether `context.resources` differ from those of `version`, which stores one digest for all of them."""
    earlier = _get_earlier_options(version, context.options)
    return context.resources.create_recipe(earlier, version.rules, version.split).compute_digest() != version.recipe


def _get_earlier_options(version: Version, options: BuildOptions) -> BuildOptions:
    """Return the options that built `version`, with the code of `options`."""
    unstored = {"out": options.out, "transform": options.transform, "reader": options.reader}
    return parse_options(BuildOptions, version.job | unstored)
