"""Observe the types of Arrow batches only where they hold values, so that a column of nulls conflicts with nothing."""

from collections.abc import Iterator

import pyarrow as pa

from zephon_prep.errors import RowLocation
from zephon_prep.schema import arrays, kinds
from zephon_prep.schema.observations import Observation, Path, Schema, Step


class BatchObserver:
    """Finds the observations that `schema` lacks, in batches that all have the types `batch_schema`."""

    def __init__(self, schema: Schema, batch_schema: pa.Schema, origin: RowLocation) -> None:
        self._schema, self._origin = schema, origin
        self._declared_kinds: dict[Path, str] = {}
        # By column: its observations if it had values at every depth. It is not examined once `schema` has them all.
        self._unconfirmed: dict[str, list[Observation]] = {}
        for path, kind in arrays.observe_types(list(batch_schema), origin):
            self._unconfirmed.setdefault(str(path[0]), []).append((path, kind))
        for name in batch_schema.names:  # known ones too, since a shard that has two spellings makes both valid
            schema.source.add_name(name, origin)

    def find_new_types(self, batch: pa.RecordBatch) -> list[Observation]:
        observations: list[Observation] = []
        for name, expected in list(self._unconfirmed.items()):
            if all(self._schema.has_kind(*observation) for observation in expected):
                del self._unconfirmed[name]
                continue
            # Fields that are null in every row, or are the items of lists that have none.
            nodes = arrays.iter_nodes(batch.column(name), (name,))
            empty_types = {path: array.type for path, array in nodes if array.null_count == len(array)}
            for path, kind in expected:
                if any(path[:depth] in empty_types for depth in range(1, len(path))):
                    continue
                if path in empty_types:
                    observations += self._observe_empty_field(path, empty_types[path])
                else:
                    observations.append((path, kind))
        return [observation for observation in observations if not self._schema.has_kind(*observation)]

    def _observe_empty_field(self, path: Path, data_type: pa.DataType) -> Iterator[Observation]:
        yield path, kinds.NULL
        if path not in self._declared_kinds:
            normalized = Schema()
            normalized.add_all(arrays.observe_type(data_type, self._origin, path[:1]), self._origin)
            self._declared_kinds[path] = kinds.get_leaf_kind(normalized.to_arrow()[0].type)
        if (kind := self._declared_kinds[path]) != kinds.NULL:
            yield path, kinds.DECLARED + kind
        if path[-1] == Step.MAP_KEY:
            yield path, kinds.NEVER_NULL
