"""JSONL files in each encoding and codec, and truncated or corrupt ones."""

import bz2
import codecs
import gzip
import lzma
from compression import zstd

import pyarrow as pa
import pytest

from tests.support.datasets import assert_both_read, encode_jsonl, make_documents, read_stored_rows, write_shard
from zephon_prep import PrepError, build, fetch, index

ROWS = [{**row, "text": row["text"] + "é\u2028"} for row in make_documents(600)]
PLAIN_JSONL = encode_jsonl(ROWS)
HALVES = PLAIN_JSONL[:50_001], PLAIN_JSONL[50_001:]


def compress_with_long_window(data):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return compressor.compress(data) + compressor.flush()


def compress_lz4(data):
    return pa.compress(data, "lz4", asbytes=True)


def compress_as_hadoop(data, codec):
    block = pa.compress(data, codec, asbytes=True)
    return len(data).to_bytes(4) + len(block).to_bytes(4) + block


VALID_FILES = {
    "bom.jsonl": codecs.BOM_UTF8 + PLAIN_JSONL,
    "joined-boms.jsonl": codecs.BOM_UTF8 + encode_jsonl(ROWS[:300]) + codecs.BOM_UTF8 + encode_jsonl(ROWS[300:]),
    "crlf.jsonl": PLAIN_JSONL.replace(b"\n", b"\r\n"),
    "cr.jsonl": PLAIN_JSONL.replace(b"\n", b"\r"),
    "crcrlf.jsonl": PLAIN_JSONL.replace(b"\n", b"\r\r\n"),
    "blank-lines.jsonl": b"\n" + PLAIN_JSONL.replace(b"\n", b"\n\n \t\r\n"),
    "indented.jsonl": b"  " + PLAIN_JSONL.replace(b"\n", b" \n  "),
    "no-final-newline.ndjson": PLAIN_JSONL[:-1],
    "powershell.json": PLAIN_JSONL.decode().replace("\n", "\r\n").encode("utf-16"),
    "utf-16.jsonl.gz": gzip.compress(PLAIN_JSONL.decode().encode("utf-16")),
    "UPPER.JSONL.GZ": gzip.compress(PLAIN_JSONL),
    "members.json.gz": b"".join(map(gzip.compress, HALVES)),
    "decompressed-by-a-browser.jsonl.gz": PLAIN_JSONL,
    "really-gzip.jsonl": gzip.compress(PLAIN_JSONL),
    "frames.jsonl.zst": b"".join(map(zstd.compress, HALVES)),
    "skippable-frame.jsonl.zst": b"\x50\x2a\x4d\x18\x01\0\0\0x" + zstd.compress(PLAIN_JSONL),
    "long-window.jsonl.zstd": compress_with_long_window(PLAIN_JSONL),
    "streams.jsonl.bz2": b"".join(map(bz2.compress, HALVES)),
    "lz4-frames.jsonl.lz4": b"".join(map(compress_lz4, HALVES)),
    "xz-streams.ndjson.xz": b"\0\0\0\0".join(map(lzma.compress, HALVES)),
}


def test_every_encoding_and_codec_gives_the_same_rows(data, out):
    for name, content in VALID_FILES.items():
        write_shard(data / name, content)
    for name, content in {"empty.jsonl": b"", "blank.jsonl": b"\r\n", "empty-gzip.json.gz": gzip.compress(b"")}.items():
        write_shard(data / name, content)
    assert build(data, out).sources == len(VALID_FILES) + 3
    assert_both_read(out, ROWS * len(VALID_FILES))


@pytest.mark.parametrize(
    "name", ["bom.jsonl", "crlf.jsonl", "blank-lines.jsonl", "really-gzip.jsonl", "powershell.json"]
)
def test_a_large_file_loses_no_row_where_it_is_split(data, out, name):
    copies = 1 + 2_500_000 // len(VALID_FILES[name])
    write_shard(
        data / name,
        VALID_FILES[name] * copies if name != "powershell.json" else (PLAIN_JSONL.decode() * copies).encode("utf-16"),
    )
    assert build(data, out, chunk_size="1MB").units > 2
    assert read_stored_rows(out) == ROWS * copies


def corrupt_byte(data, offset):
    return data[:offset] + bytes([data[offset] ^ 0x55]) + data[offset + 1 :]


