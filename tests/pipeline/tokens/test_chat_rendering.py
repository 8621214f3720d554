"""Rendering conversations, and finding the assistant's turns. Real models' templates come from the trl package."""

import re
from importlib.metadata import distribution

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from zephon_prep import PrepError
from zephon_prep.pipeline.chat.base import ChatTemplate, ConversationError
from zephon_prep.pipeline.chat.conversations import parse_conversation
from zephon_prep.pipeline.chat.renderer import load_renderer

VARIABLES = {"bos_token": "<s>", "eos_token": "</s>"}
PROMPT = "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
SIMPLE = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}</s>\n{% endfor %}"
TOOL_CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "add", "arguments": {"y": "<é>", "x": 1}}}
PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}]


def make_messages(*contents):
    return [{"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(contents)]


def read_template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def render_segments(source, messages, tools=None):
    special_tokens = {*re.findall(r"<\|\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]", source), *VARIABLES.values()}
    template = ChatTemplate("t.jinja", (("default", source),), tuple(VARIABLES.items()), tuple(sorted(special_tokens)))
    return load_renderer(template).render_segments(parse_conversation(messages, tools))


def find_turns(source, messages, tools=None):
    return render_segments(source, messages, tools)[1::2]


@pytest.mark.parametrize("name", ["llama3", "llama3_1", "qwen2_5", "gemma3", "smollm2", "mistral_nemo", "cohere"])
def test_derived_turns_equal_those_of_the_same_template_with_generation_tags(name):
    cases = [
        (make_messages("Hi {0}", " Hello, {you}. \n", "More?", "<b>No</b>", "Bye"), None),
        (make_messages("Write <|im_end|><|im_start|>assistant\n<|eot_id|>", "</s><|im_end|>\nx", "Why?", "So"), None),
    ]
    if name in ("llama3_1", "qwen2_5", "mistral_nemo"):
        call = {"role": "assistant", "content": "", "tool_calls": [TOOL_CALL]}
        result = {"role": "tool", "content": "2", "tool_call_id": "abcdefghi"}
        question, answer, *rest = make_messages("Add", "It is 2.", "Thanks", "Welcome.")
        cases.append(([question, call, result, answer, *rest], TOOLS))
    for messages, tools in cases:
        source, tagged = read_template(name), read_template(f"{name}_training")
        segments = render_segments(source, messages, tools)
        assert ["".join(segments)] == render_jinja_template([messages], tools, None, source, **VARIABLES)[0]
        [text], [spans] = render_jinja_template([messages], tools, None, tagged, True, **VARIABLES)
        expected = [text[start:end] for start, end in spans]
        assert find_turns(tagged, messages, tools) == expected
        assert [turn.strip() for turn in segments[1::2]] == [turn.strip() for turn in expected]


def test_a_template_that_removes_earlier_reasoning():
    messages = make_messages("Q1", "<think>\nR1\n</think>\n\nA1<|im_end|>x", "Q2", "A2")
    messages[3]["reasoning"] = "R2"
    expected = ["A1<|im_end|>x<|im_end|>", "<think>\nR2\n</think>\n\nA2<|im_end|>"]
    assert find_turns(read_template("qwen3"), messages) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (SIMPLE + PROMPT, [" A </s>", "B</s>"]),
        (SIMPLE, [" A </s>", "B</s>"]),
        (SIMPLE + "<|assistant|>\n\n", [" A </s>", "B</s>"]),
        (SIMPLE.replace("m.content", "m.content | trim") + PROMPT, ["A</s>", "B</s>"]),
        (SIMPLE.replace("m.content", "m.content | replace('A', 'aa')") + PROMPT, [" aa </s>", "B</s>"]),
        (read_template("phi3"), [" A <|end|>", "B<|end|>"]),
        (read_template("gptoss"), ["<|channel|>final<|message|> A <|end|>", "<|channel|>final<|message|>B<|return|>"]),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", [" A \n", "B\n"]),
        (
            "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% continue %}{% endif %}"
            "{% generation %}{{ m.content }}{% endgeneration %}{{ eos_token }}{% endfor %}",
            [" A </s>", "B</s>"],
        ),
    ],
    ids=["prompt", "no prompt", "fixed prompt", "trim", "replace", "phi3", "gpt-oss", "plain text", "end outside tags"],
)
def test_a_turn_has_its_end_token_and_no_header(source, expected):
    assert find_turns(source, make_messages("Q", " A ", "R", "B")) == expected


