import json
import os
import signal
import socket
import subprocess
import threading

import pytest
import requests
import yaml

from tests.support.datasets import (
    COMMAND,
    assert_both_read,
    hash_chunks,
    make_documents,
    run_cli,
    run_json,
    write_shard,
)
from tests.support.http_server import FileServer, Server
from tests.support.servers import BIN, find_free_port, wait_until
from zephon_prep import PrepError, UsageError, build, submit
from zephon_prep.operations.submit import job_client
from zephon_prep.operations.submit.bundle import Bundle
from zephon_prep.options.submit import reject_secrets

ROWS = make_documents(600)
SECRET = "s3cr3t-0123456789"


def get_job_info(head, job_id):
    token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    return requests.get(f"{head.dashboard}/api/jobs/{job_id}", headers=token).json()


def test_a_job_file_and_a_list_are_uploaded_with_the_job(ray_head, data, tmp_path):
    write_shard(data / "a.jsonl", ROWS[:300])
    write_shard(data / "b.parquet", ROWS[300:])
    out = "it's $(out)"
    with FileServer(data) as server:
        write_shard(tmp_path / "list.txt", f"{server.url}/a.jsonl?token={SECRET}\n{server.url}/b.parquet\n".encode())
        write_shard(tmp_path / "job.yaml", b"sources: '@list.txt'\nout: overridden\nchunk_size: 30kB\n")
        environment = os.environ | {"RAY_ADDRESS": f"http://127.0.0.1:{find_free_port()}"}
        arguments = ["--address", ray_head.dashboard, "--", "build", "--job", "job.yaml", "--out", out]
        result = run_json("submit", *arguments, cwd=tmp_path, env=environment)
        build(f"@{tmp_path}/list.txt", tmp_path / "local", chunk_size="30kB")
    assert (result["status"], result["result"]["engine"], result["result"]["rows"]) == ("SUCCEEDED", "ray", 600)
    assert hash_chunks(tmp_path / out) == hash_chunks(tmp_path / "local")
    assert SECRET not in json.dumps(get_job_info(ray_head, result["job_id"]))
    log_lines = []
    job_client.JobClient(ray_head.dashboard).follow_job(result["job_id"], log_lines.append)
    assert any("Running entrypoint" in line for line in log_lines)
    assert "error" not in "".join(log_lines).lower()


def test_a_relative_path_fails_if_the_cluster_lacks_the_working_directory(ray_head, tmp_path, monkeypatch, capsys):
    (directory := tmp_path / "it's local").mkdir()
    monkeypatch.chdir(directory)
    submit_job = job_client.JobClient.submit_job

    def remove_directory_and_submit(*arguments):
        monkeypatch.chdir(tmp_path)
        directory.rmdir()
        return submit_job(*arguments)

    monkeypatch.setattr(job_client.JobClient, "submit_job", remove_directory_and_submit)
    assert submit("index", {"path": "data"}, address=ray_head.dashboard).exit_status == 1
    assert f"error: data is relative to {directory}, which does not exist" in capsys.readouterr().err


class DashboardProxy(Server):
    """Forwards GET requests to the dashboard while `is_responsive` is set. The log stream never gets a response."""

    def __init__(self, dashboard):
        super().__init__()
        self.dashboard, self.is_responsive = dashboard, threading.Event()
        self.is_responsive.set()
        self.stream_requested = threading.Event()

    def handle_request(self, exchange):
        if exchange.path.endswith("/tail"):
            self.stream_requested.set()
        elif self.is_responsive.is_set():
            response = requests.get(self.dashboard + exchange.path, headers=dict(exchange.headers))
            return exchange.reply(response.status_code, response.content, {"Content-Type": "application/json"})
        return self.stopping.wait()


