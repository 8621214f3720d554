import json
import os
import pty
import re
import shlex
import subprocess
import sys

import pytest

from tests.support.datasets import COMMAND, make_documents, read_stored_rows, run_cli, run_json, write_shard
from zephon_prep import UsageError, build
from zephon_prep.cli.main import run
from zephon_prep.engines import progress


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "build", "--help"], capture_output=True, text=True
    )
    assert "--chunk-size" in result.stdout
    assert not re.search(r" (pyarrow|numpy|fsspec|requests|ray|yaml)\b", result.stderr)


def test_an_omitted_option_gives_a_warning(data, out):
    write_shard(data / "a.jsonl", make_documents(10))
    assert not build(data, out, max_bad_rows=5, limit=1).warnings
    assert "with --limit 1" in run_cli("reindex", out).stdout
    [warning] = build(data, out, limit=1).warnings
    assert "version 1" in warning and warning.endswith(":\n  --max-bad-rows was 5, and is now unset")


def test_common_usage_errors_give_a_hint(data, out, tmp_path):
    write_shard(data / "a.jsonl", make_documents(3))
    list_path = write_shard(tmp_path / "list.txt", b"data/a.jsonl\n")
    assert "@LIST" in run_cli("build", list_path, "--out", out).stderr
    assert run_json("inspect", f"@{list_path}")["rows"] == 3
    assert "--shuffle SEED" in run_cli("build", data, "--out", out, "--shuffle", "yes").stderr
    assert "bytes, not rows" in run_cli("build", data, "--out", out, "--chunk-size", 64).stderr
    run_json("index", data)
    assert "raw shards" in run_cli("verify", data).stderr
    assert "is not one" in run_cli("versions", data).stderr


def test_a_closed_pipe_gives_no_traceback(data):
    write_shard(data / "a.jsonl", make_documents(2000))
    command = shlex.join([*COMMAND, "inspect", str(data), "--json", "--head", "2000"])
    result = subprocess.run(f"{command} | head -c 1", shell=True, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("{", "")
    assert subprocess.run(f"{command} >&-", shell=True).returncode == 0


def test_the_summary_as_text_and_as_json(data, out):
    write_shard(data / "a.jsonl", make_documents(1500))
    write_shard(data / "README.md", b"hello")
    output = run_cli("build", data, "--out", out).stdout
    assert "Published version 1" in output
    assert "1,500 rows in 1 chunk" in output
    assert "README.md" in output
    expected = {
        "version": 1,
        "rows": 1500,
        "chunks": 1,
        "sources": 1,
        "sources_converted": 0,
        "sources_reused": 1,
        "rows_rejected": 0,
    }
    assert expected.items() <= run_json("build", data, "--out", out).items()


def test_a_dry_run_prints_the_plan_and_writes_nothing(data, out, capsys):
    write_shard(data / "a.jsonl", make_documents(6000))
    assert run(["build", str(data), "--out", str(out), "--dry-run", "--chunk-size", "1MB"]) == 0
    assert re.search(r"(?s)Would convert 2 units.*a.jsonl \(bytes 0 to", capsys.readouterr().out)
    assert not out.exists()


def test_flags_override_a_job_file(data, out, tmp_path):
    write_shard(data / "a.jsonl", [{"a": 1, "b": 2, "c": 3}])
    job = write_shard(
        tmp_path / "job.yaml",
        b"\xef\xbb\xbfsources: data\r\nout: other\r\ncolumns: [a, b]\r\nchunk-size: 1MB\r\ncast: {a: string}\r\n",
    )
    run_json("build", "--job", job, "--out", out, "--cast", "b=float32", cwd=tmp_path)
    assert read_stored_rows(out) == [{"a": "1", "b": 2.0}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("biuld", 'Did you mean "build"'),
        ("build a --out b --chunksize 1", 'Did you mean "--chunk-size"'),
        ("build a", "--out is required"),
        ("build --out b", "SOURCE is required"),
        ("build a --out b --chunk-size lots", "such as 64MB"),
        ("build a --out b --chunk-size 5GB", "1GiB"),
        ("build a --out b --compression gzip", "zstd:1 to zstd:22"),
        ("build a --out b --cast a=date", "use one of string, json"),
        ("build a --out b --workers 0", "workers"),
        ("build a --out b --engine spark", "engine"),
        ("build --job nowhere.yaml", "cannot read the job file"),
        ("export a --out b", "--to is required.\n  --to parquet|"),
        ("build a --out b --dedup fuzzy", "Invalid value 'fuzzy'.\n  --dedup exact|near"),
        ("build a --out b --drop list.txt", "expected FIELD=@LIST"),
        ("build a --out b --where id = 3", "the shell split a condition"),
        ("reindex a --dedup near", "To change one, run `build`"),
        ("", "COMMAND"),
    ],
)
def test_a_usage_error_exits_2(arguments, message, capsys):
    assert run(arguments.split()) == 2
    assert message in capsys.readouterr().err


