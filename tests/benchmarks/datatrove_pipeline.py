"""datatrove's filters, MinHash deduplication and tokenizer, as its examples chain them: SOURCES OUT TOKENIZER_FILE"""

import os
import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup.minhash import (
    MinhashConfig,
    MinhashDedupBuckets,
    MinhashDedupCluster,
    MinhashDedupFilter,
    MinhashDedupSignature,
)
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter

from tests.benchmarks.datatrove_filters import create_filters


def main(sources, out, tokenizer_file):
    worker_count, writer = os.process_cpu_count(), JsonlWriter(f"{out}/rows", compression=None)
    tokenizer = DocumentTokenizer(f"{out}/tokens", tokenizer_file, eos_token="<|endoftext|>", shuffle_documents=False)
    stages = [
        (worker_count, [JsonlReader(sources), *create_filters(), writer, MinhashDedupSignature(f"{out}/signatures")]),
        (MinhashConfig().num_buckets, [MinhashDedupBuckets(f"{out}/signatures", f"{out}/pairs")]),
        (1, [MinhashDedupCluster(f"{out}/pairs", f"{out}/removed")]),
        (worker_count, [JsonlReader(f"{out}/rows"), MinhashDedupFilter(f"{out}/removed"), tokenizer]),
    ]
    for index, (task_count, pipeline) in enumerate(stages):
        workers = min(worker_count, task_count)
        LocalPipelineExecutor(pipeline, task_count, workers, logging_dir=f"{out}/logs/{index}").run()


if __name__ == "__main__":
    main(*sys.argv[1:])
