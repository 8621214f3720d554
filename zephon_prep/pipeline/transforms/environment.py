"""Set up a worker process to run a transform on exactly the code and inputs that its digest covers."""

import gc
import os
import sys
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import chdir, contextmanager, nullcontext
from functools import cache
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from zephon_prep.catalog.records import compute_digest
from zephon_prep.errors import PrepError
from zephon_prep.pipeline.transforms import inputs
from zephon_prep.pipeline.transforms.arrow_scalars import replace_scalar_constructor
from zephon_prep.pipeline.transforms.guard import ReadGuard
from zephon_prep.pipeline.transforms.modules import Module, is_installed
from zephon_prep.pipeline.transforms.shipment import MAX_SHIPPED_BYTES, Dependencies, get_shipment_root

# The module keeps its original __file__. Otherwise `if path.exists()` would silently miss a data file beside it.
_LAUNCHER = """\
__file__ = __loader__.path = __spec__.origin = {path!r}
globals().get("__path__", []).extend({directories!r})
exec(compile({source!r}, {source_path!r}, "exec"))
"""


class CodeSnapshot:
    """The user's modules, as the digest covers them, in a temporary directory from which a worker imports them.

    The directory is named by its content, so the workers of a node share it. `root` prefixes the modules' paths.
    """

    def __init__(self, modules: Mapping[str, Module], root: str) -> None:
        directory = _create_user_directory() / compute_digest(modules, root, _LAUNCHER)
        self.import_directory = str(directory / "launchers")
        self.launcher_paths: set[str] = set()
        self.original_paths: dict[str, str] = {}  # by the path of the copy, which tracebacks quote
        for name, module in modules.items():
            if module.installed:
                continue
            relative_path = name.replace(".", "/") + ("/__init__.py" if module.directories else ".py")
            launcher_path, source_path = directory / "launchers" / relative_path, directory / "sources" / relative_path
            launcher = _LAUNCHER.format(
                path=root + module.path,
                directories=[root + entry for entry in module.directories],
                source=module.source,
                source_path=str(source_path),
            )
            _write_atomically(source_path, module.source)
            _write_atomically(launcher_path, launcher)
            self.launcher_paths.add(str(launcher_path))
            self.original_paths[str(source_path)] = module.path


def _configure_libraries() -> None:
    from tqdm import tqdm  # only in workers

    replace_scalar_constructor()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as on Ray; a model would start a thread for each CPU
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which Python reports as leaked by a killed worker


