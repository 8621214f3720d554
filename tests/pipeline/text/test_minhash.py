# ruff: noqa: RUF001
import hashlib
import random
import tracemalloc
import unicodedata

import numpy as np
import pyarrow as pa
import pytest

from zephon_prep.pipeline.text import words
from zephon_prep.pipeline.text.extraction import can_hold_strings, extract_text
from zephon_prep.pipeline.text.minhash import BIN_COUNT, HASH_VERSION, compute_minhashes

PAIR_COUNT = 3000
MIN_EQUAL_BINS = (0.8 + 0.2 / 256) * BIN_COUNT


def list_characters(first, last):
    return [chr(code_point) for code_point in range(first, last + 1)]


def create_vocabulary(letters):
    rng = random.Random(0)
    return sorted({"".join(rng.choices(letters, k=rng.randint(1, 12))) for _ in range(5000)})


SCRIPTS = {  # the words, and what separates them
    "english": (create_vocabulary("abcdefghijklmnopqrstuvwxyz"), " "),
    "russian": (create_vocabulary(list_characters(0x430, 0x44F)), " "),
    "chinese": (list_characters(0x4E00, 0x59FF), ""),
    "japanese": (list_characters(0x3041, 0x3096) + list_characters(0x4E00, 0x4E7F), ""),
    "thai": (list_characters(0xE01, 0xE2E) + list_characters(0xE34, 0xE39), ""),
}


def hash_texts(texts):
    return compute_minhashes(pa.array(texts, pa.string()))


def count_equal_bins(first, second):
    signatures = hash_texts([first, second])
    return int((signatures[0] == signatures[1]).sum())


def hash_planted_pairs(script, union_size, similarity):
    """Return the signatures of texts that share `similarity` of `union_size` shingles."""
    (vocabulary, separator), rng = SCRIPTS[script], random.Random(union_size)
    shared_count = round(union_size * similarity)
    first_end = shared_count + (union_size - shared_count) // 2 + 4
    second_start = first_end - 4 - shared_count
    sequences = [rng.choices(vocabulary, k=union_size + 4) for _ in range(PAIR_COUNT)]
    first = hash_texts([separator.join(sequence[:first_end]) for sequence in sequences])
    return first, hash_texts([separator.join(sequence[second_start:]) for sequence in sequences])


def compute_match_rate(first, second):
    is_candidate = (first.view(np.uint64) == second.view(np.uint64)).any(axis=1)
    return np.mean(is_candidate & ((first == second).sum(axis=1) >= MIN_EQUAL_BINS))


@pytest.mark.parametrize(
    ("script", "union_size"),
    [
        *(("english", size) for size in (10, 20, 80, 600)),
        *((script, size) for script in list(SCRIPTS)[1:] for size in (10, 200)),
    ],
)
def test_planted_pairs_match_at_09_and_not_at_06(script, union_size):
    assert compute_match_rate(*hash_planted_pairs(script, union_size, 0.9)) >= 0.99
    first, second = hash_planted_pairs(script, union_size, 0.6)
    assert compute_match_rate(first, second) <= 0.001
    assert np.mean(first == second) == pytest.approx(0.6 + 0.4 / 256, abs=0.005)


def test_three_shared_shingles_of_five_do_not_match():
    assert compute_match_rate(*hash_planted_pairs("english", 5, 0.6)) <= 0.001


def test_single_shingles_have_uniform_bins_and_distinct_bands():
    signatures = hash_texts([f"page {index}" for index in range(50_000)])
    assert all(len(np.unique(band)) == len(signatures) for band in signatures.view(np.uint64).T)
    assert all(np.bincount(values, minlength=256).min() > 120 for values in signatures.T)
    assert np.mean(signatures[1:] == signatures[:-1]) == pytest.approx(1 / 256, rel=0.1)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("The quick, brown fox; jumps (over) it!", "  the QUICK brown\r\nfox jumps\tover it"),
        ("«Привет», — сказал ЁЖ…", "привет сказал ёж"),
        ("Η ΟΔΟΣ", "η οδος"),
        ("Straße İzmir ılık", "STRASSE izmir ILIK"),
        ("Tiếng Việt café 한국어 がぎ", unicodedata.normalize("NFD", "TIẾNG VIỆT CAFÉ 한국어 がぎ")),
        ("ＡＢＣ１２３ ﬁne ｶﾀｶﾅ", "abc123 fine カタカナ"),
        ("\ufeffsoft\u00adware\u00a0is\u200bfun ❤\ufe0f 🙂", "software is fun"),
        ("你好，世界。abc今天「很好」", "你 好 世 界 ABC 今 天 很 好"),
        ("ภาษาไทย", "ภาษา ไทย"),
        ("مرحبا، بالعالم؟", "مرحبا بالعالم"),
        ("𐐀𐐁 𠀀𠀁", "𐐨𐐩𠀀 𠀁"),
        ("a" * 8 + "-" * 30 + "b" * 16 + " " * 9 + "c" * 41, "a" * 8 + " " + "b" * 16 + " " + "c" * 41),
        ("?!", "?!"),
    ],
)  # fmt: skip
def test_case_punctuation_and_encoding_form_are_ignored(first, second):
    assert count_equal_bins(first, second) == BIN_COUNT


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("one two three four", "one two three"),
        ("one two", "two one"),
        ("one two", "onetwo"),
        ("0 0 0 0", "0 0"),
        ("má", "ma"),
        ("किताब", "कातिब"),
        ("中", "文"),
        ("?!", "!?"),
        ("", " "),
        ("❤\ufe0f", "☀\ufe0f"),
        ("a" * 16 + "b" * 8 + "c" * 8, "a" * 16 + "c" * 8 + "b" * 8),
    ],
)
def test_different_short_texts_share_almost_no_bins(first, second):
    assert count_equal_bins(first, second) < 8


