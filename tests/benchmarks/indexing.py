"""`index` beside `zephon.build_index`: 1 GB of local JSONL, and 2,000 Parquet files in S3 at 20 ms a request."""

import asyncio
import json
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.benchmarks import inputs
from tests.benchmarks.harness import (
    OURS,
    ROUNDS,
    Timing,
    format_verdict,
    get_output_path,
    print_table_header,
    print_table_row,
    time_process,
)
from tests.support.servers import S3Server, find_free_port

ZEPHON = [sys.executable, "-m", "zephon.build_index"]
LATENCY = 0.020
FILES = 2000


def prepare():
    inputs.get_prose("jsonl")
    inputs.get_small_files("parquet")


def compare_indexers(label, kind, location, take_index, target, **settings):
    """`take_index` returns the index and removes it with all else that a run left, so that each run starts cold."""
    ours, theirs = Timing(), Timing()
    for _ in range(ROUNDS):
        time_process([*ZEPHON, kind, location], theirs, **settings)
        expected = take_index()
        time_process([*OURS, "index", location], ours, **settings)
        assert take_index() == expected
    print_table_row(
        label, f"{theirs.seconds:.2f} s", f"{ours.seconds:.2f} s", format_verdict(theirs.seconds / ours.seconds, target)
    )


def time_local_jsonl():
    directory = get_output_path("index-jsonl")
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(inputs.get_prose("jsonl"), directory, copy_function=os.link)

    def take_index():
        found = json.loads((directory / "index.json").read_bytes())
        (directory / "index.json").unlink()
        shutil.rmtree(directory / "_prep", ignore_errors=True)
        return found

    compare_indexers("1 GB of JSONL", "jsonl", directory, take_index, 3)
    shutil.rmtree(directory)


def start_delaying_proxy(port):
    """The port of a TCP relay that holds back each request, and not its answer."""

    async def relay(reader, writer, delay):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 18):
                await asyncio.sleep(delay)
                writer.write(data)
        writer.close()

    async def connect(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(relay(reader, requests, LATENCY), relay(answers, writer, 0))

    loop, front = asyncio.new_event_loop(), find_free_port()
    loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1", front, backlog=512))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return front


def time_parquet_in_s3():
    directory = get_output_path("index-s3")
    directory.mkdir(parents=True, exist_ok=True)
    with S3Server(directory) as server, ThreadPoolExecutor(8) as pool:
        url, client = server.new_bucket(), server.client()
        bucket = url.removeprefix("s3://")
        shards = sorted(inputs.get_small_files("parquet").iterdir())[:FILES]
        list(
            pool.map(
                lambda path: client.put_object(Bucket=bucket, Key=f"raw/{path.name}", Body=path.read_bytes()), shards
            )
        )

        def take_index():
            found = json.load(client.get_object(Bucket=bucket, Key="raw/index.json")["Body"])
            for name in ("index.json", "_prep/counts.json", "_prep/job.json"):
                client.delete_object(Bucket=bucket, Key=f"raw/{name}")
            return found

        endpoint = f"http://127.0.0.1:{start_delaying_proxy(server.port)}"
        environment = os.environ | server.environment | {"AWS_ENDPOINT_URL": endpoint, "S3_ENDPOINT_URL": endpoint}
        compare_indexers(f"{FILES:,} Parquet files in S3", "parquet", f"{url}/raw", take_index, 2, env=environment)
    shutil.rmtree(directory)


def main():
    print_table_header("Indexing", "zephon.build_index", "zephon-prep index", "Speed-up")
    time_local_jsonl()
    time_parquet_in_s3()


if __name__ == "__main__":
    main()
