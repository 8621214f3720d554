"""--packing best-fit and none, through `build`."""

import random

import pytest

from tests.support.datasets import hash_chunks, read_index, write_shard
from tests.support.readers import read_with_every_reader, read_with_loader
from tests.support.tokens import WORDS, encode_stream, make_prose, save_tokenizer, split_documents, train_tokenizer
from zephon_prep import PrepError, build, reindex, verify

TOKENIZER = train_tokenizer()


@pytest.fixture
def tokenizer(tmp_path):
    return save_tokenizer(TOKENIZER, tmp_path / "model")


def encode_documents(rows):
    stream = encode_stream(TOKENIZER, rows)
    ends = [index + 1 for index, token_id in enumerate(stream) if token_id == stream[-1]]
    return [stream[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def cut_pieces(documents, size):
    return sorted(ids[start : start + size] for ids in documents for start in range(0, len(ids), size))


@pytest.mark.parametrize("packing", ["best-fit", "none"])
def test_every_reader_returns_the_documents(data, out, tokenizer, packing):
    rows, block_size = make_prose(1500), 64 if packing == "best-fit" else None
    result = build(
        write_shard(data / "a.jsonl", rows), out, tokenizer=tokenizer, packing=packing, block_size=block_size
    )
    documents = encode_documents(rows)
    assert (result.documents, result.tokens, result.tokens_dropped) == (1500, sum(map(len, documents)), 0)
    assert read_index(out)["config"]["packing"] == {"method": packing, "block_size": block_size}
    for actual in read_with_every_reader(out):
        if block_size:
            assert sorted(split_documents(actual)) == cut_pieces(documents, block_size)
        else:
            assert split_documents(actual) == documents and len(actual) == 1500


def test_many_small_units_fill_their_blocks_and_update_like_a_fresh_build(data, out, tmp_path, tokenizer):
    rng = random.Random(0)
    shards = [[{"text": " ".join(rng.choices(WORDS, k=rng.randint(50, 400)))} for _ in range(20)] for _ in range(25)]
    for index, rows in enumerate(shards):  # the unread field makes a unit of each shard
        write_shard(data / f"{index:02}.jsonl", [row | {"padding": "x" * 45_000} for row in rows])
    options = {"tokenizer": tokenizer, "packing": "best-fit", "block_size": 2048, "chunk_size": "1MB"}
    result = build(data, out, **options)
    assert result.units > 10 and result.tokens >= 0.99 * 2048 * result.rows
    expected = encode_documents([row for rows in shards for row in rows])
    assert sorted(split_documents(read_with_loader(out))) == cut_pieces(expected, 2048)
    write_shard(data / "25.jsonl", shards[0])
    assert reindex(out)["units_converted"] == 1
    build(data, tmp_path / "fresh", **options)
    (out / hash_chunks(out)[-1][0]).unlink()
    assert verify(out, repair=True).ok and hash_chunks(out) == hash_chunks(tmp_path / "fresh")


@pytest.mark.parametrize("options", [{"shuffle": 1}, {"dedup": "exact"}])
def test_best_fit_with_splits(data, out, tokenizer, options):
    rows = make_prose(800)
    write_shard(data / "a.parquet", rows)
    build(data, out, tokenizer=tokenizer, packing="best-fit", block_size=512, val_fraction=0.2, **options)
    kept = list({row["text"]: row for row in rows}.values()) if "dedup" in options else rows
    actual = split_documents(read_with_loader(out / "train") + read_with_loader(out / "val"))
    assert sorted(actual) == sorted(encode_documents(kept))


def test_unpacked_documents_must_fit_in_a_given_block_size(data, out, tokenizer):
    documents = encode_documents(rows := make_prose(100))
    write_shard(data / "a.jsonl", rows)
    options = {"tokenizer": tokenizer, "packing": "none", "block_size": 60}
    with pytest.raises(PrepError, match=f"{sum(len(ids) > 60 for ids in documents)} of 100 documents are longer"):
        build(data, out, **options)
    build(data, out, overlong="truncate", **options)
    assert split_documents(read_with_loader(out)) == [ids[:60] for ids in documents]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": None, "packing": "none"}, "--packing needs --tokenizer"),
        ({"packing": "best-fit"}, "needs --block-size"),
        ({"block_size": 8, "overlong": "drop"}, "--overlong needs"),
        ({"block_size": 8, "chat_template": "a.jinja"}, "needs --messages-field"),
        ({"block_size": 8, "messages_field": "m", "packing": "concat"}, "would cut conversations"),
        ({"block_size": 8, "messages_field": "m", "start_token": "<s>"}, "omit --start-token"),
    ],
)
def test_invalid_combinations(data, out, options, message):
    with pytest.raises(PrepError, match=message):
        build(data, out, **{"tokenizer": "model/", **options})
