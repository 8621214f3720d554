"""Aggregate the receipts of one split: the union schema, the rejected rows, and absolute line numbers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from zephon_prep.catalog.records import Receipt
from zephon_prep.errors import DataError, PrepError, RowLocation, ShardError
from zephon_prep.pipeline.operators.conform import attribute_error
from zephon_prep.pipeline.plan import Unit
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.schema import source_fields
from zephon_prep.schema.observations import Schema, SchemaError


class ReceiptAggregator:
    def __init__(self, units: Iterable[Unit], recipe: Recipe) -> None:
        self.receipts: dict[str, Receipt] = {}
        self.reject_count = 0
        self.has_conflict = False
        self._recipe = recipe
        self._union = _SchemaUnion()
        self._slices: dict[str, list[tuple[int, str]]] = defaultdict(list)  # the start and key of each, by shard
        for unit in units:
            if unit.parts and (first := unit.parts[0]).end is not None:
                self._slices[first.shard.entry.location].append((first.start, unit.key))

    def add(self, receipt: Receipt) -> None:
        """Add or replace a receipt, in any order. A conflict is only recorded; `compute_schema` describes it."""
        if receipt.key not in self.receipts:
            self.reject_count += sum(len(part.rejects) for part in receipt.parts)
        self.receipts[receipt.key] = receipt
        try:
            self._union.add(receipt)
        except SchemaError:
            self.has_conflict = True

    def compute_schema(self, receipts: Iterable[Receipt]) -> Schema:
        """Return the union of `receipts`, whose order decides the order of the fields."""
        union = _SchemaUnion()
        try:
            for receipt in receipts:
                union.add(receipt)
        except SchemaError as error:
            described = self.make_absolute(attribute_error(error, self._recipe.describe_producer(union.last_field)))
            raise PrepError(str(described)) from None
        return union.schema

    def list_rejects(self, receipts: Iterable[Receipt]) -> Iterator[tuple[RowLocation, str]]:
        for part in (part for receipt in receipts for part in receipt.parts):
            for reject in part.rejects:
                yield self._locate_row(part.locate_row(reject.number)), reject.reason

    def find_preceding_slices(self) -> set[str]:
        """Return the keys of the slices that precede a finished slice of their shard, and so fix its line numbers."""
        keys: set[str] = set()
        for slices in self._slices.values():
            last_start = max((start for start, key in slices if key in self.receipts), default=0)
            keys.update(key for start, key in slices if start < last_start)
        return keys

    def make_absolute(self, error: ShardError) -> ShardError:
        """Return `error` with line numbers that count from the start of their files."""
        if not isinstance(error, DataError):
            return error
        return DataError(*(self._locate_row(part) if isinstance(part, RowLocation) else part for part in error.args))

    def _locate_row(self, origin: RowLocation) -> RowLocation:
        earlier = [key for start, key in self._slices.get(origin.shard, ()) if start < origin.after_byte]
        if not earlier or not all(key in self.receipts for key in earlier):
            return origin
        line_count = sum(self.receipts[key].parts[0].lines for key in earlier)
        return origin._replace(number=origin.number + line_count, after_byte=0)


class _SchemaUnion:
    def __init__(self) -> None:
        self.schema = Schema()
        self.last_field = ""  # the top-level field of the latest observation, and so of a conflict
        self._seen: set[bytes] = set()

    def add(self, receipt: Receipt) -> None:
        if (encoded := bytes(receipt.type_observations)) not in self._seen:
            self._seen.add(encoded)
            for path, kind, origin in receipt.decode_observations():
                self.last_field = str(path[0]) if path else ""
                self.schema.add(path, kind, origin)


class SourceFieldUnion(source_fields.SourceFields):
    """What receipts say about the rows that their tasks read."""

    def __init__(self, receipts: Iterable[Receipt] = ()) -> None:
        super().__init__()
        self._seen: set[bytes] = set()
        for receipt in receipts:
            self.add_receipt(receipt)

    def add_receipt(self, receipt: Receipt) -> None:
        if (encoded := bytes(receipt.type_observations)) in self._seen:
            return
        self._seen.add(encoded)
        observations = list(receipt.decode_observations())
        stores_source_rows = all(kind != source_fields.SOURCE_NAME for _, kind, _ in observations)
        for path, kind, origin in observations:
            if kind.startswith(source_fields.PREFIX):
                self.add(path, kind, origin)
            elif stores_source_rows and len(path) == 1 and not kind.startswith("!"):
                self.add_name(str(path[0]), origin)


def count_rows_by_source(receipts: Iterable[Receipt]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for part in (part for receipt in receipts for part in receipt.parts):
        counts[part.location] += part.rows - len(part.rejects)
    return counts
