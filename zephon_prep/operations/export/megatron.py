"""Export token ids as Megatron's indexed dataset: the ids in a .bin file, and each sequence's range in an .idx file."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from zephon_prep.errors import PrepError
from zephon_prep.operations.export.base import ExportFormat, Segment
from zephon_prep.pipeline.tokens.sequences import INPUT_IDS, LOSS_MASK, SEQ_LENGTHS
from zephon_prep.reader.document_ends import DocumentDelimiter
from zephon_prep.schema.values import view_values

UINT16_VOCABULARY_LIMIT = 65_500  # from this size, Megatron's own preprocessing writes int32
_INDEX_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequence count, document index count
_DTYPE_CODES = {"<i4": 4, "<u2": 8}

type _Integers = npt.NDArray[Any]


class MegatronExport(ExportFormat):
    suffixes = (".bin", ".idx")

    def __init__(self, schema: pa.Schema, config: Mapping[str, Any]) -> None:
        super().__init__(schema, config)
        if not (tokenizer := config.get("tokenizer")):
            raise PrepError(
                "Megatron's format holds only token ids, and this dataset has rows. "
                "Build a dataset from it with --tokenizer, and export that."
            )
        if LOSS_MASK in schema.names:
            raise PrepError(
                'Megatron\'s format cannot hold the field "loss_mask", without which the prompts would be trained on. '
                "Use --to parquet or --to jsonl."
            )
        self._dtype = "<u2" if tokenizer["vocab_size"] < UINT16_VOCABULARY_LIMIT else "<i4"
        end_id = tokenizer["eos_token_id"]
        self._delimiter = DocumentDelimiter(end_id, tokenizer.get("start_token_id") == end_id)
        self.joins_chunks = SEQ_LENGTHS not in schema.names  # documents then continue in the receipt's next chunk

    def write(self, segments: Iterable[Segment], files: Sequence[IO[bytes]]) -> None:
        data_file, index_file = files
        read_segment = self._read_concatenated if self.joins_chunks else _read_packed
        length_arrays = [np.zeros(0, np.int64)]
        for segment in segments:
            for ids, lengths in read_segment(segment):
                data_file.write(ids.astype(self._dtype, copy=False).data)
                length_arrays.append(lengths)
        self._write_index(np.concatenate(length_arrays), index_file)

    def _read_concatenated(self, segment: Segment) -> Iterator[tuple[_Integers, _Integers]]:
        """Yield ids, with the lengths of the sequences that end in them. The last one may lack its end token."""
        start = 0  # of the unfinished sequence, relative to the current batch
        for batch in segment:
            ids = view_values(batch.column(0).flatten())
            ends = self._delimiter.find_stream_ends(ids, is_mid_document=start < 0)
            yield ids, np.diff(ends, prepend=start)
            start = (int(ends[-1]) if len(ends) else start) - len(ids)
        if start:
            yield np.zeros(0, self._dtype), np.array([-start])

    def _write_index(self, lengths: _Integers, file: IO[bytes]) -> None:
        if (longest := lengths.max(initial=0)) >= 2**31:
            raise PrepError(f"Megatron's format cannot hold a document of {longest:,} tokens. Use --to parquet.")
        byte_offsets = (lengths.cumsum() - lengths) * np.dtype(self._dtype).itemsize
        document_starts = np.arange(len(lengths) + 1)  # each document is one sequence
        file.write(_INDEX_HEADER.pack(b"MMIDIDX", 1, _DTYPE_CODES[self._dtype], len(lengths), len(document_starts)))
        file.writelines(
            [lengths.astype("<i4").data, byte_offsets.astype("<i8").data, document_starts.astype("<i8").data]
        )


def _read_packed(segment: Segment) -> Iterator[tuple[_Integers, _Integers]]:
    """Yield the ids of each batch, and the lengths of its sequences."""
    for batch in segment:
        yield view_values(batch[INPUT_IDS].flatten()), view_values(batch[SEQ_LENGTHS].flatten())
