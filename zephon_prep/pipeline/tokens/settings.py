"""The part of a recipe that describes its tokens."""

from collections.abc import Collection

from msgspec import Struct

from zephon_prep.schema.observations import Path, Step, format_path

TOOLS_FIELD, SYSTEM_FIELD = "tools", "system"


class Tokens(Struct, frozen=True, omit_defaults=True):
    tokenizer_sha256: str
    eos_token_id: int
    vocab_size: int
    block_size: int | None
    overrides_sha256: str | None = None  # of the entries in tokenizer_config.json that change ids, if there are any
    start_token_id: int | None = None
    chat_template_sha256: str | None = None  # of the templates and their variables; set only for conversations
    # "drop" or "truncate", if a row must fit in a block. Without --overlong, tasks also drop, and the driver then
    # fails with their total. So the next build, with --overlong drop, reuses their output.
    overlong: str | None = None

    @property
    def dtype(self) -> str:
        return "uint8" if self.vocab_size <= 1 << 8 else "uint16" if self.vocab_size <= 1 << 16 else "uint32"

    @property
    def is_chat(self) -> bool:
        return self.chat_template_sha256 is not None

    def list_input_fields(self, text_field: str) -> list[str]:
        """Return the fields that are tokenized. Only the first is required."""
        return [text_field, TOOLS_FIELD, SYSTEM_FIELD] if self.is_chat else [text_field]

    def list_json_paths(self, text_field: str, casts: Collection[str] = ()) -> list[Path]:
        """Return what templates write as JSON. A struct would lose its key order, its nulls and its number types."""
        paths: list[Path] = [(TOOLS_FIELD,), (text_field, Step.ITEM, "tool_calls")] if self.is_chat else []
        return [path for path in paths if not any(name.startswith(format_path(path)) for name in casts)]
