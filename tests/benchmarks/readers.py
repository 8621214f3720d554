"""One reading job in a fresh process: `python -m tests.benchmarks.readers READER WORKLOAD PATH...` prints its figures.

The clock starts after the imports and before the dataset is opened. Each reader yields once when its imports are done,
and then yields its batches. The consumer holds each batch until the next one arrives, as a training loop does.
"""

import json
import random
import resource
import sys
import tempfile
import time
from itertools import batched, islice

BATCH_ROWS, TOKEN_BATCH_ROWS, BLOCK_SIZE, SINGLE_ROW_COUNT = 256, 32, 2049, 3000
READER_COMMAND = [sys.executable, "-m", "tests.benchmarks.readers"]
FIGURES_PREFIX = "figures: "
FIRST_BATCH_WORKLOADS = ("first", "resume")


def read_with_loader(workload, paths, cache_directory):
    import pyarrow.compute  # noqa: F401  (loaded on first use otherwise; the peers' imports are not timed either)

    from zephon_prep.reader import Dataset, DatasetInspector, Loader

    if "://" in paths[0]:
        import s3fs  # noqa: F401

    yield
    datasets = [Dataset.from_path(f"dataset-{index}", path) for index, path in enumerate(paths)]
    if workload == "single":
        with DatasetInspector(datasets[0]) as inspector:
            yield from ([inspector[index]] for index in sample_indices(len(inspector)))
        return
    loader = Loader(
        datasets,
        TOKEN_BATCH_ROWS if workload == "tokens" else BATCH_ROWS,
        batch_format="arrow" if workload == "arrow" else "rows",
        mixture={dataset.name: 1 for dataset in datasets} if len(datasets) > 1 else None,
        cache_dir=cache_directory,
    )
    if workload == "resume":
        loader.load_state_dict(loader.state_dict() | {"step": len(loader) // 2})
    yield from loader


def read_with_litdata(workload, paths, cache_directory):
    import numpy as np
    from litdata import StreamingDataset, TokensLoader
    from litdata.streaming import downloader

    yield
    [path] = paths
    settings = {"item_loader": TokensLoader(BLOCK_SIZE)} if workload in ("tokens", "token-views") else {}
    if "://" in path:
        settings["cache_dir"] = cache_directory
        downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no public way to reach a server without TLS
    dataset = StreamingDataset(path, shuffle=True, **settings)
    if workload == "single":
        yield from ([dataset[index]] for index in sample_indices(len(dataset)))
        return
    if workload == "resume":
        dataset.load_state_dict(dataset.state_dict(len(dataset) // 2, 1, BATCH_ROWS))
    if workload == "chat":
        dataset = (row | {"messages": json.loads(row["messages"])} for row in dataset)
    if workload == "tokens":
        yield from map(np.array, batched(dataset, TOKEN_BATCH_ROWS, strict=False))
    else:
        yield from batched(dataset, TOKEN_BATCH_ROWS if workload == "token-views" else BATCH_ROWS, strict=False)


def read_with_zephon(workload, paths, cache_directory):
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    yield
    dataset = Dataset.from_path("bench", paths[0])
    source = StaticMixtureWorkSource(datasets=[dataset], mixture=MixtureSpec({"bench": 1.0}), seed=0)
    yield from islice(Pipeline(source).batch(microbatch_size=BATCH_ROWS), len(dataset) // BATCH_ROWS)


def sample_indices(row_count):
    return random.Random(0).choices(range(row_count), k=SINGLE_ROW_COUNT)


def read_counters():
    return {
        "seconds": time.perf_counter(),
        "cpu_seconds": time.process_time(),
        "consumer_cpu_seconds": time.thread_time(),
        "page_faults": resource.getrusage(resource.RUSAGE_SELF).ru_minflt,
    }


def main(reader, workload, *paths):
    read_batches = {"ours": read_with_loader, "litdata": read_with_litdata, "zephon": read_with_zephon}[reader]
    with tempfile.TemporaryDirectory() as cache_directory:
        batches = read_batches(workload, paths, cache_directory)
        next(batches)
        before = read_counters()
        row_count = len(next(batches))
        first_batch_seconds = time.perf_counter() - before["seconds"]
        for batch in () if workload in FIRST_BATCH_WORKLOADS else batches:
            row_count += len(batch)
        figures = {name: value - before[name] for name, value in read_counters().items()}
        batches.close()
    figures |= {"rows_per_second": row_count / figures["seconds"], "first_batch_seconds": first_batch_seconds}
    print(FIGURES_PREFIX + json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
