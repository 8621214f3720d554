"""What AutoTokenizer takes from tokenizer_config.json in preference to tokenizer.json."""

import hashlib
import json
from typing import Any

from zephon_prep.errors import PrepError
from zephon_prep.pipeline.tokens.definition import Definition, make_byte_level
from zephon_prep.pipeline.tokens.files import TokenizerFiles

type Overrides = dict[str, Any]  # keys of a definition, with only the entries that differ from it

MATCHING_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")
# These classes keep only the file's vocabulary and merges. Each has its normalizer, and the values of config.json's
# model_type for which AutoTokenizer is known to select it.
BYTE_LEVEL_CLASSES: dict[str, tuple[dict[str, str] | None, list[str | None]]] = {
    "GPT2Tokenizer": (None, [None, "gpt2", "llama"]),
    "GPTNeoXTokenizer": ({"type": "NFC"}, [None, "gpt_neox"]),
}


def find_overrides(
    definition: Definition, files: TokenizerFiles, end_token: str | None, match_special_tokens: bool
) -> Overrides:
    """Return the differences that affect ids, which for most tokenizers is none."""
    if not files.is_model_directory:
        return {}
    config = files.read_config("tokenizer_config.json")
    try:
        tokens = _find_token_overrides(definition, config, end_token, match_special_tokens)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise PrepError(f"tokenizer_config.json of {files.location} has an invalid token: {error!r}.") from None
    return ({"added_tokens": tokens} if tokens else {}) | _find_class_overrides(definition, config, files)


def apply_overrides(definition: Definition, overrides: Overrides) -> None:
    tokens = {token["content"]: token for token in definition["added_tokens"]}
    for token in overrides.get("added_tokens", []):
        tokens[token["content"]] = tokens.get(token["content"], {"id": 0}) | token  # the library assigns the id
    definition.update(overrides, added_tokens=list(tokens.values()))


def hash_overrides(overrides: Overrides) -> str | None:
    """Return the digest that recipes store. Changing its encoding would convert those datasets again."""
    return hashlib.sha256(json.dumps(overrides, sort_keys=True).encode()).hexdigest() if overrides else None


def get_token_content(token: object) -> str | None:
    """Return the text of a token that a configuration gives as a string or as an object."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _find_token_overrides(
    definition: Definition, config: dict[str, Any], end_token: str | None, match_special_tokens: bool
) -> list[dict[str, Any]]:
    in_file = {token["content"]: _normalize_token(token, {end_token}) for token in definition["added_tokens"]}
    named_tokens = {end_token, *(get_token_content(value) for key, value in config.items() if key.endswith("_token"))}
    decoder = config.get("added_tokens_decoder")
    tokens = definition["added_tokens"] if decoder is None else [decoder[key] for key in sorted(decoder, key=int)]
    if match_special_tokens:  # AutoTokenizer also adds the tokens that the configuration only names
        lists = (config.get(key) for key in ("additional_special_tokens", "extra_special_tokens"))
        names = [value for key, value in config.items() if key.endswith("_token")]
        names += [name for items in lists if isinstance(items, list) for name in items]
        known = {*in_file, *(token["content"] for token in tokens)}
        missing = (name for name in map(get_token_content, names) if name and name not in known)
        tokens = [*tokens, *({"content": name, "special": True} for name in dict.fromkeys(missing))]
    overrides = []
    for token in (_normalize_token(token, named_tokens) for token in tokens):
        original = in_file.get(token["content"])
        is_unmatched = not match_special_tokens and original and original["special"] and token["special"]
        if original != token and not is_unmatched:  # the flags of a token that is never matched have no effect
            overrides.append(token)
    return overrides


def _normalize_token(token: dict[str, Any], special_tokens: set[str | None]) -> dict[str, Any]:
    special = bool(token.get("special"))
    flags = {flag: bool(token.get(flag, flag == "normalized" and not special)) for flag in MATCHING_FLAGS}
    return {"content": token["content"], "special": special or token["content"] in special_tokens, **flags}


def _find_class_overrides(definition: Definition, config: dict[str, Any], files: TokenizerFiles) -> Overrides:
    class_name = str(config.get("tokenizer_class")).removesuffix("Fast")
    if class_name not in BYTE_LEVEL_CLASSES or definition.get("version", "1.0") != "1.0":
        return {}
    normalizer, model_types = BYTE_LEVEL_CLASSES[class_name]
    byte_level = make_byte_level(bool(config.get("add_prefix_space")), use_regex=True)
    overrides: Overrides = {}
    if definition.get("normalizer") != normalizer:
        overrides["normalizer"] = normalizer
    if {"use_regex": True, **(definition.get("pre_tokenizer") or {}), "trim_offsets": True} != byte_level:
        overrides["pre_tokenizer"] = byte_level
    return overrides if overrides and files.read_config("config.json").get("model_type") in model_types else {}
