"""`causal_lm` batches and mixture schedules under each framework, and the fine-tuning example."""

import json
import os
import random
import shutil
from itertools import chain, islice, repeat
from unittest import mock

import lightning
import pytest
import torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

from jobs.finetune_chat import finetune_model
from tests.reader.test_causal_lm import EVALUATION, VOCAB_SIZE, make_token_dataset, use_one_thread  # noqa: F401
from tests.support.datasets import write_shard
from tests.support.download_models import get_model_directory
from tests.support.tokens import WORDS
from zephon_prep import UsageError
from zephon_prep.reader import Loader
from zephon_prep.reader.accelerate import prepare_loader
from zephon_prep.reader.torch import FixedEpochLoader, TorchLoader
from zephon_prep.reader.transformers import LoaderTrainer

LEARNING_RATE, STEP_COUNT = 0.1, 19
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def restore_environment():
    """The frameworks export their settings."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    return [make_token_dataset(tmp_path_factory.mktemp(kind), kind)[0] for kind in ("concat", "chat", "none")]


def make_model(vocab_size=VOCAB_SIZE):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, initializer_range=0.3, **sizes))


def make_loader(datasets, is_scheduled):
    """Under the schedule, later epochs are longer than epoch 0."""
    schedule = {0: {"concat": 1, "chat": 0, "none": 0}, 6: {"concat": 1, "chat": 1, "none": 2}}
    return Loader(datasets, 4, batch_format="causal_lm", cu_seq_lens=True, mixture=schedule if is_scheduled else None)


def run_steps(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for batch in islice(chain.from_iterable(repeat(batches)), STEP_COUNT):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    return model


def assert_trained_as_by_a_plain_loop(model, loader):
    torch.testing.assert_close(model.state_dict(), run_steps(make_model(), loader).state_dict(), atol=1e-4, rtol=0)


def make_trainer(output_directory, model, **datasets):
    optimization = {"optim": "sgd", "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    arguments = TrainingArguments(
        str(output_directory), max_steps=STEP_COUNT, save_steps=4, use_cpu=True, disable_tqdm=True, **optimization
    )
    return LoaderTrainer(model, arguments, **datasets)


class CausalLMModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LEARNING_RATE)


def fit_with_lightning(batches, checkpoint=None, **limits):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    trainer = lightning.Trainer(accelerator="cpu", **quiet, **limits or {"max_steps": STEP_COUNT})
    trainer.fit(CausalLMModule(), batches, ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize("wrap", [lambda loader: loader, TorchLoader], ids=["Loader", "TorchLoader"])
@pytest.mark.parametrize("is_scheduled", [False, True])
@pytest.mark.parametrize("framework", ["transformers", "lightning", "accelerate"])
def test_each_framework_trains_as_a_plain_loop_does(framework, is_scheduled, wrap, datasets, tmp_path):
    batches, model = wrap(make_loader(datasets, is_scheduled)), make_model()
    if framework == "transformers":
        make_trainer(tmp_path, model, train_dataset=batches).train()
    elif framework == "accelerate":
        run_steps(model, prepare_loader(Accelerator(cpu=True), batches))
    else:
        model = fit_with_lightning(FixedEpochLoader(batches) if is_scheduled else batches).lightning_module.model
    assert_trained_as_by_a_plain_loop(model, make_loader(datasets, is_scheduled))


def test_transformers_resumes_a_schedule_whose_epochs_differ_in_length(datasets, tmp_path):
    loader = make_loader(datasets, is_scheduled=True)
    assert len({len(list(loader)) for _ in range(3)}) > 1
    make_trainer(tmp_path, make_model(), train_dataset=make_loader(datasets, is_scheduled=True)).train()
    for step in (4, 12):
        model, loader = make_model(), make_loader(datasets, is_scheduled=True)
        make_trainer(tmp_path / "resumed", model, train_dataset=loader).train(str(tmp_path / f"checkpoint-{step}"))
        assert_trained_as_by_a_plain_loop(model, make_loader(datasets, is_scheduled=True))


@pytest.mark.parametrize("limit", [{"max_steps": 8}, {"max_epochs": 2}], ids=str)
def test_lightning_resumes_a_schedule_in_fixed_epochs(limit, datasets, tmp_path):
    fit_with_lightning(FixedEpochLoader(make_loader(datasets, True)), **limit).save_checkpoint(tmp_path / "checkpoint")
    trainer = fit_with_lightning(FixedEpochLoader(make_loader(datasets, True)), tmp_path / "checkpoint")
    assert_trained_as_by_a_plain_loop(trainer.lightning_module.model, make_loader(datasets, is_scheduled=True))


def test_lightning_does_not_cut_an_epoch_of_another_length(datasets):
    with pytest.raises(UsageError, match="epoch 1 has .* steps, but Lightning expects .*FixedEpochLoader"):
        fit_with_lightning(make_loader(datasets, is_scheduled=True))


@pytest.mark.parametrize("global_batch_size", [2, 25])
def test_the_evaluation_loss_is_the_mean_over_real_labels(global_batch_size, datasets, tmp_path):
    model, [whole] = make_model(), Loader(datasets, 1000, **EVALUATION)
    val = Loader(datasets, global_batch_size, pad_last=True, cu_seq_lens=True, **EVALUATION)
    prediction = make_trainer(tmp_path, model).predict(val)
    assert prediction.metrics["test_loss"] == pytest.approx(model(**whole).loss.item(), rel=1e-5)
    assert prediction.label_ids.shape == whole["labels"].shape


def test_flash_attention_without_cumulative_lengths_is_rejected(datasets, tmp_path):
    trainer = make_trainer(tmp_path, make_model(), train_dataset=Loader(datasets, 4, batch_format="causal_lm"))
    trainer.model.config._attn_implementation = "flash_attention_2"
    with pytest.raises(UsageError, match="Pass cu_seq_lens=True"):
        trainer.get_train_dataloader()


def test_the_example_fine_tunes_from_raw_conversations_and_resumes(tmp_path):
    model_directory = shutil.copytree(get_model_directory("smollm2"), tmp_path / "base")
    make_model(vocab_size=49_152).save_pretrained(model_directory)
    rng = random.Random(0)
    chats = [
        {"messages": [{"role": role, "content": " ".join(rng.choices(WORDS, k=4))} for role in ("user", "assistant")]}
        for _ in range(60)
    ]
    source, losses = write_shard(tmp_path / "chats.jsonl", chats), []
    for max_steps in (2, 4):
        finetune_model(str(source), tmp_path / "run", str(model_directory), 128, 2, max_steps)
        losses.append(json.loads((tmp_path / "run/checkpoints/eval_results.json").read_text())["eval_loss"])
    state = json.loads((tmp_path / "run/checkpoints/checkpoint-4/trainer_state.json").read_text())
    assert state["stateful_callbacks"]["LoaderStateCallback"]["loader"]["step"] == 4
    assert losses[1] < losses[0]
    assert (tmp_path / "run/model/model.safetensors").exists()


def test_lightning_skips_no_row_after_a_checkpoint_that_was_saved_after_fit(datasets, tmp_path):
    fit_with_lightning(make_loader(datasets[2:], False), max_epochs=1).save_checkpoint(tmp_path / "checkpoint")
    trainer = fit_with_lightning(make_loader(datasets[2:], False), tmp_path / "checkpoint")
    assert_trained_as_by_a_plain_loop(trainer.lightning_module.model, make_loader(datasets[2:], False))
