"""WebDataset tar as a source."""

import gzip
import io
import json
import random
import tarfile

import pytest

import zephon_prep
from tests.support.datasets import assert_rows, write_shard
from tests.support.http_server import FileServer
from tests.support.readers import read_with_loader
from zephon_prep.errors import DataError, PrepError
from zephon_prep.formats.tar_members import read_members


def encode_tar(members, tar_format=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tar_format) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            if content is None:
                member.type = tarfile.DIRTYPE
            member.size = len(content or b"")
            archive.addfile(member, io.BytesIO(content or b""))
    return buffer.getvalue()


def parse_tar(content):
    return list(read_members(io.BytesIO(content), "a.tar", 1 << 20))


def make_random_members(rng):
    directories = ["", "./", "a.b/", "é/ü/", "d" * 90 + "/" + "e" * 50 + "/"]
    return [
        (f"{rng.choice(directories)}{index}{'n' * rng.choice([0, 40, 90])}.bin", rng.randbytes(size))
        for index, size in enumerate(rng.choices([0, 1, 511, 512, 513, 1024], k=rng.randint(0, 4)))
    ]


@pytest.mark.parametrize(
    ("name", "tar_format"),
    [("a.tar", tarfile.PAX_FORMAT), ("a.tar.gz", tarfile.GNU_FORMAT), ("a.tgz", tarfile.PAX_FORMAT)],
)
def test_rows_are_the_samples_of_webdataset(data, out, name, tar_format):
    from webdataset import tariterators

    members = [("README", b"text"), ("__meta__/a.json", b"{}"), ("v1.2", None)]
    for index, key in enumerate(["a", "./b", "v1.2/c", "v1.2/d/c", "long/" * 40 + "é", "x" * 150]):
        metadata = json.dumps({"size": [index, 2], "date": "2020-01-01", "id": 2**63 + index}, indent=2).encode()
        members += [(f"{key}.JPG", bytes([index, 255])), (f"{key}.txt", f"café {index}\n".encode())]
        members += [(f"{key}.seg.png", b""), (f"{key}.cls", b"%d\n" % index), (f"{key}.json", metadata)][index % 2 :]
    content = encode_tar(members, tar_format)
    path = write_shard(data / name, content if name == "a.tar" else gzip.compress(content))
    zephon_prep.build(data, out)
    decoders = {"txt": bytes.decode, "cls": int, "json": json.loads, "__key__": str}
    with path.open("rb") as stream:
        files = tariterators.tar_file_expander([{"url": name, "stream": stream}])
        expected = [
            {field: decoders.get(field, bytes)(value) for field, value in sample.items() if field != "__url__"}
            for sample in tariterators.group_by_keys(files)
        ]
    assert len(expected) == 6
    assert_rows(read_with_loader(out), expected)


def test_irregular_json_is_exact_in_a_remote_archive(data, out):
    values = [{"a": 1}, {"b": [1, "x"]}, {"a": float("inf")}]
    members = [
        (f"{i}.{name}", json.dumps(value).encode()) for i, value in enumerate(values) for name in ("json", "bin")
    ]
    write_shard(data / "a.tar", encode_tar(members))
    with FileServer(data) as server:
        zephon_prep.build(f"{server.url}/a.tar", out)
    assert [(row["json"], json.loads(row["bin"])) for row in read_with_loader(out)] == [(v, v) for v in values]


@pytest.mark.parametrize(
    "member",
    [
        ("b.txt", b"\xff"),
        ("b.cls", b"cat"),
        ("b.json", b'1,"x":2'),
        ("b.json", b'"a\nb"'),
        ("b.json", b'"\xff"'),
        ("b.json", b'{"k":1,"k":2}'),
        ("b.json", b""),
        ("b", b"x"),
    ],
)
def test_invalid_member_is_a_bad_row(data, out, member):
    write_shard(data / "a.tar", encode_tar([("a.jpg", b"1"), ("b.jpg", b"2"), member, ("c.jpg", b"3")]))
    with pytest.raises(PrepError, match=r"a.tar \(row 2\)"):
        zephon_prep.build(data, out)
    zephon_prep.build(data, out, max_bad_rows=1)
    assert_rows(read_with_loader(out), [{"__key__": "a", "jpg": b"1"}, {"__key__": "c", "jpg": b"3"}])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_tar([("a.jpg", b"1"), ("a.JPG", b"2")]), "repeats the member"),
        (encode_tar([("a.jpg", b"1"), ("b.jpg", b"2"), ("a.txt", b"3")]), 'repeats the key "a"'),
        (encode_tar([("a.jpg", b"1"), ("b.jpg", b"2")])[:1024], "end-of-archive marker"),
        (encode_tar([("a.jpg", b"1")]) + encode_tar([("b.jpg", b"2")]), "joined with `cat`"),
        (gzip.compress(encode_tar([("a.jpg", b"1")]))[:-4], "truncated or corrupt"),
    ],
    ids=["member", "key", "boundary", "concatenated", "gzip"],
)
def test_invalid_archive_is_an_error(data, out, content, message):
    write_shard(data / "a.tar", content)
    with pytest.raises(PrepError, match=message):
        zephon_prep.build(data, out, max_bad_rows=10)


def test_link_is_an_error():
    link = tarfile.TarInfo("b.jpg")
    link.type, link.linkname = tarfile.LNKTYPE, "a.jpg"
    with pytest.raises(DataError, match="--hard-dereference"):
        parse_tar(link.tobuf() + bytes(1024))


@pytest.mark.parametrize("tar_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_parser_on_random_truncated_and_corrupted_archives(tar_format):
    rng = random.Random(tar_format)
    for _ in range(150):
        members = make_random_members(rng)
        content = encode_tar([("directory", None), *members], tar_format)
        assert parse_tar(content) == members
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            archive.getmembers()
            end = archive.offset
        for size in (*range(0, end + 1, 512), rng.randrange(end)):
            with pytest.raises(DataError):
                parse_tar(content[:size])
        for _ in range(10):
            corrupted = bytearray(content)
            corrupted[rng.randrange(end)] ^= 1 << rng.randrange(8)
            try:
                assert len(parse_tar(corrupted)) == len(members)  # tar has no checksum of contents
            except DataError:
                continue
