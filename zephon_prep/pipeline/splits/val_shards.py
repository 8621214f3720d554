"""--val-shards: which shards are held out."""

from collections.abc import Collection, Mapping, Sequence

from zephon_prep.catalog.splits import TRAIN, VAL
from zephon_prep.errors import PrepError, format_count, format_list
from zephon_prep.sources.shards import Shard


def select_val_shards(
    shards: Sequence[Shard], count: int, recorded: Mapping[str, str], published: Collection[str]
) -> dict[str, str]:
    """Return the names of the held-out shards by location: those `recorded`, or at first the last `count`.

    If no `published` location is left, the sources have moved, and the last shard of each recorded name is held out.
    """
    if not recorded:
        if count >= len(shards):
            raise PrepError(
                f"--val-shards {count} leaves nothing of {format_count(len(shards), 'shard')} to train on. "
                "Hold out fewer, or use --val-fraction."
            )
        return {shard.entry.location: shard.name for shard in shards[-count:]}
    if any(shard.entry.location in published or shard.entry.location in recorded for shard in shards):
        return dict(recorded)
    locations = {shard.name: shard.entry.location for shard in shards}
    return {locations.get(name, location): name for location, name in recorded.items()}


def partition_shards(shards: Sequence[Shard], recorded: Mapping[str, str]) -> tuple[list[Shard], list[Shard]]:
    train, val = ([shard for shard in shards if (shard.entry.location in recorded) == is_val] for is_val in (0, 1))
    if not (train and val):
        raise PrepError(
            f"no shard is left for {TRAIN if val else VAL}. Restore the shards, or choose the held-out ones again with "
            f"`build --rebuild`. These were held out:{format_list(list(recorded))}"
        )
    return train, val
