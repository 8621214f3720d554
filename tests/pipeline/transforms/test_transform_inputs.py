"""--transform-input, and the error for a file that it does not declare."""

import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing

import pyarrow as pa
import pytest

from tests.support.datasets import make_documents, read_stored_rows, run_cli, run_json, write_shard
from zephon_prep import PrepError, build, reindex, verify
from zephon_prep.pipeline import resources
from zephon_prep.pipeline.transforms.transform import find_transform

TEMPLATE = """
import concurrent.futures, contextlib, glob, importlib, importlib.resources, os, pkgutil, sqlite3, sys, tempfile
from pathlib import Path
import pyarrow as pa, pyarrow.csv, pyarrow.parquet as pq
HERE = Path(__file__).parent
{setup}
def keep(batch):
    return batch.slice(0, int({expression}))
"""


def write_transform(expression, setup="", path="code/limit.py"):
    """Write a transform that keeps the first `expression` rows, and return its name."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w") as file:
        file.write(TEMPLATE.format(expression=expression, setup=textwrap.dedent(setup)))
    return f"{path}:keep"


def write_limit(directory, row_count):
    """Store `row_count` (one digit) in several formats, with modification times that never change."""
    shutil.rmtree(directory / "entries", ignore_errors=True)
    write_shard(directory / "limit.txt", b"%d" % row_count)
    write_shard(directory / "limit.csv", b"n\n%d" % row_count)
    write_shard(directory / "limit.parquet", [{"n": row_count}])
    write_shard(directory / "limit_module.py", b"N = %d" % row_count)
    for index in range(row_count):
        write_shard(directory / "entries" / f"{index}.txt", b"")
    with closing(sqlite3.connect(directory / "limit.db")) as database:
        database.execute(f"pragma user_version = {row_count}")
    for path in directory.glob("limit[._]*"):
        os.utime(path, (1, 1))


@pytest.fixture(autouse=True)
def project(data, tmp_path, monkeypatch):
    write_shard(data / "a.jsonl", make_documents(9))
    write_limit(tmp_path / "code", 3)
    monkeypatch.chdir(tmp_path)


READS = {
    "relative": ("limit.txt", "open('code/limit.txt').read()", ""),
    "import_time": ("limit.txt", "N", "N = (HERE / 'limit.txt').read_text()"),
    "caught": ("limit.txt", "N", "N = 9\nwith contextlib.suppress(BaseException): N = open('code/limit.txt').read()"),
    "thread": (
        "limit.txt",
        "concurrent.futures.ThreadPoolExecutor().submit((HERE / 'limit.txt').read_text).result()",
        "",
    ),
    "read_write": ("limit.txt", "open('code/limit.txt', 'r+').read()", ""),
    "listdir": ("entries", "len(os.listdir(HERE / 'entries'))", ""),
    "glob": ("entries", "len(glob.glob('code/entries/*'))", ""),
    "sqlite": ("limit.db", "sqlite3.connect('code/limit.db').execute('pragma user_version').fetchone()[0]", ""),
    "sqlite_uri": (
        "limit.db",
        "sqlite3.connect('file:code/limit.db?mode=ro', uri=True).execute('pragma user_version').fetchone()[0]",
        "",
    ),
    "computed_import": ("limit_module.py", "importlib.import_module('_'.join(['limit', 'module'])).N", ""),
    "arrow_parquet": ("limit.parquet", "pq.read_table('code/limit.parquet')['n'][0].as_py()", ""),
    "arrow_csv": ("limit.csv", "pyarrow.csv.read_csv(HERE / 'limit.csv')['n'][0].as_py()", ""),
    "pandas": ("limit.parquet", "pandas.read_parquet('code/limit.parquet').n[0]", "import pandas"),
}


@pytest.mark.parametrize("case", READS)
def test_a_read_must_be_declared_and_reindex_then_sees_an_edit(data, out, tmp_path, case):
    name, expression, setup = READS[case]
    if case == "pandas":
        pytest.importorskip("pandas")
    transform = write_transform(expression, setup)
    with pytest.raises(PrepError, match=f"--transform-input {tmp_path}/code/{name}"):
        build(data, out, transform=transform)
    assert build(data, out, transform=transform, transform_input=f"code/{name}").rows == 3
    write_limit(tmp_path / "code", 5)
    assert reindex(out, transform=transform).rows == 5


@pytest.mark.parametrize("directory", ["library", "library/namespace"])
def test_a_module_found_through_sys_path_must_be_declared(data, out, tmp_path, directory):
    write_shard(tmp_path / directory / "rules.py", b"N = 2")
    module = f"{directory}/rules".removeprefix("library/").replace("/", ".")
    transform = write_transform(f"{module}.N", f"sys.path.append(str(HERE.parent / 'library'))\nimport {module}")
    with pytest.raises(PrepError, match="--transform-input .*rules.py"):
        build(data, out, transform=transform)
    assert build(data, out, transform=transform, transform_input="library").rows == 2


def test_a_module_that_the_driver_has_imported_must_be_declared(data, out, tmp_path):
    script = f"""
        import importlib, limit_module, zephon_prep
        name = "limit_module"
        zephon_prep.build({str(data)!r}, {str(out)!r}, transform=lambda batch: batch[: importlib.import_module(name).N])
    """
    driver = write_shard(tmp_path / "code" / "driver.py", textwrap.dedent(script).encode())
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # without threads, workers are forked
    result = subprocess.run([sys.executable, driver], capture_output=True, text=True, env=environment)
    assert f"--transform-input {tmp_path}/code/limit_module.py" in result.stderr


def test_opening_a_missing_file_is_an_error_even_if_caught(data, out):
    transform = write_transform("9", "with contextlib.suppress(OSError): open('optional.txt')")
    with pytest.raises(PrepError, match="--transform-input .*optional.txt"):
        build(data, out, transform=transform)


@pytest.mark.parametrize(
    "expression",
    [
        "(HERE / 'limit.txt').read_text()",
        "importlib.resources.files('steps').joinpath('limit.txt').read_text()",
        "pkgutil.get_data('steps', 'limit.txt')",
    ],
)
def test_a_package_finds_its_data_files(data, out, tmp_path, expression):
    write_shard(tmp_path / "steps" / "__init__.py", b"")
    write_shard(tmp_path / "steps" / "limit.txt", b"4")
    write_transform(f"(HERE / 'limit.txt').exists() and {expression}", path="steps/limit.py")
    with pytest.raises(PrepError, match=f"--transform-input {tmp_path}/steps/limit.txt"):
        build(data, out, transform="steps.limit:keep")
    assert build(data, out, transform="steps.limit:keep", transform_input="steps/limit.txt").rows == 4


def test_exempt_files_need_no_declaration(data, out, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "models"))
    write_shard(tmp_path / "models" / "weights", b"2")
    setup = """
        import importlib.metadata, mimetypes, traceback, warnings
        Path(pa.__file__).read_text(), os.listdir("/etc"), open(os.devnull).read(), mimetypes.init()
        importlib.metadata.version("pyarrow"), warnings.warn("quotes this line"), traceback.format_stack()
        sqlite3.connect(":memory:")
        with tempfile.TemporaryDirectory() as directory, tempfile.NamedTemporaryFile() as file:
            os.makedirs(f"{directory}/a/b"), os.listdir(directory), open(file.name).read()
        Path("scratch.tmp").write_text("1"), os.replace("scratch.tmp", "scratch"), Path("scratch").read_text()
        pq.write_table(pa.table({"n": [1]}), "scratch.parquet"), pq.read_table("scratch.parquet")
        open("code/limit.txt", "a").close()
    """
    assert build(data, out, transform=write_transform("open('models/weights').read()", setup)).rows == 2


def test_a_library_may_search_for_its_own_files_when_imported(data, out, tmp_path):
    library = b"import glob, os, sys\nglob.glob(sys.path[0] + '/cuda/*'), os.listdir(sys.path[0])"
    write_shard(tmp_path / "site-packages" / "searching_library.py", library)
    transform = write_transform("2", "import searching_library")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site-packages"), *sys.path])}
    assert run_json("build", data, "--out", out, "--transform", transform, env=environment)["rows"] == 2


@pytest.mark.parametrize("cache_prefix", ["", "bytecode"])
def test_stale_bytecode_is_never_used(data, out, tmp_path, cache_prefix):
    transform = write_transform("importlib.import_module('_'.join(['limit', 'module'])).N", "import colorsys")
    prefix = cache_prefix and str(tmp_path / cache_prefix)
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": prefix}
    flags = ["--transform", transform, "--transform-input", "code/limit_module.py"]
    for row_count in (3, 5):
        write_limit(tmp_path / "code", row_count)
        assert run_json("build", data, "--out", out, *flags, env=environment)["rows"] == row_count


def test_reads_of_other_threads_and_between_calls_are_ignored(tmp_path):
    transform = write_transform("sys.modules['__main__'].read_in_other_thread()")
    script = f"""
        import concurrent.futures, pathlib, pyarrow as pa
        from zephon_prep.pipeline.transforms.transform import find_transform
        read_limit, pool = pathlib.Path("code/limit.txt").read_text, concurrent.futures.ThreadPoolExecutor(1)
        read_in_other_thread = lambda: pool.submit(read_limit).result()
        read_in_other_thread()
        transform = find_transform({transform!r})
        function = transform.load()
        read_limit()
        print(len(transform.apply(function, pa.record_batch({{"n": range(9)}}), False, "shard")[0]))
    """
    assert subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)]) == b"3\n"


def test_the_digest_covers_content_but_not_location_time_or_flag_order(tmp_path):
    transform = write_transform("1")

    def get_digest(*paths):
        return find_transform(transform, [str(tmp_path / path) for path in paths]).digest

    original = get_digest("code/limit.txt", "code/limit.csv", "code/entries")
    shutil.copytree("code", "moved", copy_function=shutil.copyfile)
    moved = ("moved/entries", "moved/limit.csv", "moved/limit.txt")
    assert get_digest(*moved) == original != get_digest()
    os.rename("moved/entries/0.txt", "moved/entries/renamed.txt")
    renamed = get_digest(*moved)
    shutil.copyfile("code/limit.txt", "moved/limit.csv")
    shutil.copyfile("code/limit.csv", "moved/limit.txt")
    assert len({original, renamed, get_digest(*moved)}) == 3


def test_the_digest_covers_a_sqlite_write_ahead_log(tmp_path):
    transform, inputs = write_transform("1"), [str(tmp_path / "code" / "limit.db")]
    with closing(sqlite3.connect(inputs[0])) as database:
        database.execute("pragma journal_mode = wal")
        original = find_transform(transform, inputs).digest
        database.execute("pragma user_version = 8")
        assert find_transform(transform, inputs).digest != original


@pytest.mark.parametrize(
    ("path", "message"), [("missing.txt", "No such file"), ("s3://b/k", "local"), ("pipe", "not a regular file")]
)
def test_an_invalid_input_is_reported(data, out, path, message):
    os.mkfifo("pipe")
    with pytest.raises(PrepError, match=f"--transform-input .*{path}.*{message}"):
        build(data, out, transform=write_transform("1"), transform_input=path)


def test_an_input_that_differs_on_the_worker_stops_the_build(data, out, tmp_path, monkeypatch):
    name = write_transform("open('code/limit.txt').read()")
    code = resources.resolve_code(name, None, [str(tmp_path / "code" / "limit.txt")])
    monkeypatch.setattr(resources, "resolve_code", lambda *arguments: code)
    write_limit(tmp_path / "code", 5)
    with pytest.raises(PrepError, match="--transform-input .*limit.txt differs"):
        build(data, out, transform=name)
    write_limit(tmp_path / "code", 3)
    assert build(data, out, transform=name).rows == 3


def test_an_edit_that_is_reverted_during_a_batch_stops_the_build(data, out, tmp_path):
    def keep(batch):
        path = tmp_path / "code" / "limit.txt"
        path.write_text("5")
        row_count = int(path.read_text())
        path.write_text("3")
        return pa.table(batch).slice(0, row_count)

    with pytest.raises(PrepError, match="--transform-input .*limit.txt changed"):
        build(data, out, transform=keep, transform_input="code/limit.txt")


def test_repair_needs_the_original_input(data, out, tmp_path):
    transform = write_transform("open('code/limit.txt').read()")
    build(data, out, transform=transform, transform_input="code/limit.txt")
    next(out.glob("*.bin")).unlink()
    write_limit(tmp_path / "code", 5)
    with pytest.raises(PrepError, match="not as it was"):
        verify(out, repair=True, transform=transform)
    write_limit(tmp_path / "code", 3)
    assert verify(out, repair=True, transform=transform).ok


def test_a_reused_ray_worker_keeps_no_state_of_an_earlier_build(data, tmp_path, ray_head):
    transform = write_transform("N", "N = 9\nwith contextlib.suppress(Exception): N = open('code/limit.txt').read()")
    script = f"""
        import pathlib, pytest, ray, zephon_prep
        ray.init({ray_head.address!r})
        for _ in range(2):
            with pytest.raises(zephon_prep.PrepError, match="--transform-input"):
                zephon_prep.build("data", "out", transform={transform!r})
        for row_count in (2, 4, 6):
            pathlib.Path("code/limit.txt").write_text(str(row_count))
            result = zephon_prep.build("data", "out", transform={transform!r}, transform_input="code/limit.txt")
            assert (result.engine, result.rows) == ("ray", row_count)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


