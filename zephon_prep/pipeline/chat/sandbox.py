"""Compile a chat template in Jinja's sandbox, with the settings, filters and functions of transformers."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from zephon_prep.pipeline.chat.base import Conversation, ConversationError, Segments

# The output must not depend on the day of the build. Llama's templates use this date when they have no clock.
FIXED_DATE = datetime(2024, 7, 26)
MARKER = "\udfff\udfff"  # lone surrogates, which no text that can be tokenized contains
MARKER_VARIABLE = "zephon_generation_marker"


class _GenerationTag(Extension):
    """Writes the variable MARKER_VARIABLE before and after the body of `{% generation %}`."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line_number = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        start, end = (nodes.Output([nodes.Name(MARKER_VARIABLE, "load")]) for _ in range(2))
        return nodes.Scope([start, *body, end]).set_lineno(line_number)


class SandboxedTemplate:
    """Raises jinja2.TemplateError if `source` is invalid. Its methods raise ConversationError."""

    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        del environment.filters["random"], environment.globals["lipsum"]  # they are not deterministic
        environment.filters["tojson"] = _encode_json
        environment.globals.update(variables, raise_exception=_raise_exception, strftime_now=FIXED_DATE.strftime)
        tree = environment.parse(source)
        self.has_markers = _contains_marker(tree)
        # A template can inspect or trim the output of these nodes, and then a marker could change the text.
        captures = tree.find_all((nodes.Macro, nodes.AssignBlock, nodes.FilterBlock, nodes.CallBlock))
        self._captures_markers = any(map(_contains_marker, captures))
        self._template = environment.from_string(source)
        self._template.globals = dict(self._template.globals)  # each call copies them, which is slow for a ChainMap

    def render_text(self, conversation: Conversation, add_generation_prompt: bool = False, marker: str = "") -> str:
        variables = {
            "messages": conversation.messages,
            "tools": conversation.tools,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
            MARKER_VARIABLE: marker,
        }
        try:
            return self._template.render(variables)
        except Exception as error:  # a template can raise any error of Python's operators
            raise ConversationError(f"the chat template failed: {str(error).rstrip('.')}") from None

    def render_marked_segments(self, conversation: Conversation) -> Segments:
        """Return the text, divided at the generation tags."""
        segments = self.render_text(conversation, marker=MARKER).split(MARKER)
        if len(segments) % 2 == 0 or (self._captures_markers and "".join(segments) != self.render_text(conversation)):
            raise ConversationError("the chat template edits or leaves a {% generation %} block, so it gives no mask")
        return segments


def _contains_marker(node: nodes.Node) -> bool:
    return any(name.name == MARKER_VARIABLE for name in node.find_all(nodes.Name))


def _encode_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
