"""Train a tiny byte-level model with DDP, checkpointing the Loader beside it. It resumes on any number of processes.

    torchrun --standalone --nproc-per-node 2 jobs/train_ddp.py DATASET run/
    python jobs/train_ddp.py DATASET run/          # after a kill: one process, and the same global batches

The dataset needs a `text` column. Rank 0 prints a line for each step, with a digest of the global batch.
"""

import argparse
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from zephon_prep.reader import Dataset, Loader
from zephon_prep.reader.torch import TorchLoader

CONTEXT = 64


def to_bytes(rows: list[dict[str, Any]]) -> np.ndarray:
    return np.array([list(row["text"].encode()[:CONTEXT].ljust(CONTEXT)) for row in rows])


def joined_over_ranks(batch: torch.Tensor) -> torch.Tensor:
    if not dist.is_initialized():
        return batch
    parts = [torch.empty_like(batch) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, batch)
    return torch.cat(parts)


def train(path: str, run: Path, epochs: int, global_batch_size: int, save_every: int) -> None:
    checkpoint = run / "checkpoint.pt"
    saved = torch.load(checkpoint) if checkpoint.exists() else None
    # The version that the run began on, whatever has been published since.
    dataset = Dataset.from_path("train", path, version=saved["loader"]["datasets"][0]["version"] if saved else None)
    loader = Loader(dataset, global_batch_size, seed=0, columns=["text"])
    batches = TorchLoader(loader, to_bytes)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(256, 32), nn.Linear(32, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    if saved:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
    replica = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model

    for epoch in range(loader.epoch, epochs):
        loader.set_epoch(epoch)
        for tokens in batches:
            loss = nn.functional.cross_entropy(replica(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            digest = hashlib.sha256(joined_over_ranks(tokens).numpy()).hexdigest()[:16]
            if loader.rank == 0:
                print(
                    json.dumps({"epoch": epoch, "step": loader.step, "batch": digest, "loss": loss.item()}), flush=True
                )
                if loader.step % save_every == 0:
                    run.mkdir(parents=True, exist_ok=True)
                    parts = {"model": model, "optimizer": optimizer, "loader": loader}
                    torch.save({name: part.state_dict() for name, part in parts.items()}, run / "partial.pt")
                    os.replace(run / "partial.pt", checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", metavar="DATASET")
    parser.add_argument("run", type=Path, help="the directory for checkpoints")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--global-batch-size", type=int, default=32)
    parser.add_argument("--save-every", type=int, default=10)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        dist.init_process_group("gloo")
    train(**vars(parser.parse_args()))
    if dist.is_initialized():
        dist.destroy_process_group()
