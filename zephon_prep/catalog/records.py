"""The records under `_prep/`. They are a stored format: add fields only with defaults, and never change a meaning."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from zephon_prep.errors import RowLocation
from zephon_prep.formats.litdata.index import Chunk
from zephon_prep.schema.kinds import METADATA


class Reject(msgspec.Struct, array_like=True, gc=False):
    number: int  # line or row, counted as in `RowLocation`
    reason: str


class PartRecord(msgspec.Struct, omit_defaults=True, gc=False):
    """The row counts of a shard, or of the slice of one that starts at byte `start`."""

    location: str
    identity: str
    start: int = 0
    counted_in: str = "line"
    lines: int = 0
    rows: int = 0  # read, rejects included
    rejects: tuple[Reject, ...] = ()
    filtered: int = 0  # rows that the transform removed, net per batch
    added: int = 0  # rows that it added, net per batch
    merged: int = 0  # rows by which it shortened batches without removing any
    removed: dict[str, int] = {}  # by reason, apart from `filtered`
    in_other_split: int = 0
    without_text: int = 0  # rows in which --decontaminate found no text to check
    ctime_ns: int = 0  # of a local source; outside the key, since a new one need not mean new content

    @property
    def output_rows(self) -> int:
        """The rows that left the source operators for this receipt's split."""
        removed = len(self.rejects) + self.filtered + sum(self.removed.values())
        return self.rows + self.added - self.merged - removed - self.in_other_split

    def locate_row(self, number: int) -> RowLocation:
        return RowLocation(self.location, number, self.counted_in, self.start if self.counted_in == "line" else 0)


class TokenCounts(msgspec.Struct, frozen=True, gc=False):
    documents: int = 0
    kept: int = 0  # end tokens included
    dropped: int = 0  # in a last partial block, or by truncation

    def __add__(self, other: TokenCounts) -> TokenCounts:
        return TokenCounts(self.documents + other.documents, self.kept + other.kept, self.dropped + other.dropped)


class Spill(msgspec.Struct, frozen=True, gc=False):
    """A scratch file of the exchange."""

    filename: str
    size: int
    rows: int
    decoded_bytes: int = msgspec.field(name="inflated_bytes")
    slots: int
    schema: str


