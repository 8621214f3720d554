"""Resolve --tokenizer once, on the driver. Workers receive its definition with their tasks."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from compression import zstd
from contextlib import contextmanager
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from zephon_prep.catalog.records import Rules
from zephon_prep.errors import PrepError, UsageError, escape_control_characters, quote_name, suggest_name
from zephon_prep.options.build import BuildOptions
from zephon_prep.pipeline.chat.base import ChatTemplate
from zephon_prep.pipeline.tokens import backends
from zephon_prep.pipeline.tokens.chat_template import find_chat_template, read_named_tokens
from zephon_prep.pipeline.tokens.definition import (
    Definition,
    downgrade_if_required,
    get_special_tokens,
    hide_special_tokens,
    parse_definition,
)
from zephon_prep.pipeline.tokens.files import MAIN_FILE, TokenizerFiles
from zephon_prep.pipeline.tokens.overrides import apply_overrides, find_overrides, get_token_content, hash_overrides
from zephon_prep.pipeline.tokens.settings import Tokens
from zephon_prep.pipeline.tokens.start_token import list_start_token_ids

log = logging.getLogger("zephon_prep")


@dataclass(frozen=True)
class Tokenizer:
    name: str
    tokens: Tokens  # without a default start token
    compressed_definition: bytes = field(repr=False)
    default_start_ids: Sequence[int] = ()  # from its template, if --start-token is not given
    chat_template: ChatTemplate | None = None

    def get_tokens(self, rules: Rules) -> Tokens:
        """Return the settings for a dataset with `rules`. Tasks use those of their recipe."""
        if rules.start_token and self.default_start_ids:
            return replace(self.tokens, start_token_id=_select_start_id(self.default_start_ids, self.name))
        return self.tokens

    def load_backend(self) -> backends.TokenizerBackend:
        with report_invalid_file(self.name):
            definition = zstd.decompress(self.compressed_definition).decode()
            return backends.select_backend(definition, self.tokens.is_chat)[0]


def find_tokenizer(options: BuildOptions) -> Tokenizer:
    assert options.tokenizer
    files, is_chat = TokenizerFiles(options.tokenizer, options.create_source_storage()), options.is_chat
    _reject_message_casts(options)
    content = files.read_main_file()
    with report_invalid_file(files.location):
        definition, post_processor = parse_definition(content)
        start_ids = list_start_token_ids(post_processor)
        named_tokens = read_named_tokens(definition, files, start_ids) if is_chat else {}
        end_token = options.eos_token if options.eos_token is not None else _find_named_end_token(definition, files)
        overrides = find_overrides(definition, files, end_token, is_chat)
        apply_overrides(definition, overrides)
        downgrade_if_required(definition, backends.get_reference_class().format_version)
        vocabulary = _assign_token_ids(definition)
        if end_token is None:
            end_token = _find_end_token_by_id(definition, vocabulary, files)
        for role, token, flag in (("end", end_token, "--eos-token"), ("start", options.start_token, "--start-token")):
            if token not in vocabulary and (role == "end" or token not in (None, "auto", "none")):
                raise PrepError(
                    f"the {role} token {quote_name(str(token))} is not a token of {files.location}."
                    f"{suggest_name(str(token), get_special_tokens(definition))} Name one with {flag}."
                )
        if not is_chat:
            hide_special_tokens(definition, end_token)
        encoded = msgspec.json.encode(definition)
        backend, fallback_reason = backends.select_backend(encoded.decode(), is_chat)
    template = (
        find_chat_template(options, files, definition, named_tokens | {"eos_token": end_token}) if is_chat else None
    )
    if overrides:
        message = f"{files.name}: tokenizer_config.json overrides {' and '.join(overrides)} of {MAIN_FILE}"
        log.warning("%s, as in AutoTokenizer", escape_control_characters(message))
    reason = f", because {fallback_reason}" if fallback_reason else ""
    level = logging.WARNING if isinstance(backend, backends.TokenizersV0Backend) else logging.INFO  # it is far slower
    log.log(level, "%s", escape_control_characters(f"{files.name}: tokenizing with {backend.name}{reason}"))
    start_option = "none" if is_chat else options.start_token  # a chat template writes its own
    match start_option:
        case None | "none":
            start_id = None
        case "auto":
            start_id = _select_start_id(start_ids, files.name)
        case start_token:
            start_id = vocabulary[start_token]
    tokens = Tokens(
        tokenizer_sha256=hashlib.sha256(content).hexdigest(),
        eos_token_id=vocabulary[end_token],
        vocab_size=max(vocabulary.values()) + 1,
        block_size=options.block_size,
        overrides_sha256=hash_overrides(overrides),
        start_token_id=start_id,
        chat_template_sha256=template.compute_digest() if template else None,
        overlong=(options.overlong or "drop") if options.has_length_limit else None,
    )
    default_start_ids = start_ids if start_option is None else ()
    return Tokenizer(files.name, tokens, zstd.compress(encoded, 1), default_start_ids, template)


def _reject_message_casts(options: BuildOptions) -> None:
    """Raise UsageError for a cast of a message's member to JSON text, whose quotes the template would write."""
    name = options.messages_field
    for path, target in options.cast.items() if name is not None and not options.transform else ():
        if target == "json" and path.startswith((f"{name}.", f"{name}[")):
            raise UsageError(
                f"with --cast {path}=json, the chat template would write JSON text instead of the value. "
                f"Use --cast {name}=json, which is decoded for the template."
            )


