"""jobs/topic_classifier.py under Ray Data's map_batches: SOURCES OUT BATCH_ROWS"""

import sys

import pyarrow.compute as pc

from zephon_prep.cpus import get_cpu_count


class Classifier:
    def __init__(self):
        from jobs import topic_classifier  # here, so that the driver does not import torch

        self.classifier, self.min_relevance = topic_classifier.TopicClassifier(), topic_classifier.MIN_RELEVANCE

    def __call__(self, table):
        table = self.classifier.add_relevance(table)
        return table.filter(pc.greater_equal(table["relevance"], self.min_relevance))


def main(sources, out, batch_rows):
    import ray

    worker_count = get_cpu_count()
    ray.init(num_cpus=worker_count + 1, include_dashboard=False)  # the extra one reads and writes
    scored = ray.data.read_parquet(sources).map_batches(
        Classifier,
        batch_size=int(batch_rows),
        batch_format="pyarrow",
        num_cpus=1,
        compute=ray.data.ActorPoolStrategy(size=worker_count),
    )
    scored.write_parquet(out, compression="zstd")


if __name__ == "__main__":
    main(*sys.argv[1:])