class StoredFile(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A large result of a task. Its name is a digest of its content, and its kind as the suffix."""

    filename: str
    size: int
    rows: int = 0

    @property
    def kind(self) -> str:
        return self.filename.partition(".")[2]


class Receipt(msgspec.Struct, omit_defaults=True, gc=False):
    """The record that a task is done. It is stored after the files that it names."""

    key: str
    parts: list[PartRecord] = []  # the sources that the task read
    chunks: list[Chunk] = []
    # [[path, kind], ...]; left undecoded, since most units have the same
    type_observations: msgspec.Raw = msgspec.field(default_factory=lambda: msgspec.Raw(b"[]"), name="facts")
    first_seen: list[int] = []  # for each observation: its part, then its line or row
    selected: list[str] = []  # the names in --columns, --cast and filters that were read, if observations may lack them
    tokens: TokenCounts | None = None
    truncated: int = 0  # documents that --overlong truncate shortened
    spills: list[Spill] = []
    stage: str = ""  # format 1 has none
    files: list[StoredFile] = []  # kept as long as the receipt
    scratch: list[StoredFile] = []  # deleted after publishing
    removed: dict[str, int] = {}  # by reason: rows that were removed after those that `parts` count
    hub_commits: dict[str, str] = {}  # by owner/name@revision: what the user's code loaded by a branch or a tag
    # The rest is for --dedup.
    input_key: str = ""  # of the receipt that has the `parts` of these rows
    key_digest: str = ""  # of the keys that were hashed, if the rows were not stored
    drop_digests: list[str] = []  # of the drop list of each signature file that was matched
    duplicate_pairs: list[tuple[int, int]] = []  # the positions of the first duplicates, each with its match

    @property
    def rows(self) -> int:
        return sum(chunk.chunk_size for chunk in self.chunks)

    def get_scratch_sizes(self) -> dict[str, int]:
        files: list[Spill | StoredFile] = [*self.spills, *self.scratch]
        return {file.filename: file.size for file in files}

    def get_files(self, kind: str) -> list[StoredFile]:
        return [file for file in self.files if file.kind == kind]

    def decode_observations(self) -> Iterator[tuple[tuple[str | int, ...], str, RowLocation]]:
        """Yield the observations that affect types, each with the first row that had it."""
        observations = self._decode_all_observations()
        for (path, kind), part, number in zip(observations, self.first_seen[::2], self.first_seen[1::2], strict=True):
            if not kind.startswith(METADATA):
                yield path, kind, self.parts[part].locate_row(number)

    def decode_metadata(self) -> list[tuple[tuple[str | int, ...], str]]:
        """Return the observations that hold the shards' schema metadata."""
        return [(path, kind) for path, kind in self._decode_all_observations() if kind.startswith(METADATA)]

    def _decode_all_observations(self) -> list[tuple[tuple[str | int, ...], str]]:
        return msgspec.json.decode(self.type_observations, type=list[tuple[tuple[str | int, ...], str]])


class RowTotals(msgspec.Struct):
    read: int
    added: int  # by a transform
    rejected: int
    removed: dict[str, int]  # by reason, in the order in which they apply
    in_other_splits: int  # by --val-fraction, in splits that were not counted
    written: int  # in a token dataset, documents
    merged: int = 0  # into other rows, by a transform


class VersionNote(msgspec.Struct):
    """The summary of a version, which each later version stores in its `history`."""

    number: int
    id: str
    created: float
    rows: int
    chunks: int
    sources: int
    sources_added: int
    sources_changed: int
    sources_removed: int
    restores: int | None = None  # the version that a rollback published again
    # Set by publishing, so that `versions` need not read each version. Format 1 has neither.
    totals: RowTotals | None = None
    settings_digest: str = ""  # of the recipe, the job and the generation


class Rules(msgspec.Struct, frozen=True):
    """Defaults that affect the output. A dataset keeps its own until --rebuild; the field defaults are format 1's."""

    split_source_rows: bool = False  # --val-fraction hashes a row before the transform
    pack_remainders: bool = False  # otherwise each task drops its last partial block of tokens
    formats: tuple[str, ...] = ("parquet", "jsonl")  # that directories are searched for; empty until the first listing
    detect_layouts: bool = False  # the directory rules beyond suffixes
    partition_columns: dict[str, str] = {}  # the type of each column that comes from Hive paths
    exact_values: bool = False  # irregular fields become JSON, and types and metadata are kept as written
    json_fields: tuple[tuple[str | int, ...], ...] = ()  # the paths of those irregular fields
    start_token: bool = False  # without --start-token, write one where the tokenizer's template does


CURRENT_RULES = Rules(
    split_source_rows=True, pack_remainders=True, formats=(), detect_layouts=True, exact_values=True, start_token=True
)


class Version(msgspec.Struct):
    """Everything needed to write one index.json again."""

    format: int
    note: VersionNote  # its `id` is empty in storage, being the digest of this record
    history: list[VersionNote]  # oldest first; the last is the parent
    recipe: str
    job: dict[str, Any]
    config: dict[str, Any]
    schema: str
    receipts: list[Receipt]
    held: bool = False  # by a rollback
    transform: str | None = None  # its label; not in `job`, so that stored data never selects code to run
    reader: str | None = None  # as `transform`
    split: str = ""
    val_shards: dict[str, str] = {}  # location: name
    rules: Rules = Rules()
    generation: int = 0  # the number of the version at which the latest --rebuild began
    removed: bool = False  # marks the end of a split, and has no receipts
    with_all_splits: bool = False  # published by a command on the whole output directory, not on this split alone
    reasons: list[str] = []  # for which its recipe removes rows, in the order in which they apply
    files: list[StoredFile] = []  # that no task wrote, such as the tokenizer's definition

    @property
    def chunks(self) -> list[Chunk]:
        return [chunk for receipt in self.receipts for chunk in receipt.chunks]

    @property
    def sources(self) -> dict[str, str]:
        """The identity of each source, by location."""
        return {part.location: part.identity for receipt in self.receipts for part in receipt.parts}


def sum_token_counts(receipts: Iterable[Receipt]) -> TokenCounts:
    return sum((receipt.tokens for receipt in receipts if receipt.tokens), TokenCounts())


def compute_digest(*values: object) -> str:
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:32]
