"""A transform or a reader, as it is sent with each task.

Named code never runs on the driver, which need not have its libraries.
"""

import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import pyarrow as pa

from zephon_prep.catalog.records import compute_digest
from zephon_prep.errors import PrepError, UsageError, import_extra, quote_name, suggest_name
from zephon_prep.pipeline.transforms.callables import pickle_by_value
from zephon_prep.pipeline.transforms.environment import activate_environment, get_environment, get_hub_commits
from zephon_prep.pipeline.transforms.fingerprint import Fingerprint
from zephon_prep.pipeline.transforms.inputs import hash_input
from zephon_prep.pipeline.transforms.modules import FILE_MODULES, ModuleCollector, is_installed
from zephon_prep.pipeline.transforms.shipment import Dependencies, read_shipment

Function = Callable[[Any], Any]
Target = tuple[str, str] | bytes  # a module and a name in it, or a pickle


@dataclass(frozen=True)
class Transform:
    label: str
    digest: str
    dependencies: Dependencies
    target: Target
    role: str = "transform"  # or "reader", which is resolved, hashed and guarded in the same way
    environment_digest: str = ""  # of all the code that shares a worker

    def load(self) -> Function:
        """Return the user's function. Call this only in a worker: it replaces the process's user modules.

        For a transform that is a class, return its instance, which is constructed once in each worker.
        """
        environment = activate_environment(self.environment_digest or self.digest, self.dependencies)
        if self.digest in environment.instances and self.role == "transform":
            return environment.instances[self.digest]  # type: ignore[no-any-return]
        function = self._import_target()
        if not isinstance(function, type) or self.role != "transform":
            return function
        with self.run_guarded("could not be constructed"):
            instance: Function = function()
        if not callable(instance):
            raise PrepError(f"the transform {self.label} is a class without a method __call__(self, batch).")
        environment.instances[self.digest] = instance
        return instance

    def get_hub_commits(self) -> dict[str, str]:
        """Return the commit of each Hub branch or tag that the build's code has loaded in this worker."""
        return get_hub_commits(self.environment_digest or self.digest)

    def _import_target(self) -> Function:
        with self.run_guarded("could not be loaded"):
            if isinstance(self.target, bytes):
                return pickle.loads(self.target)  # type: ignore[no-any-return]
            members = vars(import_module(self.target[0]))
        get_environment().verify_installed_modules(self.role)
        function: Function | None = members.get(self.target[1])
        if not callable(function):
            hint = suggest_name(self.target[1], [name for name, member in members.items() if callable(member)])
            raise PrepError(f"--{self.role} {self.label}: there is no function or class of that name.{hint}")
        return function

    def apply(self, function: Function, batch: pa.RecordBatch, as_pandas: bool, shard: str) -> list[pa.RecordBatch]:
        # Columns stay Arrow's, or an integer column with a null would come back as rounded floats.
        argument = batch.to_pandas(types_mapper=import_extra("pandas", "pandas").ArrowDtype) if as_pandas else batch
        with self.run_guarded(f"failed on {shard}"):
            result = function(argument)
        if (batches := self.convert_result(result, shard)) is None:
            raise PrepError(
                f"the transform {self.label} returned {type(result).__name__} for {shard}. "
                "It must return a RecordBatch, a Table or a DataFrame; an empty one drops the batch."
            )
        return [part.replace_schema_metadata() for part in batches]

    def convert_result(self, result: object, shard: str) -> list[pa.RecordBatch] | None:
        """Return the non-empty batches of a RecordBatch, a Table or a DataFrame, and None for any other value."""
        table: Any = result
        if is_dataframe(table):
            with self._report_exception(f"returned a DataFrame for {shard} that Arrow cannot hold", show_frames=False):
                index_names = [name for name in table.index.names if name is not None and name not in table.columns]
                table = pa.Table.from_pandas(table.reset_index(index_names), preserve_index=False, nthreads=1)
            table = table.replace_schema_metadata()
        if not isinstance(table, pa.RecordBatch | pa.Table):
            return None
        return [part for part in (table.to_batches() if isinstance(table, pa.Table) else [table]) if part.num_rows]

    @contextmanager
    def run_guarded(self, failure_summary: str, shard_path: str | None = None) -> Iterator[None]:
        """Run the user's code in the block. Besides its declared inputs, it may read `shard_path`."""
        with get_environment().run_guarded(self.role, shard_path), self._report_exception(failure_summary):
            yield

    @contextmanager
    def _report_exception(self, summary: str, show_frames: bool = True) -> Iterator[None]:
        """Raise PrepError with the user's traceback. It is fatal, since the fix would invalidate all other tasks."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if self.role == "reader" and isinstance(error, PrepError):  # from the conversion of what it yielded
                raise
            snapshot, report = get_environment().snapshot, traceback.TracebackException.from_exception(error)
            hidden = (
                __file__,
                "transforms/reader_format.py",
                "contextlib.py",
                "importlib/__init__.py",
                "_bootstrap>",
                *snapshot.launcher_paths,
            )
            report.stack[:] = [frame for frame in report.stack if show_frames and not frame.filename.endswith(hidden)]
            text = "".join(report.format()).rstrip()
            for copy_path, original_path in snapshot.original_paths.items():
                text = text.replace(copy_path, original_path)
            raise PrepError(f"the {self.role} {self.label} {summary}:\n{text}") from None


def is_dataframe(value: object) -> bool:
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def find_transform(
    transform: str | Function, input_paths: Sequence[str] = (), role: str = "transform", location_index: int = 0
) -> Transform:
    """Resolve one --transform or --reader, and the absolute paths of --transform-input.

    `location_index` numbers the distinct files and modules of a chain, so that each file gets its own module name.
    """
    shipment, suffix = read_shipment(), f"_{location_index}" if location_index else ""
    if isinstance(transform, str):
        label, code_digest, collector, target = _resolve_name(transform, shipment, role, suffix)
    else:
        label, code_digest, collector, target = _resolve_callable(transform, role)
    shipped = {declared.path: declared for declared in shipment.inputs} if shipment else {}
    # Sorted by path, so the order of the flags does not matter, but swapping the contents of two inputs does.
    inputs = [shipped.get(path) or hash_input(path) for path in sorted(set(input_paths))]
    digest = compute_digest(code_digest, [declared.content_digest for declared in inputs]) if inputs else code_digest
    if shipment:
        return Transform(label, digest, replace(shipment, modules=collector.modules, inputs=inputs), target, role)
    search_path = [directory for directory in collector.search_path if not is_installed(directory)]
    dependencies = Dependencies(
        collector.modules, inputs, os.getcwd(), search_path, {role + suffix: list(collector.modules)}
    )
    return Transform(label, digest, dependencies, target, role)


def _resolve_name(
    transform: str, shipment: Dependencies | None, role: str, suffix: str
) -> tuple[str, str, ModuleCollector, Target]:
    location, _, name = transform.rpartition(":")
    is_file = location.endswith(".py")
    if not name.isidentifier() or not (is_file or all(part.isidentifier() for part in location.split("."))):
        raise UsageError(f"--{role} takes module:function or file.py:function, not {quote_name(transform)}.")
    path = os.path.abspath(os.path.expanduser(location))
    module_name = FILE_MODULES[role] + suffix if is_file else location
    directory = os.path.dirname(path) if is_file else os.getcwd()
    names = shipment.module_names.get(role + suffix, []) if shipment else []
    shipped = {name: module for name, module in shipment.modules.items() if name in names} if shipment else {}
    collector = ModuleCollector([directory, *sys.path], shipped)
    if not is_file:
        collector.add_module(location, include_installed=True)
    elif module_name not in collector.modules:
        collector.add_file(module_name, path)
    if module_name not in collector.modules:
        raise PrepError(f"--{role} {transform}: no such Python module is in the working directory or on PYTHONPATH.")
    label = f"{os.path.basename(location)}:{name}"
    return label, compute_digest(collector.compute_digest(), name), collector, (module_name, name)


def _resolve_callable(function: Function, role: str) -> tuple[str, str, ModuleCollector, Target]:
    label = getattr(function, "__qualname__", type(function).__qualname__)
    try:
        fingerprint = Fingerprint(function)
        pickled = pickle_by_value(function, fingerprint.user_modules)
    except (TypeError, ValueError, ImportError, RecursionError, pickle.PicklingError) as error:
        raise PrepError(
            f"the {role} {label} cannot be sent to workers: {error}. "
            "Open files, connections and models inside it, or name it as file.py:function."
        ) from None
    collector = ModuleCollector(sys.path)
    for name in sorted(fingerprint.imports):
        collector.add_module(name)
    return label, compute_digest(fingerprint.digest, collector.compute_digest()), collector, pickled
