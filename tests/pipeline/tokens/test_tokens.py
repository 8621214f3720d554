import hashlib
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from tests.support.datasets import hash_chunks, read_index, run_cli, write_shard
from tests.support.readers import read_with_every_reader
from tests.support.tokens import (
    END,
    build_ids,
    cut_blocks,
    encode_stream,
    get_token_id,
    make_added_token,
    make_prose,
    make_tokenizer,
    save_tokenizer,
    train_tokenizer,
)
from zephon_prep import PrepError, UsageError, build, reindex, verify


@pytest.fixture
def tokenizer():
    return train_tokenizer()


@pytest.fixture
def tokenizer_file(tokenizer, tmp_path):
    return save_tokenizer(tokenizer, tmp_path / "model")


def assert_blocks(out, expected, dtype):
    for rows in read_with_every_reader(out):
        actual = np.stack(rows)
        assert actual.dtype == dtype and np.array_equal(actual, expected)


@pytest.mark.parametrize("compression", ["auto", "zstd"])
def test_blocks_hold_the_reference_ids(data, out, tokenizer, tokenizer_file, compression):
    rows = make_prose(900)
    write_shard(data / "a.jsonl", [row | {"other": row["id"] or "a conflict"} for row in rows])
    result = build(data, out, tokenizer=tokenizer_file, block_size=64, chunk_size="5kB", compression=compression)
    ids = encode_stream(tokenizer, rows)
    assert_blocks(out, cut_blocks(ids, 64), np.uint8)
    config, counts = read_index(out)["config"], (900, len(ids) - len(ids) % 64, len(ids) % 64)
    assert (result.documents, result.tokens, result.tokens_dropped) == counts == tuple(config["tokens"].values())
    assert (config["block_size"], config["compression"]) == (64, "zstd" if compression == "zstd" else None)
    assert config["tokenizer"] == {
        "name": "model",
        "sha256": hashlib.sha256(tokenizer_file.read_bytes()).hexdigest(),
        "vocab_size": get_token_id(tokenizer, "<|pad|>") + 1,
        "eos_token_id": get_token_id(tokenizer, END),
    }
    assert result.chunks > 5 and all(chunk["dim"] == 64 * chunk["chunk_size"] for chunk in read_index(out)["chunks"])


