"""Assign shards to splits. Whatever is added later, no row moves from one split to another."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.output import OutputState, get_directory
from zephon_prep.catalog.records import Version
from zephon_prep.catalog.splits import TRAIN, VAL, Splits, is_valid_split_name
from zephon_prep.errors import PrepError, quote_name, raise_failures
from zephon_prep.options.build import BuildOptions
from zephon_prep.pipeline.source_changes import check_removed
from zephon_prep.pipeline.splits.val_shards import partition_shards, select_val_shards
from zephon_prep.sources.shards import Shard, SourceListing
from zephon_prep.sources.split_names import find_train_test_pair


class SplitAssignment(NamedTuple):
    name: str
    directory: DatasetDirectory
    shards: list[Shard]
    val_shards: dict[str, str]


def assign_splits(
    listing: SourceListing, state: OutputState, published: Mapping[str, str], options: BuildOptions
) -> tuple[dict[str, SplitAssignment], Splits | None]:
    """Return the datasets to build, by their keys in `state.heads`, and the record of the splits if there are any."""
    root, head = state.root, state.heads.get("")
    shards, earlier_names = listing.shards, {version.split for version in state.current.values()}
    if listing.only_split in earlier_names - ({VAL} if _encode_rule(options) else set()):  # the others may be gone
        shards = [replace(shard, split=listing.only_split) for shard in shards]
    if head and (version := head.version).split:
        shards = _select_split_shards(version, shards, options, root)
        return {"": SplitAssignment(version.split, root, shards, version.val_shards)}, None
    if options.val_shards:
        raise_failures(listing.failures)  # the last shards are unknown
    groups, record = _divide_shards(shards, options, state.record, root, published)
    if record and head:
        raise PrepError(f"{root} holds a dataset without splits. Build the splits into a new directory.")
    if record:
        root.reject_foreign_files(root.list_sizes())
    for name in groups.keys() - state.heads.keys():
        directory = get_directory(root, name)
        if not (unrecorded := name and directory.read_head()):
            directory.reject_foreign_files(directory.list_sizes())
        elif unrecorded.version.split:
            state.heads[name] = unrecorded  # a split that format 1 left behind, or one that another run added
        else:
            raise PrepError(
                f"{directory} holds a dataset that was built on its own. Build the splits into a new directory."
            )
    val_shards = record.val_shards if record else {}
    return {name: SplitAssignment(name, get_directory(root, name), groups[name], val_shards) for name in groups}, record


def _divide_shards(
    shards: Sequence[Shard],
    options: BuildOptions,
    earlier: Splits | None,
    root: DatasetDirectory,
    published: Mapping[str, str],
) -> tuple[dict[str, list[Shard]], Splits | None]:
    """The shards of each split, the main one first, and their record. Without splits, the one name is ""."""
    groups, rule = _group_by_source_split(shards, options), _encode_rule(options)
    if earlier and not (rule or any(groups)):
        made = (
            f"with {_describe_rule(earlier.rule)}"
            if earlier.rule
            else "from a {split} template or the sources' own split names"
        )
        raise PrepError(f"{root} holds splits that were made {made}. Build a dataset without splits elsewhere.")
    if earlier and earlier.rule != rule and not options.rebuild:
        made = f"with {_describe_rule(earlier.rule)}" if earlier.rule else "from the sources' own splits alone"
        raise PrepError(
            f"{root} holds splits that were made {made}. Another rule would move rows between them: "
            "keep that one, or pass --rebuild."
        )
    val_shards = dict(earlier.val_shards) if earlier and not options.rebuild else {}
    if rule:
        whole = groups.pop("", None) or groups.pop(TRAIN, None)
        if whole is None or VAL in groups:
            has = "already have a val split" if whole else "have no train split"
            raise PrepError(f"{_describe_rule(rule)} divides train into train and val, but the sources {has}.")
        groups[TRAIN] = groups[VAL] = whole
        if options.val_shards:
            val_shards = select_val_shards(whole, options.val_shards, val_shards, published)
            groups[TRAIN], groups[VAL] = partition_shards(whole, val_shards)
    if not any(groups):
        return {"": list(shards)}, None
    names = sorted(groups, key=lambda name: (name != TRAIN, name))
    if earlier:
        lost = [f"every shard of the split {quote_name(name)}" for name in earlier.splits if name not in groups]
        check_removed(lost, options)
    return {name: groups[name] for name in names}, Splits(names, rule, val_shards)


def _select_split_shards(
    version: Version, shards: Sequence[Shard], options: BuildOptions, directory: DatasetDirectory
) -> list[Shard]:
    """For one split on its own, which may have been copied away from the others."""
    earlier = Splits([version.split], _encode_rule(options), version.val_shards)
    groups, record = _divide_shards(
        shards, options, earlier, directory, dict.fromkeys(version.val_shards, "") | version.sources
    )
    if record and record.val_shards != version.val_shards:  # only both splits together can tell a move from a namesake
        raise PrepError(
            f"a held-out shard of {directory} is gone or has moved. Reindex the directory that holds the splits."
        )
    if version.split not in groups:
        raise PrepError(f"no shard is left for the split {quote_name(version.split)}.")
    return groups[version.split]


def _group_by_source_split(shards: Sequence[Shard], options: BuildOptions) -> dict[str, list[Shard]]:
    groups = defaultdict(list)
    for shard in shards:
        name = None if options.merge_splits else shard.split
        if name is not None and not is_valid_split_name(name):
            raise PrepError(
                f"{shard.entry.location} is in the split {quote_name(name)}, which cannot name a directory."
            )
        groups[name or ""].append(shard)
    if "" in groups and (other := next(filter(None, groups), None)):
        raise PrepError(
            f"{groups[''][0].entry.location} belongs to no split, "
            f"but {groups[other][0].entry.location} is in {quote_name(other)}. "
            "Leave it out with a glob, give every source a {split}, or pass --merge-splits."
        )
    undivided = [] if options.merge_splits else groups.get("", [])
    pair = find_train_test_pair(shard.entry.location for shard in undivided)
    if pair := pair or find_train_test_pair(shard.name for shard in undivided if "/" not in shard.name):
        raise PrepError(
            f"{pair[0]} and {pair[1]} seem to belong to different splits. Keep them "
            "apart with a template such as 'data/{split}-{idx:05d}.parquet' or 'data/{split}/{name}.jsonl', "
            "choose one with a glob, or mix them with --merge-splits."
        )
    return dict(groups)


def _encode_rule(options: BuildOptions) -> str:
    if options.val_fraction:
        return f"--val-fraction {options.val_fraction} --text-field {options.split_field}"
    return f"--val-shards {options.val_shards}" if options.val_shards else ""


def _describe_rule(rule: str) -> str:
    """The stored form names the hashed field as format 1 did."""
    return rule.replace(" --text-field ", " --val-key ", 1)
