"""CSV and TSV files as sources."""

import codecs
import csv
import gzip
import io
import random

import pyarrow as pa
import pytest

from tests.support.datasets import read_stored_batches, read_stored_rows, write_shard
from tests.support.http_server import FileServer
from zephon_prep import PrepError, build
from zephon_prep.errors import DataError
from zephon_prep.formats.csv import records
from zephon_prep.formats.csv.column_types import ColumnType
from zephon_prep.formats.csv.format import CsvFormat
from zephon_prep.formats.csv.header import CsvHeader
from zephon_prep.formats.registry import SOURCE_FORMATS

ROWS = [
    {"id": 1, "code": "007", "text": 'A "quote", a; b\r\nand\té', "score": 0.5, "day": "2024-01-02"},
    {"id": 2, "code": "12", "text": "NA", "score": None, "day": "2024-01-03"},
    {"id": -3, "code": None, "text": "x", "score": 2.0, "day": "2024-01-04"},
]


def encode_csv(**dialect):
    stream = io.StringIO()
    csv.writer(stream, **dialect).writerows([list(ROWS[0]), *(row.values() for row in ROWS)])
    return stream.getvalue().encode()


PLAIN, SEMICOLONS = encode_csv(), encode_csv(delimiter=";")
VALID_FILES = {
    "plain.csv": PLAIN,
    "lf.csv": encode_csv(lineterminator="\n")[:-1],
    "cr.csv": encode_csv(lineterminator="\r"),
    "crcrlf.csv": encode_csv(lineterminator="\r\r\n"),
    "quoted.csv": codecs.BOM_UTF8 + encode_csv(quoting=csv.QUOTE_ALL),
    "semicolons.csv": SEMICOLONS,
    "pipes.csv": encode_csv(delimiter="|"),
    "declared.csv": codecs.BOM_UTF8 + b"sep=;\r\n" + SEMICOLONS,
    "tabs.tsv": encode_csv(delimiter="\t"),
    "utf-16.csv": encode_csv(delimiter="\t").decode().encode("utf-16"),
    "title.csv": b"Report\n" + PLAIN,
    "padded-title.csv": b"Report, 2024;;;;\nDraft;;;;\n;;;;\n" + SEMICOLONS,
    "empty-rows.csv": b"\n,,,,\n" + PLAIN.replace(b"\r\n2,", b'\r\n\n \n,,,,\n"","",,,\n2,') + b",,\n\n",
    "trailing-delimiter.csv": encode_csv(lineterminator="\r\n#").replace(b"\r\n#", b",\r\n"),
    "padded-names.csv": PLAIN.replace(b"id,code,", b"id , code,"),
    "gzip.csv.gz": gzip.compress(PLAIN),
}


