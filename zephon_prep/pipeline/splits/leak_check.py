"""--val-shards: stop if a row has left the held-out shards and appears in a train shard.

The hashes are stored beside train's versions and not in them, so recording them publishes nothing.
"""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np
import numpy.typing as npt

from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.records import compute_digest
from zephon_prep.catalog.splits import TRAIN, VAL
from zephon_prep.engines.engine import ProgressCallback
from zephon_prep.engines.scheduler import SourceTask
from zephon_prep.errors import NotFoundError, PrepError, ShardError, format_count, format_list
from zephon_prep.pipeline.plan import Part, Unit, plan_units
from zephon_prep.pipeline.source_changes import must_read_again
from zephon_prep.pipeline.state import SplitBuild
from zephon_prep.pipeline.transforms.transform import Transform
from zephon_prep.pipeline.unit_reader import open_listed_shard
from zephon_prep.schema.canonical import encode_canonically
from zephon_prep.sources.shards import Shard
from zephon_prep.storage import Storage, urls

type Hashes = npt.NDArray[np.uint64]


class HeldOutRows(msgspec.Struct):
    sources: str  # a digest of the held-out shards that `current` was read from
    current: bytes  # sorted little-endian uint64
    departed: bytes  # the same, of the rows that were held out once and are no longer in a held-out shard


def check_held_out_rows(splits: Sequence[SplitBuild], shards: Sequence[Shard]) -> None:
    """Raise PrepError if train would gain a held-out row, and otherwise update the record. val may be absent."""
    train, val = ({split.name: split for split in splits}.get(name) for name in (TRAIN, VAL))
    if not (options := splits[0].context.options).val_shards:
        return
    if not train:
        if val and not _has_published_rows(val):  # its rows would be missing from train's record
            raise PrepError(
                f"the held-out shards of {val.directory} have changed. Reindex the directory that holds the splits."
            )
        return
    url = train.directory.get_held_out_path(train.context.generation)
    val_shards = [shard for shard in shards if shard.entry.location in train.val_shards]
    sources = compute_digest(
        [(shard.entry.location, shard.entry.identity, shard.entry.ctime_ns) for shard in val_shards],
        *filter(None, [train.recipe.reader, *(shard.parameters for shard in val_shards)]),
    )
    record = None if options.rebuild or not train.head else _read_record(train.directory, url)
    if record is None and train.head and not options.rebuild and not (val and _has_published_rows(val)):
        if not val and _has_published_rows(train):
            return
        raise PrepError(
            f"{train.directory} has no record of its held-out rows yet, and the held-out shards may have changed. "
            "Restore them and reindex the directory that holds the splits, or run `build` with --rebuild."
        )
    previous = record or HeldOutRows("", b"", b"")
    current, departed = np.frombuffer(previous.current, "<u8"), np.frombuffer(previous.departed, "<u8")
    deferred = {*train.deferred, *(val.deferred if val else ())}
    if sources != previous.sources or any(must_read_again(shard.entry, options) for shard in val_shards):
        readable = [shard for shard in val_shards if shard.entry.location not in deferred]
        hashes = _hash_rows(plan_units(readable, train.recipe), None, train)
        unread = current if len(readable) < len(val_shards) else current[:0]
        ever, current = np.union1d(current, departed), np.unique(np.concatenate([unread, *hashes.values()]))
        departed = np.setdiff1d(ever, current, assume_unique=True)
    published = train.head.version.receipts if train.head else []
    unchanged = {receipt.key for receipt in published if receipt == train.aggregator.receipts.get(receipt.key)}
    units = [unit for unit in train.units if not unit.unreadable_reason]
    changed_units, is_deferred = (
        [unit for unit in units if unit.key not in unchanged],
        deferred & train.val_shards.keys(),
    )
    _reject_leaks(changed_units if departed.tobytes() == previous.departed else units, departed, train)
    if is_deferred:  # any of a deferred shard's rows may have left it
        _reject_leaks(changed_units, current, train)
    updated = HeldOutRows("" if is_deferred else sources, current.tobytes(), departed.tobytes())
    if updated != record:
        train.directory.storage.put(url, msgspec.msgpack.encode(updated))


def _reject_leaks(units: Sequence[Unit], held_out: Hashes, train: SplitBuild) -> None:
    leaks = _hash_rows(units, held_out, train) if len(held_out) else {}
    if lines := [f"{location}: {format_count(len(rows), 'row')}" for location, rows in leaks.items() if len(rows)]:
        raise PrepError(
            "rows that were held out are now in these train shards. Restore the held-out shards, remove those "
            f"rows, or choose the held-out shards again with `build --rebuild`:{format_list(sorted(lines))}"
        )


def _has_published_rows(split: SplitBuild) -> bool:
    """Return whether the sources are those of the published version, or have given the same chunks."""
    if split.head is None:
        return False
    receipts, version = split.get_receipts(), split.head.version
    sources = {part.location: part.identity for receipt in receipts for part in receipt.parts}
    return sources == version.sources or [chunk for receipt in receipts for chunk in receipt.chunks] == version.chunks


def _read_record(directory: DatasetDirectory, url: str) -> HeldOutRows | None:
    with suppress(NotFoundError):
        try:
            return msgspec.msgpack.decode(directory.storage.read(url), type=HeldOutRows)
        except msgspec.DecodeError:
            raise PrepError(f"{urls.redact_url(url)} is damaged. Restore it, or run `build` with --rebuild.") from None
    return None


def _hash_rows(units: Sequence[Unit], selection: Hashes | None, split: SplitBuild) -> dict[str, Hashes]:
    if not units:
        return {}
    options, parts = split.context.options, [part for unit in units for part in unit.parts]
    entries = [part.shard.entry for part in parts]
    reader = split.context.resources.reader
    tasks = [SourceTask(partial(_RowHashTask, unit.parts, selection, reader), unit, unit.size) for unit in units]
    storage, directory = options.create_source_storage(), split.directory.url
    slices: dict[str, list[Hashes]] = {}
    scheduler = split.context.scheduler
    with closing(scheduler.run_source_tasks(tasks, "checking held-out rows", storage, entries, directory)) as outcomes:
        for _, outcome in outcomes:
            if isinstance(outcome, ShardError):
                raise outcome
            for location, hashes in outcome.items():
                slices.setdefault(location, []).append(hashes)
    return {location: np.unique(np.concatenate(hashes)) for location, hashes in slices.items()}


@dataclass(frozen=True)
class _RowHashTask:
    """Hashes source rows as they are stored, before any option applies."""

    parts: Sequence[Part]
    selection: Hashes | None
    reader: Transform | None
    storage: Storage

    def __call__(self, report_progress: ProgressCallback) -> dict[str, Hashes]:
        """Return the distinct row hashes of each shard by location; with a `selection`, only those in it."""
        hashes = {}
        with ThreadPoolExecutor(self.storage.connections) as pool:
            for shard, start, end in self.parts:
                with self.storage.open(shard.entry, pool) as file:
                    rows = open_listed_shard(file, shard, shard.entry.location, self.reader).read_rows(start, end)
                    digests = b"".join(hashlib.sha256(encode_canonically(row)).digest()[:8] for row in rows)
                    file.confirm_unchanged()
                distinct = np.unique(np.frombuffer(digests, "<u8"))
                hashes[shard.entry.location] = (
                    distinct if self.selection is None else np.intersect1d(distinct, self.selection, True)
                )
        return hashes
