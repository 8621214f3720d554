"""Best-fit beside plain tokenizing, and chat beside datasets with TRL: [best-fit] [chat] [smollm2]"""

import os
import random
import sys
from itertools import islice

import orjson

from tests.benchmarks import inputs
from tests.benchmarks.harness import (
    OURS,
    format_verdict,
    get_output_path,
    print_table_header,
    print_table_row,
    time_contenders,
)
from tests.benchmarks.packing_peers import BLOCK_SIZE
from tests.support.datasets import read_index
from tests.support.download_models import download_model, get_model_directory

CHAT_MEGABYTES = int(os.environ.get("BENCH_CHAT_MB", "200"))
SHARD_COUNT = 8
TEMPLATE = (
    "{% for message in messages %}{{ '### ' + message['role'] + '\\n' + message['content'] + eos_token + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### assistant\\n' }}{% endif %}"
)


def prepare():
    inputs.get_prose("parquet")
    download_model("gpt2")
    download_model("smollm2")
    get_chat_directory()


def get_chat_directory():
    """Return a directory with template.jinja and shards/: conversations of 1 to 4 exchanges, cut from the corpus."""

    def write_shards(directory):
        rng = random.Random(0)
        (directory / "template.jinja").write_text(TEMPLATE)
        (directory / "shards").mkdir()
        for source in sorted(inputs.get_prose("jsonl").iterdir())[:SHARD_COUNT]:
            with source.open("rb") as lines, (directory / "shards" / source.name).open("wb") as shard:
                words = (word for line in lines for word in orjson.loads(line)["text"].split(" "))
                while shard.tell() < CHAT_MEGABYTES * 1e6 / SHARD_COUNT:
                    messages = [
                        {"role": role, "content": " ".join(islice(words, rng.randint(5, max_word_count)))}
                        for _ in range(rng.randint(1, 4))
                        for role, max_word_count in (("user", 60), ("assistant", 240))
                    ]
                    shard.write(orjson.dumps({"messages": messages}) + b"\n")

    return inputs.get_or_create(f"chat-{CHAT_MEGABYTES}", write_shards)


def create_build_command(sources, model, *flags):
    flags = ["--tokenizer", get_model_directory(model), "--block-size", BLOCK_SIZE, *flags]
    return lambda out: [*OURS, "build", sources, "--out", out, *flags]


def show_result(job, timings, other, result):
    index, ours = read_index(get_output_path("ours")), timings["ours"]
    fill = index["config"]["tokens"]["kept"] / sum(chunk["chunk_size"] for chunk in index["chunks"]) / BLOCK_SIZE
    peer = f"{other}: {timings[other].seconds:.1f} s"
    print_table_row(job, f"{ours.seconds:.1f} s", f"{ours.peak_bytes / 1e6:.0f} MB", f"{fill:.2%}", peer, result)


def measure_best_fit():
    sources = inputs.get_prose("parquet")
    best_fit = create_build_command(sources, "gpt2", "--packing", "best-fit")
    timings = time_contenders({"ours": best_fit, "concat": create_build_command(sources, "gpt2")})
    assert read_index(get_output_path("ours"))["config"]["tokens"]["dropped"] == 0
    ratio = timings["ours"].seconds / timings["concat"].seconds
    result = f"takes {ratio:.2f}x (target 1.3x at most: {'met' if ratio <= 1.3 else 'MISSED'})"
    show_result("best-fit, 1 GB", timings, "concat", result)


def measure_chat(model, target=None):
    directory = get_chat_directory()
    sources, template = directory / "shards", [directory / "template.jinja"] * (model == "gpt2")
    flags = [
        "--messages-field",
        "messages",
        "--overlong",
        "truncate",
        *(f"--chat-template={path}" for path in template),
    ]
    peer = [sys.executable, "-m", "tests.benchmarks.packing_peers", sources]
    timings = time_contenders(
        {
            "ours": create_build_command(sources, model, *flags),
            "TRL": lambda out: [*peer, out, get_model_directory(model), *template],
        }
    )
    token_count = read_index(get_output_path("ours"))["config"]["tokens"]["kept"]
    peer_fill = token_count / int((get_output_path("TRL") / "row_count").read_text()) / BLOCK_SIZE
    ratio = timings["TRL"].seconds / timings["ours"].seconds
    result = f"{format_verdict(ratio, target) if target else f'{ratio:.2f}x'}; TRL fills {peer_fill:.2%}"
    show_result(f"chat, {model}, {CHAT_MEGABYTES} MB", timings, "TRL", result)


if __name__ == "__main__":
    jobs = {
        "best-fit": measure_best_fit,
        "chat": lambda: measure_chat("gpt2", target=10),
        "smollm2": lambda: measure_chat("smollm2"),
    }
    print_table_header("Job", "Time", "Peak memory", "Fill", "Peer", "Result")
    for name in sys.argv[1:] or jobs:
        jobs[name]()
