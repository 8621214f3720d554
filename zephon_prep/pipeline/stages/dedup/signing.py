"""The conversion under --dedup: it writes signatures in place of chunks."""

from collections.abc import Callable, Sequence

from zephon_prep.catalog.records import Receipt, StoredFile
from zephon_prep.errors import PrepError, quote_name, suggest_name
from zephon_prep.pipeline.chunk_writer import Sink
from zephon_prep.pipeline.operators.base import Batch, TaskContext
from zephon_prep.pipeline.plan import Unit
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.stages.convert import ConvertStage
from zephon_prep.pipeline.stages.dedup.signatures import (
    MAX_FILE_ROWS,
    KeyDigest,
    Signatures,
    compute_signatures,
    get_keys,
    store_signatures,
)
from zephon_prep.pipeline.stages.dedup.stored_rows import RowStore, must_store_rows
from zephon_prep.pipeline.state import SplitBuild
from zephon_prep.pipeline.text.extraction import can_hold_strings


class SignatureStage(ConvertStage):
    description = "hashing"

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return bool(recipe.dedup)

    def count_workers(self, pending_count: int) -> int:
        return sum(len(split.units) for split in self.context.splits)  # matching reads all signatures

    def plan(self, split: SplitBuild) -> dict[str, Unit]:
        if split.is_updated_alone and not split.recorded_keys:
            raise PrepError(f"--dedup compares all splits, and {split.directory} is one. Reindex the directory above.")
        return super().plan(split)

    def get_sink_factory(self, split: SplitBuild) -> Callable[[TaskContext, object, str], Sink]:
        return _SignatureWriter

    def validate(self, splits: Sequence[SplitBuild]) -> None:
        super().validate(splits)
        for split in splits:
            dedup, schema = split.recipe.dedup, split.aggregator.compute_schema(split.get_receipts()).to_arrow()
            assert dedup
            if dedup.key not in schema.names:
                raise PrepError(
                    f"--dedup compares field {quote_name(dedup.key)}, which no row for {split.directory} has."
                    f"{suggest_name(dedup.key, schema.names)} Name a top-level field with --dedup-key."
                )
            if dedup.method == "near" and not can_hold_strings(key_type := schema.field(dedup.key).type):
                raise PrepError(
                    f"--dedup near compares text, but field {quote_name(dedup.key)} is {key_type}. "
                    "Use --dedup exact, or name another field with --dedup-key."
                )


class _SignatureWriter:
    def __init__(self, context: TaskContext, salt: object, key: str) -> None:
        assert context.recipe.dedup
        self._directory, self._dedup, self._key = context.directory, context.recipe.dedup, key
        self._chunk_format = context.recipe.create_chunk_format()
        self._row_store = RowStore(context.directory) if must_store_rows(context) else None
        self._key_digest = KeyDigest()
        self._pieces: list[Signatures] = []
        self._row_count = 0  # in `_pieces`
        self._files: list[StoredFile] = []

    def add(self, batch: Batch) -> None:
        if not len(batch.rows):
            return
        self._chunk_format.check_schema(batch.rows.schema, batch.origin.shard)  # now, and not after the whole pass
        keys = get_keys(batch.rows, self._dedup)
        if self._row_store:
            self._row_store.add_batch(batch)
        else:
            self._key_digest.add_keys(keys)
        for start in range(0, len(keys), MAX_FILE_ROWS):
            piece = keys.slice(start, MAX_FILE_ROWS)
            if self._row_count + len(piece) > MAX_FILE_ROWS:
                self._flush()
            self._pieces.append(compute_signatures(piece, self._dedup))
            self._row_count += len(piece)

    def finish(self, receipt: Receipt) -> None:
        self._flush()
        receipt.files += self._files
        receipt.input_key = self._key
        if self._row_store:
            receipt.scratch = self._row_store.finish()
        else:
            receipt.key_digest = str(self._key_digest)

    def close(self) -> None:
        self._pieces.clear()

    def _flush(self) -> None:
        if self._pieces:
            self._files.append(store_signatures(self._directory, self._pieces))
        self._pieces, self._row_count = [], 0
