"""The types that the modules of this package share."""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

DEFAULT, TOOL_USE = "default", "tool_use"  # the names of templates; the second is for conversations with tools
ASSISTANT = "assistant"

type Message = dict[str, Any]
type Segments = list[str]  # a rendered conversation in parts; those at odd indices are the assistant's turns


class ConversationError(ValueError):
    """The reason why a conversation cannot be rendered or masked."""


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None


@dataclass(frozen=True)
class ChatTemplate:
    location: str  # for messages
    sources: tuple[tuple[str, str], ...]  # (name, Jinja source)
    variables: tuple[tuple[str, str], ...]  # such as ("bos_token", "<s>")
    special_tokens: tuple[str, ...]

    def compute_digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode([self.sources, self.variables])).hexdigest()
