"""Find the assistant's turns in the output of a template that has no generation tags.

A turn is the text that its message adds to the prompt for it. That text is then looked up in the whole conversation,
where a template may have removed the turn's beginning, such as its reasoning. Any other difference is an error.
Nothing is inferred from the special tokens in the text alone, since a message can contain those too.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence

from zephon_prep.pipeline.chat.base import ASSISTANT, Conversation, ConversationError, Segments
from zephon_prep.pipeline.chat.sandbox import SandboxedTemplate

PROBE_QUESTION, PROBE_ANSWER = "Qz0question", "Zq1answer"
PROBE_MESSAGES = [
    {"role": "user", "content": PROBE_QUESTION},
    {"role": ASSISTANT, "content": PROBE_ANSWER},
    {"role": "user", "content": "Xj2question"},
]
REMEDY = "Give a template that has {% generation %} tags with --chat-template"


class TurnFinder:
    """Raises ConversationError if the template does not show where the turns of a simple conversation end."""

    def __init__(self, template: SandboxedTemplate, special_tokens: Sequence[str], end_token: str) -> None:
        self._template, self._special_tokens = template, tuple(token for token in special_tokens if token.strip())
        by_length = sorted(self._special_tokens, key=len, reverse=True)
        self._token_pattern = re.compile("|".join(map(re.escape, by_length)) or "(?!)")
        question, answered, continued = (template.render_text(Conversation(PROBE_MESSAGES[:n])) for n in (1, 2, 3))
        if answered.count(PROBE_ANSWER) != 1 or continued.count(PROBE_ANSWER) != 1:
            raise ConversationError("it does not write the content of an assistant's message exactly once")
        opening, _, self._closing = answered.partition(PROBE_ANSWER)
        inner_closing = continued.partition(PROBE_ANSWER)[2]
        # The header replaces the generation prompt in a template that has none.
        self._header = opening[self._match_prefix(question, opening) :] if PROBE_QUESTION in opening else ""
        # The terminator ends a turn. The rest of the closing separates it from the next, or ends the conversation.
        shared = self._closing[: self._match_prefix(self._closing, inner_closing)]
        if not shared and (token := self._token_pattern.match(inner_closing)):  # the last turn has its own terminator
            self._last_terminator, self._terminator = self._strip_separator(self._closing), token[0]
        else:
            terminator = self._strip_separator("".join(shared.partition(end_token)[:2]))
            self._last_terminator = self._terminator = terminator
        if not self._last_terminator:
            raise ConversationError(f"it writes no end token after an assistant's message. {REMEDY}")
        self.has_end_token = bool(self._token_pattern.search(self._terminator))

    def find_segments(self, conversation: Conversation, text: str) -> Segments:
        """Divide `text`, which is the rendered `conversation`."""
        segments: Segments = []
        previous_end = 0
        for index, message in enumerate(conversation.messages):
            if message["role"] == ASSISTANT:
                span = self._find_turn(conversation, index, text)
                if span is None or span[0] < previous_end:
                    raise ConversationError(
                        f"the loss mask cannot be derived, because the chat template renders message {index + 1} "
                        f"or those before it differently when more follow. {REMEDY}"
                    )
                segments += text[previous_end : span[0]], text[span[0] : span[1]]
                previous_end = span[1]
        return [*segments, text[previous_end:]]

    def _find_turn(self, conversation: Conversation, index: int, text: str) -> tuple[int, int] | None:
        messages, tools = conversation
        is_last = index == len(messages) - 1
        answered = text if is_last else self._template.render_text(Conversation(messages[: index + 1], tools))
        history, header = self._render_prompt(Conversation(messages[:index], tools))
        turn_start, start = (self._find_start(history, header, rendered) for rendered in (answered, text))
        if turn_start is None or start is None:
            return None
        turn, terminator = answered[turn_start:], self._last_terminator if is_last else self._terminator
        if turn.endswith(self._closing):
            turn = turn.removesuffix(self._closing) + terminator
        else:  # a tool call can have another terminator
            turn = self._strip_separator(turn.removesuffix(self._closing.removeprefix(self._last_terminator)))
        if turn and text.startswith(turn, start):
            return start, start + len(turn)
        ending, end = turn[-len(terminator) :], start + len(turn)
        while turn and (position := text.rfind(ending, start, end)) >= 0:
            if turn.endswith(text[start : position + len(ending)]):
                return start, position + len(ending)
            end = position + len(ending) - 1
        return None

    def _render_prompt(self, conversation: Conversation) -> tuple[str, str]:
        """Return the text of the earlier messages, and the header that then starts the assistant's turn."""
        if not conversation.messages:  # few templates can render that
            return "", self._render_prompt(Conversation(PROBE_MESSAGES[:1], conversation.tools))[1]
        prompt, history = (self._template.render_text(conversation, flag) for flag in (True, False))
        if prompt == history:
            return history, self._header
        length = self._match_prefix(history, prompt)
        return prompt[:length], prompt[length:]

    def _find_start(self, history: str, header: str, text: str) -> int | None:
        """Return the index in `text` after `history`, and after as much of `header` as follows it."""
        if not history:
            return text.index(header) + len(header) if header.strip() and header in text else None
        position = len(history)
        if not text.startswith(history):
            # Earlier messages have changed. Their last special token, with what follows it, is counted instead.
            anchor = history[max((match.start() for match in self._token_pattern.finditer(history)), default=0) :]
            *earlier_parts, rest = text.split(anchor, history.count(anchor))
            if len(earlier_parts) < history.count(anchor):
                return None
            position = len(text) - len(rest)
        return position + self._match_prefix(header, text[position : position + 2 * len(header)])

    def _match_prefix(self, expected: str, actual: str) -> int:
        """Return the length of the common prefix, without a word or special token that only starts alike."""
        if actual.startswith(expected):
            return len(expected)
        length = bisect_left(range(1, len(expected) + 1), True, key=lambda n: not actual.startswith(expected[:n]))
        if expected[length].isspace() or length == len(actual):
            return length
        while length and not (expected[length - 1].isspace() or expected.endswith(self._special_tokens, 0, length)):
            length -= 1
        return length

    def _strip_separator(self, text: str) -> str:
        """Remove whitespace after a final special token. A model stops at that token, and never writes it."""
        return text.rstrip() if text.rstrip().endswith(self._special_tokens) else text