def test_every_dialect_gives_the_same_rows_locally_and_remotely(data, tmp_path):
    files = VALID_FILES | {"empty.csv": b"", "header.csv": b"id,text\n"}
    build([write_shard(data / name, content) for name, content in files.items()], tmp_path / "local")
    with FileServer(data) as server:
        build([f"{server.url}/{name}" for name in files], tmp_path / "remote")
    assert read_stored_rows(tmp_path / "local") == read_stored_rows(tmp_path / "remote") == ROWS * len(VALID_FILES)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", b'text\nOne\n"Two, three"\nx;y\n', [{"text": "One"}, {"text": "Two, three"}, {"text": "x;y"}]),
        ("a.csv", b"a;b\n1,5;x\n2,5;y\n", [{"a": "1,5", "b": "x"}, {"a": "2,5", "b": "y"}]),
        ("a.csv", b"a, m;b\n1,5;x\n2;y\n", [{"a, m": "1,5", "b": "x"}, {"a, m": "2", "b": "y"}]),
        ("a.csv", b'a,b\n5" disk,x\n3" disk,y\n', [{"a": '5" disk', "b": "x"}, {"a": '3" disk', "b": "y"}]),
        ("a.tsv", b'a\tb\n"Hi\tx\n"Go" on\ty\n', [{"a": '"Hi', "b": "x"}, {"a": '"Go" on', "b": "y"}]),
        ("a.tsv", b'a\tb\n"Hi\tx\nGo\ty\n', [{"a": '"Hi', "b": "x"}, {"a": "Go", "b": "y"}]),
        ("a.csv", b"sep=,\ntags\nred;blue\nx;1\n", [{"tags": "red;blue"}, {"tags": "x;1"}]),
        ("a.csv", b"sep=,\nword\nword\n", [{"word": "word"}]),
        ("a.csv", b",a\n0,x\n", [{"Unnamed: 0": 0, "a": "x"}]),
        ("a.csv", b"Report\n\na,b\nx,y\n", [{"a": "x", "b": "y"}]),
        ("a.csv", b"sep=,\nland,2020\nx,1\n", [{"land": "x", "2020": 1}]),
    ],
)
def test_an_unusual_table_is_read_exactly(data, out, name, content, expected):
    build(write_shard(data / name, content), out)
    assert read_stored_rows(out) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text\nHello, world\nBye, now\n", "no clear header"),
        (b"Report, 2024\na,b,c\n1,2,3\n", "no clear header.*title"),
        (b"1,x\n2,y\n", "no header"),
        (b"ham,See you\nspam,Win now\nham,Thanks\n", "no header.*column 1"),
        (b"Rain,2024-01-02\nSnow,2024-11-30\n", "no header.*column 2"),
        (b"https://a.test/x,One\nhttp://b.test,Two\n", "no header"),
        (b"a,b\nx,y\na,b\nz,w\n", "to repeat it"),
        (b"tags\nred;blue\nx;1\ny;2\n", "either one column.*sep=,"),
        (b"a, b\n1, x\n", "space after each delimiter"),
        (b"a,b;c\nx,y;z\n", 'either "," or ";".*sep=;'),
        (b"a,b,a\nx,y,z\n", 'two columns named "a", 1 and 3'),
        (b"a,,b\nx,y,z\n", "column 2, but no name"),
        (b'a,b\n1,x\n2,"y\n3,z\n', r"row 2\).*not closed"),
        (b'a,b\n1,"x\n2,"y"\n', r"row 1\).*closing quote"),
        (b"a,b\n1,x\n\n2,caf\xe9\n", r"row 2\).*not UTF-8"),
        (b"caf\xe9,b\n1,x\n", "not UTF-8"),
        (b"<!DOCTYPE html>\n<p>a,b</p>", "HTML"),
    ],
)
def test_an_ambiguous_or_invalid_file_fails_despite_max_bad_rows(data, out, content, message):
    with pytest.raises(PrepError, match=f"a.csv.*{message}"):
        build(write_shard(data / "a.csv", content), out, max_bad_rows=100)


def test_bad_rows_keep_their_numbers(data, out):
    path = write_shard(data / "a.csv", b'a,b\n1,"x\ny"\n\n2\n3,z\n4,z,z\nn/a,z\n007,z\n')
    with pytest.raises(PrepError, match=r"row 2\): the row has 1 field, but the header has 2"):
        build(path, out)
    with pytest.raises(PrepError, match=r"row 5\).*cannot be cast"):
        build(path, out, cast={"a": "int8"}, max_bad_rows=2)
    build(path, out, cast={"a": "int8"}, max_bad_rows=3, columns=["a"])
    assert read_stored_rows(out) == [{"a": 1}, {"a": 3}, {"a": 7}]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["0", "-5", str(2**63 - 1)], pa.int64()),
        (["1", "2.0", "-0.25", "1e-07", "1.5E+20", "0.30000000000000004"], pa.float64()),
        *(
            (["1", value], pa.string())
            for value in ["007", "+1", "-0", " 1", "0x1F", "1.50", "1.", ".5", "1e5", "nan", "1e+999", str(2**63)]
        ),
        (["0.5", str(2**53 + 1)], pa.string()),
        (["0.5", "0.1234567890123456789"], pa.string()),
    ],
)
def test_only_numbers_that_round_trip_are_numeric(values, expected):
    for blocks in ([values], [[value] for value in values], [[value] for value in reversed(values)]):
        column_type = ColumnType(is_text=False)
        for block in blocks:
            column_type.observe_values(pa.array([*block, None]))
        assert column_type.data_type == expected


