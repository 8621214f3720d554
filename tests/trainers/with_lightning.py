import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.trainers import task


class Module(lightning.LightningModule):
    def __init__(self, output_directory):
        super().__init__()
        self.model, self.output_directory = task.make_model(), output_directory

    def training_step(self, batch):
        task.append_record(self.output_directory, "train", self.global_rank, task.get_ids(batch))
        return self.model(**batch).loss

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            real_ids = task.get_ids(batch)[: self.trainer.val_dataloaders.real_row_count]
            task.append_record(self.output_directory, "val", self.global_rank, real_ids)

    def on_train_end(self):
        task.record_weights(self.output_directory, self.model, self.global_rank)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), task.LEARNING_RATE)


class SaveEachEpoch(lightning.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.save_checkpoint(module.output_directory / f"epoch-{trainer.current_epoch + 1}")


class SaveEachStep(ModelCheckpoint):
    FILE_EXTENSION = ""


def train(output_directory, checkpoint=None, **settings):
    train_batches, val_batches = task.make_loaders()
    next(iter(train_batches))  # as users do, to look at a batch
    each_step = {"every_n_train_steps": 1, "save_top_k": -1, "auto_insert_metric_name": False}
    callbacks = [SaveEachEpoch(), SaveEachStep(output_directory, "step-{step}", **each_step)]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    if strategy := os.environ.get("STRATEGY"):
        settings |= {"strategy": strategy, "devices": 2}
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=callbacks,
        num_sanity_val_steps=1,
        **quiet,
        **{"max_epochs": task.EPOCHS} | settings,
    )
    trainer.fit(Module(output_directory), train_batches, val_batches, ckpt_path=checkpoint)


if __name__ == "__main__":
    task.run_scenarios(train)
