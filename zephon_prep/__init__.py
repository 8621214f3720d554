"""Turn shards of training data into litData datasets. Exports load on first use, so that start-up stays short."""

from typing import TYPE_CHECKING, Any

from zephon_prep.errors import PrepError, UsageError

if TYPE_CHECKING:
    from zephon_prep.operations.build import build
    from zephon_prep.operations.export.command import export
    from zephon_prep.operations.fetch.command import fetch
    from zephon_prep.operations.gc import gc
    from zephon_prep.operations.index.command import index
    from zephon_prep.operations.inspect.command import inspect
    from zephon_prep.operations.reindex import reindex
    from zephon_prep.operations.report.command import report
    from zephon_prep.operations.rollback import rollback
    from zephon_prep.operations.runs import runs
    from zephon_prep.operations.submit.command import submit
    from zephon_prep.operations.verify.command import verify
    from zephon_prep.operations.versions import versions

__version__ = "0.2.0"
__all__ = [
    "PrepError",
    "UsageError",
    "build",
    "export",
    "fetch",
    "gc",
    "index",
    "inspect",
    "reindex",
    "report",
    "rollback",
    "runs",
    "submit",
    "verify",
    "versions",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from zephon_prep.operations.registry import COMMANDS

    return COMMANDS[name].load_function()
