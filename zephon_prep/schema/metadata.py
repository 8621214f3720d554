"""Carry the metadata of shards' schemas to the dataset's schema, as observations.

An entry is kept if all shards that have it agree, and if it is still true of the stored columns.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from zephon_prep.schema import kinds
from zephon_prep.schema.casts import Selection
from zephon_prep.schema.observations import Observation, Path, Step, format_path

MAX_SHOWN_CLASS_NAMES = 5

_SCHEMA, _FIELD, _FEATURE = "schema", "field", "feature"  # what an entry describes
_HUGGING_FACE = b"huggingface"
# These describe a file's encoding, index or physical columns, none of which the dataset retains.
_DROPPED_PREFIXES = (
    *(b"ARROW:", b"PARQUET:", b"parquet.", b"pandas", b"content_defined_chunking", b"writer.", b"_PL_"),
    *(b"org.apache.spark.", b"com.databricks.spark.", b"avro.", b"iceberg.", b"delta."),
)
# Features that the Arrow type implies.
_PLAIN_FEATURES = {"Value", "List", "LargeList", "Sequence", "Json", "Array2D", "Array3D", "Array4D", "Array5D"}


def observe_metadata(schema: pa.Schema, selection: Selection) -> Iterator[Observation]:
    """Yield the metadata of `schema`, which has only the selected columns. Its own entries go to its first column."""
    metadata, features = schema.metadata or {}, _parse_features(schema)
    for field in list(schema)[:1]:
        yield from _observe_entries((field.name,), _SCHEMA, metadata)
    for field in schema:
        path = (field.name,)
        feature = features.get(field.name)
        yield from _observe_class_names(feature, field.type, path)
        name = format_path(path)
        if any(cast == name or cast.startswith((f"{name}.", f"{name}[")) for cast in selection.value_casts):
            continue
        yield from _observe_entries(path, _FIELD, field.metadata or {})
        if not set(_iter_feature_types(feature)) <= _PLAIN_FEATURES:
            yield path, _encode_entry(_FEATURE, "", feature)


def is_schema_entry(trait: str) -> bool:
    """Return whether `trait` is an entry of the schema's own metadata, which describes no particular column."""
    return trait.startswith(f'{kinds.METADATA}["{_SCHEMA}"')


def attach_metadata(schema: pa.Schema, observations: Iterable[Observation]) -> pa.Schema:
    """Return `schema` with the entries of `observations`, which all come from `observe_metadata`."""
    entries: dict[tuple[str, str, str], list[Any]] = {}  # by scope, column and key: at most two distinct values
    for path, trait in dict.fromkeys(observations):
        scope, key, value = json.loads(trait.removeprefix(kinds.METADATA))
        values = entries.setdefault((scope, "" if scope == _SCHEMA else str(path[0]), key), [])
        if len(values) < 2 and value not in values:
            values.append(value)
    metadata: dict[tuple[str, str], dict[bytes, bytes]] = {}
    features, names = {}, set(schema.names)
    for (scope, column, key), [value, *others] in sorted(entries.items()):
        if scope != _SCHEMA and column not in names:
            continue
        if scope != _FEATURE and not others:
            metadata.setdefault((scope, column), {})[key.encode("latin-1")] = value.encode("latin-1")
        # Class names never differ, but releases of datasets spell the features around them differently.
        elif scope == _FEATURE and (not others or "ClassLabel" in _iter_feature_types(value)):
            features[column] = value
    if features:
        metadata.setdefault((_SCHEMA, ""), {})[_HUGGING_FACE] = json.dumps({"info": {"features": features}}).encode()
    fields = [field.with_metadata(own) if (own := metadata.get((_FIELD, field.name))) else field for field in schema]
    return pa.schema(fields, metadata.get((_SCHEMA, "")))


def _observe_entries(path: Path, scope: str, metadata: dict[bytes, bytes]) -> Iterator[Observation]:
    for key, value in metadata.items():
        if key != _HUGGING_FACE and not key.startswith(_DROPPED_PREFIXES):
            yield path, _encode_entry(scope, key.decode("latin-1"), value.decode("latin-1"))


def _encode_entry(scope: str, key: str, value: Any) -> str:
    return kinds.METADATA + json.dumps([scope, key, value], separators=(",", ":"))


def _parse_features(schema: pa.Schema) -> dict[str, Any]:
    try:
        return dict(json.loads(schema.metadata[_HUGGING_FACE])["info"]["features"])
    except TypeError, ValueError, LookupError:
        return {}


def _iter_feature_types(feature: Any) -> Iterator[str]:
    if isinstance(feature, dict) and isinstance(feature.get("_type"), str):
        yield feature["_type"]
        yield from _iter_feature_types(feature.get("feature"))
    elif isinstance(feature, dict | list):
        for child in feature.values() if isinstance(feature, dict) else feature:
            yield from _iter_feature_types(child)


def _observe_class_names(feature: Any, data_type: pa.DataType, path: Path) -> Iterator[Observation]:
    """Yield a label for each ClassLabel in `feature`, so that different names conflict."""
    if isinstance(feature, list) and feature:
        feature = {"_type": "List", "feature": feature[0]}
    if not isinstance(feature, dict):
        return
    is_leaf_or_list = isinstance(feature.get("_type"), str)
    if feature.get("_type") == "ClassLabel" and isinstance(names := feature.get("names"), list):
        text = json.dumps(names[:MAX_SHOWN_CLASS_NAMES])
        if len(names) > MAX_SHOWN_CLASS_NAMES:
            digest = hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]
            text += f" and {len(names) - MAX_SHOWN_CLASS_NAMES:,} more (digest {digest})"
        yield path[:1], f"{kinds.CLASS_NAMES}{format_path(path)}\0{text}"
    elif kinds.is_list(data_type):
        item = feature.get("feature") if is_leaf_or_list else None
        yield from _observe_class_names(item, data_type.value_type, (*path, Step.ITEM))
    elif pa.types.is_struct(data_type):
        members = feature.get("feature") if is_leaf_or_list else feature
        for field in data_type if isinstance(members, dict) else ():
            member = members.get(field.name)  # type: ignore[union-attr]
            # A Sequence of a dict is stored as a struct of lists.
            yield from _observe_class_names([member] if is_leaf_or_list else member, field.type, (*path, field.name))
