"""Render a conversation as segments, which alternate between the text that is not trained on and the text that is."""

from contextlib import suppress
from functools import lru_cache

from jinja2 import TemplateError, TemplateSyntaxError

from zephon_prep.errors import PrepError
from zephon_prep.pipeline.chat.base import (
    ASSISTANT,
    DEFAULT,
    TOOL_USE,
    ChatTemplate,
    Conversation,
    ConversationError,
    Segments,
)
from zephon_prep.pipeline.chat.conversations import join_text_parts
from zephon_prep.pipeline.chat.sandbox import SandboxedTemplate
from zephon_prep.pipeline.chat.turns import PROBE_ANSWER, PROBE_MESSAGES, TurnFinder

MAX_CACHED_ROLE_SEQUENCES = 1024
OPEN, CLOSE = chr(0xD800), chr(0xD801)  # lone surrogates, which enclose a placeholder for a message's content
TO_FORMAT_STRING = str.maketrans({"{": "{{", "}": "}}", OPEN: "{", CLOSE: "}"})


class ChatRenderer:
    """Selects the template for each conversation. Its method raises ConversationError."""

    def __init__(self, template: ChatTemplate) -> None:
        self._renderers = {name: _TemplateRenderer(source, template) for name, source in template.sources}
        self.has_end_token = self._renderers[DEFAULT].has_end_token

    def render_segments(self, conversation: Conversation) -> Segments:
        name = TOOL_USE if conversation.tools is not None and TOOL_USE in self._renderers else DEFAULT
        segments = self._renderers[name].render_segments(conversation)
        # In OpenAI's shape, a message whose weight is 0 is not trained on.
        weights = [message.get("weight") for message in conversation.messages if message["role"] == ASSISTANT]
        if not weights:
            raise ConversationError('no message has the role "assistant", so there is nothing to train on')
        if 0 in weights:
            if len(weights) != len(segments) // 2:
                raise ConversationError('"weight" needs one {% generation %} block for each message of the assistant')
            for index in reversed(range(len(weights))):
                if weights[index] == 0:
                    segments[2 * index : 2 * index + 3] = ["".join(segments[2 * index : 2 * index + 3])]
        return segments


@lru_cache(1)  # forked workers inherit the driver's entry
def load_renderer(template: ChatTemplate) -> ChatRenderer:
    """Raises PrepError if `template` is invalid, or gives no loss mask."""
    try:
        return ChatRenderer(template)
    except (TemplateError, SyntaxError, RecursionError) as error:
        line = f" in line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
        reason = str(error).rstrip(".")
        raise PrepError(f"the chat template of {template.location} is not valid Jinja{line}: {reason}.") from None
    except ConversationError as error:
        raise PrepError(
            f"no loss mask can be derived from the chat template of {template.location}: {error}."
        ) from None


class _TemplateRenderer:
    def __init__(self, source: str, template: ChatTemplate) -> None:
        variables = dict(template.variables)
        self._template, self._end_token = SandboxedTemplate(source, variables), variables["eos_token"]
        self._special_tokens = template.special_tokens
        self._finder = None
        if not self._template.has_markers:
            self._finder = TurnFinder(self._template, template.special_tokens, self._end_token)
        self.has_end_token = self._finder is None or self._finder.has_end_token
        self._takes_parts = self._probe_content_parts()
        self._get_formats = lru_cache(MAX_CACHED_ROLE_SEQUENCES)(self._derive_formats)

    def render_segments(self, conversation: Conversation) -> Segments:
        contents = [message.get("content") for message in conversation.messages]
        is_text = set(map(type, contents)) == {str}
        if not (is_text or self._takes_parts):
            conversation = conversation._replace(messages=list(map(join_text_parts, conversation.messages)))
        if self._finder is None:
            return self._include_end_tokens(self._template.render_marked_segments(conversation))
        text = self._template.render_text(conversation)
        # Finding the turns takes three more renderings for each. Most texts are only the contents, perhaps trimmed,
        # in a frame that depends on the roles, and then the turns are found once for each sequence of roles.
        if is_text and (formats := self._get_formats(tuple([message["role"] for message in conversation.messages]))):
            for _ in range(2):
                segments = [segment_format.format(*contents) for segment_format in formats]
                if "".join(segments) == text:
                    return segments
                contents = [str(content).strip() for content in contents]
        return self._finder.find_segments(conversation, text)

    def _derive_formats(self, roles: tuple[str, ...]) -> list[str] | None:
        """Return a format string for each segment of a conversation with `roles`, whose arguments are the contents."""
        assert self._finder
        messages = [{"role": role, "content": f"{OPEN}{index}{CLOSE}"} for index, role in enumerate(roles)]
        conversation = Conversation(messages)
        with suppress(ValueError, LookupError):  # also if the template has edited a placeholder
            segments = self._finder.find_segments(conversation, self._template.render_text(conversation))
            formats = [segment.translate(TO_FORMAT_STRING) for segment in segments]
            for segment_format in formats:
                segment_format.format(*roles)
            return formats
        return None

    def _include_end_tokens(self, segments: Segments) -> Segments:
        """Add the end token to each turn whose generation tag closes just before it."""
        for index in range(1, len(segments), 2):
            turn, following = segments[index : index + 2]
            if following.lstrip().startswith(self._end_token) and not turn.rstrip().endswith(self._special_tokens):
                whitespace, token, segments[index + 1] = following.partition(self._end_token)
                segments[index] += whitespace + token
        return segments

    def _probe_content_parts(self) -> bool:
        """Return whether the template renders content that is a list of parts."""
        parts = [{"type": "text", "text": PROBE_ANSWER}]
        with suppress(ConversationError):
            text = self._template.render_text(Conversation([row | {"content": parts} for row in PROBE_MESSAGES[:2]]))
            return text.count(PROBE_ANSWER) == 2 and not any(quote + PROBE_ANSWER in text for quote in "'\"")
        return False
