"""Ids equal AutoTokenizer's, on real tokenizers and with each backend."""

import json
import logging
import random
import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.support.datasets import hash_chunks, write_shard
from tests.support.download_models import MODELS, get_model_directory
from tests.support.tokens import END, build_ids, make_added_token, make_tokenizer, save_tokenizer
from zephon_prep import build
from zephon_prep.options.build import BuildOptions
from zephon_prep.pipeline.tokens.backends import PROBE_TEXTS, FastokensBackend, select_backend
from zephon_prep.pipeline.tokens.tokenizer import find_tokenizer

FRAGMENTS = [" ", "  ", " " * 25, "\n", "\r\n", "\t", "'s", "'LL", "the", " The", "1", "2024", ".", "...", "<|", "|>"]
FRAGMENTS += ["<|endoftext|>", "<|padding|>", "<|im_end|>", "<unk>"]
CODE_POINT_RANGES = [(0, 0x80), (0x80, 0x800), (0x300, 0x370), (0x800, 0xD800), (0xE000, 0x34000), (0x34000, 0x110000)]


@pytest.fixture(autouse=True)
def clear_selected_backend():
    select_backend.cache_clear()
    yield
    select_backend.cache_clear()


@cache
def load_reference(directory):
    return AutoTokenizer.from_pretrained(directory)


def encode_with_reference(directory, texts):
    return load_reference(directory)(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]


def pack_with_reference(directory, texts):
    reference = load_reference(directory)
    start_ids = [token_id for token_id in reference("")["input_ids"] if token_id != reference.eos_token_id]
    documents = ([*start_ids, *ids, reference.eos_token_id] for ids in encode_with_reference(directory, texts))
    return [token_id for ids in documents for token_id in ids]


def load_backend(directory):
    return find_tokenizer(
        BuildOptions(sources=["in"], out="out", tokenizer=str(directory), block_size=1)
    ).load_backend()


def generate_texts(count, seed):
    rng = random.Random(seed)

    def generate_fragment():
        return rng.choice(FRAGMENTS) if rng.random() < 0.5 else chr(rng.randrange(*rng.choice(CODE_POINT_RANGES)))

    return ["".join(generate_fragment() for _ in range(rng.randrange(40))) for _ in range(count)]


@pytest.mark.parametrize("model", MODELS)
def test_a_build_has_the_ids_of_auto_tokenizer(model, tmp_path, caplog):
    directory, texts = get_model_directory(model), PROBE_TEXTS + generate_texts(500, seed=0)
    if model == "xlm-roberta":
        texts = [text.replace("<unk>", "") for text in texts]  # see the next test
    with caplog.at_level(logging.INFO, "zephon_prep"):
        ids, recorded = build_ids(texts, tmp_path, directory)
    assert ids == pack_with_reference(directory, texts)
    assert (recorded["name"], recorded["vocab_size"]) == (model, len(load_reference(directory)))
    assert ("overrides_sha256" in recorded) == (model == "smollm2")  # GPT2Tokenizer drops its Digits pre-tokenizer
    assert f"tokenizing with {'tokenizers' if model == 'xlm-roberta' else 'fastokens'}" in caplog.text


def test_xlm_roberta_encodes_the_end_tokens_text_as_text_unlike_auto_tokenizer(tmp_path):
    directory, text = get_model_directory("xlm-roberta"), "a <s>struck</s> word"
    reference = load_reference(directory)
    assert reference.eos_token_id in encode_with_reference(directory, [text])[0]
    *ids, end_id = build_ids([text], tmp_path, directory, start_token="none")[0]
    assert end_id == reference.eos_token_id and set(ids).isdisjoint(reference.all_special_ids)
    assert reference.decode(ids) == text


