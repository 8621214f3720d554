"""--messages-field, through `build`, beside transformers' apply_chat_template."""

import json
import random
from functools import cache
from importlib.metadata import distribution

import pytest
from transformers import AutoTokenizer

from tests.support.datasets import hash_chunks, read_index, run_cli, write_shard
from tests.support.download_models import get_model_directory
from tests.support.readers import read_with_every_reader, read_with_loader
from tests.support.tokens import END, make_prose, make_tokenizer, save_tokenizer, split_documents
from zephon_prep import PrepError, UsageError, build, reindex

FRAGMENTS = ["word", " ", "\n", "\n\n", ")", "é", "e\u0301", "橋", "\U0001f44d", "\x04", "12", "<|im_end|>", "</s>"]
PLAIN = (
    "{{ bos_token }}{% for m in messages %}{{ m.role + ': ' }}{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content + eos_token }}{% endgeneration %}{% else %}{{ m.content + '\n\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant: ' }}{% endif %}"
)
BRIEF = "{% for m in messages %}{{ m.role[0] }} {{ m.content }}{{ eos_token }}{% endfor %}"
QWEN = distribution("trl").locate_file("trl/chat_templates/qwen2_5.jinja")
load_reference = cache(AutoTokenizer.from_pretrained)


def make_messages(*contents):
    return [{"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(contents)]


def make_tool_row(arguments, properties):
    call = {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": arguments}}],
    }
    question, answer = make_messages("Q", "A")
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}]
    return {"messages": [question, call, {"role": "tool", "content": "1"}, answer], "tools": tools}


def save_character_tokenizer(directory, **config):
    """Save a tokenizer that has a token for each ASCII character."""
    model = {"type": "BPE", "vocab": {chr(code): code for code in range(128)}, "merges": []}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": BRIEF, **config}
    return save_tokenizer(make_tokenizer(model, None, [END]), directory / "model", **config).parent


def save_metaspace_tokenizer(directory):
    """Save a tokenizer like Llama 2's, whose pieces do not have the lengths of their text."""
    merges = [("\u2581", "w"), ("\u2581w", "o"), ("\u2581", "\u2581"), ("\u2581", ")"), ("1", "2")]
    pieces = [
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *map(chr, range(33, 127)),
        "\u2581",
        "é",
        *map("".join, merges),
    ]
    model = {
        "type": "BPE",
        "vocab": {piece: n for n, piece in enumerate(pieces)},
        "merges": merges,
        "byte_fallback": True,
    }
    definition = make_tokenizer(model, None, ["<s>", "</s>"])
    definition["pre_tokenizer"] = {
        "type": "Metaspace",
        "replacement": "\u2581",
        "prepend_scheme": "first",
        "split": False,
    }
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    return save_tokenizer(definition, directory / "model", **config).parent


def apply_template(model, rows, template=None):
    apply = load_reference(model).apply_chat_template
    return [apply(row["messages"], row.get("tools"), chat_template=template)["input_ids"] for row in rows]


@pytest.fixture
def options(tmp_path):
    return {"tokenizer": save_character_tokenizer(tmp_path), "messages_field": "messages", "block_size": 256}


@pytest.mark.parametrize("model", ["gpt2", "pythia", "smollm2", "metaspace"])
def test_ids_and_masks_equal_those_of_transformers(model, data, out, tmp_path):
    """The template has no generation tags for the build. Many turns start inside a token."""
    rng, directory = (
        random.Random(0),
        save_metaspace_tokenizer(tmp_path) if model == "metaspace" else get_model_directory(model),
    )
    texts = ("".join(rng.choices(FRAGMENTS, k=rng.randrange(6))) for _ in range(800))
    rows = [{"messages": make_messages(*contents)} for contents in zip(texts, texts, texts, texts, strict=True)]
    write_shard(data / "a.jsonl", rows)
    (template := tmp_path / "t.jinja").write_text(
        PLAIN.replace("{% generation %}", "").replace("{% endgeneration %}", "")
    )
    build(data, out, tokenizer=directory, messages_field="messages", chat_template=template, packing="none")
    reference = load_reference(directory)
    for row, actual in zip(rows, read_with_loader(out), strict=True):
        expected = reference.apply_chat_template(
            row["messages"], chat_template=PLAIN, return_assistant_tokens_mask=True
        )
        assert list(actual["input_ids"]) == expected["input_ids"]
        # transformers' offsets are wrong after a byte that SmolLM2 drops.
        if not (model == "smollm2" and "\\x04" in ascii(row)):
            assert list(actual["loss_mask"]) == expected["assistant_masks"], ascii(row)


