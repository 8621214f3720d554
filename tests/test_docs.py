"""The manual's examples run as written, and its flags and links exist.

A page's `sh`, `python` and `yaml` blocks run in order, in one directory. Its `text` blocks do not run.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import pytest

from tests.support.datasets import run_cli, run_json
from tests.support.download_models import get_model_directory
from tests.support.servers import BIN
from zephon_prep.operations.registry import COMMANDS

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *MANUAL]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
OTHER_PROGRAMS_FLAGS = {"--data-path"}  # Megatron's


def list_examples(page):
    return [(language, code) for language, code in CODE_BLOCK.findall(page.read_text()) if language != "text"]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def assert_succeeded(result):
    assert result.returncode == 0, f"{result.args}\n{result.stdout}\n{result.stderr}"


def run_shell_block(code):
    """Run `zephon-prep` lines in the fork server, which saves their imports, and all other lines in a shell."""
    lines = code.replace("\\\n", " ").splitlines()
    for is_command, group in groupby(lines, lambda line: line.startswith("zephon-prep ")):
        if is_command:
            for line in group:
                assert_succeeded(run_cli(*shlex.split(line, comments=True)[1:]))
        else:
            script = "\n".join(group)
            assert_succeeded(subprocess.run(["bash", "-eo", "pipefail", "-c", script], capture_output=True, text=True))


def run_page(page):
    """Return the variables that the Python blocks of `page` define. They share them, as a notebook's cells do."""
    namespace = {"__name__": "__main__"}
    for language, code in list_examples(page):
        match language:
            case "sh":
                run_shell_block(code)
            case "python":
                exec(compile(code, f"<example in {page.name}>", "exec"), namespace)
            case "yaml":
                Path("job.yaml").write_text(code)
                assert_succeeded(run_cli("build", "--job", "job.yaml"))
            case _:
                pytest.fail(f"a block has the language {language!r}, not sh, python, yaml or text:\n{code}")
    return namespace


@pytest.fixture(scope="module")
def sample_shards(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sample-shards")
    subprocess.run([sys.executable, ROOT / "jobs" / "make_sample_shards.py", directory], check=True)
    return directory


@pytest.fixture
def example_directory(sample_shards, tmp_path, monkeypatch):
    shutil.copytree(sample_shards, tmp_path / "data")
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")
    for name in ("gpt2", "smollm2"):
        (tmp_path / name).symlink_to(get_model_directory(name))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(BIN), prepend=os.pathsep)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if list_examples(page) and page.stem != "tutorial"], ids=lambda page: page.stem
)
def test_examples_run(page, example_directory):
    run_page(page)


def test_the_tutorial_removes_the_rows_that_it_lists_and_trains_a_model(example_directory):
    page = ROOT / "docs" / "tutorial.md"
    losses = run_page(page)["losses"]
    assert losses[-1] < losses[0] - 1
    listed_counts = re.findall(r"^\| `(\w+)` \| ([\d,]+) \|", page.read_text(), re.MULTILINE)
    expected = {reason: int(count.replace(",", "")) for reason, count in listed_counts}
    removed = run_json("inspect", "clean")["rows_removed"]
    assert {reason: count for reason, count in removed.items() if count} == expected


def test_flags_exist():
    flags = {name: set(FLAG.findall(run_cli(name, "--help").stdout)) for name in COMMANDS}
    all_flags = OTHER_PROGRAMS_FLAGS.union(*flags.values())
    for page in PAGES:
        text = page.read_text().replace("\\\n", " ")
        # A command follows the program's name, the `--` of `submit`, or a backtick.
        for command, arguments in re.findall(r"(?:zephon-prep |-- |`)(\w+)((?:(?! -- )[^`\n])*)", text):
            if command in COMMANDS:
                assert set(FLAG.findall(arguments)) <= flags[command], f"{page.name}: {command}{arguments}"
        assert set(re.findall(r"`(--[a-z][\w-]*\w)(?![\w*-])", text)) <= all_flags, page.name


def test_links_and_their_anchors_exist():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", CODE_BLOCK.sub("", page.read_text())):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in list_anchors(target), f"{page.name} links to {path}#{anchor}"


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("\n## Manual\n")[2]
    assert set(re.findall(r"\]\(docs/([\w-]+\.md)\)", table)) == {page.name for page in MANUAL}
