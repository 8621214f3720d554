"""Reject a transform's reads of files that its digest does not cover, through an audit hook.

This catches mistakes and is no sandbox: native code and subprocesses raise no audit events.
"""

import getpass
import inspect
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from weakref import WeakKeyDictionary

from zephon_prep.pipeline.transforms import arrow_audit
from zephon_prep.pipeline.transforms.hub_models import HubCommitRecorder
from zephon_prep.pipeline.transforms.inputs import IGNORED_DIRECTORIES
from zephon_prep.pipeline.transforms.modules import get_library_directories, is_installed

_THREAD_EVENTS = ("_thread.start_new_thread", "_thread.start_joinable_thread")
_FILE_EVENTS = ("open", arrow_audit.EVENT, "sqlite3.connect", "import", "ctypes.dlopen")
_DIRECTORY_EVENTS = ("os.listdir", "os.scandir", "os.mkdir", "os.rename")
_EVENTS = frozenset(_THREAD_EVENTS + _FILE_EVENTS + _DIRECTORY_EVENTS)
# What these read does not reach the rows: lines for a traceback, versions of packages, files to delete.
_EXEMPT_CALLERS = ("linecache.", "importlib.metadata.", "importlib_metadata.", "zipimport.", "shutil.rmtree")

_guards: WeakKeyDictionary[threading.Thread, ReadGuard] = WeakKeyDictionary()

# Readable without --transform-input. Not all of /usr, /opt or /var: containers keep the user's project there.
_SYSTEM_PATHS = (
    "/etc /proc /sys /dev /lib /lib64 /bin /sbin /run/secrets /var/run/secrets /System /Library /usr/local/cuda"
)
_PREFIX_ENTRIES = "bin conda-meta etc include lib lib64 libexec pyvenv.cfg sbin share ssl"
# Model caches, credentials and the settings of libraries.
_HOME_ENTRIES = (
    ".cache Library/Caches nltk_data .keras .triton .nv .netrc _netrc .aws .boto .azure .ssh .config/gcloud "
    ".config/fsspec .config/matplotlib"
)
_PATH_VARIABLES = (
    "XDG_CACHE_HOME HF_HOME HF_HUB_CACHE HF_DATASETS_CACHE HF_MODULES_CACHE HF_TOKEN_PATH TORCH_HOME KERAS_HOME "
    "SENTENCE_TRANSFORMERS_HOME TIKTOKEN_CACHE_DIR NLTK_DATA TRITON_CACHE_DIR TORCHINDUCTOR_CACHE_DIR NUMBA_CACHE_DIR "
    "CUDA_HOME SSL_CERT_FILE REQUESTS_CA_BUNDLE NETRC GOOGLE_APPLICATION_CREDENTIALS AWS_CONFIG_FILE "
    "AWS_SHARED_CREDENTIALS_FILE AWS_WEB_IDENTITY_TOKEN_FILE"
)


