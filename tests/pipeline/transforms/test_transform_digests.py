"""A transform's digest changes with its code, and with nothing else."""

import json
import os
import pickle
import random
import subprocess
import sys
import textwrap
from functools import partial

import pytest

from tests.support.datasets import write_shard
from zephon_prep.pipeline.transforms.callables import pickle_by_value
from zephon_prep.pipeline.transforms.transform import find_transform

# Each case defines `keep`. The edit replaces 111 with 222, which must then be the result of keep(0).
CASES = {
    "static_call": "class A:\n @staticmethod\n def __call__(b): return 111\nkeep = A()",
    "class_call": "class A:\n @classmethod\n def __call__(cls, b): return 111\nkeep = A()",
    "partial_call": "class A:\n __call__ = functools.partialmethod(lambda self, n, b: n, 111)\nkeep = A()",
    "cached_call": "class A:\n @functools.cache\n def __call__(self, b): return 111\nkeep = A()",
    "dunder": "class A:\n def __len__(self): return 111\nkeep = lambda b: len(A())",
    "dunder_value": "class A:\n __limit__ = 111\nkeep = lambda b: A.__limit__",
    "docstring": "class A:\n '111'\nkeep = lambda b: int(A.__doc__)",
    "base_class": "class A(abc.ABC):\n def f(self, b): return 111\nclass B(A):\n __slots__ = ('x',)\nkeep = B().f",
    "metaclass": "class M(type):\n def __call__(cls, b): return 111\nclass keep(metaclass=M): pass",
    "setter": "class A:\n x = property(None, lambda self, b: b.append(111))\n"
    "def keep(b):\n A().x = b = []\n return b[0]",
    "cached_property": "class A:\n @functools.cached_property\n def x(self): return 111\nkeep = lambda b: A().x",
    "dataclass": "@dataclasses.dataclass(frozen=True, slots=True)\nclass A:\n f: object = lambda: 111\n"
    "keep = lambda b: A().f()",
    "field_metadata": "@dataclasses.dataclass\nclass A:\n x: int | None = dataclasses.field(metadata={'n': 111})\n"
    "keep = lambda b: dataclasses.fields(A)[0].metadata['n']",
    "annotation": "class A:\n x: typing.Literal[111]\nkeep = lambda b: typing.get_type_hints(A)['x'].__args__[0]",
    "forward_reference": "class A[T]:\n x: Undefined\n y: list[T]\n def f(self, b: Undefined): return 111\n"
    "keep = A().f",
    "named_tuple": "class A(typing.NamedTuple):\n x: int = 111\nkeep = lambda b: A().x",
    "enum_set": "class A(enum.Enum):\n X = 111\n Y = 1\n Z = 2\nS = set(A)\nkeep = lambda b: max(a.value for a in S)",
    "partial": "keep = functools.partial(lambda b, n: n, n=111)",
    "closure": "def make(n):\n return lambda b: n\nkeep = make(111)",
    "keyword_default": "def keep(b, *, n=111, words=frozenset('abcdef')): return n",
    "recursion": "def f(b): return keep(b + 1)\ndef keep(b): return 111 if b else f(b)",
    "decorator": "@contextlib.contextmanager\ndef f(): yield 111\ndef keep(b):\n with f() as n: return n",
    "nested_code": "N = 111\ndef keep(b): return next(N for word in 'a' if word in {'a', 'b', 'c'})",
}
if sys.version_info >= (3, 15):
    CASES["lazy_import"] = "lazy import math\nkeep = lambda b: math.floor(111)"

# As in a notebook: no source file, and a file name that differs in each process.
RUN_CELLS = """
import json, os, sys
from zephon_prep.pipeline.transforms.transform import find_transform
results = {}
for name, cell in json.load(sys.stdin).items():
    namespace = {"__name__": "__main__"}
    exec("import abc, contextlib, dataclasses, enum, functools, typing", namespace)
    exec(compile(cell, f"<cell-{os.getpid()}>", "exec"), namespace)
    first, second = find_transform(namespace["keep"]), find_transform(namespace["keep"])
    results[name] = [first.digest, second.digest, first.target.hex()]
print(json.dumps(results))
"""


def run_cells(cells, hash_seed):
    environment = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
    command = [sys.executable, "-c", RUN_CELLS]
    return json.loads(subprocess.check_output(command, input=json.dumps(cells), text=True, env=environment))


