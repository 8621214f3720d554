import json
import os
import random

import numpy as np
import pyarrow as pa
import pytest

from tests.support.datasets import hash_chunks, read_stored_rows, run_json, write_shard
from zephon_prep import PrepError, build, reindex
from zephon_prep.catalog.samples import SAMPLES
from zephon_prep.pipeline.text import words
from zephon_prep.pipeline.text.overlap import SequenceIndex, encode_index, hash_sequences


def create_text(name, word_count=20):
    return " ".join(f"{name}{index}" for index in range(word_count))


def match_texts(items, texts):
    sequences = hash_sequences(pa.array(items))
    index = SequenceIndex(encode_index(np.unique(sequences.hashes), sequences.prefix_hashes))
    return index.match_texts(pa.array(texts)).tolist()


def write_corpus(data, names):
    """Write a row that quotes the text of each of `names`, between two clean rows."""
    texts = ["clean", *(f"Before. {create_text(name).upper()}, after." for name in names), create_text("clean")]
    write_shard(data / "a.jsonl", [{"text": text} for text in texts])


def assert_only_clean_rows(out):
    assert [row["text"] for row in read_stored_rows(out)] == ["clean", create_text("clean")]


def test_13_words_match_and_12_do_not():
    item = create_text("w").split()
    texts = [" ".join(item[3:16]), f"So: {', '.join(item[7:]).upper()}!", " ".join(["x", *item[3:15], "y"])]
    assert match_texts([" ".join(item)], texts) == [True, True, False]


def test_a_sequence_spans_neither_rows_nor_items():
    first, second = create_text("a", 7), create_text("b", 7)
    assert match_texts([f"{first} {second}"], [first, second]) == [False, False]
    assert match_texts([first, second, create_text("c")], [f"{first} {second}"]) == [False]


@pytest.mark.parametrize("word_count", [1, 7, 8, 12])
def test_a_short_item_matches_whole_if_it_has_8_words(word_count):
    item = create_text("w", word_count)
    texts = [f"x {item} y", create_text("w", word_count - 1) + " y", item]
    assert match_texts([item, create_text("other")], texts) == [word_count >= 8, False, word_count >= 8]


@pytest.mark.parametrize(("first_code_point", "length"), [(0x4E00, 26), (0x3041, 26), (0xE01, 52)])
def test_a_sequence_without_spaces_has_more_characters(first_code_point, length):
    item = "".join(chr(first_code_point + index % 45) for index in range(70))
    assert match_texts([item], [item[5 : 5 + length], item[5 : 4 + length]]) == [True, False]


@pytest.mark.parametrize("block_bytes", [2048, words.BLOCK_BYTES])
def test_matches_equal_those_of_a_substring_search(monkeypatch, block_bytes):
    monkeypatch.setattr(words, "BLOCK_BYTES", block_bytes)
    rng, weights = random.Random(0), {"a": 4, "b": 4, "c": 4, "中": 2, "文": 2, "ก": 1}

    def create_words(count):
        return rng.choices(list(weights), rng.choice([[1] * 6, [1, 1, 1, 0, 0, 0]]), k=count)

    def list_sequences(item):
        if sum(map(weights.get, item)) < 52:
            return [item] if sum(map(weights.get, item)) >= 32 else []
        totals = (np.cumsum([weights[word] for word in item[start : start + 52]]) for start in range(len(item)))
        return [
            item[start : start + np.argmax(total >= 52) + 1] for start, total in enumerate(totals) if total[-1] >= 52
        ]

    items = [create_words(rng.randint(5, 40)) for _ in range(40)] + [create_words(1500)]
    texts = []
    for item in rng.choices(items, k=500):
        start = rng.choice([0, rng.randrange(len(item))])
        quotation = item[start : start + rng.randint(5, 30)]
        texts.append(
            create_words(rng.choice([0, 5, rng.randint(490, 510), 1100]))
            + quotation
            + create_words(rng.choice([0, 900]))
        )
    sequences = {"".join(sequence) for item in items for sequence in list_sequences(item)}
    expected = [any(sequence in text for sequence in sequences) for text in map("".join, texts)]
    assert 100 < sum(expected) < 400
    assert match_texts(list(map(" ".join, items)), list(map(" ".join, texts))) == expected


def test_every_string_of_every_file_is_indexed(data, out, tmp_path):
    evals, text = tmp_path / "evals", create_text
    irregular = [{"q": text("a"), "extra": 1}, {"q": [text("b")], "extra": {"deep": [{"x": text("c")}, 2]}}]
    write_shard(evals / "train" / "a.jsonl", irregular)
    write_shard(evals / "test" / "a.jsonl", [{"q": 5, "choices": ["yes", text("d")]}])
    write_shard(evals / "test" / "a.parquet", [{"q": {"turns": [{"content": text("e")}]}, "image": b"\xff"}])
    write_shard(evals / "headerless.csv", f"{text('f')},A\n{text('g')},B\n".encode())
    write_shard(evals / "array.json", json.dumps([{"q": text("h")}, {"q": [1, text("i")]}], indent=1).encode())
    other = write_shard(tmp_path / "other.tsv", f"question\tanswer\n{text('j')}\t1\n".encode())
    write_corpus(data, "abcdefghij")
    summary = build(data, out, decontaminate=[str(evals), str(other)])
    assert_only_clean_rows(out)
    assert (summary.rows_read, summary.rows_removed, summary.warnings) == (12, {"contaminated": 10}, [])