def _select_start_id(start_ids: Sequence[int], tokenizer_name: str) -> int | None:
    if len(start_ids) > 1:
        raise PrepError(
            f"the template of {tokenizer_name} starts a text with {len(start_ids)} tokens (ids {list(start_ids)}). "
            "Choose one with --start-token TOKEN, or pass --start-token none."
        )
    return start_ids[0] if start_ids else None


def _find_named_end_token(definition: Definition, files: TokenizerFiles) -> str | None:
    return get_token_content(
        (definition.get("role_to_token") or {}).get("eos_token")
        or files.read_config("tokenizer_config.json").get("eos_token")
        or files.read_config("special_tokens_map.json").get("eos_token")
    )


def _find_end_token_by_id(definition: Definition, vocabulary: dict[str, int], files: TokenizerFiles) -> str:
    """Return the special token whose id is config.json's eos_token_id, or raise PrepError."""
    token_id = files.read_config("config.json").get("eos_token_id")  # a list, in models that stop at several
    special_tokens = get_special_tokens(definition)
    for token in special_tokens:
        if token_id in (vocabulary[token], [vocabulary[token]]):
            return token
    choices = ", ".join(map(quote_name, special_tokens[:8]))
    raise PrepError(
        f"the files of {files.location} do not say which token ends a document. Name it with --eos-token TOKEN."
        + (f" Its special tokens include {choices}." if choices else "")
    )


def _assign_token_ids(definition: Definition) -> dict[str, int]:
    """Give the added tokens the ids that `tokenizers` assigns, whatever the file states, and return the vocabulary."""
    model = definition["model"]
    without_merges = definition | {"model": model | ({"merges": []} if "merges" in model else {})}  # loads faster
    vocabulary = backends.get_reference_class()(msgspec.json.encode(without_merges).decode()).get_vocabulary()
    for token in definition["added_tokens"]:
        token["id"] = vocabulary.get(token["content"], token["id"])
    return vocabulary


@contextmanager
def report_invalid_file(location: str) -> Iterator[None]:
    try:
        yield
    except PrepError:
        raise
    except Exception as error:  # tokenizers 0.23 raises plain Exception
        reason = f"it has no key {error}" if isinstance(error, KeyError) else error
        raise PrepError(f"{location} is not a Hugging Face {MAIN_FILE} that can be loaded: {reason}.") from None
