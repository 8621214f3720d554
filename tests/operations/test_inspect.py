import datetime
import gzip
import json
import shutil

import numpy as np
import pytest

from tests.operations.test_index_recovery import write_litdata_chunks
from tests.support.datasets import (
    encode_jsonl,
    make_documents,
    read_index,
    run_cli,
    run_json,
    snapshot_files,
    write_shard,
)
from tests.support.download_models import get_model_directory
from tests.support.http_server import FileServer
from zephon_prep import PrepError, build, index, inspect

ROWS = make_documents(1200)


def test_a_dataset_one_of_its_chunks_and_splits(data, out):
    write_shard(data / "a.jsonl", ROWS)
    built = build(data, out / "train", chunk_size="100kB")
    snapshot = snapshot_files(out)
    summary = run_json("inspect", out / "train", "--head", 500)
    assert snapshot_files(out) == snapshot
    assert (summary["format"], summary["version"], summary["rows"], summary["estimated"]) == ("litdata", 1, 1200, [])
    assert (summary["shard_bytes"], summary["schema"]) == (built.chunk_bytes, {"id": "int64", "text": "string"})
    assert 1.5 < summary["compression_ratio"] < 2.5
    assert summary["head"] == ROWS[:500]
    assert sum(bin["count"] for bin in summary["shard_sizes"]) == built.chunks
    assert summary["text_lengths"] == [{"from": 200, "to": 200, "count": summary["sampled_rows"]}]

    first, second = read_index(out / "train")["chunks"][:2]
    chunk_copy = write_shard(data / second["filename"], (out / "train" / second["filename"]).read_bytes())
    for chunk in (out / "train" / second["filename"], chunk_copy):
        summary = inspect(chunk)
        assert (summary.rows, summary.head[0]) == (second["chunk_size"], ROWS[first["chunk_size"]])

    build(data / "a.jsonl", out / "val")
    assert {name: split.rows for name, split in inspect(out).splits.items()} == {"train": 1200, "val": 1200}
    write_shard(out / "_prep" / "splits.json", b'{"splits": ["val"]}')
    assert f"{out}/val: litdata, version 1" in run_cli("inspect", out).stdout
    assert inspect(out).rows == 1200


@pytest.mark.parametrize("row", [{"text": "ab" * 500, "tags": ["a"]}, np.zeros(100, np.int32)], ids=["arrow", "array"])
def test_litdatas_datasets(out, row):
    published = write_litdata_chunks(out, [row] * 100, compression="zstd")
    with pytest.raises(PrepError, match="zephon-prep index"):
        inspect(out)
    write_shard(out / "index.json", json.dumps(published).encode())
    summary = inspect(out, head=1)
    assert (summary.rows, summary.head) == (100, [row if isinstance(row, dict) else row.tolist()])
    assert summary.compression_ratio > 5


def test_raw_shards_and_their_errors(data):
    write_shard(data / "1.parquet", ROWS)
    write_shard(data / "2.jsonl.gz", gzip.compress(b'{"id": "x"}\nnot JSON\n'))
    write_shard(data / "3.parquet", b"PAR1 cut")
    summary = inspect(data)
    assert (summary.format, summary.shards, summary.head) == ("jsonl and parquet", 3, ROWS[:3])
    assert summary.schema == {"id": "int64 | string", "text": "string"}
    assert summary.row_groups == {"shards": 1, "count": 3, "min_rows": 200, "median_rows": 500, "max_rows": 500}
    assert "3.parquet is truncated" in summary.warnings[0]
    assert "2.jsonl.gz (line 2)" in summary.warnings[1]
    assert (inspect(data / "1.parquet").rows, inspect(data / "1.parquet").estimated) == (1200, [])
    with pytest.raises(PrepError, match="truncated"):
        inspect(data / "3.parquet")
    with pytest.raises(PrepError, match="does not exist"):
        inspect(data / "nothing")


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_large_shard_is_sampled_unless_an_index_counts_it(data, name):
    text = encode_jsonl(make_documents(20_000, length=1000))
    shard = write_shard(data / name, gzip.compress(text, 1) if name.endswith("gz") else text)
    with FileServer(data) as server:
        summary = inspect(f"{server.url}/{name}")
        assert server.bytes_sent < shard.stat().st_size / 3
    assert "rows" in summary.estimated
    assert summary.rows == pytest.approx(20_000, rel=0.1)
    index(data)
    assert (inspect(data).rows, inspect(data).estimated) == (20_000, ["inflated_bytes"])


def test_control_characters_are_escaped(data):
    row = {"a\nRow 9": "\x1b[2J\x9b\u202e[bold]<b>\r", "raw": b"\x00\xff", "x": float("nan"), "on": datetime.date.min}
    write_shard(data / "a.parquet", [row])
    output = run_cli("inspect", data).stdout
    assert output.replace("\n", "").isprintable()
    assert "\nRow 9" not in output
    assert r'"\u001b[2J\x9b\u202e[bold]<b>\r"' in output
    assert run_json("inspect", data)["head"] == [row | {"raw": "<2 bytes: 00ff>", "x": "nan", "on": "0001-01-01"}]


def write_small_shards(data):
    """Return the shard of each text. One task reads them all, and each repeats a row of the one before."""
    origins = {}
    for shard in range(4):
        texts = [f"Shard {shard} has the row {number}." for number in range(3 + shard)]
        path = write_shard(data / f"{shard}.jsonl", [{"text": text} for text in [*list(origins)[-1:], *texts]])
        origins |= dict.fromkeys(texts, str(path))
    return origins


