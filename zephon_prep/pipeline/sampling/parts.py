"""Choose some parts of a build's sources, and read their first rows on the driver."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa
from msgspec.structs import replace

from zephon_prep.catalog.records import PartRecord
from zephon_prep.formats.base import SourceFormat
from zephon_prep.pipeline.plan import Part, Unit
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.state import BuildContext
from zephon_prep.pipeline.unit_reader import open_listed_shard
from zephon_prep.schema.observations import IrregularFieldError, Schema
from zephon_prep.sources.shards import sample_evenly
from zephon_prep.storage import urls

SAMPLE_BYTES = 32_000_000  # decoded, in all parts together
MAX_BLOCK_BYTES = 4_000_000
MIN_PARTS, MAX_LOCAL_PARTS = 16, 200


class PartSample(NamedTuple):
    batches: list[pa.RecordBatch]
    schema: Schema
    fraction: float  # of the part that was read, as its decoder estimates
    is_complete: bool


def list_parts(units: Iterable[Unit]) -> list[Part]:
    """Return each readable part once, although both splits of --val-fraction have it."""
    parts = (part for unit in units if not unit.unreadable_reason for part in unit.parts)
    return list({(part.shard.entry.url, part.start): part for part in parts}.values())


def select_parts(parts: Sequence[Part]) -> list[Part]:
    """Return evenly spaced parts: more if they are small and local, and none that needs a long download."""
    candidates = [part for part in parts if not (part.shard.entry.requires_full_download and part.size > SAMPLE_BYTES)]
    if any(urls.get_scheme(part.shard.entry.url) for part in candidates):
        return sample_evenly(candidates, MIN_PARTS)
    fitting_count = SAMPLE_BYTES * len(candidates) // max(1, sum(part.size for part in candidates))
    return sample_evenly(candidates, min(max(fitting_count, MIN_PARTS), MAX_LOCAL_PARTS))


@contextmanager
def open_part(context: BuildContext, part: Part) -> Iterator[SourceFormat]:
    storage, entry = context.options.create_source_storage(), part.shard.entry
    with ThreadPoolExecutor(storage.connections) as pool, storage.open(entry, pool) as file:
        yield open_listed_shard(file, part.shard, entry.location, context.resources.reader)


def read_first_batches(shard: SourceFormat, part: Part, recipe: Recipe, min_bytes: float) -> PartSample:
    """Decode `part` as `recipe` does, until its batches hold `min_bytes`. Bad rows are skipped. Raises ShardError."""
    while True:  # each repetition has more JSON fields
        schema, byte_count, fraction = Schema(), 0, 0.0
        batches: list[pa.RecordBatch] = []
        decoder = shard.create_decoder(schema, recipe.create_selection(), lambda origin, reason: None)
        try:
            for batch in decoder.decode(shard, part.start, part.end, PartRecord(shard.location, "")):
                # Progress advances by blocks, so `fraction` is exact only at the end of one.
                if byte_count >= min_bytes + (MAX_BLOCK_BYTES if decoder.progress == fraction else 0):
                    return PartSample(batches, schema, fraction, is_complete=False)
                batches.append(batch)
                byte_count, fraction = byte_count + batch.nbytes, decoder.progress
            return PartSample([*batches, *decoder.flush()], schema, 1.0, is_complete=True)
        except IrregularFieldError:
            recipe = replace(recipe, json_fields=(*recipe.json_fields, *schema.source.shapes.irregular))