def test_every_byte_of_a_word_is_hashed():
    texts = ["a" * index + "b" + "a" * (length - index) for length in range(50) for index in range(length + 1)]
    assert len(np.unique(hash_texts(texts), axis=0)) == len(texts)


def create_mixed_texts(count):
    rng, pieces = random.Random(1), ["Word", "longerword" * 3, "ß", "e\u0301", "中", "ก", "Ａ", "\u00ad", "🙂", *" ,\n"]
    return ["".join(rng.choices(pieces, k=rng.choice([0, 1, 3, 10, 100, 1000, 5000]))) for _ in range(count)]


def test_signatures_do_not_depend_on_batching_slicing_or_nulls():
    texts = create_mixed_texts(300)
    expected = np.concatenate([hash_texts([text]) for text in texts])
    assert np.array_equal(hash_texts(texts * 8), np.tile(expected, (8, 1)))
    for data_type in (pa.string(), pa.large_string()):
        assert np.array_equal(compute_minhashes(pa.array(texts, data_type)[17:200]), expected[17:200])
    assert np.array_equal(hash_texts([item for text in texts for item in (text, None)])[::2], expected)
    assert hash_texts([]).shape == (0, BIN_COUNT)


def test_a_text_in_several_blocks_has_the_signature_of_the_whole(monkeypatch):
    rng = random.Random(2)
    texts = [separator.join(rng.choices(vocabulary, k=5000)) for vocabulary, separator in SCRIPTS.values()]
    texts += ["." * 9000, "one two" + " " * 9000 + "three", ("." * 3000).join("abcdefg"), "short"]
    expected = hash_texts(texts)
    monkeypatch.setattr(words, "BLOCK_BYTES", 2048)
    assert np.array_equal(hash_texts(texts), expected)


@pytest.mark.parametrize("piece", ["a ", "x", "中文"])
def test_memory_does_not_grow_with_a_text(piece):
    peaks = []
    for size in (2_000_000, 8_000_000):
        texts = pa.array([piece * (size // len(piece.encode()))])
        tracemalloc.start()
        compute_minhashes(texts)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < min(peaks[0] + 1_000_000, 120_000_000)


def test_invalid_utf8_is_hashed():
    rng = random.Random(3)
    texts = pa.array([rng.randbytes(rng.randrange(200)) for _ in range(100)], pa.binary()).view(pa.string())
    assert compute_minhashes(texts).shape == (100, BIN_COUNT)


def test_signatures_change_only_with_the_hash_version():
    digest = hashlib.sha256(hash_texts(create_mixed_texts(50)).tobytes()).hexdigest()[:16]
    assert (HASH_VERSION, digest) == (1, "08e19c21a1bdb775")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pa.array(["a", None, ""]), ["a", None, ""]),
        (pa.array(["a", None], pa.string_view()), ["a", None]),
        (pa.array(["a", None, "a"]).dictionary_encode(), ["a", None, "a"]),
        (
            pa.array(['{"a": ["x\\ny", 1, {"b": "\\u00e9"}]}', '"z"', "1", None], pa.json_()),
            ["x\ny\né", "z", None, None],
        ),
        (
            pa.array([[], [{"role": "user", "content": "hi"}, {"role": "assistant", "content": None}], [], None])[1:],
            ["user\nhi\nassistant", None, None],
        ),
        (pa.array([[("key", "value")]], pa.map_(pa.string(), pa.string())), ["value"]),
    ],
)
def test_extract_text_joins_strings_in_order(values, expected):
    assert can_hold_strings(values.type)
    assert extract_text(values).to_pylist() == expected


@pytest.mark.parametrize("values", [pa.array([1]), pa.array([b"a"]), pa.array([{"a": [1.5]}])])
def test_a_value_without_strings_has_no_text(values):
    assert not can_hold_strings(values.type)
    assert extract_text(values).to_pylist() == [None]
