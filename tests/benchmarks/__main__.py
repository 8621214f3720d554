"""python -m tests.benchmarks [--prepare] [NAME...]. Preparing needs the network; timing needs an idle machine."""

import shutil
import subprocess
import sys
from importlib import import_module

from tests.benchmarks.harness import get_output_path

BENCHMARKS = ["building", "formats", "reading", "maintenance", "remote", "indexing", "shaping", "shapes", "paths"]
BENCHMARKS += ["filtering", "deduplication", "packing", "training_batches", "classifying", "exporting", "end_to_end"]
BENCHMARKS += ["features", "dedup_scale"]

for name in [name for name in sys.argv[1:] if name != "--prepare"] or BENCHMARKS:
    if "--prepare" in sys.argv:
        import_module(f"tests.benchmarks.{name}").prepare()
    else:
        subprocess.run([sys.executable, "-m", f"tests.benchmarks.{name}"], check=True)
        shutil.rmtree(get_output_path(""), ignore_errors=True)
