"""A tiny language modelling task that every framework's script trains, and the record that a run leaves.

A script's `train(output_directory, checkpoint)` saves `step-N` after every step and `epoch-N` after every epoch.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.reader.writers import make_memory_dataset
from zephon_prep.reader import Loader
from zephon_prep.reader.torch import TorchLoader

EPOCHS, STEPS_PER_EPOCH, BATCH_SIZE, VAL_ROWS, LEARNING_RATE = 3, 3, 4, 5, 0.1


def make_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))


def collate(rows):
    """Make sequences whose first token is the row's id."""
    tokens = np.array([[row["id"], row["id"] + 1, 31 - row["id"]] for row in rows])
    return {"input_ids": tokens, "labels": tokens}


def make_loaders():
    train = Loader(make_memory_dataset([7, 7]), BATCH_SIZE, seed=1)
    val = Loader(make_memory_dataset([VAL_ROWS]), BATCH_SIZE, shuffle=False, drop_last=False, pad_last=True)
    return TorchLoader(train, lambda rows: collate(rows)), TorchLoader(val, collate)


def get_ids(batch):
    return batch["input_ids"][:, 0].tolist()


def append_record(output_directory, name, rank, value):
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    with Path(output_directory, f"{name}-{rank}.jsonl").open("a") as file:
        print(json.dumps(value), file=file)


def read_records(output_directory, name):
    """Return the lists that the ranks recorded, joined for each step."""
    ranks = [
        map(json.loads, path.read_text().splitlines()) for path in sorted(output_directory.glob(f"{name}-*.jsonl"))
    ]
    return [[value for values in step for value in values] for step in zip(*ranks, strict=True)]


def record_weights(output_directory, model, rank):
    if rank == 0:
        append_record(output_directory, "weights", 0, model.lm_head.weight.flatten().tolist())


def run_scenarios(train):
    """Call `train` for each pair of output directory and checkpoint on the command line, in one process group."""
    for output_directory, checkpoint in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        train(Path(output_directory), checkpoint or None)