@pytest.mark.parametrize("retained_bytes", [0, 1 << 30])
def test_late_text_keeps_a_column_as_text(data, monkeypatch, retained_bytes):
    monkeypatch.setattr(records, "BLOCK_BYTES", 64)
    monkeypatch.setattr("zephon_prep.formats.csv.format.MAX_RETAINED_BYTES", retained_bytes)
    values = [*map(str, range(50)), "007", *map(str, range(50))]
    path = write_shard(data / "a.csv", "\n".join(["code", *values]).encode())
    with io.FileIO(path) as stream:
        stream.size, stream.prefetch = path.stat().st_size, lambda ranges: None
        shard = CsvFormat(SOURCE_FORMATS["csv"], stream, str(path), None)
        assert [row["code"] for row in shard.read_rows(0, None)] == values


@pytest.mark.parametrize("padding_bytes", [0, 600_000], ids=["one unit", "two units"])
@pytest.mark.parametrize("is_text_first", [False, True])
def test_text_in_one_shard_keeps_a_column_as_text_in_all(data, out, padding_bytes, is_text_first):
    shards = [["1", "2"], ["0.5", "3"], ["007", "n/a"]][:: -1 if is_text_first else 1]
    for index, codes in enumerate(shards):
        lines = ["id,code", *(f"{index},{code}" for code in codes), " " * padding_bytes]
        write_shard(data / f"{index}.csv", "\n".join(lines).encode())
    build(data, out, chunk_size="1MB")
    assert read_stored_rows(out) == [
        {"id": index, "code": code} for index, codes in enumerate(shards) for code in codes
    ]
    assert {batch.schema.field("code").type for batch in read_stored_batches(out)} == {pa.string()}


def test_the_row_splitter_agrees_with_the_csv_module(monkeypatch):
    rng, header = random.Random(0), CsvHeader(",", ["a", "b"], 0)
    for _ in range(3000):
        tokens = ["x", "é", ",", ",", '"', '""', ',"', '"\n', "\n", "\r\n", "\r", "\ufeff"]
        text = "".join(rng.choices(tokens, k=rng.randrange(14)))
        monkeypatch.setattr(records, "BLOCK_BYTES", rng.choice([1, 3, 100]))
        blocks = records.read_text_rows(io.BytesIO(text.encode()), header, [0, 1], True, "a.csv")
        try:
            expected = list(filter(any, csv.reader(io.StringIO(text, newline=""), strict=True)))
        except csv.Error:
            with pytest.raises(DataError, match="quote"):
                list(blocks)
            continue
        blocks = list(blocks)
        actual = [[value or "" for value in row.values()] for block in blocks for row in block.batch.to_pylist()]
        assert actual == [row for row in expected if len(row) == 2], repr(text)
        ragged_numbers = [number for block in blocks for number, _ in block.ragged_rows]
        assert ragged_numbers == [number for number, row in enumerate(expected, 1) if len(row) != 2], repr(text)


def test_an_update_keeps_a_text_column_and_refuses_to_change_a_numeric_one(data, out):
    write_shard(data / "0.csv", b"id,code\n1,007\n")
    build(data, out)
    write_shard(data / "1.csv", b"id,code\n2,12\n")
    build(data, out)
    assert read_stored_rows(out) == [{"id": 1, "code": "007"}, {"id": 2, "code": "12"}]
    write_shard(data / "2.csv", b"id,code\n3,x\nn/a,y\n")
    with pytest.raises(PrepError, match="--rebuild"):
        build(data, out)


@pytest.mark.parametrize("title", [b"Sales, Europe\n", b"Exported by,Ana\n\n"])
def test_a_title_that_contains_the_delimiter_is_an_error(data, out, title):
    write_shard(data / "a.csv", title + b"id,text\n1,a\n2,b\n")
    with pytest.raises(PrepError, match="may be a title"):
        build(data, out)


def test_format_declares_files_without_the_suffix(data, out):
    paths = [write_shard(data / name, PLAIN) for name in ("000000_0", "export.txt")]
    for index, sources in enumerate([data, paths]):
        build(sources, out / str(index), format="csv")
        assert read_stored_rows(out / str(index)) == 2 * ROWS
    write_shard(data / "a.csv", PLAIN)
    assert len(build(data, out / "2", format="csv").skipped) == 2


def test_shards_of_text_without_a_header_are_an_error(data, out):
    write_shard(data / "part-0.csv", b"Hello,Hallo\nYes,Ja\n")
    write_shard(data / "part-1.csv", b"Thanks,Danke\nNo,Nein\n")
    with pytest.raises(PrepError, match="must be its header"):
        build(data, out)
