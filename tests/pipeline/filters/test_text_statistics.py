import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from tests.support.datasets import read_stored_rows, write_shard
from zephon_prep import build
from zephon_prep.pipeline.filters import word_statistics
from zephon_prep.pipeline.filters.bitmaps import create_bitmap, fill_runs, list_positions
from zephon_prep.pipeline.filters.repetition_statistics import compute_repetition_statistics
from zephon_prep.pipeline.filters.word_statistics import compute_word_statistics

CLEAN_WEB = Path(__file__).parents[3] / "jobs" / "clean-web.yaml"


def measure_texts(texts):
    statistics = compute_word_statistics(pa.array(["sliced off", *texts])[1:])
    return [{name: values[index] for name, values in statistics.items()} for index in range(len(texts))]


@pytest.mark.parametrize(
    ("text", "words", "marks", "alphabetic", "characters"),
    [
        ("", 0, 0, 0, 0),
        ("Hello, world!", 2, 2, 2, 10),
        ("(a well-known e.g. 3.14)", 5, 3, 4, 18),
        ("it's...", 2, 1, 2, 4),
        ("see https://a.example/b-c/de.", 2, 1, 2, 27),
        ("«Größe»\u00a0жизнь\u2014щит 😀", 4, 3, 3, 14),
        ("=" * 200 + " " + "x" * 300 + "!" * 130, 1, 330, 1, 300),
    ],
)
def test_words_and_punctuation(text, words, marks, alphabetic, characters):
    [actual] = measure_texts([text])
    assert (actual["word_count"], actual["punctuation_count"]) == (words, marks)
    assert actual["alphabetic_word_count"] == alphabetic
    assert actual["mean_word_length"] * words == pytest.approx(characters)


def test_statistics_equal_plain_definitions_and_ignore_neighbouring_texts(monkeypatch):
    rng = random.Random(0)
    pieces = ["the", "with", "other", "The", "é", "語", "😀", "#", "-", "•", "…", ".", "...", "\n", "\r\n", " " * 70]
    texts = [" ".join(rng.choices(pieces, k=rng.randrange(40))).replace(". .", "..") for _ in range(300)]
    results = measure_texts(texts)
    for text, actual in zip(texts, results, strict=True):
        lines = [line.strip() for line in text.splitlines()]
        expected = {
            "stop_word_count": len({"the", "with"} & set(text.split())),
            "hash_count": text.count("#"),
            "ellipsis_count": text.count("...") + text.count("…"),
            "line_count": len(lines),
            "bullet_line_count": sum(line.startswith(("-", "•")) for line in lines),
            "ellipsis_line_count": sum(line.endswith(("...", "…")) for line in lines),
        }
        assert {name: actual[name] for name in expected} == expected, text
    monkeypatch.setattr(word_statistics, "BLOCK_BYTES", 300)
    assert measure_texts(texts[::-1]) == results[::-1]


@pytest.mark.parametrize("direction", [1, -1])
def test_runs_are_filled_from_their_seeds(direction):
    rng = np.random.default_rng(0)
    for gap_share in (0.5, 0.05, 0.002, 0):
        seeds, runs = rng.random(1280) < 0.005, rng.random(1280) >= gap_share
        expected, is_filling = [], False
        for index in range(1280)[::direction]:
            is_filling = runs[index] and (is_filling or seeds[index])
            expected += [index] if is_filling else []
        filled = fill_runs(create_bitmap(seeds), create_bitmap(runs), direction)
        assert list_positions(filled).tolist() == sorted(expected)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_repeated_lines_and_paragraphs(newline):
    text = "ab\ncdé\n\n\nab\ncdé\n\nab\n".replace("\n", newline)
    statistics = compute_repetition_statistics(pa.array([text, ""]))
    assert [values.tolist() for values in statistics.values()] == [
        [3 / 5, 0],
        [7 / len(text), 0],
        [1 / 3, 0],
        [6 / len(text), 0],
    ]


def test_clean_web_removes_one_text_for_each_rule(data, out):
    pytest.importorskip("duckdb")
    lines = [f"the river and its old bridge number{index} were quiet" for index in range(10)]
    prose, long_line = "\n".join(lines), " ".join(lines)
    texts = {
        "word_count": lines[0],
        "mean_word_length": "to be a " * 30,
        "hashes": prose + " #tag" * 20,
        "ellipses": prose + " so... on" * 20,
        "bullet_lines": "\n".join(f"- {line}" for line in lines),
        "ellipsis_lines": "...\n".join(lines),
        "alphabetic_words": prose + " 1234" * 30,
        "stop_words": prose.replace("and", "near"),
        "duplicate_paragraphs": prose + "\n\nmore" * 3,
        "duplicate_paragraph_characters": "\n\n".join([long_line, *lines, long_line]),
        "duplicate_lines": prose + "\nmore" * 8,
        "duplicate_line_characters": "\n".join([long_line, *lines, long_line]),
    }
    write_shard(data / "a.jsonl", [{"text": text} for text in [*texts.values(), prose]])
    assert build(data, out, job=CLEAN_WEB).rows_removed == dict.fromkeys(texts, 1)
    assert read_stored_rows(out) == [{"text": prose}]
