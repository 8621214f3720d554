"""Read litData's Arrow layout a block at a time: one range of bytes for any run of rows."""

import struct
from collections.abc import Collection
from compression import zstd
from itertools import pairwise

import pyarrow as pa
from isal import isal_zlib

from zephon_prep.formats.compression import ZSTD_MAGIC
from zephon_prep.formats.decoding import ByteSource, Rows, require_row_count, require_valid
from zephon_prep.formats.litdata.arrow_chunk import BATCH_ROWS, MAGIC, encode_header
from zephon_prep.formats.litdata.block_checksums import accumulate_checksums, read_checksums
from zephon_prep.formats.litdata.ipc_metadata import (
    BlockMetadata,
    get_block_spans,
    get_metadata_size,
    parse_block_metadata,
)

_FILE_MAGIC = b"ARROW1"
_TRAILER = struct.Struct("<I6sI8s")  # the footer's length, Arrow's magic, the IPC length, litData's magic
_END_MARKER_BYTES = 8  # between the last block and the footer
_LZ4_MAX_RATIO = 256
_ZSTD_MAX_RATIO = 1 << 15


class ArrowChunkDecoder:
    """Unless it is verified by a checksum, every block is validated before and after decompression."""

    def __init__(self, source: ByteSource, row_count: int, columns: Collection[str] | None, is_verified: bool) -> None:
        self._row_count, self._is_verified = row_count, is_verified
        trailer = source.read(source.size - _TRAILER.size, source.size)
        footer_size, file_magic, ipc_size, magic = _TRAILER.unpack(trailer)
        require_valid(magic == MAGIC, "it does not end with litData's magic number")
        start = source.size - 12 - ipc_size
        self._checksums, self._tail = b"", b""
        self._prefix_crcs: list[int] = []  # of the bytes before each offset, if blocks are verified as they are read
        self._verified_mapped_blocks: set[int] = set()
        self._is_stream = file_magic != _FILE_MAGIC
        if not self._is_stream:
            self._tail = bytes(source.read(source.size - _TRAILER.size - footer_size - _END_MARKER_BYTES, source.size))
            footer = memoryview(self._tail)[_END_MARKER_BYTES : -_TRAILER.size]
            spans, self._checksums = get_block_spans(footer), read_checksums(footer)
            block_count = -(-row_count // BATCH_ROWS)
            require_valid(len(spans) == block_count, f"it has {len(spans):,} blocks for {row_count:,} rows")
            require_valid(
                all(end == begin for (_, end), (begin, _) in pairwise(spans)), "its blocks are not contiguous"
            )
            self._offsets = [start + offset for offset in (spans[0][0], *(end for _, end in spans))]
            self._block_rows = BATCH_ROWS
            start += 8
        else:  # older litdata wrote an IPC stream, which can only be read whole
            head = 8 + struct.unpack("<4xI", source.read(start, start + 8))[0]
            self._offsets, self._block_rows, self._is_verified = [start + head, source.size - 12], row_count, False
        self._schema_message = bytes(source.read(start, self._offsets[0]))
        self.schema = pa.ipc.open_stream(self._schema_message).schema
        self._has_dictionaries = get_metadata_size(memoryview(self._schema_message)) < len(self._schema_message)
        self._field_indices = [i for i, name in enumerate(self.schema.names) if columns is None or name in columns]

    def enable_checksums(self, expected_crc: int, source: ByteSource | None) -> bool:
        """Verify each block that is read from now on. Return False if the blocks have no checksums.

        The recorded checksums must combine to `expected_crc`, that of the whole chunk, so the blocks of another chunk
        are rejected too. Without `source`, the unused table of offsets is not read, and is assumed to be intact.
        """
        if not self._checksums:
            return False
        header = encode_header(self._row_count) + _FILE_MAGIC.ljust(8, b"\0")
        require_valid(source is None or bytes(source.read(0, len(header))) == header, "its header is corrupt")
        crcs = accumulate_checksums(self._checksums, header, self._offsets)
        require_valid(
            isal_zlib.crc32(self._tail, crcs[-1]) == expected_crc, "its blocks' checksums do not match its crc32"
        )
        require_valid(isal_zlib.crc32(header + self._schema_message) == crcs[0], "its schema does not match its crc32")
        self._prefix_crcs, self._is_verified = crcs, True
        return True

    def read(self, source: ByteSource, start: int, stop: int) -> list[Rows]:
        """Where the source is mapped and the blocks are not compressed, the rows point into the mapping."""
        first, last = start // self._block_rows, -(-stop // self._block_rows)
        table = self._read_mapped(source, first, last) or self._read_copy(source, first, last)
        skipped = first * self._block_rows
        batches: list[Rows] = table.to_batches()
        if table.num_columns and not self._is_stream:  # without columns, Arrow merges the blocks
            for block_index, batch in enumerate(batches, first):
                self._check_row_count(len(batch), block_index)
        require_row_count(len(table), min(self._row_count, last * self._block_rows) - skipped)
        return batches if stop - start == len(table) else table.slice(start - skipped, stop - start).to_batches()

    def _read_mapped(self, source: ByteSource, first: int, last: int) -> pa.Table | None:
        if source.mapped is None or self._is_stream or self._has_dictionaries:
            return None
        blocks = [source.view(*span) for span in pairwise(self._offsets[first : last + 1])]
        if any(self._parse_metadata(block, index).is_compressed for index, block in enumerate(blocks, first)):
            return None
        if not self._verified_mapped_blocks.issuperset(range(first, last)):  # the source detects later changes
            self._verify_blocks(source.view(self._offsets[first], self._offsets[last]), first, last)
            self._verified_mapped_blocks.update(range(first, last))
        table = pa.Table.from_batches(pa.ipc.read_record_batch(pa.py_buffer(block), self.schema) for block in blocks)
        return self._validate_table(table.select(self._field_indices))

    def _read_copy(self, source: ByteSource, first: int, last: int) -> pa.Table:
        offsets = self._offsets[first : last + 1]
        stream = source.read(offsets[0], offsets[-1], self._schema_message)
        self._verify_blocks(stream[len(self._schema_message) :], first, last)
        shift = len(self._schema_message) - offsets[0]
        unverified_spans = () if self._is_stream or self._is_verified else pairwise(offsets)
        for block_index, (begin, end) in enumerate(unverified_spans, first):
            block = stream[begin + shift : end + shift]
            if (metadata := self._parse_metadata(block, block_index)).is_compressed:
                _check_sizes(block, metadata)
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=self._field_indices or None)
        reader = pa.ipc.open_stream(pa.py_buffer(stream), options=options)
        table = self._validate_table(reader.read_all())
        return table if self._field_indices else table.select([])  # to Arrow, an empty selection means all

    def _verify_blocks(self, blocks: memoryview, first: int, last: int) -> None:
        if crcs := self._prefix_crcs:
            require_valid(isal_zlib.crc32(blocks, crcs[first]) == crcs[last], "a block does not match its crc32")

    def _parse_metadata(self, block: memoryview, block_index: int) -> BlockMetadata:
        metadata = parse_block_metadata(block)
        self._check_row_count(metadata.row_count, block_index)
        return metadata

    def _check_row_count(self, actual: int, block_index: int) -> None:
        if actual != (expected := min(BATCH_ROWS, self._row_count - block_index * BATCH_ROWS)):
            raise ValueError(f"a block holds {actual:,} rows, not {expected:,}")

    def _validate_table(self, table: pa.Table) -> pa.Table:
        if not self._is_verified:
            table.validate(full=True)
        return table


def _check_sizes(block: memoryview, metadata: BlockMetadata) -> None:
    """Check the declared decompressed size of each buffer, because Arrow allocates it unchecked."""
    for start, end in metadata.buffers:
        if start < end:
            declared, frame = struct.unpack_from("<q", block, start)[0], block[start + 8 : end]
            max_size = _LZ4_MAX_RATIO * len(frame)
            if declared >= 0 and frame[:4] == ZSTD_MAGIC:
                frame_size = zstd.get_frame_info(frame).decompressed_size
                max_size = _ZSTD_MAX_RATIO * len(frame) if frame_size is None else frame_size
            require_valid(
                declared <= max_size, f"a {len(frame):,}-byte buffer declares a decompressed size of {declared:,}"
            )
