import base64
import json
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from tests.support.datasets import (
    COMMAND,
    encode_jsonl,
    hash_chunks,
    make_documents,
    read_index,
    read_with_zephon,
    run_cli,
    run_json,
    write_shard,
)
from tests.support.readers import assert_all_read
from tests.support.tokens import make_prose, save_tokenizer, train_tokenizer
from zephon_prep import PrepError, UsageError, build, reindex, verify
from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.storage import Storage

ROOT = Path(__file__).parents[3]
EVEN = """
import pyarrow.compute as pc
from rules import STEP

def keep(batch):
    return batch.filter(pc.equal(pc.bit_wise_and(batch["id"], STEP - 1), 0))
"""


def write_code(path, text):
    return write_shard(path, textwrap.dedent(text).encode())


@pytest.fixture
def even_transform(tmp_path):
    write_code(tmp_path / "code" / "rules.py", "STEP = 2")
    return f"{write_code(tmp_path / 'code' / 'tokenize.py', EVEN)}:keep"


def get_parts(out):
    receipts = DatasetDirectory(str(out), Storage()).read_head().version.receipts
    return {Path(part.location).name: part for receipt in receipts for part in receipt.parts}


def test_rows_and_columns_change_and_row_counts_balance_for_each_shard(data, out):
    write_shard(data / "a.jsonl", encode_jsonl(make_documents(10)) + b"broken\n")
    write_shard(data / "b.jsonl", b"broken\n" + encode_jsonl(make_documents(7, 10)))
    write_shard(data / "c.parquet", make_documents(6, 17))

    def reshape_batch(batch):
        if batch["id"][0].as_py() == 17:
            return pa.table({"n": pa.chunked_array([batch["id"], batch["id"]]), "twice": [True] * 12})
        return pa.table({"n": batch["id"]}).filter(pc.field("n") < 12).slice(1)

    result = build(data, out, transform=reshape_batch, max_bad_rows=2, columns=["id"])
    assert_all_read(out, [{"n": n} for n in [*range(1, 10), 11]] + [{"n": n, "twice": True} for n in range(17, 23)] * 2)
    assert (result.rows, result.rows_filtered, result.rows_added, result.rows_rejected) == (22, 7, 6, 2)
    counts = {name: (part.rows, part.filtered, part.added, len(part.rejects)) for name, part in get_parts(out).items()}
    assert counts == {"a.jsonl": (11, 1, 0, 1), "b.jsonl": (8, 6, 0, 1), "c.parquet": (6, 0, 6, 0)}
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(read_index(out)["zephon_prep"]["schema"])))
    assert schema == pa.schema({"n": pa.int64(), "twice": pa.bool_()})


def test_pandas_format_preserves_unmodified_values(data, out):
    rows = [
        {"id": 2**62 + 1, "x": float("nan"), "meta": {"tags": ["a"]}, "text": "one"},
        {"id": None, "x": None, "meta": None, "text": "two"},
        {"id": 3, "x": 1.5, "meta": {"tags": []}, "text": "dropped"},
    ]
    write_shard(data / "a.jsonl", rows)

    def uppercase_short_texts(frame):
        return frame[frame.text.str.len() == 3].assign(text=lambda kept: kept.text.str.upper())

    build(data, out, transform=uppercase_short_texts, transform_format="pandas")
    assert_all_read(out, [row | {"text": row["text"].upper()} for row in rows[:2]])


def test_an_edit_to_an_imported_helper_converts_again(data, out, even_transform, tmp_path):
    write_shard(data / "a.jsonl", make_documents(40))
    result = run_cli("build", data, "--out", out, "--transform", even_transform)
    assert "Removed 20 of 40 rows:\n  20   50.0%  transform" in result.stdout
    second_run = run_json("build", data, "--out", out, "--transform", "code/tokenize.py:keep", cwd=tmp_path)
    assert (second_run["sources_converted"], second_run["published"], second_run["rows_filtered"]) == (0, False, 20)
    write_code(tmp_path / "code" / "rules.py", "STEP = 4")
    assert build(data, out, transform=even_transform).rows == 10


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_module_in_a_package_is_found_from_the_working_directory(data, out, tmp_path, monkeypatch, encode):
    write_shard(data / "a.jsonl", make_documents(8))
    write_shard(tmp_path / "steps" / "filters.py", encode(EVEN.replace("from rules", "from .rules")))
    write_code(tmp_path / "steps" / "rules.py", "STEP = 4")
    monkeypatch.chdir(tmp_path)
    assert build(data, out, transform="steps.filters:keep").rows == 2


