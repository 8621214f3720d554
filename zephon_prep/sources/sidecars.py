"""Recognize statistics and manifests that are stored beside shards, in a format that shards can have."""

import re
from collections.abc import Collection, Mapping

from zephon_prep.errors import PrepError, format_list
from zephon_prep.formats.registry import parse_source_name
from zephon_prep.sources.content import SAMPLE_BYTES, SINGLE_OBJECT, detect_formats
from zephon_prep.sources.duplicates import strip_codec_suffix
from zephon_prep.storage import Entry, Storage

SIDECAR = "statistics or a manifest"
CACHE_FILE = "a cache file of `datasets`"
_CACHE_NAME = re.compile(r"(.*/)?cache-[0-9a-f]{16}(_[0-9]+_of_[0-9]+)?\.arrow", re.S)
_SIDECAR_NAME = re.compile(
    r"(([^/]*[-_.])?(metadata|stats|statistics|manifest)|meta|info|summary|config|schema|checksums)(\.\w+)?", re.I
)


def has_sidecar_name(name: str) -> bool:
    return _SIDECAR_NAME.fullmatch(strip_codec_suffix(name.rpartition("/")[2])) is not None


def find_sidecar_files(
    files: Mapping[str, Entry], formats: Mapping[str, str], selected: Collection[str], storage: Storage
) -> dict[str, str]:
    """Return the skip reason of each sidecar among the names in `formats`, which gives their formats.

    Only the `selected` names have a format that the build reads.
    """
    named = set(filter(has_sidecar_name, formats))
    shard_formats = {formats[name] for name in selected if name not in named}
    if not shard_formats:  # as for metadata.parquet beside stats.json
        shard_formats = {formats[name] for name in selected} - {"json"}
    reasons = {name: SIDECAR for name in named if shard_formats and formats[name] not in shard_formats}
    if len(caches := list(filter(_CACHE_NAME.fullmatch, formats))) < list(formats.values()).count("arrow"):
        reasons |= dict.fromkeys(caches, CACHE_FILE)
    # Beside JSON shards, and as a.json or a.parquet.json beside a.parquet, JSON is a sidecar unless it holds rows.
    undecided = named - reasons.keys() if formats.keys() != named else ()
    candidates = {name: SIDECAR for name in formats if name in undecided and formats[name] == "json"}
    if plain_json := [name for name in formats if name.lower().endswith(".json") and name not in reasons]:
        others = formats.keys() - plain_json
        stems = others | {parsed.stem for name in others if (parsed := parse_source_name(name))}
        candidates |= {name: "metadata" for name in plain_json if name[: -len(".json")] in stems}
    contents = dict(zip(candidates, detect_formats([files[name] for name in candidates], storage), strict=True))
    return reasons | {name: reason for name, reason in candidates.items() if contents[name] not in ("json", "jsonl")}


def reject_single_objects(files: Mapping[str, Entry], storage: Storage) -> None:
    """Raise PrepError for a .json file that is one object beside shards of several rows, since it may be a sidecar.

    It is a shard if its name differs from that of such a shard only in digits.
    """
    series = {name: re.sub("[0-9]+", "", name.rpartition("/")[2]) for name in files}
    plain_json = [name for name in files if name.lower().endswith(".json")]
    small = [name for name in plain_json if (files[name].size or 0) <= SAMPLE_BYTES]  # which is then read whole
    if not small or len(set(series.values())) == 1:
        return
    contents = dict(zip(plain_json, detect_formats([files[name] for name in plain_json], storage), strict=True))
    with_rows = {series[name] for name in files if contents.get(name, "other") not in (SINGLE_OBJECT, None)}
    undecided = [
        files[name].location for name in small if contents[name] == SINGLE_OBJECT and series[name] not in with_rows
    ]
    if with_rows and undecided:
        raise PrepError(
            "each of these files is one JSON object beside other shards, so it may be a row or a description of them. "
            "Leave it out with a glob or a name that starts with _, or give a single row the suffix .jsonl. If it "
            "holds many rows, a build from it alone says how to extract them:" + format_list(undecided)
        )