@pytest.fixture(scope="module")
def cell_results():
    """The results for the original cells, for the cells with a comment, and for the edited cells."""
    commented = {name: f"# comment\n\n{cell}" for name, cell in CASES.items()}
    edited = {name: cell.replace("111", "222") for name, cell in CASES.items()}
    return [run_cells(cells, hash_seed) for hash_seed, cells in enumerate([CASES, commented, edited], 1)]


@pytest.mark.parametrize("case", CASES)
def test_a_callable_has_one_digest_until_its_code_changes(cell_results, case):
    original, commented, edited = (results[case] for results in cell_results)
    assert original[0] == original[1] == commented[0] != edited[0]
    assert pickle.loads(bytes.fromhex(edited[2]))(0) == 222


FILES = {
    "main.py": """
        from package import steps
        from zephon_prep.pipeline.transforms.transform import find_transform
        print(find_transform(steps.keep).digest)
    """,
    "package/steps.py": """
        import helpers, re
        PATTERN = re.compile("a+")
        def keep(batch):
            import late
            from .relative import LIMIT
            return [helpers.clean(text) for text in batch if PATTERN.search(text)]
    """,
    "package/relative.py": "LIMIT = 5",
    "helpers.py": "def clean(text):\n    return text.strip()\n",
    "late.py": "LIMIT = 1\n",
}


def test_a_callable_covers_the_modules_that_it_uses(tmp_path):
    def get_digest(index, old="", new=""):
        for name, text in FILES.items():
            write_shard(tmp_path / str(index) / name, textwrap.dedent(text).replace(old, new).encode())
        environment = os.environ | {"PYTHONHASHSEED": str(index)}
        return subprocess.check_output([sys.executable, tmp_path / str(index) / "main.py"], env=environment)

    original = get_digest(1)
    assert get_digest(2) == original
    edits = [("strip", "lower"), ("a+", "b+"), ("LIMIT = 1", "LIMIT = 2"), ("LIMIT = 5", "LIMIT = 6")]
    assert len({original, *(get_digest(index, *edit) for index, edit in enumerate(edits, 3))}) == 5


def test_named_transforms_keep_the_digests_of_release_0_1(tmp_path, monkeypatch):
    files = {
        "pinned/__init__.py": "from . import shared",
        "pinned/shared.py": "import json, pyarrow\r\nimport pinned_namespace.rules\r\n",
        "pinned/unused.py": "",
        "pinned/steps.py": "from .shared import *\ndef keep(batch):\n    importlib.import_module('pinned_late')\n",
        "pinned_namespace/rules.py": "N = 1",
        "pinned_late.py": "import not_installed",
        "pinned_file.py": "from pinned.steps import keep",
    }
    for name, text in files.items():
        write_shard(tmp_path / name, text.encode())
    monkeypatch.chdir(tmp_path)
    assert find_transform("pinned.steps:keep").digest == "03945bdfb07d07f49718de63eeee059e"
    assert find_transform("pinned_file.py:keep").digest == "da939ee1b90efeedaa9e4e20525ba35a"


def test_partials_and_objects_are_hashed_by_their_state():
    class Head:
        def __init__(self, row_count):
            self.row_count = row_count

        def __call__(self, batch, skip=0):
            return batch.slice(skip, self.row_count)

    digests = [find_transform(function).digest for function in (Head(1), Head(1), Head(2), partial(Head(1), skip=1))]
    assert digests[0] == digests[1] and len(set(digests)) == 3


def test_a_module_named_to_importlib_is_covered(tmp_path):
    file = write_shard(tmp_path / "by_name.py", b"import importlib\nkeep = importlib.import_module('named_rules').keep")
    write_shard(tmp_path / "named_rules.py", b"keep = lambda batch: batch")
    original = find_transform(f"{file}:keep").digest
    write_shard(tmp_path / "named_rules.py", b"keep = lambda batch: batch[:1]")
    assert find_transform(f"{file}:keep").digest != original


def test_the_state_of_the_global_random_generator_is_not_covered():
    function = partial(lambda batch, methods: batch, methods=(random.choice, random.random))
    original = find_transform(function).digest
    random.random()
    assert find_transform(function).digest == original
    assert pickle.loads(pickle_by_value(function, set())).keywords["methods"] == (random.choice, random.random)


def test_a_module_passed_as_an_argument_is_covered(tmp_path, monkeypatch):
    write_shard(tmp_path / "passed_settings.py", b"ROWS = 3")
    monkeypatch.syspath_prepend(tmp_path)
    import passed_settings

    function = partial(lambda batch, settings: batch.slice(0, settings.ROWS), settings=passed_settings)
    original = find_transform(function).digest
    passed_settings.ROWS = 7
    assert find_transform(function).digest != original