def test_every_reader_returns_whole_conversations_in_the_tokenizers_own_template(data, out):
    model, texts = get_model_directory("smollm2"), [row["text"] + "\x04." for row in make_prose(200)]
    rows = [{"messages": make_messages(*texts[index : index + 2])} for index in range(0, 200, 2)]
    build(write_shard(data / "a.parquet", rows), out, tokenizer=model, messages_field="messages", block_size=1024)
    expected = sorted(text.replace("\x04", "") + "<|im_end|>" for text in texts[1::2])
    for actual in read_with_every_reader(out):
        documents, masks = split_documents(actual), split_documents(actual, "loss_mask")
        assert sorted(documents) == sorted(apply_template(model, rows))
        trained = (
            [token for token, bit in zip(*pair, strict=True) if bit] for pair in zip(documents, masks, strict=True)
        )
        assert sorted(load_reference(model).decode(ids).lstrip("\n") for ids in trained) == expected


@pytest.mark.parametrize(
    ("suffix", "rows"),
    [
        (
            "jsonl",
            [make_tool_row({"x": 1, "y": None}, {"b": 1, "a": 2}), make_tool_row({"y": 1, "x": 2.5}, {"a": 1, "b": 2})],
        ),
        ("jsonl", [make_tool_row('{"x": 1}', {}), make_tool_row({"z": [1, "a"]}, {"z": {"default": None}})]),
        (
            "parquet",
            [make_tool_row({"x": 1}, {"x": {"type": "integer"}}), make_tool_row({"y": "a"}, {"y": {"enum": ["a"]}})],
        ),
    ],
    ids=["key order and numbers", "irregular", "padded structs"],
)
def test_tool_calls_and_tools_render_as_the_original(data, out, options, suffix, rows):
    plain_rows = [{"messages": make_messages("Q", "A")}]
    write_shard(data / f"a.{suffix}", rows)
    write_shard(data / f"b.{suffix}", plain_rows)
    build(data, out, **options | {"chat_template": QWEN, "packing": "none", "block_size": None})
    expected = apply_template(options["tokenizer"], rows + plain_rows, QWEN.read_text())
    assert split_documents(read_with_loader(out)) == expected


@pytest.mark.parametrize("has_irregular_messages", [False, True])
def test_tools_in_jsonl_and_parquet_shards_of_one_build(data, out, options, has_irregular_messages):
    rows = [make_tool_row({name: 1}, {name: {"type": "integer"}}) for name in "wxyz"]
    if has_irregular_messages:
        rows[0]["messages"][2]["content"] = {"result": 1}
    write_shard(data / "a.jsonl", rows[:1])
    write_shard(data / "b.parquet", rows[1:3])
    write_shard(data / "c.parquet", [rows[3] | {"tools": json.dumps(rows[3]["tools"])}])
    (template := data.parent / "t.jinja").write_text(
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }} {% generation %}{{ m.content }}"
        "{{ m.get('tool_calls') | tojson }}{{ eos_token }}{% endgeneration %}{% endfor %}"
    )
    build(data, out, **options | {"chat_template": template, "packing": "none", "block_size": None})
    assert split_documents(read_with_loader(out)) == apply_template(options["tokenizer"], rows, template.read_text())


def test_content_that_is_text_in_some_messages_and_parts_in_others(data, out, options):
    rows = [{"messages": make_messages(content, "A")} for content in ("Q", [{"type": "text", "text": "Q"}])]
    write_shard(data / "a.jsonl", rows)
    build(data, out, **options)
    assert split_documents(read_with_loader(out)) == apply_template(options["tokenizer"], rows[:1] * 2)


