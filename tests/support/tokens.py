"""A small tokenizer, trained on the spot, and what packing with it should give.

Tokenizers are the content of a tokenizer.json, because the library's versions have different constructors.
"""

import json
import random
import re
from collections import Counter
from itertools import pairwise

import numpy as np
import tokenizers

from tests.support.datasets import read_index, write_shard
from zephon_prep import build
from zephon_prep.reader import Dataset, Loader

END = "<|end|>"
WORDS = ["river", "stone", "light", "the", "of", "morning", "crosses", "under", "bridge", "naïve", "橋"]


def make_prose(count, start=0):
    rng = random.Random(start)
    return [
        {"id": number, "text": " ".join(rng.choices(WORDS, k=rng.randint(0, 60)))}
        for number in range(start, start + count)
    ]


def make_added_token(content, special=True, **flags):
    defaults = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"content": content, "special": special, **defaults, **flags}


def make_tokenizer(model, pre_tokenizer, special_tokens):
    pieces = list(dict.fromkeys([*dict(model["vocab"]), *special_tokens]))
    return dict.fromkeys(["truncation", "padding", "normalizer", "post_processor", "decoder"]) | {
        "version": "1.0",
        "added_tokens": [{"id": pieces.index(token), **make_added_token(token)} for token in special_tokens],
        "pre_tokenizer": pre_tokenizer and {"type": pre_tokenizer},
        "model": model,
    }


def get_token_id(tokenizer, content):
    return next(token["id"] for token in tokenizer["added_tokens"] if token["content"] == content)


def train_tokenizer(merges=25):
    """Byte-pair encoding over printable ASCII and WORDS. tokenizers 1.0 has no trainer of its own."""
    words = Counter(tuple(word) for row in make_prose(50) for word in re.findall(r"\w+", row["text"]))
    pieces, learnt = ["<unk>", *sorted({*map(chr, range(33, 127)), *"".join(WORDS)})], []
    for _ in range(merges):
        pairs = Counter(pair for word in words.elements() for pair in pairwise(word))
        first, second = max(sorted(pairs), key=pairs.get)
        learnt.append((first, second))
        pieces.append(first + second)
        joined = re.compile(rf"(?<!\S){first} {second}(?!\S)")
        words = Counter(tuple(joined.sub(first + second, " ".join(word)).split()) for word in words.elements())
    vocabulary = {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}
    model = {"type": "BPE", "vocab": vocabulary, "merges": learnt, "unk_token": "<unk>"}
    return make_tokenizer(model, "Whitespace", [END, "<|pad|>"])


def save_tokenizer(tokenizer, directory, **config):
    directory.mkdir(exist_ok=True)
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (directory / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, **config}))
    return directory / "tokenizer.json"


def encode_stream(tokenizer, rows, field="text"):
    encoder, settings = tokenizers.Tokenizer.from_str(json.dumps(tokenizer)), {"add_special_tokens": False}
    if tokenizers.__version__.startswith("0."):
        encoder.encode_special_tokens = True
    else:
        encoder, settings["encode_special_tokens"] = encoder.compile(), True
    end_id = get_token_id(tokenizer, END)
    return [token_id for row in rows for token_id in [*encoder.encode(row[field], **settings).ids, end_id]]


def build_ids(texts, directory, tokenizer, **options):
    """Build a dataset of `texts` in `directory`, and return all its ids and its index's config.tokenizer."""
    write_shard(directory / "texts.parquet", [{"text": text} for text in texts])
    build(directory / "texts.parquet", directory / "ids", tokenizer=tokenizer, block_size=1, **options)
    loader = Loader(Dataset.from_path("ids", directory / "ids"), 1 << 16, shuffle=False, drop_last=False)
    ids = np.concatenate([np.ravel(batch) for batch in loader]).tolist()
    return ids, read_index(directory / "ids")["config"]["tokenizer"]


def cut_blocks(ids, size):
    return np.array(ids[: len(ids) - len(ids) % size]).reshape(-1, size)


def split_documents(rows, field="input_ids"):
    """Return the values of `field` for each document or piece in packed `rows`."""
    parts = (np.split(np.array(row[field]), np.cumsum(row["seq_lengths"])[:-1]) for row in rows)
    return [document.tolist() for documents in parts for document in documents]
