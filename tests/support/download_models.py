"""Download the tokenizers and the model that the tests read: python -m tests.support.download_models"""

import shutil
import tempfile
from pathlib import Path

MODELS_DIRECTORY = Path(__file__).parents[2] / ".models"
COMMON_FILES = ["tokenizer.json", "tokenizer_config.json", "config.json"]
MODELS = {
    "gpt2": ("openai-community/gpt2", COMMON_FILES),
    "pythia": ("EleutherAI/pythia-70m", [*COMMON_FILES, "special_tokens_map.json"]),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", [*COMMON_FILES, "special_tokens_map.json"]),
    "xlm-roberta": ("FacebookAI/xlm-roberta-base", COMMON_FILES),
}
HUB_CACHE = MODELS_DIRECTORY / "hub"  # for HF_HUB_CACHE, so that jobs/topic_classifier.py loads its model by name
CLASSIFIER = ("cross-encoder/ms-marco-MiniLM-L6-v2", "233902d25c440f23af6f7d6e94d2946bac0bee0a")


def get_model_directory(name):
    directory = MODELS_DIRECTORY / name
    assert directory.is_dir(), f"{directory} does not exist. Run: python -m tests.support.download_models"
    return directory


def download_model(name):
    """Download the files of MODELS[name], unless they are present, and return their directory."""
    directory = MODELS_DIRECTORY / name
    if directory.is_dir():
        return directory
    from huggingface_hub import hf_hub_download

    repository, filenames = MODELS[name]
    MODELS_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=MODELS_DIRECTORY) as scratch:
        staging = Path(scratch, name)
        staging.mkdir()
        for filename in filenames:
            shutil.copyfile(hf_hub_download(repository, filename), staging / filename)
        staging.rename(directory)  # last, so that a directory that exists is complete
    return directory


def download_classifier():
    from huggingface_hub import hf_hub_download

    repository, revision = CLASSIFIER
    for filename in [*COMMON_FILES, "special_tokens_map.json", "model.safetensors"]:
        hf_hub_download(repository, filename, revision=revision, cache_dir=HUB_CACHE)


def get_classifier_environment():
    """Return the variables with which transformers finds the classifier without the network."""
    assert HUB_CACHE.is_dir(), f"{HUB_CACHE} does not exist. Run: python -m tests.support.download_models"
    return {"HF_HUB_CACHE": str(HUB_CACHE), "HF_HUB_OFFLINE": "1"}


if __name__ == "__main__":
    download_classifier()
    for name in MODELS:
        download_model(name)
