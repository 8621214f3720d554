import pytest
import torch
from transformers import TrainingArguments

from tests.trainers import task
from zephon_prep.reader.torch import to_tensors
from zephon_prep.reader.transformers import LoaderTrainer


class RecordingTrainer(LoaderTrainer):
    def training_step(self, model, inputs, *arguments):
        task.append_record(self.args.output_dir, "train", self.args.process_index, task.get_ids(inputs))
        return super().training_step(model, inputs, *arguments)


def train(output_directory, checkpoint=None, **settings):
    (train_batches, val_batches), model = task.make_loaders(), task.make_model()
    arguments = TrainingArguments(
        str(output_directory),
        num_train_epochs=task.EPOCHS,
        eval_strategy="epoch",
        save_steps=1,
        optim="sgd",
        learning_rate=task.LEARNING_RATE,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        **settings,
    )

    def record_labels(prediction):
        if arguments.process_index == 0:
            task.append_record(output_directory, "val", 0, prediction.label_ids[:, 0].tolist())
        return {}

    trainer = RecordingTrainer(
        model, arguments, train_dataset=train_batches, eval_dataset=val_batches, compute_metrics=record_labels
    )
    trainer.train(checkpoint)
    with torch.no_grad():
        expected = model(**to_tensors(task.collate([{"id": index} for index in range(task.VAL_ROWS)])))
    prediction = trainer.predict(val_batches)
    assert prediction.metrics["test_loss"] == pytest.approx(expected.loss.item(), abs=1e-5)
    assert prediction.predictions == pytest.approx(expected.logits.numpy(), abs=1e-5)
    task.record_weights(output_directory, model, arguments.process_index)
    if arguments.process_index == 0:
        for path in output_directory.glob("checkpoint-*"):
            step = int(path.name.partition("-")[2])
            (output_directory / f"step-{step}").symlink_to(path)
            if step % task.STEPS_PER_EPOCH == 0:  # Trainer saves the same state at an epoch's end
                (output_directory / f"epoch-{step // task.STEPS_PER_EPOCH}").symlink_to(path)
    trainer.accelerator.wait_for_everyone()


if __name__ == "__main__":
    task.run_scenarios(train)
