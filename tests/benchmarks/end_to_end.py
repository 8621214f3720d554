"""Raw shards to tokens: jobs/clean-web.yaml, --dedup near and GPT-2's tokenizer, beside datatrove on a sample."""

from tests.benchmarks import filtering, inputs
from tests.benchmarks.datatrove_environment import PYTHON
from tests.benchmarks.harness import (
    format_verdict,
    get_directory_size,
    get_output_path,
    print_table_header,
    print_table_row,
    time_contenders,
)
from tests.benchmarks.shaping import create_own_command
from tests.support.datasets import read_index
from tests.support.download_models import download_model, get_model_directory

SAMPLE_ROWS = 700  # of each shard: a fortieth of the corpus
START_UP_ROWS = 4


def prepare():
    filtering.prepare()
    download_model("gpt2")
    for row_count in (START_UP_ROWS, SAMPLE_ROWS):
        filtering.get_sample(row_count)


def count_own_output(name):
    counts = read_index(get_output_path(name))["config"]["tokens"]
    return f"{counts['documents']:,}", f"{counts['kept'] + counts['dropped']:,}"


def count_peer_output(name):
    """An index file has 8 bytes for each document, and a token file 2 for each token."""
    sizes = (
        sum(path.stat().st_size for path in get_output_path(name).glob(f"tokens/*.{suffix}"))
        for suffix in ("index", "ds")
    )
    return [f"{size // width:,}" for size, width in zip(sizes, (8, 2), strict=True)]


def main():
    sources, sample = inputs.get_distinct_prose("jsonl"), filtering.get_sample(SAMPLE_ROWS)
    tokenizer = get_model_directory("gpt2") / "tokenizer.json"
    flags = ["--job", filtering.CLEAN_WEB, "--dedup", "near", "--tokenizer", tokenizer, "--block-size", 2048]

    def create_peer_command(directory):
        return lambda out: [PYTHON, "-m", "tests.benchmarks.datatrove_pipeline", directory, out, tokenizer]

    timings = time_contenders(
        {
            "ours": create_own_command(sources, *flags),
            "datatrove": create_peer_command(sample),
            "start-up": create_peer_command(filtering.get_sample(START_UP_ROWS)),
            "ours on the sample": create_own_command(sample, *flags),
        }
    )
    print_table_header("Run", "Input", "Seconds", "Largest process", "Rows kept", "Tokens kept")
    for name, directory in (("ours", sources), ("ours on the sample", sample), ("datatrove", sample)):
        counts = count_peer_output(name) if name == "datatrove" else count_own_output(name)
        size, peak = (f"{count / 1e6:,.0f} MB" for count in (get_directory_size(directory), timings[name].peak_bytes))
        print_table_row(name, size, f"{timings[name].seconds:.1f}", peak, *counts)
    start_up, scale = timings["start-up"].seconds, get_directory_size(sources) / get_directory_size(sample)
    peer_seconds = (timings["datatrove"].seconds - start_up) * scale
    print(f"\ndatatrove, less {start_up:.1f} s of start-up, scaled to the corpus: {peer_seconds:,.0f} s.")
    print(format_verdict(peer_seconds / timings["ours"].seconds, 70))


if __name__ == "__main__":
    main()
