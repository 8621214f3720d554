import torch
from accelerate import Accelerator

from tests.trainers import task
from zephon_prep.reader.accelerate import prepare_loader


def train(output_directory, checkpoint=None):
    loaders, model = task.make_loaders(), task.make_model()
    accelerator = Accelerator(cpu=True)
    train_batches, val_batches = (prepare_loader(accelerator, batches) for batches in loaders)
    optimizer = torch.optim.SGD(model.parameters(), task.LEARNING_RATE)
    wrapped, optimizer, train_batches = accelerator.prepare(model, optimizer, train_batches)

    def save_checkpoint(name):
        accelerator.save_state(output_directory / name, safe_serialization=False)
        accelerator.wait_for_everyone()

    if checkpoint:
        accelerator.load_state(checkpoint)
    for epoch in range(train_batches.epoch, task.EPOCHS):
        for batch in train_batches:
            task.append_record(output_directory, "train", accelerator.process_index, task.get_ids(batch))
            optimizer.zero_grad()
            accelerator.backward(wrapped(**batch).loss)
            optimizer.step()
            save_checkpoint(f"step-{epoch * len(train_batches) + train_batches.step}")
        for batch in val_batches:
            gathered = accelerator.gather_for_metrics(batch)
            if accelerator.is_main_process:
                task.append_record(output_directory, "val", 0, task.get_ids(gathered))
        save_checkpoint(f"epoch-{epoch + 1}")
    task.record_weights(output_directory, model, accelerator.process_index)


if __name__ == "__main__":
    task.run_scenarios(train)
