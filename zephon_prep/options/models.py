"""The options that commands share. One typed model serves flags, job files and Python alike."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from zephon_prep.options.values import map_location, nest_options, parse_seconds
from zephon_prep.storage import Storage, urls
from zephon_prep.storage.store import DEFAULT_RETRIES, DEFAULT_TIMEOUT


class Topic(StrEnum):
    """A section of `--help`, in display order."""

    GENERAL = "options"
    SOURCES = "sources"
    FIELDS = "fields and bad rows"
    CURATION = "filters and deduplication"
    TRANSFORMS = "transforms"
    SPLITS = "splits and shuffling"
    TOKENS = "tokens"
    CHUNKS = "chunks"
    UPDATES = "updates"
    ENGINE = "engine"
    STORAGE = "storage"


@dataclass(frozen=True)
class Option:
    """The last annotation of each field of an options model."""

    help: str
    metavar: str | None = None
    topic: Topic = Topic.GENERAL
    flag: str | None = None  # derived from the field's name by default; empty for a positional argument
    is_repeatable: bool = False  # for a flag whose type is not a list

    @property
    def is_comma_separated(self) -> bool:
        return "," in (self.metavar or "")


class Stored(Option):
    """An option that is stored with the dataset, for `reindex` to repeat."""


PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeInt = Annotated[int, Meta(ge=0)]
NonEmptyStr = Annotated[str, Meta(min_length=1)]


class Options(Struct, kw_only=True):
    storage_options: Annotated[
        dict[str, Any],
        Stored("such as endpoint_url=URL or anon=true", "KEY=VALUE", Topic.STORAGE, "--storage-option"),
    ] = {}
    retries: Annotated[NonNegativeInt, Option("retries per request", "N", Topic.STORAGE)] = DEFAULT_RETRIES
    timeout: Annotated[float | str, Option("inactivity timeout of a request", "TIME", Topic.STORAGE)] = DEFAULT_TIMEOUT
    quiet: Annotated[bool, Option("show no progress")] = False

    def __post_init__(self) -> None:
        self.timeout = parse_seconds(self.timeout, "timeout") or DEFAULT_TIMEOUT

    def create_storage(self, *overrides: Mapping[str, Any], connections: int = 16) -> Storage:
        merged = {name: value for options in (self.storage_options, *overrides) for name, value in options.items()}
        merged = {name: value for name, value in merged.items() if value is not None}
        return Storage(nest_options(merged), self.retries, float(self.timeout), connections)


class EngineOptions(Options, kw_only=True):
    engine: Annotated[
        Literal["local", "ray"] | None, Option("local processes, or Ray tasks", "local|ray", Topic.ENGINE)
    ] = None
    ray_address: Annotated[
        str | None, Option("join this Ray cluster; without it, Ray is embedded", "ADDRESS", Topic.ENGINE)
    ] = None
    workers: Annotated[PositiveInt | None, Option("concurrent tasks (default: by CPU count)", "N", Topic.ENGINE)] = None
    max_connections: Annotated[
        PositiveInt | None,
        Option("concurrent source requests in the whole job (default for HTTP: 64)", "N", Topic.STORAGE),
    ] = None
    task_timeout: Annotated[
        float | str | None,
        Option("retry a task that runs this long (default: 30m, and 1s for each MB)", "TIME", Topic.ENGINE),
    ] = None
    dry_run: Annotated[bool, Option("show what would be done, and write nothing")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.engine == "local" and self.ray_address:
            raise ValueError("--ray-address needs the Ray engine, but --engine is local")
        if self.task_timeout is not None:
            self.task_timeout = parse_seconds(self.task_timeout, "task_timeout")


class ListingOptions(EngineOptions, kw_only=True):
    """The options of commands that compare a listing of shards with the previous one."""

    allow_removed: Annotated[bool, Option("accept shards that were removed or emptied", topic=Topic.UPDATES)] = False
    min_age: Annotated[float | str, Option("defer shards modified more recently", "TIME", Topic.UPDATES)] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.min_age = parse_seconds(self.min_age, "min_age")


class UpdateOptions(ListingOptions, kw_only=True):
    """The options that may differ between updates of one output directory."""

    source_options: Annotated[
        dict[str, Any],
        Stored("a storage option for the sources only", "KEY=VALUE", Topic.STORAGE, flag="--source-option"),
    ] = {}
    out_options: Annotated[
        dict[str, Any], Option("a storage option for the output only", "KEY=VALUE", Topic.STORAGE, flag="--out-option")
    ] = {}
    refresh: Annotated[bool, Option("read every source again, even if it seems unchanged", topic=Topic.UPDATES)] = False
    allow_missing: Annotated[bool, Stored("accept gaps in a numbered set of shards", topic=Topic.SOURCES)] = False

    def create_source_storage(self) -> Storage:
        return self.create_storage(self.source_options, connections=min(32, self.max_connections or 32))

    def create_output_storage(self) -> Storage:
        return self.create_storage(self.out_options)


class FetchOptions(UpdateOptions, kw_only=True):
    sources: Annotated[
        list[str],
        Meta(min_length=1),
        Stored("files, directories, URLs, globs, ranges, name templates or @list.txt", "SOURCE", flag=""),
    ]
    out: Annotated[NonEmptyStr, Option("the directory to write: local, s3:// or gs://", "DIR")]
    limit: Annotated[PositiveInt | None, Stored("take only the first N shards", "N", Topic.SOURCES)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(not source.removeprefix("@") for source in self.sources):
            raise ValueError("a source is empty")
        self.sources = [map_location(source, urls.make_absolute) for source in self.sources]
        self.out = urls.make_absolute(self.out)
        if urls.get_scheme(self.out) not in ("", "s3", "gs"):
            raise ValueError(f"--out must be a local directory, s3:// or gs://, not {urls.redact_url(self.out)}")