def test_removed_rows_add_up_and_their_samples_are_shown(data, out):
    pytest.importorskip("duckdb")
    write_small_shards(data)
    build(data, out, where="first:text NOT LIKE '% 0.'", dedup="exact", val_fraction=0.3)
    summary = inspect(out)
    assert (summary.rows_read, summary.rows_removed) == (21, {"first": 4, "exact_duplicate": 3})
    for part in (summary, *summary.splits.values()):
        assert part.rows_read - sum(part.rows_removed.values()) - part.rows_in_other_splits == part.rows
    assert summary.removed_samples is None
    output = run_cli("inspect", out, "--removed").stdout
    assert "Rows: 21 read - 7 removed = 14 written" in output
    assert f'Removed (first), from {data}/0.jsonl\n  text  "Shard 0 has the row 0."' in output
    assert "It matches this row of" in output
    with pytest.raises(PrepError, match="--removed needs one dataset"):
        inspect(data, removed=True)


def test_a_row_names_its_one_shard_after_deduplication(data, out):
    origins = write_small_shards(data)
    assert build(data, out, dedup="exact").units == 1
    rows = [inspect(out, row=index).row for index in range(len(origins))]
    assert [(row.value["text"], *row.shards, row.uncertainty) for row in rows] == [(*o, None) for o in origins.items()]
    assert inspect(out, row=-1).row == rows[-1]
    with pytest.raises(PrepError, match="there is no row 18: .* has 18 rows"):
        inspect(out, row=18)


def test_a_row_of_a_shuffle_of_splits_and_of_raw_shards(data, out):
    write_small_shards(data)
    build(data, out, shuffle=1, val_shards=1)
    summary = inspect(out, row=0)
    assert (summary.path, len(summary.row.shards)) == (str(out / "train"), 3)
    assert "--shuffle" in summary.row.uncertainty
    assert inspect(data, row=3).row.shards == inspect(data / "1.jsonl", row=0).row.shards == [str(data / "1.jsonl")]
    write_shard(data / "0.jsonl", [{"text": "one\nRow 5\x1b[2J"}])
    assert "text\n  | one\n  | Row 5\\x1b[2J\n" in run_cli("inspect", data / "0.jsonl", "--row", 0).stdout


@pytest.mark.parametrize("packing", ["concat", "best-fit", "none"])
def test_a_row_of_tokens_is_decoded_into_documents(data, out, packing):
    origins, block_size = write_small_shards(data), {} if packing == "none" else {"block_size": 20}
    built = build(data, out, tokenizer=get_model_directory("gpt2"), packing=packing, dedup="exact", **block_size)
    row = inspect(out, row=1).row
    texts = ["".join(span.text for span in document.spans) for document in row.documents]
    if packing == "concat":  # each document has 9 tokens
        assert texts == [" 0 has the row 2.<|endoftext|>", "Shard 1 has the row 0.<|endoftext|>", "Shard 1 has"]
        assert (row.shards, row.uncertainty) == ([str(data / "0.jsonl"), str(data / "1.jsonl")], None)
        return
    assert {origins[text.removesuffix("<|endoftext|>")] for text in texts} <= set(row.shards)
    assert (len(texts), row.uncertainty is None) == ((1, True) if built.rows == len(origins) else (2, False))


def test_a_start_token_that_equals_the_end_token_ends_no_document(data, out):
    shards, end = [write_shard(data / f"{name}.jsonl", [{"text": f"{name} b c"}]) for name in "abcd"], "<|endoftext|>"
    build(data, out, tokenizer=get_model_directory("gpt2"), start_token=end, block_size=4)  # 5 tokens in a document
    rows = [inspect(out, row=index).row for index in range(5)]
    assert [[document.tokens for document in row.documents] for row in rows] == [[4], [1, 3], [2, 2], [3, 1], [4]]
    expected = [shards[:1], shards[:2], shards[1:3], shards[2:], shards[3:]]
    assert [row.shards for row in rows] == [list(map(str, paths)) for paths in expected]


def test_masked_spans_of_a_conversation(data, out):
    messages = [{"role": "user", "content": "Which river?"}, {"role": "assistant", "content": "The Rhine."}]
    write_shard(data / "a.jsonl", [{"messages": messages}] * 2)
    build(data, out, tokenizer=get_model_directory("smollm2"), messages_field="messages", block_size=128)
    output = run_cli("inspect", out, "--row", 0).stdout
    assert "Document 2 of 2" in output
    assert output.count("masked  | Which river?<|im_end|>") == output.count("trained | The Rhine.<|im_end|>") == 2


def test_tokens_without_a_stored_tokenizer(data, out):
    tokenizer = get_model_directory("gpt2")
    build(write_shard(data / "a.jsonl", [{"text": "Hello world"}]), out, tokenizer=tokenizer, block_size=3)
    shutil.rmtree(out / "_prep")
    summary = inspect(out, row=0)
    assert (summary.row.documents[0].spans[0].text, summary.row.shards) == ("15496 995 50256 ", [])
    assert "--tokenizer" in summary.warnings[0]
    assert inspect(out, row=0, tokenizer=tokenizer).row.documents[0].spans[0].text == "Hello world<|endoftext|>"
    with pytest.raises(PrepError, match="is not a Hugging Face tokenizer.json"):
        inspect(out, row=0, tokenizer=data / "a.jsonl")