def test_a_cast_that_would_quote_the_content_is_rejected_and_its_remedy_works(data, out, options):
    rows = [make_tool_row({name: 1}, {name: 1}) for name in "xyz"]
    write_shard(data / "a.jsonl", [{"messages": make_messages([{"type": "text", "text": "Q"}], [])}])
    write_shard(data / "b.parquet", rows)
    options |= {"chat_template": QWEN, "packing": "none", "block_size": None}
    with pytest.raises(UsageError, match="Use --cast messages=json"):
        build(data, out, cast={"messages.content": "json"}, **options)
    build(data, out, cast={"messages": "json"}, **options)
    expected = apply_template(options["tokenizer"], [{"messages": make_messages("Q", "")}, *rows], QWEN.read_text())
    assert split_documents(read_with_loader(out)) == expected


def test_where_removes_the_conversations_that_max_bad_rows_does_not(data, out, options):
    pytest.importorskip("duckdb")
    write_shard(data / "a.jsonl", [{"messages": make_messages("Q")}, {"messages": make_messages("Q", "A")}])
    with pytest.raises(PrepError, match="with --where or --transform. --max-bad-rows does not apply"):
        build(data, out, max_bad_rows=5, **options)
    condition = "list_contains([message.role FOR message IN messages], 'assistant')"
    assert build(data, out, where=[condition], **options).documents == 1


def test_messages_and_tools_as_json_text(data, out, options):
    row = make_tool_row({"x": 1}, {})
    write_shard(data / "a.parquet", [{name: json.dumps(value) for name, value in row.items()}])
    build(data, out, **options | {"chat_template": QWEN, "block_size": 2048})
    assert split_documents(read_with_loader(out)) == apply_template(options["tokenizer"], [row], QWEN.read_text())


@pytest.mark.parametrize("has_files", [False, True])
def test_named_templates_and_tokens_that_only_the_configuration_names(data, out, tmp_path, options, has_files):
    templates = {"default": "{{ bos_token }}" + BRIEF, "tool_use": "{{ tools | tojson }}<x>" + BRIEF}
    named = [{"name": name, "template": "overridden" if has_files else text} for name, text in templates.items()]
    model = save_character_tokenizer(tmp_path, chat_template=named, bos_token="<s>", additional_special_tokens=["<x>"])
    if has_files:
        write_shard(model / "chat_template.jinja", templates["default"].encode())
        write_shard(model / "additional_chat_templates" / "tool_use.jinja", templates["tool_use"].encode())
    rows = [{"messages": make_messages("Q", "A"), "tools": tools} for tools in (None, [{"name": "f"}])]
    build(write_shard(data / "a.jsonl", rows), out, packing="none", **options)
    assert split_documents(read_with_loader(out)) == apply_template(model, rows)


def test_a_template_file_is_part_of_the_recipe_but_its_encoding_and_location_are_not(data, out, tmp_path, options):
    write_shard(data / "a.jsonl", [{"messages": make_messages("Q", "A")}])
    (template := tmp_path / "t.jinja").write_text(source := "a\nb" + BRIEF + "\n")
    build(data, out, chat_template=template, **options)
    for encoding in ("utf-8-sig", "utf-16"):
        template.write_text(source, encoding, newline="\r\n")
        assert not reindex(out)["published"]
    moved = template.rename(tmp_path / "moved.jinja")
    with pytest.raises(PrepError, match=r"t\.jinja does not exist"):
        reindex(out)
    assert reindex(out, chat_template=moved)["units_converted"] == 0
    moved.write_text(BRIEF)
    assert reindex(out)["units_converted"] == 1


@pytest.mark.parametrize("shuffle", [None, 0])
def test_overlong_conversations_are_counted_in_all_tasks_and_splits(data, out, options, shuffle):
    for shard in range(2):
        lengths = [(1, 1)] * 20 + [(1, 300)] * 3 + [(300, 1)]
        rows = [make_messages(f"{shard}{n:02}" + "q" * size, "a" * answer) for n, (size, answer) in enumerate(lengths)]
        write_shard(data / f"{shard}.jsonl", [{"messages": row, "padding": "x" * 40_000} for row in rows])
    options |= {"chunk_size": "1MB", "val_fraction": 0.3, "shuffle": shuffle}
    with pytest.raises(PrepError, match="8 of 48 conversations are longer than a block of 256"):
        build(data, out, **options)
    result = build(data, out, overlong="drop", **options)
    assert (result.documents, result.rows_removed, result.units) == (40, {"overlong": 8}, 2)
    result = build(data, out, overlong="truncate", **options)  # a cut before the answer leaves nothing to train on
    assert (result.documents, result.documents_truncated, result.rows_removed) == (46, 6, {"overlong": 2})
    assert (result.tokens, result.tokens_dropped) == (40 * 11 + 6 * 256, 6 * (310 - 256))
    assert "324 more were dropped by truncating 6 documents" in run_cli("reindex", out).stdout