def test_code_is_sent_to_ray_workers_that_lack_its_files(data, tmp_path, ray_head):
    write_shard(data / "a.jsonl", make_documents(40))
    write_code(tmp_path / "code" / "rules.py", "import functools\n@functools.cache\ndef get_row_count():\n    return 3")
    write_code(
        tmp_path / "code" / "steps.py",
        "import rules\ndef head(batch):\n    return batch.slice(0, rules.get_row_count())",
    )
    script = f"""
        import shutil, sys, ray, zephon_prep
        from zephon_prep.pipeline.transforms import chain as resolver
        ray.init({ray_head.address!r})
        sys.path.append({str(tmp_path / "code")!r})
        import steps
        resolved = {{transform: resolver.find_transform(transform) for transform in (steps.head, "steps:head")}}
        shutil.rmtree(sys.path.pop())  # as on another node
        resolver.find_transform = lambda transform, *arguments: resolved[transform]
        for number, transform in enumerate(resolved):
            result = zephon_prep.build({str(data)!r}, f"out{{number}}", transform=transform)
            assert (result.engine, result.rows) == ("ray", 3)
    """
    subprocess.run([sys.executable, write_code(tmp_path / "driver.py", script)], cwd=tmp_path, check=True)
    assert hash_chunks(tmp_path / "out0") == hash_chunks(tmp_path / "out1")


def test_an_exception_shows_the_users_traceback_and_the_shard(data, out, tmp_path):
    for number in range(3):
        write_shard(data / f"{number}.jsonl", make_documents(2, 2 * number))
    text = "def share(n):\n    return 1 / (n - 2)\n\ndef f(batch):\n    share(batch['id'][0].as_py())\n    return batch"
    arguments = ["build", data, "--out", out, "--transform", f"{write_code(tmp_path / 'bad.py', text)}:f"]
    result = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    assert result.returncode == 1 and not (out / "index.json").exists()
    for expected in (f"failed on {data}/1.jsonl", 'bad.py", line 2, in share', "1 / (n - 2)", "ZeroDivisionError"):
        assert expected in result.stderr
    assert result.stderr.count("  File ") == 2


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("def keep(batch): pass", "keep", "returned NoneType"),
        ("def keep(batch): return batch.slice(0, 0)", "keep", "dropped all 3 rows"),
        ("def keep(batch): return batch", "kepe", 'Did you mean "keep"'),
        ("def keep(batch) return", "keep", "not valid Python"),
        ("import no_such_library", "keep", "No module named 'no_such_library'"),
        ("def keep(batch): raise SystemExit(0)", "keep", "SystemExit"),
        ("def keep(batch): return batch", "", "takes module:function"),
    ],
)
def test_an_invalid_transform_is_reported(data, out, tmp_path, text, name, message):
    write_shard(data / "a.jsonl", make_documents(3))
    with pytest.raises(PrepError, match=message):
        build(data, out, transform=f"{write_code(tmp_path / 'f.py', text)}:{name}")


def test_types_that_a_transform_mixes_are_attributed_to_it(data, out):
    write_shard(data / "a.jsonl", make_documents(1))
    write_shard(data / "b.jsonl", make_documents(1, 1))
    with pytest.raises(PrepError, match=r"int64 in .*a\.jsonl.* but string in .*b\.jsonl.*transform returned"):
        build(data, out, transform=lambda batch: pa.table({"x": [batch["id"][0].as_py() and "one"]}))


