"""Read the files of a tar stream in the v7, ustar, GNU or PAX format.

`tarfile` takes several times as long for each header, and treats a truncated or corrupt one as the archive's end.
"""

import re
from collections.abc import Iterator
from typing import IO
from zlib import adler32

from zephon_prep.errors import DataError, create_corruption_error, quote_name

HEADER_BYTES = 512
_END_MARKER = bytes(HEADER_BYTES)
_ADLER_MODULUS = 65521
_REGULAR_TYPES, _EXTENSION_TYPES = b"0\x007", b"xXgLK"
_DIRECTORY, _LONG_NAME, _PAX_TYPES = ord("5"), ord("L"), b"xX"
_PAX_RECORD_START = re.compile(rb"(\d{1,10}) ([^=]+)=")


def read_members(stream: IO[bytes], location: str, max_size: int) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each regular file. Raises DataError unless the archive is complete."""
    try:
        yield from _read_members(stream, location, max_size)
    except UnicodeDecodeError:
        raise DataError(f"{location} has a member whose name is not UTF-8. Rename it.") from None
    except ValueError as error:
        raise create_corruption_error(location, str(error)) from None


def _read_members(stream: IO[bytes], location: str, max_size: int) -> Iterator[tuple[str, bytes]]:
    read = stream.read
    overrides: dict[bytes, bytes] = {}  # from the extension headers of the next member
    while (header := read(HEADER_BYTES)) != _END_MARKER:
        if len(header) < HEADER_BYTES:
            raise ValueError("it ends without tar's end-of-archive marker")
        # The low half of Adler-32 is 1 plus the sum of the bytes. The checksum's own field counts as spaces.
        checksum_field = header[148:156]
        byte_sum = (adler32(header) & 0xFFFF) - 1 - sum(checksum_field) + 8 * ord(" ")
        if (byte_sum - _parse_number(checksum_field)) % _ADLER_MODULUS:
            raise ValueError("a tar header does not match its checksum")
        member_type, size, name = header[156], _parse_number(header[124:136]), header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        is_extension, is_sparse = member_type in _EXTENSION_TYPES, False
        if overrides and not is_extension:
            name, size = overrides.get(b"path") or name, int(overrides.get(b"size") or size)
            is_sparse = b"GNU.sparse.major" in overrides or b"GNU.sparse.size" in overrides
            overrides = {}
        if member_type == _DIRECTORY or (not member_type and name.endswith(b"/")):
            continue
        if is_sparse or not (is_extension or member_type in _REGULAR_TYPES):
            raise DataError(
                f"{location} has the member {quote_name(name.decode())}, which is a link, a sparse file or a device. "
                "Write the archive with `tar --dereference --hard-dereference`, and without --sparse."
            )
        if not 0 <= size <= max_size:
            raise DataError(f"{location} has a member of {size:,} bytes, but the limit is {max_size:,}. Split it.")
        data, padding = read(size), -size % HEADER_BYTES
        if len(data) + len(read(padding)) < size + padding:
            raise ValueError("it ends inside a member")
        if not is_extension:
            yield name.decode(), data
        elif member_type == _LONG_NAME:
            overrides[b"path"] = data.partition(b"\0")[0]
        elif member_type in _PAX_TYPES:
            _parse_pax_records(data, overrides)
    if overrides:
        raise ValueError("an extension header has no member")
    while rest := read(1 << 16):  # this also reaches the checksum of a compressed stream
        if rest.strip(b"\0"):
            raise ValueError("data follows its end-of-archive marker, as when archives are joined with `cat`")


def _parse_number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's base-256 form
        return int.from_bytes(field[1:])
    try:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        raise ValueError("a tar header is invalid") from None


def _parse_pax_records(data: bytes, records: dict[bytes, bytes]) -> None:
    """Add the records in `data`, each of which is "LENGTH KEY=VALUE" and a line feed, to `records`."""
    start = 0
    while start < len(data):
        match = _PAX_RECORD_START.match(data, start)
        if not match or (end := start + int(match[1])) <= match.end() or data[end - 1 : end] != b"\n":
            raise ValueError("a PAX header is invalid")
        records[match[2]], start = data[match.end() : end - 1], end