@pytest.mark.parametrize("val_key", [None, "topic"])
def test_equal_keys_are_in_one_split(data, out, options, val_key):
    rows = [{"topic": n % 20, "messages": make_messages(f"{n % 20:02}", str(n) if val_key else "A")} for n in range(80)]
    write_shard(data / "a.jsonl", rows[:40])
    write_shard(data / "b.parquet", rows[40:])
    assert build(data, out, val_fraction=0.4, val_key=val_key, **options).documents == 80
    train, val = (
        {bytes(ids[2:4]) for ids in split_documents(read_with_loader(out / name))} for name in ("train", "val")
    )
    assert train and val and train.isdisjoint(val)


def test_duplicate_conversations_are_removed(data, out, options):
    write_shard(data / "a.jsonl", [{"messages": make_messages("Q", str(n % 7))} for n in range(30)])
    assert build(data, out, dedup="exact", **options).documents == len(split_documents(read_with_loader(out))) == 7


@pytest.mark.parametrize("extra", [{}, {"shuffle": 0}, {"val_fraction": 0.5}])
def test_an_error_names_the_shard_and_the_row(data, out, options, extra):
    rows = [{"messages": make_messages(f"Q{n}", "A")} for n in range(20)]
    del rows[12]["messages"][1]
    write_shard(data / "a.jsonl", rows)
    with pytest.raises(PrepError, match=r'conversation in \S+a\.jsonl \(row 13\), which starts with "Q12".*assistant'):
        build(data, out, **options, **extra)


def test_a_start_token_that_only_the_post_processor_names_is_a_variable(data, out, tmp_path, options):
    model = save_character_tokenizer(tmp_path, chat_template="{{ bos_token }}" + BRIEF)
    definition = json.loads((model / "tokenizer.json").read_text())
    definition["post_processor"] = {"type": "BertProcessing", "cls": [END, 128], "sep": [END, 128]}
    (model / "tokenizer.json").write_text(json.dumps(definition))
    build(write_shard(data / "a.jsonl", [{"messages": make_messages("Q", "A")}]), out, **options)
    assert split_documents(read_with_loader(out)) == [[128, *b"u Q", 128, *b"a A", 128]]


def test_a_tokenizer_without_a_template_is_an_error(data, out, tmp_path, options):
    save_character_tokenizer(tmp_path, chat_template=None)
    with pytest.raises(PrepError, match="no default chat template. Give one with --chat-template"):
        build(data, out, **options)


def test_ray_writes_the_same_chunks(data, out, tmp_path, options, ray_head):
    write_shard(data / "a.jsonl", [{"messages": make_messages("Q", "A" * n)} for n in range(100)])
    build(data, tmp_path / "local", **options)
    assert run_cli("build", data, "--out", out, "--ray-address", ray_head.address, *list_flags(options)).returncode == 0
    assert hash_chunks(out) == hash_chunks(tmp_path / "local")
    assert read_index(out)["config"]["packing"] == {"method": "best-fit", "block_size": 256}


def list_flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def test_a_sharegpt_system_field_is_the_first_message(data, out, tmp_path):
    turns = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
    rows = [
        (turns, "S"),
        (turns, ""),
        ([{"from": "system", "value": "T"}, *turns], "S"),
        (make_messages("Q", "A"), "S"),
    ]
    write_shard(data / "a.jsonl", [{"messages": messages, "system": system} for messages, system in rows])
    build(data, out, tokenizer=save_character_tokenizer(tmp_path), messages_field="messages", packing="none")
    texts = ["".join(chr(min(token, ord("~"))) for token in row["input_ids"]) for row in read_with_loader(out)]
    assert texts == ["s S~u Q~a A~", "u Q~a A~", "s T~u Q~a A~", "u Q~a A~"]
