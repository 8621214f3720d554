"""Every command and reader path, by each interface, at three sizes, local and on S3: [1MB] [1GB] [10GB]"""

import json
import os
import shutil
import sys
from collections import defaultdict

import pyarrow.parquet as pq

from tests.benchmarks import inputs
from tests.benchmarks.building import PEERS
from tests.benchmarks.harness import (
    OURS,
    Timing,
    create_empty_output,
    get_output_path,
    print_table_header,
    print_table_row,
    time_process,
    warm_page_cache,
)
from tests.benchmarks.readers import READER_COMMAND
from tests.support.servers import RayHead, S3Server

SIZES = ["1MB", "1GB", "10GB"]


def prepare():
    inputs.get_prose("parquet")


def prepare_shards(size, get_corpus=inputs.get_prose):
    directory, prose = create_empty_output("shards"), sorted(get_corpus("parquet").iterdir())
    if size == "1MB":
        pq.write_table(pq.read_table(prose[0]).slice(0, 260), directory / "0.parquet", compression="zstd")
    else:
        for index, shard in enumerate(prose * int(size.removesuffix("GB"))):
            os.link(shard, directory / f"{index}.parquet")
    return directory


def list_steps(root_url):
    """Return the commands and their options, in an order in which each has work to do."""
    raw, dataset = f"{root_url}/raw", f"{root_url}/dataset"
    return {
        "index": ("index", {"path": raw}),
        "inspect, shards": ("inspect", {"path": raw}),
        "fetch": ("fetch", {"sources": [raw], "out": f"{root_url}/fetched"}),
        "build": ("build", {"sources": [raw], "out": dataset}),
        "reindex, no change": ("reindex", {"path": dataset}),
        "verify": ("verify", {"path": dataset}),
        "inspect, dataset": ("inspect", {"path": dataset}),
        "versions": ("versions", {"path": dataset}),
        "rollback": ("rollback", {"path": dataset, "version": 1}),
        "gc": ("gc", {"path": dataset, "keep": 1}),
    }


def list_comparison_commands(root_url, is_local):
    """Return the commands of the readers and of the comparable tools."""
    dataset, raw = f"{root_url}/dataset", f"{root_url}/raw"
    commands = {
        "Loader, an epoch": [*READER_COMMAND, "ours", "rows", dataset],
        "*litdata, an epoch*": [*READER_COMMAND, "litdata", "rows", dataset],
        "Loader on raw Parquet": [*READER_COMMAND, "ours", "rows", raw],
        "DatasetInspector, 3,000 rows": [*READER_COMMAND, "ours", "single", dataset],
        "*zephon.build_index*": [sys.executable, "-m", "zephon.build_index", "parquet", raw],
    }
    if is_local:
        commands |= {
            "*bare loop*": [*PEERS, "bare", get_output_path("shards"), f"{root_url}/bare"],
            "*cp, sync*": ["sh", "-c", 'cp -r "$0/raw" "$0/copied" && sync', root_url],
            "*sha256sum*": ["sh", "-c", 'sha256sum "$0"/*.bin', dataset],
        }
    return commands


def list_interfaces(head):
    return {
        "command line": lambda name, job: [*OURS, name, "--job", job],
        "Python": lambda name, job: [sys.executable, "-c", f"import zephon_prep; zephon_prep.{name}(job={str(job)!r})"],
        "submit": lambda name, job: [*OURS, "submit", "--address", head.dashboard, "--", name, "--job", job],
    }


def time_command(command, with_memory=True):
    timing = Timing()
    time_process(command, timing)
    return f"{timing.seconds:.1f} s" + f", {timing.peak_bytes / 1e6:.0f} MB" * with_memory


def copy_shards(directory, server, is_local):
    """Return a new local directory or bucket with the shards under raw/."""
    if is_local:
        shutil.copytree(directory, create_empty_output("root") / "raw", copy_function=os.link)
        warm_page_cache([directory])
        return str(get_output_path("root"))
    bucket = server.new_bucket()
    for path in directory.iterdir():
        server.client().upload_file(str(path), bucket.removeprefix("s3://"), f"raw/{path.name}")
    return bucket


def main(sizes=()):
    os.environ.setdefault("RAY_AUTH_TOKEN", "token-of-the-benchmark-cluster")
    columns = [(size, is_local) for size in sizes or SIZES for is_local in (True, False)]
    tables, job = defaultdict(lambda: defaultdict(dict)), create_empty_output("job") / "job.yaml"
    with S3Server(create_empty_output("s3")) as server:
        os.environ.update(server.environment, S3_ENDPOINT_URL=server.endpoint)  # the second is Zephon's
        with RayHead() as head:
            for size, is_local in columns:
                directory = prepare_shards(size)
                for interface, command in list_interfaces(head).items():
                    root_url, cells = copy_shards(directory, server, is_local), {}
                    for label, (name, options) in list_steps(root_url).items():
                        job.write_text(json.dumps(options))
                        cells[label] = time_command(command(name, job), with_memory=interface != "submit")
                    if interface == "Python":
                        cells |= {
                            label: time_command(arguments)
                            for label, arguments in list_comparison_commands(root_url, is_local).items()
                        }
                    for label, text in cells.items():
                        tables[interface][label][size, is_local] = text
                    shutil.rmtree(root_url if is_local else server.directory / root_url.removeprefix("s3://"))
    for interface, rows in tables.items():
        print_table_header(interface, *(f"{size}, {'local' if is_local else 'S3'}" for size, is_local in columns))
        for label, cells in rows.items():
            print_table_row(label, *(cells.get(column, "") for column in columns))


if __name__ == "__main__":
    main(sys.argv[1:])