def test_a_repeated_option_is_merged_or_rejected(data, out, tmp_path, capsys):
    write_shard(data / "a.jsonl", [{"a": 1, "b": 2, "c": 3}])
    assert run(["build", str(data), "--out", str(out), "--columns", "a", "--columns", "c"]) == 0
    assert read_stored_rows(out) == [{"a": 1, "c": 3}]
    assert run(["build", "--job", str(write_shard(tmp_path / "job.yaml", b"sources: a\nout: b\nsources: c\n"))]) == 2
    assert '"sources" twice' in capsys.readouterr().err


def test_omitted_options_are_listed_as_valid_shell_arguments(data, out, tmp_path, capsys):
    pytest.importorskip("duckdb")
    write_shard(data / "a.jsonl", make_documents(10))
    command = ["build", str(data), "--out", str(out)]
    flags = ["--columns", "id,text", "--where", "id > 1", "--where", "named: text <> 'a, b'", "--dedup", "exact"]
    assert run([*command, *flags, "--drop", f"id=@{write_shard(tmp_path / 'drop list.txt', b'5')}"]) == 0
    assert run(command) == 1
    listed_flags = re.search(r"was built with (.*)\. Without", capsys.readouterr().err)[1]
    summary = run_json(*command, *shlex.split(listed_flags))
    assert (summary["version"], summary["warnings"]) == (1, [])


def test_a_string_in_double_quotes_gives_a_hint(data, out, capsys):
    pytest.importorskip("duckdb")
    write_shard(data / "a.jsonl", make_documents(3))
    assert run(["build", str(data), "--out", str(out), "--where", 'text = "river"']) == 1
    assert "a string takes single quotes" in capsys.readouterr().err


def test_a_named_condition_without_sql_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match='--where "long" has no SQL'):
        build("a", "b", job=write_shard(tmp_path / "job.yaml", b"where:\n  long:\n"))


def test_an_unknown_keyword_suggests_the_closest_match():
    with pytest.raises(UsageError, match='"chunksize". Did you mean "chunk_size"'):
        build("a", "b", chunksize=1)


def test_a_failure_exits_1_and_escapes_control_characters(data, out):
    write_shard(data / "\x1b[31mred.parquet", [{"\x1b]0;x\x07\x9b": 1}])
    write_shard(data / "other.parquet", [{"\x1b]0;x\x07\x9b": "a"}])
    result = run_cli("build", data, "--out", out, "--json")
    assert result.returncode == 1
    assert "Nothing was published" in json.loads(result.stdout)["error"]
    assert r"\x1b[31mred.parquet" in result.stderr
    assert not re.search("[\x1b\x07\x9b]", result.stderr)


PROGRESS = r"converting: +\d+%[^\r\n]*B/s, \d+/\d+ tasks, [\d,]+ rows\]"


def test_progress_redraws_on_a_terminal(data, out):
    write_shard(data / "a.jsonl", make_documents(20_000))
    master_fd, slave_fd = pty.openpty()
    command = [
        *COMMAND,
        "build",
        data,
        "--out",
        out,
        "--chunk-size",
        "1MB",
        "--compression",
        "zstd:19",
        "--workers",
        "1",
    ]
    subprocess.run(command, stderr=slave_fd, check=True, env=os.environ | {"COLUMNS": "120"})
    assert re.search(r"\r\x1b\[K" + PROGRESS, os.read(master_fd, 1 << 16).decode())


def test_progress_is_plain_lines_without_a_terminal(data, out, monkeypatch, capsys):
    write_shard(data / "a.jsonl", make_documents(6000))
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    build(data, out, chunk_size="1MB")
    output = capsys.readouterr().err
    assert re.search(f"(?m)^{PROGRESS}$", output)
    assert "\r" not in output


def test_build_help_groups_options_by_topic():
    sections = dict(re.findall(r"^([a-z][a-z ]+):\n((?: .*\n)+)", run_cli("build", "--help").stdout, re.MULTILINE))
    flags = {title: re.findall(r"^  (--[\w-]+)", body, re.MULTILINE) for title, body in sections.items()}
    assert list(flags)[:3] == ["positional arguments", "options", "sources"]
    assert list(flags)[-2:] == ["engine", "storage"]
    assert flags["options"] == ["--out", "--quiet", "--dry-run", "--job", "--json"]
    assert flags["tokens"][:2] == ["--tokenizer", "--block-size"]
