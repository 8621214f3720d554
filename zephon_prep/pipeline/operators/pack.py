"""Pack token sequences into blocks, and store the tokens that remain for the last stage."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from zephon_prep.catalog.files import store_file
from zephon_prep.catalog.records import Receipt, TokenCounts
from zephon_prep.errors import RowLocation
from zephon_prep.pipeline.operators.base import Batch, Operator, TaskContext
from zephon_prep.pipeline.packers.registry import PACKERS
from zephon_prep.pipeline.packers.remainder_format import encode_remainder
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.tokens.sequences import TokenSequences

REMAINDER = "remainder"  # the kind of file


class PackTokens(Operator):
    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        assert self.recipe.tokens
        self._packer = PACKERS[self.recipe.packing](self.recipe.tokens, self.recipe.pack_remainders)
        self._token_count = 0

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return bool(recipe.tokens)

    def apply(self, batch: Batch) -> Iterator[Batch]:
        return self._count_tokens(self._packer.pack_sequences(TokenSequences.from_batch(batch.rows)))

    def flush(self) -> Iterator[Batch]:
        return self._count_tokens(self._packer.flush())

    def update_receipt(self, receipt: Receipt) -> None:
        remainder, dropped_count = self._packer.get_remainder(), 0
        if remainder and self.recipe.pack_remainders:
            content = encode_remainder(remainder, self.recipe)
            receipt.files.append(store_file(self.context.directory, REMAINDER, content))
        elif remainder:
            dropped_count = len(remainder.ids)
        receipt.tokens = (receipt.tokens or TokenCounts()) + TokenCounts(kept=self._token_count, dropped=dropped_count)

    def _count_tokens(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Batch]:
        for rows in filter(len, batches):
            self._token_count += len(rows.column(0).flatten())
            yield Batch(rows, RowLocation("the packed tokens", 0))
