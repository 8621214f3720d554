"""The adapter for transformers' Trainer."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import recursively_apply
from transformers import Trainer, TrainerCallback

from zephon_prep.errors import UsageError
from zephon_prep.reader.accelerate import PreparedLoader
from zephon_prep.reader.causal_lm import IGNORE_INDEX
from zephon_prep.reader.loader import Loader
from zephon_prep.reader.torch import FixedEpochLoader, LoaderAdapter, get_loader


class LoaderTrainer(Trainer):  # type: ignore[misc]
    """A Trainer whose `train_dataset` and `eval_dataset` may be TorchLoaders, or Loaders of `causal_lm` batches.

    They decide the batch size. Checkpoints hold the Loader's state, and evaluation excludes the rows that `pad_last`
    adds. The evaluation loss of `causal_lm` batches is the mean over all labelled tokens.
    """

    _evaluated: _TrainerLoader | None = None
    _loss_totals: list[torch.Tensor]  # [batch] -> the sum of its tokens' losses, and their count

    def get_train_dataloader(self) -> Any:
        if not _is_loader(self.train_dataset):
            return super().get_train_dataloader()
        self.remove_callback(LoaderStateCallback)
        self.add_callback(LoaderStateCallback)
        batches = self.train_dataset
        return self._prepare_loader(FixedEpochLoader(batches) if _needs_fixed_epochs(batches) else batches)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _TrainerLoader):
            return dataloader  # LoaderStateCallback has restored its position
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if _is_loader(dataset):
            return self._prepare_loader(dataset)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if _is_loader(test_dataset):
            return self._prepare_loader(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def get_total_train_batch_size(self, args: Any) -> int:
        if _is_loader(self.train_dataset):
            return int(get_loader(self.train_dataset).global_batch_size * args.gradient_accumulation_steps)
        return int(super().get_total_train_batch_size(args))

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, _TrainerLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        # Trainer repeats each loss `eval_batch_size` times, and then cuts the gathered losses at the real row count.
        device_batch_size = dataloader.batch_size // max(1, self.args.n_gpu)
        dataloader.set_epoch(0)
        self._loss_totals = []
        with (
            _override(self, "_evaluated", dataloader),
            _override(self.args, "per_device_eval_batch_size", device_batch_size),
        ):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        if self._loss_totals:
            loss_sum, label_count = self.accelerator.reduce(torch.stack(self._loss_totals).sum(0), "sum")
            output.metrics[f"{kwargs.get('metric_key_prefix', 'eval')}_loss"] = (loss_sum / label_count).item()
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Evaluate the real rows alone, so that padding affects no loss, and pad the outputs for gathering."""
        batches = self._evaluated
        if batches is not None and batches.loader.causal_lm:
            return self._predict_causal_lm(model, inputs, *args, **kwargs)
        if batches is None or not (batches.loader.settings.pad_last and batches.remainder):
            return super().prediction_step(model, inputs, *args, **kwargs)
        row_count = max(1, batches.real_row_count)  # a rank with padding alone still joins the model's collectives
        real_inputs = recursively_apply(lambda tensor: tensor[:row_count], inputs)
        with _override(self.args, "average_tokens_across_devices", False):  # it assumes equal row counts
            loss, *outputs = super().prediction_step(model, real_inputs, *args, **kwargs)
        indices = torch.arange(batches.batch_size).clamp(max=row_count - 1)
        return loss, *recursively_apply(lambda tensor: tensor[indices], outputs)

    def _predict_causal_lm(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Weight each loss by its label count. Trainer would weight it by rows, of which some are padding."""
        with _override(self.args, "average_tokens_across_devices", False):
            loss, *outputs = super().prediction_step(model, inputs, *args, **kwargs)
        if loss is not None:
            label_count = inputs["labels"].ne(IGNORE_INDEX).sum().to(loss.device, torch.float32)
            loss = torch.where(label_count > 0, loss, 0)  # the mean of no labels is NaN
            self._loss_totals.append(torch.stack([loss.float() * label_count, label_count]))
        return loss, *outputs

    def _prepare_loader(self, batches: LoaderAdapter | Loader) -> _TrainerLoader:
        prepared = _TrainerLoader(self.accelerator, batches)
        formatter, config = prepared.loader.causal_lm, getattr(self.model, "config", None)
        is_flash = "flash" in str(getattr(config, "_attn_implementation", ""))
        if formatter and is_flash and prepared.batch_size > 1 and not formatter.has_cu_seq_lens:
            raise UsageError(
                f"with {prepared.batch_size} rows in a batch, FlashAttention ignores position_ids and would attend "
                "across documents. Pass cu_seq_lens=True to the Loader."
            )
        return prepared


class LoaderStateCallback(TrainerCallback):  # type: ignore[misc]
    """Keeps the Loader's state in trainer_state.json, and restores it when training resumes."""

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.stateful_callbacks[type(self).__name__] = {"loader": kwargs["train_dataloader"].state_dict()}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not state.global_step or args.ignore_data_skip:
            return
        batches, accumulation = kwargs["train_dataloader"], args.gradient_accumulation_steps
        if (saved := state.stateful_callbacks.get(type(self).__name__)) is None:
            raise UsageError("the checkpoint holds no Loader state. Set ignore_data_skip=True to restart its epoch.")
        batches.load_state_dict(saved["loader"])
        epoch, update = divmod(state.global_step, math.ceil(len(batches) / accumulation))
        if (epoch, update * accumulation) != (batches.epoch, batches.step):
            raise UsageError(
                f"Trainer resumes at batch {update * accumulation:,} of epoch {epoch}, but the Loader was at batch "
                f"{batches.step:,} of epoch {batches.epoch}. Keep gradient_accumulation_steps as it was."
            )


class _TrainerLoader(PreparedLoader):
    """Adds the attributes from which Trainer counts examples."""

    @property
    def batch_size(self) -> int:
        return self.loader.global_batch_size // self.loader.world_size

    @property
    def dataset(self) -> range:
        loader = self.loader
        is_whole = loader.settings.drop_last
        return range(len(self) * loader.global_batch_size if is_whole else sum(map(len, loader.datasets)))


def _needs_fixed_epochs(batches: LoaderAdapter | Loader) -> bool:
    return get_loader(batches).has_mixture_schedule and not isinstance(batches, FixedEpochLoader)


def _is_loader(dataset: object) -> bool:
    return isinstance(dataset, Loader | LoaderAdapter)


@contextmanager
def _override(target: object, name: str, value: object) -> Iterator[None]:
    original = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original)
