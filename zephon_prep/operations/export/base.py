"""The interface of an export format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any, ClassVar

import pyarrow as pa

from zephon_prep.errors import PrepError, quote_name

type Segment = Iterable[pa.RecordBatch]  # consecutive rows that are never divided between files


class ExportFormat(ABC):
    """Writes the rows of one split. The constructor raises PrepError if `schema` shows that it cannot hold them."""

    suffixes: ClassVar[tuple[str, ...]]  # a task writes one file with each
    joins_chunks = False  # whether a segment is all the chunks of a receipt, and not a single chunk

    def __init__(self, schema: pa.Schema, config: Mapping[str, Any]) -> None:
        self.schema = schema

    @abstractmethod
    def write(self, segments: Iterable[Segment], files: Sequence[IO[bytes]]) -> None:
        """Write `segments`, whose batches have `schema`, to `files`, which are in the order of `suffixes`."""


def create_field_error(format_title: str, field_name: str, reason: str, alternative: str) -> PrepError:
    return PrepError(
        f"{format_title} cannot hold the field {quote_name(field_name)} exactly: {reason}. "
        f"Choose the other fields with --columns, or {alternative}."
    )
