"""A tokenizer's definition, which is the content of a tokenizer.json, and the edits that packing requires."""

import json
from typing import Any

type Definition = dict[str, Any]

HIDDEN_PREFIX = "\ufdd0\ufdef"  # noncharacters, which Unicode reserves for a program's internal use


def parse_definition(content: bytes) -> tuple[Definition, dict[str, Any] | None]:
    """Parse a tokenizer.json, and disable all that adds, removes or randomizes tokens. Also return its template."""
    definition: Definition = json.loads(content)
    post_processor = definition.get("post_processor")
    definition.update(padding=None, truncation=None, post_processor=None)
    definition.setdefault("added_tokens", [])
    model = definition["model"]
    if model.setdefault("type", _infer_model_type(model)) == "BPE":
        model["dropout"] = None
    return definition, post_processor


def _infer_model_type(model: dict[str, Any]) -> str:
    """Return the type of a model from an old file, such as GPT-2's, which does not state it."""
    if "merges" in model:
        return "BPE"
    if isinstance(model["vocab"], list):
        return "Unigram"
    return "WordPiece" if "continuing_subword_prefix" in model else "WordLevel"


def get_special_tokens(definition: Definition) -> list[str]:
    return [token["content"] for token in definition["added_tokens"] if token["special"]]


def hide_special_tokens(definition: Definition, end_token: str) -> None:
    """Edit `definition` so that no text encodes to `end_token` or to another special token."""
    model = definition["model"]
    for token in definition["added_tokens"]:
        token["special"] |= token["content"] == end_token
    # The model can also match a special token in its own vocabulary, so that entry is renamed.
    hidden = {
        token: HIDDEN_PREFIX + token for token in get_special_tokens(definition) if token != model.get("unk_token")
    }
    if model["type"] == "BPE":
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [pair for pair in pairs if hidden.keys().isdisjoint([*pair, "".join(pair)])]
        if not model.get("ignore_merges"):
            return  # only a merge could have produced it
    for token in definition["added_tokens"]:
        token["content"] = hidden.get(token["content"], token["content"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hidden.get(piece, piece): token_id for piece, token_id in model["vocab"].items()}
    else:
        model["vocab"] = [(hidden.get(piece, piece), score) for piece, score in model["vocab"]]


def make_byte_level(add_prefix_space: bool, use_regex: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}


def downgrade_if_required(definition: Definition, supported_version: str) -> None:
    """Rewrite format 2.0, which tokenizers 1.0 saves, as format 1.0 for 0.23. Raise ValueError if that loses data."""
    if (definition.get("version"), supported_version) != ("2.0", "1.0"):
        return
    if definition.pop("piece_normalizer", None):
        raise ValueError("its piece_normalizer requires tokenizers 1.0")
    if any(token.get("control") for token in definition["added_tokens"]):
        raise ValueError("its control tokens require tokenizers 1.0")
    steps = [_downgrade_component(definition["pre_tokenizer"])] if definition.get("pre_tokenizer") else []
    definition["decoder"] = _downgrade_component(definition.get("decoder"))
    if definition["model"].pop("byte_level", False):
        steps.append(make_byte_level(add_prefix_space=False, use_regex=False))
        definition["decoder"] = steps[-1]
    definition.pop("role_to_token", None)
    definition["version"] = "1.0"
    definition["normalizer"] = _downgrade_component(definition.get("normalizer"))
    definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps} if steps else None


def _downgrade_component(value: Any) -> Any:
    match value:
        case {"Regex": {"pattern": str(pattern)}}:
            return {"Regex": pattern}
        case dict():
            defaults = {"behavior": "Isolated", "invert": False} if value.get("type") == "Split" else {}
            return defaults | {key: _downgrade_component(item) for key, item in value.items()}
        case list():
            return [_downgrade_component(item) for item in value]
    return value
