"""The options of `build` that turn rows into tokens."""

import os
import re
from typing import Annotated, Literal

from msgspec import Meta

from zephon_prep.options.models import NonEmptyStr, Stored, Topic
from zephon_prep.options.transforms import TransformOptions
from zephon_prep.storage import urls

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.json)(@[\w./-]+)?")
MAX_BLOCK_SIZE = 1 << 24


class TokenOptions(TransformOptions, kw_only=True):
    tokenizer: Annotated[
        NonEmptyStr | None,
        Stored("write blocks of tokens, with a Hugging Face tokenizer", "NAME_OR_FILE", Topic.TOKENS),
    ] = None
    block_size: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_BLOCK_SIZE)] | None, Stored("tokens in a block", "N", Topic.TOKENS)
    ] = None
    text_field: Annotated[str, Stored("the field that holds a row's text", "FIELD", Topic.TOKENS)] = "text"
    eos_token: Annotated[
        str | None, Stored("follows each document (default: from the tokenizer's files)", "TOKEN", Topic.TOKENS)
    ] = None
    start_token: Annotated[
        NonEmptyStr | None,
        Stored("precedes each document (default: auto, as the tokenizer does)", "auto|none|TOKEN", Topic.TOKENS),
    ] = None
    packing: Annotated[
        Literal["concat", "best-fit", "none"] | None,
        Stored("how documents fill blocks (default: concat; for chat, best-fit)", "concat|best-fit|none", Topic.TOKENS),
    ] = None
    messages_field: Annotated[str | None, Stored("tokenize the conversations in this field", "FIELD", Topic.TOKENS)] = (
        None
    )
    chat_template: Annotated[
        NonEmptyStr | None, Stored("a Jinja chat template (default: the tokenizer's)", "FILE", Topic.TOKENS)
    ] = None
    overlong: Annotated[
        Literal["drop", "truncate"] | None,
        Stored("for a conversation that is longer than a block (default: fail)", "drop|truncate", Topic.TOKENS),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_token_options()
        if self.chat_template:
            self.chat_template = urls.make_absolute(self.chat_template)
        if self.tokenizer and (
            os.path.exists(urls.make_absolute(self.tokenizer)) or not HUB_NAME.fullmatch(self.tokenizer)
        ):
            self.tokenizer = urls.make_absolute(self.tokenizer)

    def _validate_token_options(self) -> None:
        for name in ("block_size", "eos_token", "start_token", "packing", "messages_field", "overlong"):
            if not self.tokenizer and getattr(self, name) is not None:
                raise ValueError(f"--{name.replace('_', '-')} needs --tokenizer")
        if self.tokenizer and self.block_size is None and self.packing != "none":
            raise ValueError("--tokenizer needs --block-size, such as --block-size 2048")
        if self.chat_template and not self.is_chat:
            raise ValueError("--chat-template needs --messages-field")
        if self.overlong and not self.has_length_limit:
            raise ValueError("--overlong needs --block-size, and either --messages-field or --packing none")
        if self.is_chat and self.packing == "concat":
            raise ValueError("--packing concat would cut conversations and lose their masks: use best-fit or none")
        if self.is_chat and self.text_field != "text":
            raise ValueError("choose one of --text-field and --messages-field")
        if self.is_chat and self.start_token not in (None, "auto"):
            raise ValueError("with --messages-field, the chat template writes any start token: omit --start-token")

    @property
    def is_chat(self) -> bool:
        return self.messages_field is not None

    @property
    def has_length_limit(self) -> bool:
        """Whether a row must fit in a block, because it is never divided."""
        return self.block_size is not None and (self.is_chat or self.packing == "none")

    @property
    def content_field(self) -> str:
        """The field that holds a row's text or conversation."""
        return self.text_field if self.messages_field is None else self.messages_field

    @property
    def packer_name(self) -> str:
        return self.packing or ("concat" if self.messages_field is None else "best-fit")
