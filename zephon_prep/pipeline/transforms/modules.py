"""Collect the source of the user's modules by following their imports, without running them."""

import ast
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source, find_spec, resolve_name
from pathlib import Path

from zephon_prep.catalog.records import compute_digest
from zephon_prep.errors import PrepError

# By role. Under its own name, a file called tokenize.py would shadow Python's.
FILE_MODULES = {"transform": "zephon_prep_transform", "reader": "zephon_prep_reader"}


@dataclass(frozen=True)
class Module:
    source: str
    path: str  # for a namespace package, where its __init__.py would be
    directories: list[str]  # a package's __path__
    installed: bool  # a worker imports its own copy


def is_installed(path: str) -> bool:
    """Return whether `path` belongs to a library, which every node must have, and not to the user's own code."""
    return (os.path.realpath(path) + os.sep).startswith(get_library_directories())


@cache
def get_library_directories() -> tuple[str, ...]:
    directories = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    directories += [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    return tuple(os.path.realpath(entry) + os.sep for entry in [*directories, str(Path(__file__).parents[2])])


class ModuleCollector:
    """The rules here decide the digests of existing datasets: changing one converts them again."""

    def __init__(self, search_path: Sequence[str], modules: Mapping[str, Module] = {}) -> None:
        self.search_path = [os.path.abspath(directory) for directory in search_path]
        self.modules = dict(modules)

    def compute_digest(self) -> str:
        return compute_digest({name: module.source for name, module in self.modules.items()})

    def add_file(self, name: str, path: str, directories: Sequence[str] = ()) -> None:
        try:
            source = decode_source(Path(path).read_bytes())
            tree = ast.parse(source, path)
        except OSError as error:
            raise PrepError(f"cannot read the Python file {path}: {error.strerror}.") from None
        except (SyntaxError, ValueError) as error:
            raise PrepError(f"{path} is not valid Python: {error}.") from None
        installed, is_named_file = is_installed(path), name.startswith(tuple(FILE_MODULES.values()))
        self.modules[name] = Module(source, path, list(directories), installed and not is_named_file)
        for imported in _find_imports(tree, name if directories else name.rpartition(".")[0]):
            self.add_module(imported, installed and imported.split(".")[0] == name.split(".")[0])

    def add_module(self, name: str, include_installed: bool = False) -> None:
        """Add a module, its parent packages and all that they import, as far as these are the user's Python files."""
        if parent := name.rpartition(".")[0]:
            self.add_module(parent, include_installed)
        if name in self.modules or name in sys.stdlib_module_names or not (spec := self._find_spec(name)):
            return
        directories = list(spec.submodule_search_locations or ())
        installed = any(map(is_installed, [spec.origin] if spec.origin else directories))
        if installed and not include_installed:
            return
        if spec.origin and spec.origin.endswith(".py"):
            self.add_file(name, spec.origin, directories)
        elif directories and not spec.origin:
            self.modules[name] = Module("", os.path.join(directories[0], "__init__.py"), directories, installed)

    def _find_spec(self, name: str) -> ModuleSpec | None:
        parent, _, child = name.rpartition(".")
        if parent:
            return PathFinder.find_spec(child, self.modules[parent].directories) if parent in self.modules else None
        spec = PathFinder.find_spec(name, self.search_path)
        if not (spec and spec.origin):
            with suppress(ValueError):  # __main__ may have no spec
                if (editable := find_spec(name)) and (editable.origin or not spec):  # not on sys.path
                    return editable
        return spec


def _find_imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        with suppress(ImportError):  # a relative name outside `package`
            match node:
                case ast.Import(aliases):
                    yield from (alias.name for alias in aliases)
                case ast.ImportFrom(module, aliases, level):
                    base = resolve_name("." * level + (module or ""), package)
                    yield from (f"{base}.{alias.name}" for alias in aliases)
                case ast.Call(
                    ast.Name("import_module") | ast.Attribute(_, "import_module"), [ast.Constant(str(name)), *_]
                ):
                    yield resolve_name(name, package)
