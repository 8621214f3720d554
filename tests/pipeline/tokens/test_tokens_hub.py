"""A tokenizer on a mock of the Hugging Face Hub: a failed request is never treated as an absent file."""

import hashlib
import json
import os
import subprocess
import sys
import time

import pytest

from tests.support.datasets import read_index, write_shard
from tests.support.http_server import Server
from tests.support.tokens import END, make_added_token, make_prose, train_tokenizer

CONFIG_FILE = "tokenizer_config.json"


class ModelServer(Server):
    """Serves `files` as one model. `faults` maps a filename to an HTTP status or to "stall"."""

    def __init__(self, files):
        super().__init__()
        self.files, self.faults = files, {}

    def handle_request(self, exchange):
        filename, headers = exchange.name.rpartition("/")[2], {"X-Repo-Commit": "a" * 40}
        if self.faults.get(filename) == "stall":
            self.stopping.wait()
        elif filename in self.faults:
            exchange.reply(self.faults[filename])
        elif filename in self.files:
            content = json.dumps(self.files[filename]).encode()
            exchange.reply(200, content, headers | {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'})
        else:
            exchange.reply(404, headers=headers | {"X-Error-Code": "EntryNotFound"})


@pytest.fixture
def hub():
    config = {"added_tokens_decoder": {"999": make_added_token("<url>", special=False)}}
    with ModelServer({"tokenizer.json": train_tokenizer(), CONFIG_FILE: config}) as server:
        yield server


@pytest.fixture
def run_build(hub, data, out, tmp_path):
    """Return a function that builds in a new process, since the Hub's client reads its environment on import."""
    write_shard(data / "a.jsonl", make_prose(5))

    def run_build(*flags, offline=False):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        environment["HF_HUB_OFFLINE"] = str(int(offline))
        command = [sys.executable, "-m", "zephon_prep", "build", data, "--out", out, "--retries", "0"]
        command += ["--tokenizer", "owner/model", "--eos-token", END, "--block-size", "4", *flags]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run_build


@pytest.mark.parametrize("has_config", [True, False])
def test_the_cache_replaces_an_unreachable_hub(hub, run_build, out, has_config):
    if not has_config:
        del hub.files[CONFIG_FILE]
    result = run_build()
    assert result.returncode == 0, result.stderr
    index = read_index(out)
    recorded = index["config"]["tokenizer"]
    assert recorded["name"] == "owner/model" and ("overrides_sha256" in recorded) == has_config
    hub.faults = {"tokenizer.json": 503, CONFIG_FILE: 503}
    assert (run_build().returncode, run_build(offline=True).returncode) == (0, 0)
    assert read_index(out) == index


@pytest.mark.parametrize("fault", [503, 403, "stall"])
def test_a_failed_request_for_the_configuration_stops_the_build(hub, run_build, out, fault):
    hub.faults[CONFIG_FILE] = fault
    result = run_build("--timeout", "1s")
    assert result.returncode == 1 and f"did not return its {CONFIG_FILE}" in result.stderr
    assert time.monotonic() - hub.requests[-1].time < 8  # the client's default timeout is 10 s
    assert not (out / "index.json").exists()


def test_offline_a_configuration_without_a_cache_entry_stops_the_build(hub, run_build):
    hub.faults[CONFIG_FILE] = 503
    run_build()  # caches tokenizer.json alone
    result = run_build(offline=True)
    assert result.returncode == 1 and f"did not return its {CONFIG_FILE}" in result.stderr


def test_a_model_without_tokenizer_json_is_an_error(hub, run_build):
    del hub.files["tokenizer.json"]
    assert "owner/model has no tokenizer.json" in run_build().stderr


def test_a_mirrors_plain_404_means_that_the_file_is_absent(hub, run_build, out):
    hub.faults[CONFIG_FILE] = 404
    assert run_build().returncode == 0
    assert "overrides_sha256" not in read_index(out)["config"]["tokenizer"]