@pytest.mark.ray
def test_submit_times_out_on_a_silent_connection(data, monkeypatch):
    monkeypatch.setattr(job_client, "REQUEST_TIMEOUT_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(PrepError, match="no response within 0.5 s"):
        submit("index", {"path": data}, address=f"http://127.0.0.1:{listener.getsockname()[1]}")


def test_each_request_times_out_when_the_connection_becomes_silent(ray_head, monkeypatch):
    direct_client = job_client.JobClient(ray_head.dashboard)
    job_id = direct_client.submit_job("sleep 200", {})
    try:
        with DashboardProxy(ray_head.dashboard) as proxy:
            client = job_client.JobClient(proxy.url)

            def silence_proxy():
                proxy.stream_requested.wait()
                for name in ("REQUEST", "TRANSFER", "RECONNECT"):
                    monkeypatch.setattr(job_client, f"{name}_TIMEOUT_SECONDS", 0.5)
                proxy.is_responsive.clear()

            threading.Thread(target=silence_proxy, daemon=True).start()
            with pytest.raises(PrepError, match=f"no response.*ray job status {job_id}"):
                client.follow_job(job_id, print)
            with pytest.raises(PrepError, match=f"stop job {job_id}.*no response"):
                client.stop_job(job_id)
            with pytest.raises(PrepError, match="submit job zephon-prep-.*no response"):
                client.submit_job("true", {})
    finally:
        monkeypatch.undo()
        direct_client.stop_job(job_id)


def test_the_jobs_log_and_status_are_relayed(ray_head, data):
    write_shard(data / "a.jsonl", ROWS)
    result = run_cli("submit", "--address", ray_head.dashboard, "--", "index", data / "a.jsonl")
    assert result.returncode == 2, result.stderr
    assert result.stderr.count("is a file") == 1
    assert "failed" in result.stdout


def test_a_connection_that_drops_late_in_a_long_job_is_reopened(ray_head, monkeypatch):
    monkeypatch.setattr(job_client, "RECONNECT_TIMEOUT_SECONDS", 2)
    client, lines = job_client.JobClient(ray_head.dashboard), []
    tail = client._client.tail_job_logs

    async def tail_and_disconnect(job_id):
        async for text in tail(job_id):
            yield text
            if "late" in text.split("\n"):
                raise ConnectionResetError

    monkeypatch.setattr(client._client, "tail_job_logs", tail_and_disconnect)
    job_id = client.submit_job("echo early; sleep 3; echo late; sleep 3; echo last", {})
    assert client.follow_job(job_id, lines.append).status == "SUCCEEDED"
    assert [line for line in lines if line.isalpha()] == ["early", "late", "last"]


def test_no_wait_prints_the_id(ray_head, data):
    write_shard(data / "a.jsonl", ROWS)
    job_id = run_cli("submit", "--address", ray_head.dashboard, "--no-wait", "--", "index", data).stdout.strip()
    wait_until(lambda: get_job_info(ray_head, job_id)["status"] not in ("PENDING", "RUNNING"), "the job", 120)
    assert get_job_info(ray_head, job_id)["status"] == "SUCCEEDED"
    assert (data / "index.json").exists()


def test_logs_stream_and_ctrl_c_stops_the_job(ray_head, data, out):
    missing = f"http://127.0.0.1:{find_free_port()}/a.jsonl"
    command = [*COMMAND, "submit", "--address", ray_head.dashboard, "--", "build", missing, "--out", out]
    with subprocess.Popen([*command, "--retries", "9"], stderr=subprocess.PIPE, text=True) as process:
        job_id = next(line for line in process.stderr if line.startswith("Submitted")).split()[1]
        next(line for line in process.stderr if missing in line)
        assert get_job_info(ray_head, job_id)["status"] == "RUNNING"
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    wait_until(lambda: get_job_info(ray_head, job_id)["status"] == "STOPPED", "the job to stop")


def test_plain_ray_job_submit_uses_that_cluster(ray_head, data, out):
    write_shard(data / "a.jsonl", ROWS)
    command = [BIN / "ray", "job", "submit", "--address", ray_head.dashboard, "--"]
    result = subprocess.run([*command, "zephon-prep", "build", data, "--out", out, "--json"], capture_output=True)
    assert result.returncode == 0, result
    job_id = result.stdout.decode().split("Job '")[1].partition("'")[0]
    assert get_job_info(ray_head, job_id)["driver_info"], "the build did not join the cluster"
    assert_both_read(out, ROWS)


@pytest.mark.parametrize("token", [{"RAY_AUTH_TOKEN": "another-token"}, {"RAY_AUTH_MODE": "disabled"}])
def test_a_wrong_token_is_explained(ray_head, data, token):
    result = run_cli("submit", "--address", ray_head.dashboard, "--", "index", data, env=os.environ | token)
    assert result.returncode == 1
    assert "RAY_AUTH_TOKEN" in result.stderr


@pytest.mark.ray
def test_usage_errors_are_raised_before_submitting(data):
    address = f"http://127.0.0.1:{find_free_port()}"
    assert "after --" in run_cli("submit", "--address", address, "index", data).stderr
    with pytest.raises(UsageError, match="dashboard"):
        submit("index", {"path": data}, address="127.0.0.1:6379")
    with pytest.raises(UsageError, match="--out is required"):
        submit("build", {"sources": data}, address=address)
    with pytest.raises(PrepError, match="cannot submit"):
        submit("index", {"path": data}, address=address)


@pytest.mark.parametrize(
    ("job", "env"),
    [
        ({"storage_options": {"secret": SECRET}}, {}),
        ({"out_options": {"client_kwargs": json.dumps({"aws_secret_access_key": SECRET})}}, {}),
        ({"source_options": {"headers.Authorization": f"Bearer {SECRET}"}}, {}),
        ({"sources": [f"https://user:{SECRET}@127.0.0.1/a.jsonl"]}, {}),
        ({"sources": [f"@https://127.0.0.1/list.txt?X-Amz-Signature={SECRET}"]}, {}),
        ({}, {"AWS_SECRET_ACCESS_KEY": SECRET}),
        ({}, {"GOOGLE_APPLICATION_CREDENTIALS": json.dumps({"private_key": SECRET})}),
        ({}, {"GH_PAT": SECRET}),
        ({}, {"PIP_FIND_LINKS": f"git+https://{SECRET}@127.0.0.1/code"}),
        ({}, {"HARMLESS": os.environ["RAY_AUTH_TOKEN"]}),
    ],
)
def test_secrets_are_rejected_without_being_printed(tmp_path, job, env):
    file = write_shard(tmp_path / "job.yaml", yaml.safe_dump({"sources": ["a.jsonl"], "out": "out"} | job).encode())
    with pytest.raises(UsageError, match="belong on the cluster's nodes") as error:
        submit("build", {"job": file}, address=f"http://127.0.0.1:{find_free_port()}", env=env)
    assert SECRET not in str(error.value)


def test_names_that_resemble_secrets_are_accepted():
    job = {"tokenizer": "gpt2", "eos_token": "<end>", "cast": {"token": "string"}, "storage_options": {"token": "anon"}}
    assert reject_secrets(job, {"TOKENIZERS_PARALLELISM": "false", "HF_TOKEN_PATH": "/run/token"}, []) is None


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        ("code/clean.py:run", {"code/clean.py", "code/words.py", "code/loose/part.py"}),
        ("filters.web:run", {"filters/__init__.py", "filters/web.py", "shared.py"}),
        ("pyarrow.compute:drop_null", set()),
    ],
)
def test_bundle_contents(tmp_path, monkeypatch, transform, expected):
    files = {
        "code/clean.py": "import json, words, loose.part",
        "filters/web.py": "import shared\nfrom . import other",
        "relative.txt": "a.jsonl",
    }
    empty = (
        "code/loose/part.py code/loose/big.bin "
        "code/words.py code/private.py filters/__init__.py shared.py bpe/my.json bpe/tokenizer_config.json bpe/x.bin"
    )
    for name, text in (files | dict.fromkeys(empty.split(), "")).items():
        write_shard(tmp_path / name, text.encode())
    monkeypatch.chdir(tmp_path)
    (directory := tmp_path / "bundle").mkdir()
    Bundle(directory).pack({"sources": ["@relative.txt"], "transform": transform, "tokenizer": "bpe/my.json"})
    actual = {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}
    assert "zephon_prep/__main__.py" in actual
    expected = {f"_transform{tmp_path}/{name}" for name in expected}
    common_files = {"job.yaml", "_transform.json", "_tokenizer/bpe/my.json", "_tokenizer/bpe/tokenizer_config.json"}
    assert {name for name in actual if not name.startswith("zephon_prep/")} == expected | common_files
    assert yaml.safe_load((directory / "job.yaml").read_text())["sources"] == [f"@{tmp_path}/relative.txt"]