@pytest.mark.parametrize("model", ["gpt2", "pythia", "smollm2"])
def test_fastokens_has_the_ids_of_auto_tokenizer_on_random_unicode(model):
    directory, texts = get_model_directory(model), generate_texts(10_000, seed=1)
    backend = load_backend(directory)
    assert isinstance(backend, FastokensBackend)
    all_ids, lengths = backend.encode_texts(texts)
    documents = np.split(all_ids, lengths.cumsum()[:-1])
    for text, ids, expected in zip(texts, documents, encode_with_reference(directory, texts), strict=True):
        assert ids.tolist() == expected, ascii(text)


def test_a_backend_with_other_ids_on_the_probe_is_rejected(monkeypatch, caplog):
    encode_texts = FastokensBackend.encode_texts

    def encode_stripped_texts(self, texts):
        return encode_texts(self, [text.strip() for text in texts])

    monkeypatch.setattr(FastokensBackend, "encode_texts", encode_stripped_texts)
    assert load_backend(get_model_directory("gpt2")).name.startswith("tokenizers")
    assert "fastokens gives other ids" in caplog.text


def test_neither_the_backend_nor_transformers_affects_a_build(data, out, tmp_path):
    write_shard(data / "a.parquet", [{"text": text} for text in generate_texts(300, seed=2)])
    directory = get_model_directory("gpt2")
    script = """
import sys
sys.modules.update(fastokens=None, transformers=None)
from zephon_prep import build
build(sys.argv[1], sys.argv[2], tokenizer=sys.argv[3], block_size=16)
"""
    result = subprocess.run([sys.executable, "-c", script, data, out, directory], capture_output=True, text=True)
    assert result.returncode == 0 and "tokenizing with tokenizers" in result.stderr, result.stderr
    assert build(data, out, tokenizer=directory, block_size=16).sources_converted == 0
    build(data, tmp_path / "fast", tokenizer=directory, block_size=16)
    assert hash_chunks(tmp_path / "fast") == hash_chunks(out)


@pytest.mark.parametrize(
    ("config_tokens", "named_tokens", "expected"),
    [
        ({4: make_added_token("<url>", special=False)}, {}, [2, 4, 3, 0]),
        ({9: make_added_token("<url>", special=False), 7: make_added_token("<a>")}, {}, [2, 5, 3, 0]),
        ({4: make_added_token("<url>", special=False)}, {"pad_token": "<url>"}, [2, 1, 3, 0]),
        ({4: make_added_token("<url>")}, {"eos_token": "<url>"}, [2, 1, 3, 4]),
    ],
)
def test_a_token_that_only_the_configuration_adds(tmp_path, config_tokens, named_tokens, expected):
    model = {"type": "WordLevel", "unk_token": "<unk>", "vocab": {END: 0, "<unk>": 1, "see": 2, "now": 3}}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": config_tokens, **named_tokens}
    directory = save_tokenizer(make_tokenizer(model, "WhitespaceSplit", [END]), tmp_path / "model", **config).parent
    ids, recorded = build_ids(["see <url> now"], tmp_path, directory)
    assert ids == expected == pack_with_reference(directory, ["see <url> now"])
    assert "overrides_sha256" in recorded


@pytest.mark.parametrize(
    ("model", "config", "model_type"),
    [
        ("gpt2", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, "gpt2"),
        ("gpt2", {"added_tokens_decoder": {50257: make_added_token("2024", special=False, lstrip=True)}}, "gpt2"),
        ("smollm2", {}, "phi3"),  # for this model_type, AutoTokenizer ignores tokenizer_class
    ],
)
def test_an_edited_configuration_of_a_real_tokenizer(tmp_path, model, config, model_type):
    directory, texts = shutil.copytree(get_model_directory(model), tmp_path / model), generate_texts(300, seed=3)
    config_file = directory / "tokenizer_config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | config))
    (directory / "config.json").write_text(json.dumps({"model_type": model_type, "eos_token_id": 50256}))
    ids, recorded = build_ids(texts, tmp_path, directory)
    assert ids == pack_with_reference(directory, texts)
    assert ("overrides_sha256" in recorded) == bool(config)