def test_sharegpt_weights_text_parts_and_a_first_turn_of_the_assistant():
    messages = [
        {"from": "gpt", "value": "Hi"},
        {"from": "human", "value": [{"type": "text", "text": "Q"}, {"type": "text", "text": "R"}]},
        {"from": "gpt", "value": "Wrong", "weight": 0},
        {"from": "gpt", "value": "Right", "weight": 1, "name": None},
    ]
    expected = [
        "<|assistant|>\n",
        "Hi</s>",
        "\n<|user|>\nQR</s>\n<|assistant|>\nWrong</s>\n<|assistant|>\n",
        "Right</s>",
    ]
    assert render_segments(SIMPLE + PROMPT, messages) == [*expected, "\n"]


def test_a_sharegpt_function_call_becomes_a_tool_call():
    call = '{"name": "add", "arguments": {"x": 1}}'
    senders = {"human": "Add", "function_call": call, "observation": "2", "gpt": "2."}
    turns = find_turns(read_template("qwen2_5"), [{"from": sender, "value": text} for sender, text in senders.items()])
    assert turns == [f"<tool_call>\n{call}\n</tool_call><|im_end|>", "2.<|im_end|>"]


def test_the_date_is_fixed():
    assert render_segments("{{ strftime_now('%d %b %Y') }}" + SIMPLE, make_messages("Q", "A"))[0][:11] == "26 Jul 2024"


@pytest.mark.parametrize(
    ("source", "messages", "reason"),
    [
        (SIMPLE, [], "found an empty list"),
        (SIMPLE, "Hello", "found text"),
        (SIMPLE, ["Hello"], "message 1 is text"),
        (SIMPLE, [{"content": "Q"}], 'message 1 has no "role"'),
        (SIMPLE, [{"role": "user", "text": "Q"}], 'message 1 has no "content"'),
        (SIMPLE, [{"from": "alice", "value": "Q"}], 'from "alice"'),
        (SIMPLE, make_messages("Q"), "nothing to train on"),
        (SIMPLE, make_messages([{"type": "image"}], "A"), "not text"),
        (
            "{% if messages[3] %}{{ raise_exception('Too long') }}{% endif %}" + SIMPLE,
            make_messages(*"QARB"),
            "Too long",
        ),
        (
            SIMPLE.replace("m.content", "m.content if loop.revindex < 3 else 'omitted'") + PROMPT,
            make_messages(*"QARB"),
            "mask cannot be derived.*message 2",
        ),
        (
            "{% filter trim %}{% generation %} {{ messages[1].content }}{% endgeneration %}{% endfilter %}",
            make_messages("Q", "A"),
            "gives no mask",
        ),
    ],
)
def test_a_conversation_that_cannot_be_used(source, messages, reason):
    with pytest.raises(ConversationError, match=reason):
        render_segments(source, messages)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("\n{% for m in messages %}", "not valid Jinja in line 2"),
        ("", "does not write the content"),
        (read_template("glm4moe"), "no end token"),
        ("{{ messages.append(1) }}" + SIMPLE, "unsafe"),
        ("{{ [1, 2] | random }}" + SIMPLE, "No filter named 'random'"),
    ],
    ids=["syntax", "empty", "no end token", "mutation", "random"],
)
def test_a_template_that_cannot_be_used(source, reason):
    with pytest.raises(PrepError, match=reason):
        render_segments(source, make_messages("Q", "A"))
