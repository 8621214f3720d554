"""--messages-field: turn each conversation into token ids and a loss mask."""

from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from zephon_prep.errors import DataError, quote_name
from zephon_prep.pipeline.chat.base import ConversationError, Segments
from zephon_prep.pipeline.chat.conversations import parse_conversation
from zephon_prep.pipeline.operators.base import Batch, Operator, TaskContext
from zephon_prep.pipeline.operators.tokenize import TokenizingOperator
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.tokens.loss_mask import load_masker
from zephon_prep.pipeline.tokens.sequences import INPUT_IDS, LOSS_MASK, TokenSequences
from zephon_prep.pipeline.tokens.settings import SYSTEM_FIELD, TOOLS_FIELD
from zephon_prep.schema.template_values import to_json_values

EXCERPT_LENGTH = 60


class CheckConversations(Operator):
    """Renders each conversation while its shard and row are known, if they are lost before it is tokenized."""

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        moves_rows = recipe.shuffle is not None or recipe.dedup or recipe.decontamination or recipe.val_fraction
        return TokenizeChat.is_enabled(recipe) and bool(moves_rows)

    def apply(self, batch: Batch) -> list[Batch]:
        if self.context.resources.tokenizer:  # a task that only reads the rows again has none
            for _ in _render_rows(batch, self.context):
                pass
        return [batch]


class TokenizeChat(TokenizingOperator):
    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        self._masker = load_masker(self.tokenizer.compressed_definition)

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return recipe.tokens is not None and recipe.tokens.is_chat

    def encode_rows(self, batch: Batch) -> TokenSequences:
        conversations = list(_render_rows(batch, self.context))
        encode_texts = partial(self.encode_texts, shard=batch.origin.shard)
        encoded = encode_texts(list(map("".join, conversations)))
        mask = self._masker.compute_mask(conversations, encoded, encode_texts)
        if not encoded.lengths.all():
            index = int(np.argmin(encoded.lengths))
            raise _create_row_error(batch, index, "its text has no tokens", self.context)
        return TokenSequences(encoded.lengths, {INPUT_IDS: encoded.ids.astype(self.tokens.dtype), LOSS_MASK: mask})


def _render_rows(batch: Batch, context: TaskContext) -> Iterator[Segments]:
    from zephon_prep.pipeline.chat.renderer import load_renderer  # imports Jinja, which other builds do not need

    assert context.resources.tokenizer and context.resources.tokenizer.chat_template
    renderer, rows = load_renderer(context.resources.tokenizer.chat_template), batch.rows
    all_messages = to_json_values(rows.column(context.recipe.text_field))
    all_tools, system_prompts = (
        to_json_values(rows.column(name)) if name in rows.schema.names else repeat(None)
        for name in (TOOLS_FIELD, SYSTEM_FIELD)
    )
    for index, (messages, tools, system) in enumerate(zip(all_messages, all_tools, system_prompts, strict=False)):
        try:
            segments = renderer.render_segments(parse_conversation(messages, tools, system))
            if not any(segments[1::2]):
                raise ConversationError("the loss mask is empty, so there is nothing to train on")
        except ConversationError as error:
            raise _create_row_error(batch, index, str(error), context) from None
        yield segments


def _create_row_error(batch: Batch, index: int, reason: str, context: TaskContext) -> DataError:
    recipe, origin = context.recipe, batch.origin
    record = context.records.get(origin.shard)
    is_row_slice = record and record.start and not origin.after_byte  # whose rows are numbered from its own start
    is_exact = not (recipe.transform or recipe.filters or recipe.val_key is not None or is_row_slice)
    [messages] = to_json_values(batch.rows.column(recipe.text_field).slice(index, 1))
    excerpt = _find_first_text(messages)[:EXCERPT_LENGTH]
    return DataError(
        "the conversation in " if is_exact else "a conversation in or after ",
        origin._replace(number=origin.number + index, counted_in="row"),
        f", which starts with {quote_name(excerpt)}," if excerpt else "",
        f" cannot be used: {reason}. Correct it, or remove such rows with --where or --transform. "
        "--max-bad-rows does not apply to conversations.",
    )


def _find_first_text(messages: Any) -> str:
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict) and "system" not in (message.get("role"), message.get("from")):
            text = message.get("content") or message.get("value")
            return text if isinstance(text, str) else ""
    return messages if isinstance(messages, str) else ""
