"""Parse conversations in OpenAI's or ShareGPT's shape into the messages that a template takes."""

from typing import Any

from zephon_prep.errors import quote_name
from zephon_prep.pipeline.chat.base import ASSISTANT, Conversation, ConversationError, Message
from zephon_prep.schema.values import decode_json_text

SHAREGPT_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "assistant", "function_call"], ASSISTANT),
    **dict.fromkeys(["observation", "function_response", "tool"], "tool"),
    "system": "system",
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def parse_conversation(messages: Any, tools: Any, system: Any = None) -> Conversation:
    """Raises ConversationError. `messages` and `tools` may be JSON text. `system` applies only to ShareGPT's shape."""
    if type(messages) is str:
        messages = decode_json_text(messages)
    if type(messages) is not list or not messages:
        actual = "an empty list" if messages == [] else _describe_type(messages)
        raise ConversationError(f"expected a list of messages, but found {actual}")
    if type(tools) is str:
        tools = decode_json_text(tools) if tools else None
    if tools is not None and (type(tools) is not list or any(type(tool) is not dict for tool in tools)):
        raise ConversationError('field "tools" is not a list of objects')
    parsed = [_parse_message(message, number) for number, message in enumerate(messages, 1)]
    if system and messages[0].get("role") is None and parsed[0]["role"] != "system":
        if type(system) is not str:
            raise ConversationError(f'field "system" is {_describe_type(system)}, not text')
        parsed.insert(0, {"role": "system", "content": system})
    return Conversation(parsed, tools)


def join_text_parts(message: Message) -> Message:
    """Return `message` with a string as its content, if that is a list of text parts."""
    parts = message.get("content")
    if type(parts) is not list or not all(type(part) is dict and "type" in part for part in parts):
        return message
    if not all(type(part.get("text")) is str for part in parts):
        raise ConversationError("a message has a content part that is not text, and the chat template takes only text")
    return message | {"content": "".join(part["text"] for part in parts)}


def _parse_message(message: Any, number: int) -> Message:
    if type(message) is not dict:
        raise ConversationError(f"message {number} is {_describe_type(message)}, not an object")
    if len(message) == 2 and type(message.get("role")) is str and type(message.get("content")) is str:
        return message
    # As in transformers, null members are removed, and reasoning is given under the names that templates read.
    parsed = {key: value for key, value in message.items() if value is not None}
    if "role" not in parsed and "from" in parsed:
        parsed = _convert_sharegpt_message(parsed, number)
    if type(parsed.get("role")) is not str:
        raise ConversationError(f'message {number} has no "role" or "from" that is a string')
    if len(parsed) == 1 or not ("content" in parsed or parsed["role"] in (ASSISTANT, "tool", "system")):
        raise ConversationError(f'message {number} has no "content" or "value"')
    for key in REASONING_KEYS:
        if key in parsed:
            return {"thinking": parsed[key], **parsed, "reasoning_content": parsed[key]}
    return parsed


def _convert_sharegpt_message(message: Message, number: int) -> Message:
    sender, content = str(message.pop("from")), message.pop("value", None)
    if not (role := SHAREGPT_ROLES.get(sender.lower())):
        raise ConversationError(
            f"message {number} is from {quote_name(sender)}, not one of {', '.join(SHAREGPT_ROLES)}"
        )
    if content is None and "tool_calls" not in message:
        raise ConversationError(f'message {number} has no "value"')
    if sender.lower() == "function_call":
        calls = decode_json_text(content) if type(content) is str else content
        calls = calls if type(calls) is list else [calls]
        if not all(type(call) is dict and "name" in call for call in calls):
            raise ConversationError(f'message {number} is a function_call whose value is not JSON with a "name"')
        content, message["tool_calls"] = "", [{"type": "function", "function": call} for call in calls]
    return {"role": role, **({} if content is None else {"content": content}), **message}


def _describe_type(value: object) -> str:
    names = {str: "text", dict: "an object", list: "a list", bool: "a boolean", type(None): "null"}
    return names.get(type(value), "a number")
