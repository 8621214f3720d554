"""Tokens, a filter, the shuffle and the pytree layout, each beside its peer: [tokens] [filter] [shuffle] [pytree]"""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tests.benchmarks import inputs
from tests.benchmarks.harness import (
    OURS,
    WORK,
    format_verdict,
    get_output_path,
    print_table_header,
    print_table_row,
    time_contenders,
)
from tests.benchmarks.shaping_peers import BLOCK_SIZE
from tests.support.datasets import read_index
from tests.support.download_models import download_model, get_model_directory

PEER_ENVIRONMENT = WORK / "tokenizers-1-environment"
FILTER = Path(__file__).with_name("score_filter.py")
DIMENSIONS = 128


def prepare():
    inputs.get_prose("parquet")
    download_model("gpt2")
    create_peer_environment()
    get_embedded_prose()


def create_peer_environment():
    """Install litdata with tokenizers 1.0, which cannot be installed beside transformers."""
    uv = os.environ.get("UV", "uv")
    subprocess.run(
        [uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, PEER_ENVIRONMENT], check=True
    )
    requirements = [f"{name}=={version(name)}" for name in ("litdata", "numpy", "pyarrow", "torch")]
    subprocess.run(
        [uv, "pip", "install", "--quiet", "--python", PEER_ENVIRONMENT, "tokenizers>=1.0", *requirements], check=True
    )


def get_embedded_prose():
    """The corpus with an array in each row, without which litdata would write its Arrow layout."""

    def write(directory):
        rng = np.random.default_rng(0)
        for shard in sorted(inputs.get_prose("parquet").iterdir()):
            table = pq.read_table(shard)
            vectors = pa.FixedSizeListArray.from_arrays(rng.random(len(table) * DIMENSIONS, np.float32), DIMENSIONS)
            pq.write_table(table.append_column("embedding", vectors), directory / shard.name, 1024, compression="zstd")

    return inputs.get_or_create("embedded", write)


def create_own_command(sources, *flags):
    return lambda out: [*OURS, "build", sources, "--out", out, *flags]


def create_peer_command(name, sources, *rest, python=sys.executable):
    return lambda out: [python, "-m", "tests.benchmarks.shaping_peers", name, sources, out, *rest]


def read_ids(out):
    """Read by Arrow alone, past the header and the trailer."""
    found = []
    for chunk in read_index(out)["chunks"]:
        body = pa.memory_map(str(out / chunk["filename"])).read_buffer()[4 * (chunk["chunk_size"] + 2) : -12]
        found += pa.ipc.open_file(body).read_all()["id"].to_pylist()
    return found


def print_comparison(job, timings, other, result):
    mine = timings["ours"]
    print_table_row(
        job,
        f"{mine.seconds:.1f} s",
        f"{mine.peak_bytes / 1e6:.0f} MB",
        f"{other}: {timings[other].seconds:.1f} s",
        result,
    )


def format_slowdown(timings, target):
    ratio = timings["ours"].seconds / timings["plain build"].seconds
    return f"takes {ratio:.2f}x (target {target}x at most: {'met' if ratio <= target else 'MISSED'})"


def format_speedup(timings, other, target):
    return format_verdict(timings[other].seconds / timings["ours"].seconds, target)


def time_tokens():
    import litdata
    from transformers import AutoTokenizer

    sources, model = inputs.get_prose("parquet"), get_model_directory("gpt2")
    file, python = str(model / "tokenizer.json"), PEER_ENVIRONMENT / "bin" / "python"
    timings = time_contenders(
        {
            "ours": create_own_command(sources, "--tokenizer", file, "--block-size", BLOCK_SIZE),
            "litdata": create_peer_command("tokens", sources, file, python=python),
            "tokenizers 1.0 alone": create_peer_command("tokenizer", sources, file, python=python),
        }
    )
    config = read_index(get_output_path("ours"))["config"]
    total = sum(chunk["dim"] for chunk in read_index(get_output_path("litdata"))["chunks"])
    assert config["tokens"]["kept"] + config["tokens"]["dropped"] == total
    reference = AutoTokenizer.from_pretrained(model)
    texts = pq.read_table(min(sources.iterdir()), columns=["text"])["text"][:2000].to_pylist()
    documents = reference(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
    expected = np.concatenate([[*ids, reference.eos_token_id] for ids in documents])
    dataset = litdata.StreamingDataset(str(get_output_path("ours")), item_loader=litdata.TokensLoader(BLOCK_SIZE))
    assert np.array_equal(np.concatenate([dataset[index] for index in range(500)]), expected[: 500 * BLOCK_SIZE])
    print_comparison(
        f"GPT-2 tokens ({total / 1e6:.0f} million)", timings, "litdata", format_speedup(timings, "litdata", 2.5)
    )
    ratio = timings["ours"].seconds / timings["tokenizers 1.0 alone"].seconds
    print_comparison("GPT-2 tokens", timings, "tokenizers 1.0 alone", f"takes {ratio:.2f}x")


def time_filter():
    sources = inputs.get_prose("parquet")
    timings = time_contenders(
        {
            "ours": create_own_command(sources, "--transform", f"{FILTER}:keep"),
            "plain build": create_own_command(sources),
        }
    )
    table = pq.read_table(sources, columns=["id", "score"])
    kept = table.filter(pc.field("score") >= 2.6)["id"].to_pylist()
    assert read_ids(get_output_path("ours")) == kept
    print_comparison(
        f"Arrow filter that keeps {len(kept) / len(table):.0%}", timings, "plain build", format_slowdown(timings, 1.15)
    )


def time_shuffle():
    sources = inputs.get_prose("parquet")
    timings = time_contenders(
        {
            "ours": create_own_command(sources, "--shuffle", 0),
            "plain build": create_own_command(sources),
            "Ray Data": create_peer_command("shuffle", sources),
        }
    )
    plain = read_ids(get_output_path("plain build"))
    for ids in (
        read_ids(get_output_path("ours")),
        pq.read_table(get_output_path("Ray Data"), columns=["id"])["id"].to_pylist(),
    ):
        assert ids != plain and sorted(ids) == sorted(plain)
    print_comparison("Shuffle", timings, "plain build", format_slowdown(timings, 2.5))
    print_comparison("Shuffle", timings, "Ray Data", format_speedup(timings, "Ray Data", 2))


def time_pytree():
    import litdata

    sources = get_embedded_prose()
    timings = time_contenders(
        {"ours": create_own_command(sources, "--layout", "pytree"), "litdata": create_peer_command("pytree", sources)}
    )
    mine, theirs = (litdata.StreamingDataset(str(get_output_path(name))) for name in ("ours", "litdata"))
    assert len(mine) == len(theirs) and read_index(get_output_path("litdata"))["config"]["compression"] is None
    for at, row in enumerate(pq.read_table(min(sources.iterdir())).slice(0, 2000).to_pylist()):
        assert mine[at] | {"embedding": mine[at]["embedding"].tolist()} == row
    print_comparison("Pytree layout", timings, "litdata", format_speedup(timings, "litdata", 3))


def main():
    cases = {"tokens": time_tokens, "filter": time_filter, "shuffle": time_shuffle, "pytree": time_pytree}
    print_table_header("Job", "zephon-prep", "Largest process", "Beside", "Result")
    for name in sys.argv[1:] or cases:
        cases[name]()


if __name__ == "__main__":
    main()
