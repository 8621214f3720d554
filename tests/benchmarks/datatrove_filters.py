"""datatrove with the rules of jobs/clean-web.yaml, from JSONL to uncompressed JSONL: SOURCES OUT"""

import os
import sys
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter


def create_filters():
    """Return Gopher's rules in the recipe's order, without those on repeated n-grams, which it lacks."""
    return [GopherQualityFilter(), GopherRepetitionFilter(top_n_grams=(), dup_n_grams=())]


def main(sources, out):
    pipeline = [JsonlReader(sources), *create_filters(), JsonlWriter(f"{out}/rows", compression=None)]
    task_count = min(os.process_cpu_count(), len(list(Path(sources).iterdir())))
    LocalPipelineExecutor(pipeline, tasks=task_count, logging_dir=f"{out}/logs").run()


if __name__ == "__main__":
    main(*sys.argv[1:])