class ReadGuard:
    """`violation` keeps the first undeclared path, since the transform may catch the exception."""

    def __init__(self, declared_paths: Iterable[str]) -> None:
        self.violation: str | None = None
        self.hub_recorder = HubCommitRecorder()
        self._allowed_paths = {variant for path in declared_paths for variant in (path, os.path.realpath(path))}
        self._created_paths: set[str] = set()
        self._shard_path: str | None = None

    @contextmanager
    def watch_thread(self, shard_path: str | None = None) -> Iterator[None]:
        """Check the current thread until the block ends, and the threads that it starts for as long as they run.

        `shard_path` is the file that a reader was given. It stays readable, for those threads, until the next one is.
        """
        _install_hooks()
        if shard_path:
            self._shard_path = os.path.realpath(shard_path)
        _guards[threading.current_thread()] = self
        try:
            yield
        finally:
            del _guards[threading.current_thread()]
            self.hub_recorder.read_commits()

    def handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        match event, *arguments:
            case _, object(__self__=threading.Thread() as thread), *_ if event in _THREAD_EVENTS:
                if thread.name != "fsspecIO":  # whoever starts it, our storage uses it too
                    _guards[thread] = self
            case _, int(), *_:  # a descriptor, checked when it was opened
                pass
            case "open", path, _, int(flags):
                if not os.path.isdir(path):  # tempfile and rmtree open directories
                    self._check_open(os.fsdecode(path), flags)
            case arrow_audit.EVENT, path, int(flags):
                self._check_open(path, flags)
            case "sqlite3.connect", database:
                self._check_database(os.fsdecode(database))
            case ("import", _, str(path), *_) | ("ctypes.dlopen", str(path)) if os.sep in path:  # native code
                self._check_read(path)
            case "os.listdir" | "os.scandir", path:
                if not next(_get_callers()).startswith(("importlib._bootstrap", "_frozen_importlib")):
                    self._check_read(os.fsdecode(path or "."))
            case "os.mkdir", path, *_ if not os.path.lexists(path):
                self._created_paths.add(os.path.realpath(os.fsdecode(path)))
            case "os.rename", source, target, *_ if self._is_allowed(os.fsdecode(source)):
                self._created_paths.add(os.path.realpath(os.fsdecode(target)))
                self.hub_recorder.add_path(os.path.abspath(os.fsdecode(target)))

    def _check_open(self, path: str, flags: int) -> None:
        if source_path := _get_source_path(path):
            if _is_exempt(os.path.realpath(source_path)):
                return
            # Python then compiles the source. It would accept stale bytecode after an edit of equal size and mtime.
            raise FileNotFoundError(path)
        self.hub_recorder.add_path(os.path.abspath(path))
        exists = os.path.exists(path)
        if flags & os.O_TRUNC or (flags & os.O_CREAT and not exists):
            self._created_paths.add(os.path.realpath(path))
        elif flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_EXCL:
            self._check_read(path)

    def _check_database(self, database: str) -> None:
        query = ""
        if database.startswith("file:"):
            database, query = unquote(urlsplit(database).path), urlsplit(database).query
        if database not in ("", ":memory:") and "mode=memory" not in query:
            self._check_open(database, os.O_RDONLY if "mode=ro" in query else os.O_RDWR | os.O_CREAT)

    def _check_read(self, path: str) -> None:
        if self._is_allowed(path) or _is_probe(path):
            return
        if not any(name.startswith(_EXEMPT_CALLERS) for name in _get_callers()):
            self.violation = self.violation or os.path.abspath(path)
            raise PermissionError(f"{path} is not declared with --transform-input")

    def _is_allowed(self, path: str) -> bool:
        real_path = os.path.realpath(path)
        return (
            real_path == self._shard_path
            or _is_exempt(real_path)
            or _is_within(real_path, self._created_paths)
            or _is_within(real_path, self._allowed_paths)
            or _is_within(os.path.abspath(path), self._allowed_paths)
        )


def _is_exempt(path: str) -> bool:
    """Return whether the resolved `path` is in an installed package, a system directory or a model cache."""
    # Variables are read now, since a transform may set HF_HOME itself.
    configured = [entry for name in _PATH_VARIABLES.split() for entry in os.getenv(name, "").split(os.pathsep) if entry]
    directories = (*_get_fixed_directories(), *map(_resolve_directory, configured))
    return (path + os.sep).startswith(directories) and not path.startswith("/dev/shm/")


@cache
def _get_fixed_directories() -> tuple[str, ...]:
    paths = [*_SYSTEM_PATHS.split(), *(f"~/{entry}" for entry in _HOME_ENTRIES.split())]
    for prefix in ("/usr", "/usr/local", sys.prefix, sys.base_prefix):
        paths += [os.path.join(prefix, entry) for entry in _PREFIX_ENTRIES.split()]
    paths.append(os.path.join(tempfile.gettempdir(), "data-gym-cache"))  # tiktoken's
    with suppress(OSError):  # a container's user may have no name
        paths.append(os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}"))
    return (*get_library_directories(), *map(_resolve_directory, paths))


def _resolve_directory(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path)) + os.sep


def _get_source_path(path: str) -> str | None:
    """Return the path of the source if `path` is cached bytecode, in __pycache__ or under PYTHONPYCACHEPREFIX."""
    try:
        return source_from_cache(path) if path.endswith(".pyc") else None
    except ValueError:
        return None


def _is_probe(path: str) -> bool:
    """Return whether Python or a library is only searching for its own files, as torch does on sys.path for CUDA."""
    if os.path.exists(path) and path not in sys.path:
        return False
    if path.startswith(("<", os.path.expanduser("~/."))):  # "<string>" for a SyntaxError; optional settings
        return True
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    importing = next((frame for frame in frames if frame.f_code.co_name == "<module>"), None)
    if importing is None or importing.f_globals.get("__name__") == "__main__":
        return False
    return is_installed(importing.f_code.co_filename)


def _is_within(path: str, roots: set[str]) -> bool:
    for ancestor in (Path(path), *Path(path).parents):
        if str(ancestor) in roots:
            return True
        if ancestor.name in IGNORED_DIRECTORIES:
            break
    return False


def _get_callers() -> Iterator[str]:
    """Yield module.function for each frame outside this module, innermost first."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if (module := frame.f_globals.get("__name__")) != __name__:
            yield f"{module}.{frame.f_code.co_name}"


@cache
def _install_hooks() -> None:
    """Runs once, because an audit hook cannot be removed."""
    arrow_audit.add_audit_events()
    sys.addaudithook(_dispatch_event)


def _dispatch_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and (guard := _guards.get(threading.current_thread())):
        guard.handle_event(event, arguments)
