"""datatrove's own environment, since it needs spaCy and an older xxhash. It covers filters, MinHash and tokens."""

import os
import subprocess
import sys

from tests.benchmarks.harness import WORK

ENVIRONMENT = WORK / "datatrove-environment"
PYTHON = ENVIRONMENT / "bin" / "python"  # run a peer as PYTHON -m tests.benchmarks.NAME
# The parts of its "processing" and "multilingual" extras that these steps import. It fails with tokenizers 1.0.
REQUIREMENTS = ["datatrove>=0.10", "spacy", "nltk", "regex", "orjson", "tokenizers<1", "xxhash<4"]


def create_datatrove_environment():
    uv = os.environ.get("UV", "uv")
    subprocess.run([uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, ENVIRONMENT], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", ENVIRONMENT, *REQUIREMENTS], check=True)