@pytest.mark.parametrize(("size", "dtype"), [(256, np.uint8), (257, np.uint16), (65536, np.uint16), (65537, np.uint32)])
def test_the_type_is_the_narrowest_that_holds_the_vocabulary(data, out, tmp_path, size, dtype):
    vocabulary = {f"w{number}": number for number in range(size - 1)}
    tokenizer = make_tokenizer({"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}, "Whitespace", [END])
    write_shard(data / "a.jsonl", [{"text": f"w1 w{size - 2}"}])
    build(data, out, tokenizer=save_tokenizer(tokenizer, tmp_path / "model"), block_size=3)
    assert_blocks(out, [[1, size - 2, size - 1]], dtype)


def test_padding_truncation_and_post_processor_are_ignored(data, out, tokenizer, tmp_path):
    rows = [{"body": f"stone {END} river <|pad|> " * 9}, {"body": ""}, {"body": "light"}]
    write_shard(data / "a.parquet", rows)
    ids = encode_stream(tokenizer, rows, "body")
    end, pad = get_token_id(tokenizer, END), get_token_id(tokenizer, "<|pad|>")
    assert ids.count(end) == 3 and pad not in ids
    padding = {
        "strategy": {"Fixed": 500},
        "direction": "Right",
        "pad_id": pad,
        "pad_type_id": 0,
        "pad_token": "<|pad|>",
    }
    tokenizer["padding"], tokenizer["truncation"] = padding, {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    tokenizer["post_processor"] = {"type": "BertProcessing", "sep": [END, end], "cls": [END, end]}
    tokenizer_file = save_tokenizer(tokenizer, tmp_path / "model")
    settings = json.loads(tokenizer_file.read_bytes())
    settings["model"]["dropout"], settings["added_tokens"][0]["special"] = 0.5, False
    tokenizer_file.write_bytes(json.dumps(settings).encode("utf-8-sig"))
    build(data, out, tokenizer=tokenizer_file, start_token="none", block_size=1, text_field="body")
    assert_blocks(out, cut_blocks(ids, 1), np.uint8)


def test_a_special_piece_of_a_unigram_model_is_not_matched_in_text(data, out, tmp_path):
    pieces = [("<unk>", 0.0), (END, 0.0), *((letter, -5.0) for letter in sorted(set(END)))]
    tokenizer = make_tokenizer({"type": "Unigram", "vocab": pieces, "unk_id": 0}, None, ["<unk>", END])
    write_shard(data / "a.jsonl", [{"text": f"e{END}"}])
    build(data, out, tokenizer=save_tokenizer(tokenizer, tmp_path / "model"), block_size=1)
    names = [piece for piece, _ in pieces]
    assert_blocks(out, [[names.index(piece)] for piece in [*f"e{END}", END]], np.uint8)


def test_the_end_token_comes_from_the_tokenizer_files_or_is_required(data, out, tokenizer, tokenizer_file):
    write_shard(data / "a.jsonl", make_prose(5))
    pad = get_token_id(tokenizer, "<|pad|>")

    def get_end_token_id(**options):
        build(data, out, tokenizer=tokenizer_file.parent, block_size=4, **options)
        return read_index(out)["config"]["tokenizer"]["eos_token_id"]

    (tokenizer_file.parent / "tokenizer_config.json").unlink()
    with pytest.raises(PrepError, match=r'--eos-token TOKEN.*"<\|end\|>"'):
        get_end_token_id()
    with pytest.raises(PrepError, match="is not a token"):
        get_end_token_id(eos_token="</s>")
    assert get_end_token_id(eos_token="<|pad|>") == pad
    (tokenizer_file.parent / "config.json").write_text(json.dumps({"eos_token_id": [pad - 1, pad]}))
    with pytest.raises(PrepError, match="--eos-token"):
        get_end_token_id()
    (tokenizer_file.parent / "config.json").write_text(json.dumps({"eos_token_id": pad}))
    assert get_end_token_id() == pad
    (tokenizer_file.parent / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": END}}))
    assert get_end_token_id() == pad - 1


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("a.jsonl", [{"body": "stone"}], r'"text" is missing from .*a\.jsonl.*--text-field'),
        ("a.parquet", [{"body": "stone"}], r'"text" is missing from .*a\.parquet'),
        ("a.jsonl", [{"text": "stone"}, {}], r'a\.jsonl.*line 2.*"text".*--max-bad-rows'),
        ("a.jsonl", [{"text": ["stone"]}], r'"text" is list.* not text'),
        ("a.parquet", [{"text": b"stone"}], r'"text" is binary.* not text'),
        ("a.jsonl", [{"text": "stone"}], "fill no block of 100"),
    ],
)
def test_a_field_without_text_is_an_error(data, out, tokenizer_file, name, rows, message):
    write_shard(data / name, rows)
    with pytest.raises(PrepError, match=message):
        build(data, out, tokenizer=tokenizer_file, block_size=100)


def test_the_remedy_for_a_computed_text_field_is_not_a_cast(data, out, tokenizer_file):
    write_shard(data / "a.jsonl", [{"id": 1}])
    with pytest.raises(PrepError, match="not text.*make --set return a string"):
        build(data, out, tokenizer=tokenizer_file, block_size=100, set={"text": "id + 1"})


@pytest.mark.parametrize("data_type", [pa.string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())], ids=str)
def test_a_null_text_is_a_bad_row(data, out, tokenizer, tokenizer_file, data_type):
    rows = make_prose(40)
    texts = [None if index in (20, 21, 39) else row["text"] for index, row in enumerate(rows)]
    write_shard(data / "a.parquet", pa.table({"text": pa.array(texts, data_type)}))
    write_shard(data / "b.parquet", pa.table({"text": pa.nulls(1, pa.float64())}))
    with pytest.raises(PrepError, match=r'a\.parquet \(row 21\): field "text" is null.*--max-bad-rows'):
        build(data, out, tokenizer=tokenizer_file, block_size=8)
    assert build(data, out, tokenizer=tokenizer_file, block_size=8, max_bad_rows=4).documents == 37
    [rejects] = out.glob("_prep/rejects/*")
    assert [json.loads(line)["row"] for line in rejects.read_text().splitlines()] == [21, 22, 40, 1]
    expected = encode_stream(tokenizer, [{"text": text} for text in texts if text is not None])
    assert_blocks(out, cut_blocks(expected, 8), np.uint8)


def test_invalid_options_and_files_are_reported(data, out, tokenizer_file):
    write_shard(data / "a.jsonl", make_prose(5))
    for options in (
        {"tokenizer": tokenizer_file},
        {"block_size": 8},
        {"tokenizer": tokenizer_file, "block_size": 8, "layout": "pytree"},
    ):
        with pytest.raises(UsageError):
            build(data, out, **options)
    with pytest.raises(PrepError, match=r"missing\.json does not exist"):
        build(data, out, tokenizer="missing.json", block_size=8)
    with pytest.raises(PrepError, match="is not a Hugging Face tokenizer"):
        build(data, out, tokenizer=data / "a.jsonl", block_size=8)


def test_a_transform_can_produce_the_text_field(data, out, tokenizer, tokenizer_file):
    rows = make_prose(30)
    write_shard(data / "a.jsonl", [{"body": row["text"].upper()} for row in rows])
    build(
        data,
        out,
        tokenizer=tokenizer_file,
        block_size=8,
        transform=lambda b: pa.table({"text": pc.utf8_lower(b["body"])}),
    )
    assert_blocks(out, cut_blocks(encode_stream(tokenizer, rows), 8), np.uint8)


def test_another_tokenizer_converts_again_and_cannot_repair(data, out, tokenizer_file):
    write_shard(data / "a.jsonl", make_prose(30))
    assert (
        "from 30 documents"
        in run_cli("build", data, "--out", out, "--tokenizer", tokenizer_file, "--block-size", 8).stdout
    )
    assert reindex(out).sources_converted == 0
    before = hash_chunks(out)
    (out / before[0][0]).unlink()
    moved = tokenizer_file.parent.rename(tokenizer_file.parent.with_name("moved"))
    save_tokenizer(train_tokenizer(merges=5), tokenizer_file.parent)
    with pytest.raises(PrepError, match="not the tokenizer"):
        verify(out, repair=True)
    assert verify(out, repair=True, tokenizer=moved).ok and hash_chunks(out) == before
    assert reindex(out).sources_converted == 1


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_merges_cannot_produce_the_end_token(data, out, tmp_path, ignore_merges):
    vocabulary = {piece: number for number, piece in enumerate(["</s>", "<", "/", "s", ">", "a", "</", "s>"])}
    merges = [("<", "/"), ("s", ">"), ("</", "s>")]
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": ignore_merges}
    tokenizer = make_tokenizer(model, "WhitespaceSplit", ["</s>"])
    write_shard(data / "a.jsonl", [{"text": "a </s> a"}])
    build(data, out, tokenizer=save_tokenizer(tokenizer, tmp_path / "model"), eos_token="</s>", block_size=5)
    assert_blocks(out, [[5, 6, 7, 5, 0]], "uint8")


def test_only_a_configuration_that_changes_ids_converts_again(data, out, tokenizer, tokenizer_file):
    write_shard(data / "a.jsonl", [{"text": "stone <url> river"}])
    build(data, out, tokenizer=tokenizer_file, block_size=1)
    decoder = {token["id"]: make_added_token(token["content"], lstrip=True) for token in tokenizer["added_tokens"]}
    save_tokenizer(
        tokenizer, tokenizer_file.parent, added_tokens_decoder=decoder, pad_token="<|pad|>", model_max_length=8
    )
    assert not reindex(out).published and "overrides_sha256" not in read_index(out)["config"]["tokenizer"]

    url_id = max(decoder) + 1
    save_tokenizer(
        tokenizer,
        tokenizer_file.parent,
        added_tokens_decoder=decoder | {url_id: make_added_token("<url>", special=False)},
    )
    (out / hash_chunks(out)[0][0]).unlink()
    with pytest.raises(PrepError, match="not the tokenizer"):
        verify(out, repair=True)
    assert reindex(out).sources_converted == 1
    recorded = read_index(out)["config"]["tokenizer"]
    assert len(recorded["overrides_sha256"]) == 64 and recorded["vocab_size"] == url_id + 1


def test_a_file_with_another_name_has_no_overrides(tokenizer, tmp_path):
    tokenizer_file = save_tokenizer(
        tokenizer, tmp_path / "model", added_tokens_decoder={"999": make_added_token("one", special=False)}
    )
    ids, recorded = build_ids(["stone"], tmp_path, tokenizer_file.rename(tokenizer_file.with_name("words.json")))
    assert ids == encode_stream(tokenizer, [{"text": "stone"}])
    assert recorded["name"] == "words.json" and "overrides_sha256" not in recorded


@pytest.mark.parametrize("content", ["[]", "{", '{"added_tokens_decoder": {"0": {}}}'])
def test_an_invalid_configuration_is_an_error(tokenizer_file, tmp_path, content):
    tokenizer_file.with_name("tokenizer_config.json").write_text(content)
    with pytest.raises(PrepError, match=r"tokenizer_config\.json of"):
        build_ids(["stone"], tmp_path, tokenizer_file, eos_token=END)


def test_a_byte_level_file_in_format_2_gives_the_ids_of_its_pattern(tmp_path):
    vocabulary = {piece: token_id for token_id, piece in enumerate(["a", "b", "Ġ", "Ġb", "aĠ"])}
    model = {"type": "BPE", "byte_level": True, "vocab": vocabulary, "merges": [["a", "Ġ"], ["Ġ", "b"]]}
    split = {"type": "Split", "pattern": {"Regex": {"pattern": r" ?\p{L}+", "syntax": "fancy_regex"}}}
    tokenizer = make_tokenizer(model, None, [END]) | {"version": "2.0", "pre_tokenizer": split}
    assert build_ids(["a b"], tmp_path, save_tokenizer(tokenizer, tmp_path / "model"))[0] == [0, 3, 5]
