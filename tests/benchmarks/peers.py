"""What `build` is timed against: python -m tests.benchmarks.peers litdata|bare SOURCES OUT"""

import gzip
import sys
from pathlib import Path

WORKERS = 2


def rows_of(path):
    """As fast as a litdata user could reasonably make it: Arrow for Parquet, orjson for JSONL."""
    if path.endswith(".parquet"):
        import pyarrow.parquet as pq

        for batch in pq.ParquetFile(path).iter_batches(1024):
            yield from batch.to_pylist()
    else:
        import orjson

        with (gzip.open if path.endswith(".gz") else open)(path, "rb") as lines:
            yield from map(orjson.loads, lines)


def with_litdata(paths, out):
    import litdata

    litdata.optimize(rows_of, paths, out, chunk_bytes="64MB", compression="zstd", num_workers=WORKERS)


def convert_bare(path, out):
    """Decode and compress, with no checks, checksums or fsync."""
    import pyarrow as pa
    import pyarrow.json
    import pyarrow.parquet as pq

    if path.endswith(".parquet"):
        table = pq.ParquetFile(path).read(use_threads=False)
    else:
        table = pyarrow.json.read_json(path, pyarrow.json.ReadOptions(use_threads=False))
    options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", 1), use_threads=False)
    with pa.ipc.new_file(f"{out}/{Path(path).name}.arrow", table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=256)


def with_bare_loop(paths, out):
    import multiprocessing

    Path(out).mkdir(parents=True)
    with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
        pool.starmap(convert_bare, [(path, out) for path in paths])


if __name__ == "__main__":
    peer, sources, out = sys.argv[1:]
    {"litdata": with_litdata, "bare": with_bare_loop}[peer](sorted(map(str, Path(sources).iterdir())), out)
