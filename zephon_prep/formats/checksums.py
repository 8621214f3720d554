"""A chunk's checksums. SHA-256 identifies its content; CRC-32 is several times faster, so reads verify it."""

import hashlib
from collections.abc import Iterable, Mapping

from isal import isal_zlib


def compute_hashes(parts: Iterable[bytes | memoryview], names: Iterable[str] = ("sha256", "crc32")) -> dict[str, str]:
    """Return the `hashes` of an index entry."""
    names = list(names)
    digests = {name: hashlib.new(name) for name in names if name != "crc32"}
    crc = 0
    for part in parts:
        for digest in digests.values():
            digest.update(part)
        if "crc32" in names:
            crc = isal_zlib.crc32(part, crc)
    return {name: f"{crc:08x}" if name == "crc32" else digests[name].hexdigest() for name in names}


def list_checkable_algorithms(recorded: Mapping[str, str]) -> list[str]:
    """Return the supported algorithms in `recorded`, fastest first."""
    return [name for name in ("crc32", "sha256", "sha1", "sha512", "md5") if name in recorded]


def find_mismatch(parts: Iterable[bytes | memoryview], recorded: Mapping[str, str], names: Iterable[str]) -> str | None:
    for name, actual in compute_hashes(parts, names).items():
        if actual != recorded[name].lower():
            return f"its {name} is {actual}, but the index records {recorded[name]}"
    return None