def test_a_callable_that_cannot_be_pickled_is_rejected(data, out):
    lock = threading.Lock()
    with pytest.raises(PrepError, match="cannot be sent to workers"):
        build(data, out, transform=lambda batch: lock and batch)


def test_reindex_and_repair_run_only_code_that_is_passed_again(data, out, even_transform, tmp_path):
    write_shard(data / "a.jsonl", make_documents(10))
    build(data, out, transform=even_transform)
    write_shard(data / "b.jsonl", make_documents(10, 10))
    with pytest.raises(UsageError, match=r"tokenize\.py:keep.*pass it again"):
        reindex(out)
    with pytest.raises(PrepError, match="cannot read the Python file"):
        reindex(out, transform="missing.py:keep")
    assert reindex(out, transform=even_transform).rows == 10
    before = hash_chunks(out)
    (out / before[0][0]).unlink()
    with pytest.raises(UsageError, match="pass it again"):
        verify(out, repair=True)
    with pytest.raises(PrepError, match="not as it was"):
        verify(out, repair=True, transform=lambda batch: batch)
    assert verify(out, repair=True, transform=even_transform).ok and hash_chunks(out) == before


def test_a_stored_job_cannot_name_code_to_run(data, out, tmp_path):
    write_shard(data / "a.jsonl", make_documents(3))
    build(data, out)
    stored_transform = f"{write_code(tmp_path / 'stored_transform.py', 'raise RuntimeError')}:f"
    directory = DatasetDirectory(str(out), Storage())
    head = directory.read_head()
    head.version.job |= {
        "transform": stored_transform,
        "job": str(write_code(tmp_path / "job.yaml", f"transform: {stored_transform}")),
    }
    directory.publish(head.version, head)
    assert reindex(out).rows == 3


def test_the_quality_filter_job(tmp_path):
    (tmp_path / "jobs").symlink_to(ROOT / "jobs")
    subprocess.run([sys.executable, "jobs/make_sample_shards.py", "data"], cwd=tmp_path, check=True)
    low_quality = [{"text": "Lorem ipsum " * 30}, {"text": " ".join(["x" * 40] * 30)}, {"text": None}]
    write_shard(tmp_path / "data" / "low_quality.jsonl", low_quality)
    result = run_json("build", "--job", "jobs/quality_filter.yaml", cwd=tmp_path)
    rows = [row for split in ("train", "val") for row in read_with_zephon(tmp_path / "filtered" / split)]
    assert len(rows) + result["rows_filtered"] == 20_003 and 1000 < result["rows_filtered"] < 5000, json.dumps(result)
    assert all(row["id"] is not None and row["words"] == len(row["text"].split()) >= 20 for row in rows)


def test_submit_ships_the_transform_and_the_tokenizer(data, out, even_transform, tmp_path, ray_head):
    write_shard(data / "a.jsonl", make_prose(40))
    transform = f"{write_code(tmp_path / 'code' / 'even.py', EVEN)}:keep"
    flags = [
        "--transform",
        transform,
        "--tokenizer",
        save_tokenizer(train_tokenizer(), tmp_path / "model"),
        "--block-size",
        4,
    ]
    result = run_cli("submit", "--address", ray_head.dashboard, "--", "build", data, "--out", out, *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    assert read_index(out)["config"]["tokens"]["documents"] == 20
    assert run_json("build", data, "--out", out, *flags)["sources_converted"] == 0


def test_forked_workers_draw_their_own_random_numbers(data, out):
    for number in range(2):
        write_shard(data / f"{number}.jsonl", make_documents(4000))
    script = """
import sys, numpy as np, pyarrow as pa, zephon_prep
np.random.seed(0)
draw_random_ids = lambda batch: pa.table({"id": np.random.random(len(batch))})
zephon_prep.build(*sys.argv[1:], transform=draw_random_ids, chunk_size="1MB", workers=2)
"""
    subprocess.run(
        [sys.executable, "-c", script, data, out], check=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    )
    assert len({row["id"] for row in read_with_zephon(out)}) == 8000
