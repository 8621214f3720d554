"""--tokenizer: select the text field, and turn each text into a sequence of token ids."""

from abc import abstractmethod

import numpy as np
import pyarrow as pa

from zephon_prep.catalog.accounting import OVERLONG
from zephon_prep.catalog.records import Receipt, TokenCounts
from zephon_prep.errors import PrepError, quote_name, suggest_name
from zephon_prep.pipeline.operators.base import Batch, Operator, TaskContext
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.tokens.backends import EncodedTexts
from zephon_prep.pipeline.tokens.sequences import INPUT_IDS, LOSS_MASK, TokenSequences, compute_offsets
from zephon_prep.schema.observations import format_cast_flag

TEXT_BYTES_PER_CALL = 256 << 10  # more would evict the tokenizer's tables from the CPU's cache


class SelectText(Operator):
    """Keeps only the fields that later steps read. Its errors are fatal: a wrong field is wrong for every shard."""

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return bool(recipe.tokens)

    def apply(self, batch: Batch) -> list[Batch]:
        assert self.recipe.tokens
        name, names, shard = self.recipe.text_field, batch.rows.schema.names, batch.origin.shard
        field, is_chat = f"field {quote_name(name)}", self.recipe.tokens.is_chat
        source = f"the rows that the transform made of {shard}" if self.recipe.transform else shard
        if name not in names:
            raise PrepError(
                f"{field} is missing from {source}.{suggest_name(name, names)} Name a text field with --text-field, or "
                "a field of conversations with --messages-field. `zephon-prep inspect SOURCE` lists a source's fields."
            )
        texts = batch.rows.column(names.index(name))
        if texts.null_count and not is_chat:
            raise PrepError(f"{field} is missing or null in some of {source}. Drop them with --where or --transform.")
        value_type = texts.type.value_type if pa.types.is_dictionary(texts.type) else texts.type
        if value_type not in (pa.string(), pa.large_string(), pa.string_view()) and not is_chat:
            remedy = f"convert it with {format_cast_flag((name,), 'string')}"
            if producer := self.recipe.describe_producer(name):  # --cast applies before both
                remedy = f"make {producer} return a string for it"
            raise PrepError(
                f"{field} is {texts.type} in {source}, not text. Name another with --text-field, or {remedy}."
            )
        kept = [*self.recipe.token_fields, *([self.recipe.dedup.key] if self.recipe.dedup else ())]
        return [batch._replace(rows=batch.rows.select([field for field in dict.fromkeys(kept) if field in names]))]


class TokenizingOperator(Operator):
    """Maps each row to a token sequence, and drops or truncates those that must fit in a block but do not."""

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        assert context.resources.tokenizer and self.recipe.tokens
        self.tokenizer, self.tokens = context.resources.tokenizer, self.recipe.tokens
        self._backend = self.tokenizer.load_backend()
        self._counts, self._truncated_count = TokenCounts(), 0

    @abstractmethod
    def encode_rows(self, batch: Batch) -> TokenSequences:
        """Return a sequence for each row of `batch`, which is not empty."""

    def encode_texts(self, texts: list[str], shard: str) -> EncodedTexts:
        try:
            return self._backend.encode_texts(texts)
        except Exception as error:  # tokenizers 0.23 raises plain Exception
            raise PrepError(f"{self._backend.name} failed on {shard}: {error}.") from None

    def apply(self, batch: Batch) -> list[Batch]:
        rows, origin = batch.rows, batch.origin
        if not len(rows):
            return []
        step = max(1, TEXT_BYTES_PER_CALL * len(rows) // max(1, rows.nbytes))
        slices = (
            Batch(rows.slice(start, step), origin._replace(number=origin.number + start))
            for start in range(0, len(rows), step)
        )
        sequences = TokenSequences.concatenate(list(map(self.encode_rows, slices)))
        if self.tokens.overlong and self.tokens.block_size and sequences.lengths.max() > self.tokens.block_size:
            sequences = self._limit_lengths(sequences, self.tokens.block_size, batch)
        self._counts += TokenCounts(len(sequences))
        return [batch._replace(rows=sequences.to_batch())]

    def update_receipt(self, receipt: Receipt) -> None:
        receipt.tokens = self._counts
        receipt.truncated = self._truncated_count

    def _limit_lengths(self, sequences: TokenSequences, max_length: int, batch: Batch) -> TokenSequences:
        is_kept = sequences.lengths <= max_length
        pieces, first_indices = sequences.divide(max_length)
        if self.tokens.overlong == "truncate":
            is_truncated = ~is_kept
            if LOSS_MASK in pieces.columns:  # a conversation that is cut before its first answer would train nothing
                is_trained = np.maximum.reduceat(pieces.columns[LOSS_MASK], compute_offsets(pieces.lengths)[:-1])
                is_truncated &= is_trained[first_indices].astype(bool)
            self._truncated_count += int(is_truncated.sum())
            self._counts += TokenCounts(dropped=int((sequences.lengths[is_truncated] - max_length).sum()))
            is_kept |= is_truncated
        self.context.removals.remove_rows(batch.rows, is_kept, OVERLONG, batch.origin.shard)
        return pieces.take(first_indices[is_kept])


class Tokenize(TokenizingOperator):
    """Encodes each text, between any start token and the end token."""

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return recipe.tokens is not None and not recipe.tokens.is_chat

    def encode_rows(self, batch: Batch) -> TokenSequences:
        encoded = self.encode_texts(batch.rows.column(self.recipe.text_field).to_pylist(), batch.origin.shard)
        start_id = self.tokens.start_token_id
        lengths = encoded.lengths + (1 if start_id is None else 2)
        ends = lengths.cumsum()
        ids, is_text = np.empty(ends[-1], self.tokens.dtype), np.ones(ends[-1], bool)
        ids[ends - 1], is_text[ends - 1] = self.tokens.eos_token_id, False
        if start_id is not None:
            ids[ends - lengths], is_text[ends - lengths] = start_id, False
        ids[is_text] = encoded.ids.astype(ids.dtype)
        return TokenSequences(lengths, {INPUT_IDS: ids})