LARGE_JSONL = encode_jsonl(make_documents(20_000))
INVALID_FILES = {
    "cut.jsonl": (PLAIN_JSONL[:-20], r"line 600\).*truncated"),
    "cut-in-a-character.jsonl": (PLAIN_JSONL[:-4], r"line 600\).*truncated"),
    "cut.jsonl.gz": (gzip.compress(PLAIN_JSONL)[:-200], "truncated or corrupt"),
    "no-trailer.jsonl.gz": (gzip.compress(PLAIN_JSONL)[:-4], "truncated or corrupt"),
    "cut.jsonl.zst": (zstd.compress(LARGE_JSONL)[:-1000], "truncated or corrupt"),
    "cut-second-frame.jsonl.zst": (zstd.compress(PLAIN_JSONL) + zstd.compress(PLAIN_JSONL)[:5], "truncated or corrupt"),
    "bad-second-frame.jsonl.zst": (
        zstd.compress(PLAIN_JSONL) + corrupt_byte(zstd.compress(PLAIN_JSONL), 0),
        "truncated or corrupt",
    ),
    "bad-second-member.jsonl.gz": (
        gzip.compress(PLAIN_JSONL) + corrupt_byte(gzip.compress(PLAIN_JSONL), 0),
        "truncated or corrupt",
    ),
    "cut.jsonl.bz2": (bz2.compress(PLAIN_JSONL)[:-10], "truncated or corrupt"),
    "bad-second-stream.jsonl.bz2": (
        bz2.compress(PLAIN_JSONL) + corrupt_byte(bz2.compress(PLAIN_JSONL), 0),
        "truncated or corrupt",
    ),
    "cut.jsonl.xz": (lzma.compress(PLAIN_JSONL)[:-10], "truncated or corrupt"),
    "flipped.jsonl.gz": (corrupt_byte(gzip.compress(PLAIN_JSONL, 0), 5000), "truncated or corrupt"),
    "nothing.jsonl.gz": (b"", "it is empty"),
    "nothing.parquet": (b"", "it is empty"),
    "cut.parquet": (b"PAR1" + PLAIN_JSONL, "footer is missing"),
    "bad-footer.parquet": (b"PAR1" + PLAIN_JSONL + b"\x10\0\0\0PAR1", "truncated or corrupt"),
    "page.jsonl": (b"\n<!DOCTYPE html>\n<html>Sign in</html>\n", "HTML"),
    "page.parquet": (b"<html>404</html>", "HTML"),
    "page.jsonl.gz": (gzip.compress(b"<html>404</html>"), "HTML"),
    "pointer.parquet": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "pretty.json": (b'{\r\n  "a": 1\r\n}\r\n', "one JSON document.*jq"),
    "hanging.json": (b'{"a": 1,\n "b": 2}\n', "one JSON document"),
    "cut.jsonl.lz4": (compress_lz4(PLAIN_JSONL)[:-1000], "truncated or corrupt"),
    "no-end-mark.jsonl.lz4": (compress_lz4(PLAIN_JSONL)[:-4], "truncated or corrupt"),
    "hadoop.json.lz4": (compress_as_hadoop(PLAIN_JSONL, "lz4_raw"), "Hadoop's lz4"),
    "hadoop.json.snappy": (compress_as_hadoop(PLAIN_JSONL, "snappy"), "with snappy"),
    "hadoop.csv.snappy": (compress_as_hadoop(b"a,b\n1,2\n", "snappy"), "with snappy"),
    "brotli.jsonl.br": (pa.compress(PLAIN_JSONL, "brotli", asbytes=True), "with brotli"),
    "archive.jsonl": (b"PK\x03\x04" + bytes(100), "with zip"),
    "pandas.json": (b'{"text":{"0":"a","1":"b"},"n":{"0":1,"1":NaN}}', "shape of a table.*orient"),
    "series.json": (b'{"0":"a","1":"b"}', "shape of a table"),
    "columns.json.gz": (gzip.compress(b'{"text":["a","b"],"n":[1,2]}\n\n'), "shape of a table"),
    "wrapped.json": (b'{"version":1,"result":{"data":[{"a":1},{"a":2}]}}', r'jq -c .\."result"\."data"\[\]'),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_an_invalid_file_fails_despite_max_bad_rows(data, out, name):
    content, message = INVALID_FILES[name]
    sources = [write_shard(data / "good.jsonl", PLAIN_JSONL), write_shard(data / name, content)]
    if name.endswith(".json"):  # beside other shards, a single object is refused as a possible sidecar
        del sources[0]
    with pytest.raises(PrepError, match=f"{name}.*{message}"):
        build(sources, out, max_bad_rows=10**6, columns=["text"])
    assert not (out / "index.json").exists()


def test_preflight_lists_all_invalid_shards_before_conversion(data, out):
    write_shard(data / "good.jsonl", PLAIN_JSONL)
    for name in ("page.jsonl", "cut.parquet", "archive.jsonl"):
        write_shard(data / name, INVALID_FILES[name][0])
    with pytest.raises(PrepError, match="3 shards failed"):
        build(data, out)
    assert not out.exists()


def test_a_table_on_one_line_fails_where_its_file_is_split(data, out):
    path = write_shard(data / "a.json", encode_jsonl([{"data": make_documents(12_000)}]))
    with pytest.raises(PrepError, match="shape of a table"):
        build(path, out, chunk_size="1MB")


def test_rows_that_resemble_a_table_are_kept(data, out):
    chat, flat = {"messages": [{"role": "user"}]}, {"id": 1, "tags": ["a"]}
    files = {"one.jsonl": [chat], "part-0.json": [chat, chat], "part-1.json": [flat]}
    build([write_shard(data / name, rows) for name, rows in files.items()], out, columns=[*chat, *flat])
    assert_both_read(out, [chat, chat, chat, flat])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'[{"a": 1}, {"a": 2}]', "one JSON document"),
        (compress_lz4(PLAIN_JSONL), "neither Parquet nor JSONL|corrupt"),
    ],
    ids=["array", "lz4"],
)
def test_raw_shards_are_only_jsonl_and_parquet(data, out, content, message):
    write_shard(data / "a.jsonl", content)
    with pytest.raises(PrepError, match=message):
        fetch(data, out)
    with pytest.raises(PrepError, match=message):
        index(data)
