"""Find the token that a tokenizer's own template, its post-processor, writes before a text."""

from itertools import takewhile
from typing import Any


def list_start_token_ids(post_processor: dict[str, Any] | None) -> list[int]:
    match post_processor:
        case {"type": "Sequence", "processors": processors}:
            return [token_id for step in reversed(processors) for token_id in list_start_token_ids(step)]
        case {"type": "TemplateProcessing", "single": pieces, "special_tokens": tokens}:
            prefix = takewhile(lambda piece: "SpecialToken" in piece, pieces)
            return [token_id for piece in prefix for token_id in tokens[piece["SpecialToken"]["id"]]["ids"]]
        case {"type": "TemplateProcessing", "single": pieces}:  # format 2.0
            return [token_id for piece in takewhile(lambda piece: "ids" in piece, pieces) for token_id in piece["ids"]]
        case {"cls": [_, token_id]}:  # BertProcessing and RobertaProcessing
            return [token_id]
    return []
