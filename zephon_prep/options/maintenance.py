"""The options of the commands that operate on an existing directory."""

from typing import Annotated, Literal

from zephon_prep.options.models import (
    ListingOptions,
    NonEmptyStr,
    NonNegativeInt,
    Option,
    Options,
    PositiveInt,
    Stored,
    Topic,
    UpdateOptions,
)
from zephon_prep.options.transforms import (
    ReaderOption,
    TaskCpusOption,
    TaskGpusOption,
    TaskMemoryOption,
    TransformInputOption,
    TransformOption,
)
from zephon_prep.options.values import parse_seconds
from zephon_prep.storage import urls

DirectoryOption = Annotated[NonEmptyStr, Option("the dataset: a local directory or a URL", "DIR", flag="")]
ReleaseOption = Annotated[bool, Option("resume publishing after a rollback", topic=Topic.UPDATES)]
DecoderOption = Annotated[
    NonEmptyStr | None, Option("decode tokens with this tokenizer, if the dataset stores none", "NAME_OR_FILE")
]


class ReplayOptions(UpdateOptions, kw_only=True):
    path: DirectoryOption
    reader: ReaderOption = None
    transform: TransformOption = None
    transform_input: TransformInputOption = []
    task_cpus: TaskCpusOption = None
    task_gpus: TaskGpusOption = None
    task_memory: TaskMemoryOption = None
    tokenizer: Annotated[str | None, Option("new location of the tokenizer", "NAME_OR_FILE", Topic.TOKENS)] = None
    chat_template: Annotated[str | None, Option("new location of the chat template", "FILE", Topic.TOKENS)] = None


class ReindexOptions(ReplayOptions, kw_only=True):
    every: Annotated[float | str | None, Option("repeat at this interval", "TIME", Topic.UPDATES)] = None
    release: ReleaseOption = False
    max_bad_rows: Annotated[NonNegativeInt | None, Option("a new limit on bad rows", "N", Topic.FIELDS)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.every is not None:
            self.every = parse_seconds(self.every, "every")
            if not self.every:
                raise ValueError("--every must be longer than zero")


class DirectoryOptions(Options, kw_only=True):
    path: DirectoryOption

    def __post_init__(self) -> None:
        super().__post_init__()
        self.path = urls.make_absolute(self.path)


class RollbackOptions(DirectoryOptions, kw_only=True):
    version: Annotated[PositiveInt, Option("the version to publish again", "VERSION", flag="")]
    dry_run: Annotated[bool, Option("check that it can be done, and write nothing")] = False


class GcOptions(DirectoryOptions, kw_only=True):
    keep: Annotated[PositiveInt | None, Option("keep only the last N versions (default: all)", "N")] = None
    dry_run: Annotated[bool, Option("list what would be deleted")] = False


class VerifyOptions(ReplayOptions, kw_only=True):
    repair: Annotated[bool, Option("convert the corrupt units again, to their recorded checksums")] = False


class IndexOptions(ListingOptions, kw_only=True):
    path: Annotated[NonEmptyStr, Option("the directory of shards or chunks", "DIR", flag="")]
    format: Annotated[
        Literal["parquet", "jsonl"] | None,
        Stored("the shards to index, in a directory with both formats", "parquet|jsonl"),
    ] = None
    allow_missing: Annotated[bool, Stored("accept gaps in a numbered set of shards")] = False
    force: Annotated[bool, Option("replace an index of another kind")] = False
    restore: Annotated[str | None, Option("for a lost index: the id of the version to restore", "ID")] = None


class InspectOptions(Options, kw_only=True):
    path: Annotated[NonEmptyStr, Option("a dataset, a directory of shards, or one shard", "PATH", flag="")]
    head: Annotated[NonNegativeInt, Option("rows to show", "N")] = 3
    row: Annotated[int | None, Option("show only this row, counted from 0, and the shards that it came from", "N")] = (
        None
    )
    removed: Annotated[bool, Option("show the samples of removed rows")] = False
    tokenizer: DecoderOption = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.row is not None and self.removed:
            raise ValueError("choose one of --row and --removed")
        if self.tokenizer and self.row is None:
            raise ValueError("--tokenizer needs --row")
