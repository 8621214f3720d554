"""Describe a token dataset in its index."""

from collections.abc import Sequence
from typing import Any

import msgspec
import pyarrow as pa

from zephon_prep.catalog.records import Receipt, sum_token_counts
from zephon_prep.errors import PrepError
from zephon_prep.pipeline.packers.registry import PACKERS
from zephon_prep.pipeline.recipe import Recipe


def describe_tokens(
    recipe: Recipe, receipts: Sequence[Receipt], tokenizer_name: str, location: str
) -> tuple[pa.Schema, dict[str, Any]]:
    """Return the schema of the rows, and the entries for the index's `config`."""
    tokens, counts = recipe.tokens, sum_token_counts(receipts)
    assert tokens
    if not counts.documents:
        raise PrepError(f"every row for {location} is longer than a block. Choose a larger --block-size.")
    if not counts.kept:
        raise PrepError(
            f"the {counts.dropped:,} tokens for {location} fill no block of {tokens.block_size:,}. "
            "Choose a smaller --block-size."
        )
    description = {
        "name": tokenizer_name,
        "sha256": tokens.tokenizer_sha256,
        "vocab_size": tokens.vocab_size,
        "eos_token_id": tokens.eos_token_id,
        "overrides_sha256": tokens.overrides_sha256,
        "start_token_id": tokens.start_token_id,
        "chat_template_sha256": tokens.chat_template_sha256,
    }
    config = {
        "tokenizer": {name: value for name, value in description.items() if value is not None},
        "tokens": msgspec.to_builtins(counts),
    }
    if tokens.overlong == "truncate":
        config["tokens"]["truncated"] = sum(receipt.truncated for receipt in receipts)
    if recipe.packing != "concat":
        config["packing"] = {"method": recipe.packing, "block_size": tokens.block_size}
    return PACKERS[recipe.packing].create_schema(tokens), config
