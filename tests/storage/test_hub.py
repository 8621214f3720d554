import pytest

import zephon_prep
from tests.support.datasets import assert_rows, make_documents, read_with_zephon, write_shard
from tests.support.http_server import respond_with_status
from tests.support.hub_server import HubServer
from zephon_prep.errors import PrepError, RetriesExhaustedError
from zephon_prep.reader import Dataset, Loader
from zephon_prep.sources.listing import list_shards
from zephon_prep.storage import Storage

REPO = "hf://datasets/owner/name"
OLD, NEW = "a" * 40, "b" * 40
ROWS = make_documents(50)


@pytest.fixture
def hub(data, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    for commit, rows in ((OLD, ROWS), (NEW, ROWS[:40] + make_documents(10, 90))):
        write_shard(data / commit / "README.md", b"About")
        for index in range(5):
            write_shard(data / commit / f"data/train-{index:05}-of-00005.parquet", rows[10 * index : 10 * index + 10])
    with HubServer(data, {"main": OLD, "refs/convert/parquet": NEW}, token="hf_s3cr3t") as server:
        server.options = {"endpoint": server.url, "token": "hf_s3cr3t"}
        yield server


@pytest.mark.parametrize(
    ("path", "shard_count"),
    [
        ("", 5),
        ("/data", 5),
        ("/data/*.parquet", 5),
        ("/data/train-{00000..00004}-of-00005.parquet", 5),
        ("/data/{split}-{idx:05d}-of-{total:05d}.parquet", 5),
        ("/data/train-00001-of-00005.parquet", 1),
        ("@refs/convert/parquet/data", 5),
    ],
)
def test_source_forms(hub, path, shard_count):
    listing = list_shards([REPO + path], Storage(hub.options))
    assert (len(listing.shards), listing.failures) == (shard_count, [])
    assert all((NEW if "@" in path else OLD) in shard.entry.pinned_url for shard in listing.shards)
    assert len(hub.requests) <= 6


def test_build_pins_one_commit_and_tasks_make_no_api_calls(hub, out):
    def push_commit(server, handler):
        server.branches["main"] = NEW
        server.api_calls_before = len(server.api_calls)
        handler.reply(503)

    hub.fail(f"datasets/owner/name/resolve/{OLD}/data/train-00000-of-00005.parquet", push_commit)
    zephon_prep.build(REPO, out, storage_options=hub.options)
    assert_rows(read_with_zephon(out), ROWS)
    assert len(hub.api_calls) == hub.api_calls_before
    assert not any("Authorization" in request.headers for request in hub.requests if "/cdn/" in request.target)
    zephon_prep.build(REPO, out, storage_options=hub.options)
    assert_rows(read_with_zephon(out), ROWS[:40] + make_documents(10, 90))


def test_fetch_checks_the_hubs_checksums(hub, data, out):
    shard = data / OLD / "data/train-00000-of-00005.parquet"

    def send_corrupt_file(server, handler):
        server.send_file(handler, shard.relative_to(data), transform=lambda block: block.replace(b"5", b"6", 1))

    hub.fail(f"datasets/owner/name/resolve/{OLD}/data/{shard.name}", send_corrupt_file)
    assert zephon_prep.fetch(REPO, out, storage_options=hub.options, limit=1).sources_fetched == 1
    assert (out / "data" / shard.name).read_bytes() == shard.read_bytes()


def test_client_errors_and_rate_limits(hub, out, caplog):
    with pytest.raises(PrepError, match=r"HTTP 401.*HF_TOKEN"):
        zephon_prep.build(REPO, out, storage_options={"endpoint": hub.url})
    with pytest.raises(PrepError, match="HTTP 404"):
        zephon_prep.build(f"{REPO}@nowhere", out, storage_options=hub.options)
    assert len(hub.api_calls) == 2
    hub.fail("api/datasets/owner/name", respond_with_status(429, RateLimit='"api";r=0;t=1'))
    assert len(list_shards([REPO], Storage(hub.options)).shards) == 5
    assert hub.api_calls[3].time - hub.api_calls[2].time >= 1
    assert "HTTP 429 Too Many Requests; retry 1" in caplog.text


def test_dataset_pins_its_commit_and_reads_without_api_calls(hub, tmp_path):
    dataset = Dataset.from_path("hub", f"{REPO}/data", storage_options=hub.options)
    hub.branches["main"], call_count = NEW, len(hub.api_calls)
    assert next(iter(Loader(dataset, 50, shuffle=False, cache_dir=tmp_path / "cache"))) == ROWS
    assert len(hub.api_calls) == call_count


def test_netrc_does_not_replace_the_token(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(write_shard(tmp_path / "netrc", b"machine 127.0.0.1 login a password b")))
    assert Storage(hub.options).read(f"{REPO}/README.md") == b"About"
    assert "Authorization" not in hub.requests[-1].headers


def test_each_listing_page_is_retried(hub):
    hub.fail(
        f"api/datasets/owner/name/tree/{OLD}/data",
        respond_with_status(503),
        HubServer.respond,
        respond_with_status(503),
    )
    assert len(Storage(hub.options, retries=1).list_files(f"{REPO}/data")) == 5
    assert len(hub.api_calls) == 5


@pytest.mark.parametrize(("endpoint", "method"), [(f"tree/{OLD}/data", "list_files"), (f"paths-info/{OLD}", "stat")])
def test_api_request_without_response_times_out(hub, endpoint, method):
    hub.fail(f"api/datasets/owner/name/{endpoint}", lambda server, handler: server.stopping.wait())
    with pytest.raises(RetriesExhaustedError, match="timed out"):
        getattr(Storage(hub.options, retries=0, timeout=0.5), method)(f"{REPO}/data")


def test_renewed_token_is_used(hub, monkeypatch):
    storage = Storage({"endpoint": hub.url})
    for token in ("hf_first", "hf_second"):
        hub.token = token
        monkeypatch.setenv("HF_TOKEN", token)
        assert storage.read(f"{REPO}/README.md") == b"About"