def test_every_config_of_a_repository_is_indexed(data, out, tmp_path):
    configs = [{"config_name": name, "data_files": f"{name}/*"} for name in ("default", "hard")]
    write_shard(tmp_path / "evals" / "README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n".encode())
    for name in ("default", "hard"):
        write_shard(tmp_path / "evals" / name / "test.parquet", [{"q": create_text(name)}])
    write_corpus(data, ["default", "hard"])
    build(data, out, decontaminate=str(tmp_path / "evals"))
    assert_only_clean_rows(out)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "has no rows"),
        (b'{"answer": "Paris"}\n', "can match nothing"),
        (b'{"q": "a"}\n{"q": \n{"q": "b"}\n', "line 2.*\n.*not to evaluation sets"),
    ],
)
def test_an_unusable_set_is_an_error_beside_a_good_one(data, out, tmp_path, content, message):
    write_corpus(data, "a")
    good, bad = write_shard(tmp_path / "good.jsonl", [{"q": create_text("a")}]), tmp_path / "test.jsonl"
    if content is not None:
        bad.write_bytes(content)
    with pytest.raises(PrepError, match=f"--decontaminate {bad}.*{message}"):
        build(data, out, decontaminate=[str(good), str(bad)])
    assert not (out / "index.json").exists()


def test_an_empty_directory_is_an_error(data, out, tmp_path):
    write_corpus(data, "a")
    (tmp_path / "evals").mkdir()
    with pytest.raises(PrepError, match="no file in a known format"):
        build(data, out, decontaminate=str(tmp_path / "evals"))


def test_only_a_change_of_content_converts_again(data, out, tmp_path):
    write_corpus(data, "ab")
    items = [{"q": create_text("a"), "answer": "clean"}, {"q": "clean"}]
    evals = write_shard(tmp_path / "test.jsonl", items)
    [warning] = build(data, out, decontaminate=str(evals)).warnings
    assert "1 of 2 rows have no string of at least 8 words" in warning
    [sample] = json.loads(next(out.rglob(f"*{SAMPLES}*")).read_bytes())
    assert (sample["reason"], create_text("A") in sample["row"]["values"]["text"]) == ("contaminated", True)
    os.utime(write_shard(evals, items[::-1]), (1, 1))
    assert not reindex(out).published
    write_shard(evals, [*items, {"q": create_text("b")}])
    assert reindex(out).rows_removed == {"contaminated": 2}
    assert_only_clean_rows(out)


def test_the_text_field_may_be_nested_or_null(data, out, tmp_path):
    evals = str(write_shard(tmp_path / "test.jsonl", [{"q": create_text("a")}]))
    conversations = [[{"role": "user", "content": create_text(name)}] for name in "ab"] + [None]
    write_shard(data / "a.jsonl", [{"id": index, "messages": value} for index, value in enumerate(conversations)])
    with pytest.raises(PrepError, match='"text", but no row has that field.*--text-field'):
        build(data, out, decontaminate=evals)
    with pytest.raises(PrepError, match=r"int64 .* not text.*--text-field"):
        build(data, out, decontaminate=evals, text_field="id")
    build(data, out, decontaminate=evals, text_field="messages")
    assert [row["id"] for row in read_stored_rows(out)] == [1, 2]


@pytest.mark.parametrize("name", ["0.jsonl", "b.jsonl"])
def test_a_shard_without_text_fails_whichever_shards_share_its_unit(data, out, tmp_path, name):
    evals = str(write_shard(tmp_path / "test.jsonl", [{"q": create_text("a")}]))
    write_corpus(data, "a")
    write_shard(data / name, [{"content": create_text("a")}])
    with pytest.raises(PrepError, match=rf"no row of these shards has text there.*\s+\S*{name}"):
        build(data, out, decontaminate=evals)
    with pytest.raises(PrepError, match="add it to --columns"):
        build(data, out, decontaminate=evals, columns="content")


def test_a_slice_without_text_is_kept_if_its_shard_has_some(data, out, tmp_path):
    evals = str(write_shard(tmp_path / "test.jsonl", [{"q": create_text("a")}]))
    write_shard(data / "a.jsonl", [{"text": create_text("a")}, *[{"note": "n" * 1000}] * 3000])
    summary = build(data, out, decontaminate=evals, chunk_size="1MB")
    assert summary.units > 1 and (summary.rows, summary.rows_removed) == (3000, {"contaminated": 1})


def test_ray_writes_the_same_chunks(data, out, tmp_path, ray_head):
    write_corpus(data, "a")
    evals = write_shard(tmp_path / "test.jsonl", [{"q": create_text("a")}])
    run_json("build", data, "--out", out, "--decontaminate", evals, "--ray-address", ray_head.address)
    build(data, tmp_path / "local", decontaminate=str(evals))
    assert_only_clean_rows(out)
    assert hash_chunks(out) == hash_chunks(tmp_path / "local")