def _create_user_directory() -> Path:
    directory = Path(tempfile.gettempdir(), f"zephon-prep-transforms-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    if directory.lstat().st_uid != os.getuid():
        raise PrepError(f"{directory} belongs to another user, so code is not imported from it. Set TMPDIR.")
    return directory


def _write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(text.encode())
    os.replace(file.name, path)


class Environment:
    """It is reused by the tasks of one build, so that a module's state, such as a model, is loaded once."""

    def __init__(self, digest: str, dependencies: Dependencies) -> None:
        self.digest, self._dependencies, self._root = digest, dependencies, get_shipment_root()
        self._stat_digests = {
            path: _verify_input(path, declared)
            for declared in dependencies.inputs
            for path in self._get_locations(declared)
        }
        self.snapshot = CodeSnapshot(dependencies.modules, self._root)
        input_files = [file_path for path in self._stat_digests for file_path in (path, *inputs.list_files(path))]
        self._guard = ReadGuard([*input_files, *self.snapshot.launcher_paths, *self.snapshot.original_paths])
        self._failed = False
        self.instances: dict[str, Any] = {}  # of class transforms, by digest
        _configure_libraries()
        _unload_modules([name for name, module in dependencies.modules.items() if not module.installed])
        self._original_sys_path, self._original_modules = list(sys.path), set(sys.modules)
        # The search path comes last, for imports by a computed name, which the guard then checks.
        search_path = [self._root + directory for directory in dependencies.search_path]
        sys.path[:] = dict.fromkeys([self.snapshot.import_directory, *sys.path, *search_path])

    def is_reusable(self, digest: str, dependencies: Dependencies) -> bool:
        return (
            not self._failed
            and (digest, dependencies) == (self.digest, self._dependencies)
            and all(inputs.compute_stat_digest(path) == expected for path, expected in self._stat_digests.items())
        )

    def close(self) -> None:
        self.instances.clear()
        sys.path[:] = self._original_sys_path
        _unload_modules(self._dependencies.modules.keys() - self._original_modules)  # an installed transform's too
        gc.collect()  # cloudpickle would reuse a class that is still alive, with whatever it has cached

    @contextmanager
    def run_guarded(self, role: str, shard_path: str | None = None) -> Iterator[None]:
        """Run the user's code in the driver's working directory. Raise PrepError if it read what the digest lacks."""
        directory = self._root + self._dependencies.working_directory
        had_failed, self._failed = self._failed, True
        try:
            with chdir(directory) if os.path.isdir(directory) else nullcontext(), self._guard.watch_thread(shard_path):
                yield
        finally:  # these errors explain any exception of the transform, so they replace it
            if self._guard.violation:
                raise PrepError(self._describe_violation(role, self._guard.violation)) from None
            for path, expected in self._stat_digests.items():
                inputs.require_unchanged(path, expected)
        self._failed = had_failed

    def get_hub_commits(self) -> dict[str, str]:
        return dict(sorted(self._guard.hub_recorder.commits.items()))

    def verify_installed_modules(self, role: str) -> None:
        """Raise PrepError if an installed transform, which is not shipped, differs from the driver's."""
        for name, module in self._dependencies.modules.items():
            path = getattr(sys.modules.get(name), "__file__", None) if module.installed else None
            if path and decode_source(Path(path).read_bytes()) != module.source:
                raise PrepError(f"the {role}'s module {path} differs from the driver's. Install one version of it.")

    def _get_locations(self, declared: inputs.TransformInput) -> list[str]:
        """The original of a shipped input is included where it exists, since the transform may use its path."""
        if not declared.shipped:
            return [declared.path]
        return [self._root + declared.path, *filter(os.path.exists, [declared.path])]

    def _describe_violation(self, role: str, path: str) -> str:
        original_path = path.removeprefix(self._root)
        for declared in self._dependencies.inputs:
            if self._root and Path(original_path).is_relative_to(declared.path):
                if declared.shipped and path == original_path:
                    return (
                        f"the {role} reads {path}, which this node lacks. Open the copy of --transform-input that "
                        "`submit` shipped by a path relative to __file__ or to the working directory."
                    )
                if not declared.shipped:
                    return (
                        f"the {role} reads {original_path} by a relative path, but `submit` did not ship it. Pass "
                        f"--transform-input to each `submit` (at most {MAX_SHIPPED_BYTES >> 20} MiB in all), or "
                        "open it by its absolute path."
                    )
        remedy = f"Declare it with --transform-input {original_path}"
        if not self._root and not os.path.exists(path):
            remedy = f"It does not exist: declare its directory, or create it and pass --transform-input {path}"
        return f"the {role} reads {original_path}, and a change to it would not be detected. {remedy}"


_current: Environment | None = None


def activate_environment(digest: str, dependencies: Dependencies) -> Environment:
    global _current
    if _current and not _current.is_reusable(digest, dependencies):
        _current.close()
        _current = None
    _current = _current or Environment(digest, dependencies)
    return _current


def get_environment() -> Environment:
    assert _current, "Transform.load() activates the environment"
    return _current


def get_hub_commits(digest: str) -> dict[str, str]:
    """Return the commits that the code with the environment digest `digest` has loaded in this worker."""
    return _current.get_hub_commits() if _current and _current.digest == digest else {}


def _verify_input(path: str, expected: inputs.TransformInput) -> str:
    """Return the stat digest of `path`. Raise PrepError if its content is not that of `expected`."""
    if inputs.compute_stat_digest(path) == expected.stat_digest:
        return expected.stat_digest
    actual = inputs.hash_input(path)
    if actual.content_digest == expected.content_digest:
        return actual.stat_digest
    if path != expected.path:
        raise PrepError(
            f"--transform-input {expected.path} differs from its copy in the job. Ray omits virtual environments and "
            "what a .gitignore matches: declare the files one by one."
        )
    raise PrepError(
        f"--transform-input {path} differs on {os.uname().nodename} from its content at the start of the run. "
        "Give every node the same content, and run again."
    )


def _unload_modules(names: Collection[str]) -> None:
    """Remove `names` and the user's other modules from sys.modules, with the state that a driver or task left there."""
    is_library, paths = cache(is_installed), {}
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")  # getattr on a lazy module could import it
        if path and not is_library(os.path.dirname(path)):
            paths[name] = path
    # A package with a native extension, such as a development install of Ray, cannot be imported twice.
    native = {name.partition(".")[0] for name, path in paths.items() if path.endswith((".so", ".pyd"))}
    packages = {name.partition(".")[0] for name in paths if not _is_library_package(name.partition(".")[0])}
    packages -= {"__main__", "__mp_main__", *native, *sys.stdlib_module_names}
    for name in list(sys.modules):
        if name in names or name.partition(".")[0] in packages:
            del sys.modules[name]


def _is_library_package(name: str) -> bool:
    return any(map(is_installed, getattr(sys.modules.get(name), "__dict__", {}).get("__path__", ())))
