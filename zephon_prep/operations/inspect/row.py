"""`inspect --row`: one row, with the shards that it came from."""

from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.splits import list_splits
from zephon_prep.errors import PrepError, format_count
from zephon_prep.formats.registry import parse_source_name
from zephon_prep.operations.inspect.blocks import locate_row
from zephon_prep.operations.inspect.documents import decode_documents, has_tokens, load_decoder
from zephon_prep.operations.inspect.origins import RowOrigin, find_origin
from zephon_prep.operations.inspect.removals import read_stored_version
from zephon_prep.operations.inspect.summary import InspectedRow, InspectSummary, convert_to_json
from zephon_prep.reader import Dataset, DatasetInspector
from zephon_prep.reader.io.discovery import discover_dataset
from zephon_prep.reader.io.registry import RAW_FORMATS
from zephon_prep.storage import Storage, urls


def inspect_row(url: str, storage: Storage, row_index: int, tokenizer: str | None) -> InspectSummary:
    """Describe one row of the dataset at `url`, or of its main split. A negative index counts from the end."""
    is_file = parse_source_name(urls.get_path(url).rpartition("/")[2]) or url.endswith(".json")
    if not is_file and (split := list_splits(DatasetDirectory(url, storage))[0]):
        url = urls.join(url, split)
    url, listing, pinned = discover_dataset(url, storage, None, None, None, False)
    dataset = Dataset("inspected", url, listing, storage, pinned=pinned)
    if not -len(dataset) <= row_index < len(dataset):
        raise PrepError(f"there is no row {row_index:,}: {dataset.path} has {format_count(len(dataset), 'row')}.")
    row_index %= len(dataset)
    with DatasetInspector(dataset) as rows:
        value = rows[row_index]
    chunk, version = listing.shards[locate_row(dataset, row_index)[0]].name, read_stored_version(dataset)
    if version:
        origin = find_origin(dataset, version, row_index)
    elif dataset.format in RAW_FORMATS:
        origin = RowOrigin([urls.redact_url(urls.join(url, chunk))])
    else:
        origin = RowOrigin([], "the dataset has no record of its sources")
    summary = InspectSummary(path=dataset.path, format=dataset.format, version=dataset.version, rows=len(dataset))
    summary.row = InspectedRow(row_index, chunk, origin.shards, origin.uncertainty, convert_to_json(value))
    summary.block_size, summary.tokenizer = dataset.block_size, dataset.tokenizer
    if has_tokens(dataset):
        decode = load_decoder(dataset, version, tokenizer, summary.warnings)
        summary.row.documents = decode_documents(value, dataset, decode)
    return summary
