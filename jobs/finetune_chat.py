"""Fine-tune a chat model with transformers' Trainer, starting from raw conversations.

    python jobs/finetune_chat.py chats.jsonl run/ --model HuggingFaceTB/SmolLM2-135M-Instruct

Each line holds {"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}. The model's
chat template renders them, and only the assistant's turns have a loss. A second run converts nothing again, and resumes
from the last checkpoint.
"""

import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from zephon_prep import build
from zephon_prep.reader import Dataset, Loader
from zephon_prep.reader.transformers import LoaderTrainer


def finetune_model(
    source: str, output_directory: Path, model: str, block_size: int, global_batch_size: int, max_steps: int
) -> None:
    arguments = TrainingArguments(
        str(output_directory / "checkpoints"), max_steps=max_steps, learning_rate=1e-4, logging_steps=1, save_steps=100
    )
    dataset_directory = output_directory / "dataset"
    with arguments.main_process_first(local=False):  # the other ranks then find nothing to convert
        build(
            source,
            dataset_directory,
            tokenizer=model,
            messages_field="messages",
            block_size=block_size,
            overlong="drop",
            val_fraction=0.1,
        )
    train, val = (Dataset.from_path(split, dataset_directory / split) for split in ("train", "val"))
    trainer = LoaderTrainer(
        AutoModelForCausalLM.from_pretrained(model),
        arguments,
        train_dataset=Loader(train, global_batch_size, batch_format="causal_lm"),
        eval_dataset=Loader(
            val, global_batch_size, batch_format="causal_lm", shuffle=False, drop_last=False, pad_last=True
        ),
    )
    checkpoint_directory = Path(arguments.output_dir)
    trainer.train(get_last_checkpoint(checkpoint_directory) if checkpoint_directory.exists() else None)
    trainer.save_metrics("eval", trainer.evaluate())
    trainer.save_model(output_directory / "model")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="JSONL files with a `messages` field")
    parser.add_argument("output_directory", type=Path, help="for the dataset, the checkpoints and the model")
    parser.add_argument("--model", required=True, help="a name on the Hub, or a directory with the model and tokenizer")
    parser.add_argument("--block-size", type=int, default=1024)
    parser.add_argument("--global-batch-size", type=int, default=4)
    parser.add_argument("--max-steps", type=int, default=20)
    finetune_model(**vars(parser.parse_args()))
