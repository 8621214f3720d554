"""The commands. The Python API, the command line, `submit` and `reindex` all dispatch through this table."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import NamedTuple

import msgspec

from zephon_prep.operations.summary import Summary
from zephon_prep.options import maintenance, reporting
from zephon_prep.options.build import BuildOptions
from zephon_prep.options.export import ExportOptions
from zephon_prep.options.models import FetchOptions
from zephon_prep.options.submit import SubmitOptions


class Command(NamedTuple):
    function: str  # module:name, imported on first use
    options_model: type[msgspec.Struct]
    help: str

    def load_function(self) -> Callable[..., Summary]:
        function: Callable[..., Summary] = resolve_name(f"{__package__}.{self.function}")
        return function


COMMANDS = {
    command.function.partition(":")[2]: command
    for command in (
        Command("build:build", BuildOptions, "convert shards to a litData dataset, or update it"),
        Command("fetch.command:fetch", FetchOptions, "download shards without converting them"),
        Command("index.command:index", maintenance.IndexOptions, "write index.json for the shards in a directory"),
        Command("reindex:reindex", maintenance.ReindexOptions, "update a directory by repeating its stored command"),
        Command("inspect.command:inspect", maintenance.InspectOptions, "describe a dataset, a directory or a shard"),
        Command("verify.command:verify", maintenance.VerifyOptions, "check every chunk of a dataset"),
        Command("versions:versions", maintenance.DirectoryOptions, "list the versions of a dataset"),
        Command("runs:runs", reporting.RunsOptions, "list the runs on a directory, or check that it is up to date"),
        Command("report.command:report", reporting.ReportOptions, "write a page that describes a dataset"),
        Command("export.command:export", ExportOptions, "write a dataset as Parquet, JSONL or Megatron files"),
        Command("rollback:rollback", maintenance.RollbackOptions, "publish an earlier version again, and hold it"),
        Command("gc:gc", maintenance.GcOptions, "delete the files that no kept version needs"),
        Command("submit.command:submit", SubmitOptions, "run a Ray job: submit --address URL -- build ..."),
    )
}
