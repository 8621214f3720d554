import hashlib
import subprocess

import pytest

import zephon_prep
from tests.support.datasets import make_documents, write_shard
from tests.support.http_server import FileServer
from zephon_prep.errors import PrepError
from zephon_prep.sources.listing import list_shards
from zephon_prep.sources.lists import parse_list
from zephon_prep.storage import Storage

CHECKSUM = "ab" * 32


@pytest.mark.parametrize(
    "line",
    ["{0}  {1}", "{0} *{1}", "{1} {0}", "{1}\t{0}", "{1},{0}", "{1} sha256:{0}", "SHA256 ({1}) = {0}", "{1} {0} # new"],
)
def test_checksum_forms(line):
    assert parse_list(line.format(CHECKSUM.upper(), "my data/a#1.jsonl").encode(), "list") == [
        ("my data/a#1.jsonl", CHECKSUM)
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_comments_blank_lines_and_crlf(encoding):
    text = '# shards\r\n\r\n  é.jsonl  \r\n"b c.jsonl"\r\nhttps://host/get?id=1'
    entries = parse_list(text.encode(encoding), "list")
    assert [line.reference for line in entries] == ["é.jsonl", "b c.jsonl", "https://host/get?id=1"]


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_list_from_sha256sum(data, is_remote):
    names = ["z.jsonl", "deep/what?.jsonl", "a[1] #2.jsonl", "c:d 5%.jsonl"]
    checksums = [
        hashlib.sha256(write_shard(data / n, make_documents(1, index)).read_bytes()).hexdigest()
        for index, n in enumerate(names)
    ]
    write_shard(data / "list.txt", subprocess.check_output(["sha256sum", *(f"./{name}" for name in names)], cwd=data))
    with FileServer(data) as server:
        listing = list_shards([f"@{server.url if is_remote else data}/list.txt"], Storage())
    assert not listing.failures
    assert [(shard.name, shard.entry.sha256) for shard in listing.shards] == list(zip(names, checksums, strict=True))


def test_a_wrong_local_checksum_publishes_nothing(data, out):
    write_shard(data / "a.jsonl", make_documents(3))
    with pytest.raises(PrepError, match=f"a.jsonl: its sha256 is .* but {CHECKSUM} was expected"):
        zephon_prep.build(f"@{write_shard(data / 'list.txt', f'{CHECKSUM}  a.jsonl'.encode())}", out)
    assert not (out / "index.json").exists()


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("a.jsonl\nb.jsonl\n./a.jsonl", "/a.jsonl"),
        ("{0}/a.jsonl?sig=secret1\n{0}/a.jsonl?sig=secret2", "/a.jsonl"),
    ],
)
def test_a_repeated_entry_is_refused_by_name(data, lines, expected):
    with FileServer(data) as server, pytest.raises(PrepError, match=f"more than once.*\n.*{expected}$"):
        list_shards([f"@{write_shard(data / 'list.txt', lines.format(server.url).encode())}"], Storage())


def test_limit_requests_only_the_first_shards(data):
    for number in range(3):
        write_shard(data / f"{number}.jsonl", make_documents(1))
    with FileServer(data) as server:
        listing = list_shards([f"{server.url}/{{0..1821}}.jsonl"], Storage(), limit=2)
    assert [shard.name for shard in listing.shards] == ["0.jsonl", "1.jsonl"]
    assert len(server.requests) == 2


@pytest.mark.parametrize("is_remote", [False, True])
def test_only_a_local_list_names_origins_that_receive_headers(data, out, is_remote):
    write_shard(data / "a.jsonl", make_documents(2))
    write_shard(data / "b-0-of-2.jsonl", make_documents(2, 2))
    write_shard(data / "b-1-of-2.jsonl", make_documents(2, 4))
    with FileServer(data) as server, FileServer(data) as other:
        write_shard(data / "list.txt", f"{server.url}/a.jsonl\n{other.url}/b-0-of-2.jsonl".encode())
        source = f"@{server.url if is_remote else data}/list.txt"
        assert zephon_prep.build(source, out, source_options={"headers.X-Api-Key": "secret"}, workers=1).rows == 4
    assert {request.headers.get("X-Api-Key") for request in server.requests} == {"secret"}
    assert {request.headers.get("X-Api-Key") for request in other.requests} == {None if is_remote else "secret"}


def test_a_remote_list_cannot_name_a_local_file(data):
    write_shard(data / "list.txt", f"file://{write_shard(data / 'a.jsonl', make_documents(1))}".encode())
    with FileServer(data) as server, pytest.raises(PrepError, match=r"a\.jsonl.*remote list"):
        list_shards([f"@{server.url}/list.txt"], Storage())