def test_submit_ships_inputs_and_reindex_sees_an_edit(data, out, tmp_path, ray_head):
    paths = f"['code/limit.txt', HERE / 'limit.txt', '{tmp_path}/code/limit.txt']"
    transform = write_transform(f"sum(int(open(path).read()) for path in {paths})")
    write_limit(tmp_path / "code", 1)
    flags = ["--transform", transform, "--transform-input", "code/limit.txt"]
    result = run_cli("submit", "--address", ray_head.dashboard, "--", "build", data, "--out", out, *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(read_stored_rows(out)) == 3
    assert not run_json("reindex", out, "--transform", transform)["published"]
    write_limit(tmp_path / "code", 2)
    assert run_json("reindex", out, "--transform", transform)["rows"] == 6


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("open('code/limit.txt').read()", None),
        ("(HERE / 'limit.txt').read_text()", None),
        ("open('{}/code/limit.txt').read()", "relative to"),
        ("len(open('code/limit.csv').read())", "--transform-input {}/code/limit.csv"),
    ],
)
def test_a_bundle_runs_on_a_node_without_the_original_files(data, out, tmp_path, expression, message):
    from zephon_prep.operations.submit.bundle import Bundle

    job = {"transform": write_transform(expression.format(tmp_path)), "transform_input": ["code/limit.txt"]}
    Bundle(tmp_path / "bundle").pack(job | {"sources": [str(data)], "out": str(out)})
    shutil.rmtree("code")
    # A new interpreter, which imports the bundle's copy of the package.
    result = run_cli("build", "--job", "job.yaml", cwd=tmp_path / "bundle", env=os.environ)
    if message:
        assert result.returncode == 1 and message.format(tmp_path) in result.stderr
    else:
        assert len(read_stored_rows(out)) == 3, result.stderr
