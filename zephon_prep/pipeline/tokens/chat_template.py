"""Read the chat template of --chat-template, or of the tokenizer, with the variables that transformers gives it."""

import codecs
import logging
from collections.abc import Sequence

from zephon_prep.errors import NotFoundError, PrepError, escape_control_characters
from zephon_prep.options.build import BuildOptions
from zephon_prep.pipeline.chat.base import DEFAULT, TOOL_USE, ChatTemplate
from zephon_prep.pipeline.tokens.definition import Definition, get_special_tokens
from zephon_prep.pipeline.tokens.files import TokenizerFiles
from zephon_prep.pipeline.tokens.overrides import get_token_content
from zephon_prep.storage import urls

log = logging.getLogger("zephon_prep")

TEMPLATE_FILES = {DEFAULT: "chat_template.jinja", TOOL_USE: "additional_chat_templates/tool_use.jinja"}
GPT2_END_TOKEN = "<|endoftext|>"


def read_named_tokens(definition: Definition, files: TokenizerFiles, start_ids: Sequence[int]) -> dict[str, str]:
    """Return the tokens that have a role, by names such as `bos_token`. `start_ids` are the post-processor's."""
    config = files.read_config("tokenizer_config.json")
    extra_tokens = config.get("extra_special_tokens")
    # Old files leave the start token to the defaults of a tokenizer class. These two rules give the same token.
    is_gpt2 = files.read_config("config.json").get("model_type") == "gpt2"
    start_tokens = [token["content"] for token in definition["added_tokens"] if [token["id"]] == list(start_ids)]
    entries = {
        "bos_token": next(iter(start_tokens), GPT2_END_TOKEN if is_gpt2 else None),
        **files.read_config("special_tokens_map.json"),
        **config,
        **(extra_tokens if isinstance(extra_tokens, dict) else {}),
        **(definition.get("role_to_token") or {}),
    }
    tokens = {name: get_token_content(value) for name, value in entries.items() if name.endswith("_token")}
    return {name: token for name, token in tokens.items() if token is not None}


def find_chat_template(
    options: BuildOptions, files: TokenizerFiles, definition: Definition, variables: dict[str, str]
) -> ChatTemplate:
    if options.chat_template:
        location = urls.redact_url(options.chat_template)
        try:
            sources = {DEFAULT: _decode_source(options.create_source_storage().read(options.chat_template), location)}
        except NotFoundError:
            raise PrepError(f"--chat-template {location} does not exist.") from None
    else:
        location, sources = files.location, _read_tokenizer_templates(files)
    special_tokens = tuple(get_special_tokens(definition))
    template = ChatTemplate(location, tuple(sorted(sources.items())), tuple(sorted(variables.items())), special_tokens)
    from zephon_prep.pipeline.chat.renderer import load_renderer  # imports Jinja, which other builds do not need

    if not load_renderer(template).has_end_token:
        message = f"the chat template of {location} does not end the assistant's turns with a special token"
        log.warning("%s, so a model can only learn to stop with text", escape_control_characters(message))
    return template


def _read_tokenizer_templates(files: TokenizerFiles) -> dict[str, str]:
    contents = {name: files.read_optional_file(filename) for name, filename in TEMPLATE_FILES.items()}
    sources = {name: _decode_source(content, files.location) for name, content in contents.items() if content}
    match None if sources else files.read_config("tokenizer_config.json").get("chat_template"):
        case str(source):
            sources = {DEFAULT: source}
        case list(entries):
            named = {entry.get("name"): entry.get("template") for entry in entries if isinstance(entry, dict)}
            sources = {name: text for name in TEMPLATE_FILES if isinstance(text := named.get(name), str)}
    if DEFAULT not in sources:
        raise PrepError(f"{files.location} has no default chat template. Give one with --chat-template FILE.")
    return sources


def _decode_source(content: bytes, location: str) -> str:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        source = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise PrepError(f"the chat template of {location} is not UTF-8 text: {error}.") from None
    if "\0" in source:
        raise PrepError(f"the chat template of {location} is not UTF-8 text: it contains a null byte.")
    return source.replace("\r\n", "\n")
