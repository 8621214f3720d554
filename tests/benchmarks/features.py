"""Curation, packing, export and the report, by interface, store and size, and on unusual shapes of data.

Arguments: [shapes] [1MB] [1GB] [10GB]. To limit the columns, also [cli] [python] [submit] and [local] [s3].
"""

import json
import os
import random
import shutil
import sys
import sysconfig
from itertools import cycle, product
from pathlib import Path

import orjson

from tests.benchmarks import deduplication, inputs, paths
from tests.benchmarks.filtering import CLEAN_WEB
from tests.benchmarks.harness import (
    OURS,
    create_empty_output,
    get_directory_size,
    get_output_path,
    print_table_header,
    print_table_row,
    warm_page_cache,
)
from tests.support.download_models import download_model, get_model_directory
from tests.support.servers import RayHead, S3Server
from zephon_prep.options.parsing import merge_job_file

SHAPE_BYTES = 100_000_000
INTERFACES = {"cli": "command line", "python": "Python", "submit": "submit"}


def iter_short_texts():
    words = " ".join(deduplication.read_texts()[:5000]).split()
    rng = random.Random(0)
    return iter(lambda: " ".join(rng.choices(words, k=rng.randint(3, 15))), None)


def iter_cjk_texts():
    rng, characters = random.Random(0), [*map(chr, range(0x4E00, 0x5A00)), *"。、" * 100]
    return iter(lambda: "".join(rng.choices(characters, k=rng.randint(100, 2000))), None)


def iter_source_files():
    directories = (Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib"))
    return (path.read_text(errors="replace") for directory in directories for path in sorted(directory.rglob("*.py")))


SHAPES = {  # the texts, and the number of files
    "short texts": (iter_short_texts, 4),
    "CJK": (iter_cjk_texts, 4),
    "source code": (iter_source_files, 4),
    "99% duplicates": (lambda: cycle(deduplication.read_texts()[:220]), 4),
    "one file": (lambda: cycle(deduplication.read_texts()), 1),
    "50,000 files": (lambda: (text[:2000].ljust(2000) for text in cycle(deduplication.read_texts())), 50_000),
}


def get_shape(name):
    iter_texts, file_count = SHAPES[name]

    def write(directory):
        texts = iter_texts()
        for index in range(file_count):
            with (directory / f"{index}.jsonl").open("wb") as file:
                while file.tell() < SHAPE_BYTES // file_count:
                    file.write(orjson.dumps({"text": next(texts)}) + b"\n")

    return inputs.get_or_create(f"texts-{name.replace(' ', '-').replace('%', '')}", write)


def prepare():
    download_model("gpt2")
    deduplication.get_evaluation_set()
    for name in SHAPES:
        get_shape(name)


def list_steps(source, root_url):
    """Return each step's command and options. All builds have the same output, to bound the disk space."""
    tokens = {"tokenizer": str(get_model_directory("gpt2") / "tokenizer.json"), "block_size": 2048}
    # Gopher's rules would remove all rows of some shapes, so each rule also accepts a hundredth of them.
    rules = merge_job_file({"job": CLEAN_WEB})["where"]
    builds = {
        "clean-web's rules": {"where": [f"{rule} OR strlen(text) % 100 = 10" for rule in rules]},
        "--dedup exact": {"dedup": "exact"},
        "--dedup near": {"dedup": "near"},
        "--decontaminate": {"decontaminate": [str(deduplication.get_evaluation_set())]},
        "--packing best-fit": tokens | {"packing": "best-fit"},
        "plain build": {},
    }
    dataset = f"{root_url}/dataset"
    steps = {label: ("build", {"sources": [source], "out": dataset} | options) for label, options in builds.items()}
    return steps | {
        "export to Parquet": ("export", {"path": dataset, "to": "parquet", "out": f"{root_url}/exported"}),
        "report": ("report", {"path": dataset, "out": str(get_output_path("job") / "report.html")}),
    }


def time_steps(source, root_url, root_directory, create_command, with_memory=True):
    """Yield each step's label and time. `root_directory` holds the files of `root_url`."""
    job = create_empty_output("job") / "job.yaml"
    for label, (name, options) in list_steps(source, root_url).items():
        if name == "build":
            shutil.rmtree(root_directory / "dataset", ignore_errors=True)
        if name != "report" or with_memory:  # `submit` does not run it
            job.write_text(json.dumps(options))
            yield label, paths.time_command(create_command(name, job), with_memory)


def print_table(columns):
    print_table_header("", *columns)
    for label in dict.fromkeys(label for cells in columns.values() for label in cells):
        print_table_row(label, *(cells.get(label, "") for cells in columns.values()))


def time_shapes():
    columns = {}
    for name in SHAPES:
        warm_page_cache([source := get_shape(name)])
        root = create_empty_output("root")
        steps = time_steps(str(source), str(root), root, lambda name, job: [*OURS, name, "--job", job])
        columns[f"{name}, {get_directory_size(source) / 1e6:.0f} MB"] = dict(steps)
    print_table(columns)


def time_sizes(sizes, interfaces, stores):
    os.environ.setdefault("RAY_AUTH_TOKEN", "token-of-the-benchmark-cluster")
    columns = {}
    with S3Server(create_empty_output("s3")) as server:
        os.environ.update(server.environment)
        with RayHead() as head:
            for size, interface, store in product(sizes, interfaces, stores):
                root_url = paths.copy_shards(
                    paths.prepare_shards(size, inputs.get_distinct_prose), server, store == "local"
                )
                root = Path(root_url) if store == "local" else server.directory / root_url.removeprefix("s3://")
                create_command = paths.list_interfaces(head)[INTERFACES[interface]]
                steps = time_steps(f"{root_url}/raw", root_url, root, create_command, interface != "submit")
                columns[f"{size}, {store}, {interface}"] = dict(steps)
                shutil.rmtree(root)
    print_table(columns)


def main(names):
    def select_names(choices):
        return [name for name in choices if name in names] or list(choices)

    if not names or "shapes" in names:
        time_shapes()
    if sizes := [size for size in paths.SIZES if size in names or not names]:
        time_sizes(sizes, select_names(INTERFACES), select_names(["local", "s3"]))


if __name__ == "__main__":
    main(sys.argv[1:])