def test_small_local_files_of_options_are_bundled(tmp_path, monkeypatch):
    for name, size in {"ids.txt": 3, "large.txt": 20, "eval.jsonl.gz": 4, "chat.jinja": 2, "evals/a.jsonl": 1}.items():
        write_shard(tmp_path / name, b"x" * size)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("zephon_prep.operations.submit.bundle.MAX_FILE_BYTES", 10)
    bundle = Bundle(tmp_path / "bundle")
    drop = {"id": "@ids.txt", "url": "@large.txt", "host": "@s3://bucket/hosts.txt"}
    bundle.pack({"drop": drop, "decontaminate": ["eval.jsonl.gz", "evals"], "chat_template": "chat.jinja"})
    assert yaml.safe_load((bundle.directory / "job.yaml").read_text()) == {
        "decontaminate": ["./_files/1/eval.jsonl.gz", f"{tmp_path}/evals"],
        "drop": {"id": "@./_files/2/ids.txt", "url": f"@{tmp_path}/large.txt", "host": drop["host"]},
        "chat_template": "./_files/3/chat.jinja",
    }
    assert (bundle.directory / "_files/2/ids.txt").read_bytes() == b"xxx"


def test_an_export_is_submitted(ray_head, data, out, tmp_path):
    write_shard(data / "a.jsonl", ROWS)
    build(data, out)
    options = {"path": out, "to": "jsonl", "out": tmp_path / "exported"}
    assert submit("export", options, address=ray_head.dashboard).ok
    assert list((tmp_path / "exported").rglob("*.jsonl*"))
