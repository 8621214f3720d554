import os

import lightning
import torch

from tests.trainers import task


def train(output_directory, checkpoint=None):
    train_batches, val_batches = task.make_loaders()
    fabric = lightning.Fabric(accelerator="cpu", devices=int(os.environ.get("WORLD_SIZE", "1")))
    fabric.launch()
    model = task.make_model()
    wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), task.LEARNING_RATE))
    state = {"model": wrapped, "optimizer": optimizer, "loader": train_batches}
    if checkpoint:
        fabric.load(checkpoint, state)
    for epoch in range(train_batches.epoch, task.EPOCHS):
        for batch in map(fabric.to_device, train_batches):
            task.append_record(output_directory, "train", fabric.global_rank, task.get_ids(batch))
            optimizer.zero_grad()
            fabric.backward(wrapped(**batch).loss)
            optimizer.step()
            fabric.save(output_directory / f"step-{epoch * len(train_batches) + train_batches.step}", state)
        for batch in val_batches:
            real_ids = task.get_ids(batch)[: val_batches.real_row_count]
            task.append_record(output_directory, "val", fabric.global_rank, real_ids)
        fabric.save(output_directory / f"epoch-{epoch + 1}", state)
    task.record_weights(output_directory, model, fabric.global_rank)


if __name__ == "__main__":
    task.run_scenarios(train)
