"""Pin one version of all splits, and divide its chunks among files. The plan depends on no engine or worker count."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa

from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.output import OutputState, get_directory
from zephon_prep.catalog.records import Version, compute_digest
from zephon_prep.catalog.splits import TRAIN
from zephon_prep.engines.grouping import group_by_bytes
from zephon_prep.errors import PrepError, UsageError, quote_name, suggest_name
from zephon_prep.formats.litdata.index import Chunk
from zephon_prep.operations.export.base import ExportFormat
from zephon_prep.operations.export.jsonl import JsonlExport
from zephon_prep.operations.export.megatron import MegatronExport
from zephon_prep.operations.export.parquet import ParquetExport
from zephon_prep.options.export import ExportOptions
from zephon_prep.schema.kinds import decode_schema

EXPORT_FORMATS: dict[str, type[ExportFormat]] = {
    "parquet": ParquetExport,
    "jsonl": JsonlExport,
    "megatron": MegatronExport,
}
KEY_FORMAT = 1  # hashed into each export's id, so changing it writes every export again
DATA_DIRECTORY = "data"
# The Hub's layout, in which `build` and `datasets` both find the splits. The id keeps two exports' names apart.
DATA_FILE_NAME = re.compile(
    rf"{DATA_DIRECTORY}/(?P<stem>\w+)-\d{{5,}}-of-\d{{5,}}-[0-9a-f]{{12}}(?P<marker>-INCOMPLETE)?\.\w+", re.ASCII
)


@dataclass(frozen=True)
class ExportUnit:
    """The work of one task."""

    names: list[str]  # of its files, relative to the output directory
    segments: list[list[Chunk]]

    def __str__(self) -> str:
        return self.names[0]

    @property
    def chunks(self) -> list[Chunk]:
        return list(chain.from_iterable(self.segments))


@dataclass(frozen=True)
class SplitPlan:
    name: str
    stem: str  # `name` as it is spelled in file names
    directory: DatasetDirectory
    version: Version
    format: ExportFormat
    units: list[ExportUnit]

    @property
    def file_names(self) -> list[str]:
        return [name for unit in self.units for name in unit.names]

    @property
    def pattern(self) -> str:
        return f"{DATA_DIRECTORY}/{self.stem}-*{self.format.suffixes[-1]}"


@dataclass(frozen=True)
class ExportPlan:
    id: str  # a digest of everything that affects the files
    version_number: int
    splits: list[SplitPlan]

    @property
    def file_names(self) -> list[str]:
        return [name for split in self.splits for name in split.file_names]

    def list_marker_names(self, stem: str) -> list[str]:
        """Return names that match the patterns for the split `stem`, and sort before all of its files."""
        prefix = f"{DATA_DIRECTORY}/{stem}-00000-of-00000-{self.id}-INCOMPLETE"
        return [prefix + suffix for suffix in self.splits[0].format.suffixes]


def plan_export(root: DatasetDirectory, options: ExportOptions) -> ExportPlan:
    """Raises PrepError if the format cannot hold the schema of some split."""
    version_number, versions = _pin_version(root, options.version)
    schemas = {name: decode_schema(version.schema) for name, version in versions.items()}
    _check_columns(options.columns or (), [name for schema in schemas.values() for name in schema.names])
    names = [name or version.split or TRAIN for name, version in versions.items()]
    contents = [
        (version.schema, version.config, [chunk.filename for chunk in version.chunks]) for version in versions.values()
    ]
    export_id = compute_digest(KEY_FORMAT, options.to, options.columns, options.file_size, names, contents)[:12]
    splits = []
    for (key, version), name, stem in zip(versions.items(), names, _create_stems(names), strict=True):
        export_format = EXPORT_FORMATS[options.to](_select_columns(schemas[key], options.columns), version.config)
        groups = _group_chunks(version, export_format, int(options.file_size))
        prefixes = (
            f"{DATA_DIRECTORY}/{stem}-{index:05d}-of-{len(groups):05d}-{export_id}" for index in range(len(groups))
        )
        units = [
            ExportUnit([prefix + suffix for suffix in export_format.suffixes], segments)
            for prefix, segments in zip(prefixes, groups, strict=True)
        ]
        splits.append(SplitPlan(name, stem, get_directory(root, key), version, export_format, units))
    return ExportPlan(export_id, version_number, splits)


def _pin_version(root: DatasetDirectory, number: int | None) -> tuple[int, dict[str, Version]]:
    """Return the version's number and its splits. Their own indexes are not used: an update may be replacing them."""
    state = OutputState.read_published(root)
    if state.record:
        kept = {version.number: version.version_ids for version in state.list_kept_versions()}
    else:
        kept = {note.number: {"": note.id} for note in root.list_kept_versions(state.heads[""].version)}
    if not (number := number or state.number):
        raise PrepError(f"{root} has no complete version of all its splits. Run `build` again.")
    if number not in kept:
        raise PrepError(
            f"{root} has no version {number}, or gc has deleted it. `zephon-prep versions` lists the others."
        )
    versions = {name: get_directory(root, name).read_version(version_id) for name, version_id in kept[number].items()}
    if any(version.removed for version in versions.values()):
        raise PrepError(f"the split {root} was removed. Choose an earlier version with --version.")
    return number, versions


def _check_columns(columns: Sequence[str], known_names: Sequence[str]) -> None:
    for name in columns:
        if name not in known_names:
            raise UsageError(
                f"--columns names {quote_name(name)}, but no row has that field.{suggest_name(name, known_names)}"
            )


def _select_columns(schema: pa.Schema, columns: Sequence[str] | None) -> pa.Schema:
    return pa.schema([field for field in schema if not columns or field.name in columns], schema.metadata)


def _create_stems(names: Sequence[str]) -> Iterator[str]:
    """Yield a distinct stem for each split name, without characters that have a meaning in a pattern or a URL."""
    used: set[str] = set()
    for name in names:
        stem = re.sub(r"^[\W_]+", "", re.sub(r"\W", "_", name, flags=re.ASCII)) or "split"
        while stem.lower() in used:
            stem += "_"
        used.add(stem.lower())
        yield stem


def _group_chunks(version: Version, export_format: ExportFormat, file_size: int) -> list[list[list[Chunk]]]:
    """Return the segments of each file. A split without rows has one file."""
    if export_format.joins_chunks:
        segments = [receipt.chunks for receipt in version.receipts if receipt.chunks]
    else:
        segments = [[chunk] for chunk in version.chunks]
    groups = list(group_by_bytes(segments, lambda chunks: sum(chunk.inflated_bytes for chunk in chunks), file_size))
    return groups or [[]]
