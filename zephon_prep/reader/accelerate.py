"""The adapter for Accelerate."""

from collections.abc import Iterator
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import send_to_device

from zephon_prep.errors import UsageError
from zephon_prep.reader.loader import Loader
from zephon_prep.reader.torch import LoaderAdapter


def prepare_loader(accelerator: Accelerator, batches: LoaderAdapter | Loader) -> PreparedLoader:
    """Do what `accelerator.prepare` does for a DataLoader, except sharding, and join `accelerator.save_state`."""
    prepared = PreparedLoader(accelerator, batches)
    accelerator.register_for_checkpointing(prepared)
    return prepared


class PreparedLoader(LoaderAdapter, DataLoaderStateMixin):  # type: ignore[misc]
    """Moves batches to the device, and marks an epoch's last one for `accumulate` and `gather_for_metrics`."""

    def __init__(self, accelerator: Accelerator, batches: LoaderAdapter | Loader) -> None:
        """A plain Loader is accepted with batch_format="causal_lm", whose batches are tensors already."""
        if not (isinstance(batches, LoaderAdapter) or (isinstance(batches, Loader) and batches.causal_lm)):
            raise UsageError(f"expected a TorchLoader, not {type(batches).__name__}. Pass TorchLoader(loader).")
        super().__init__(batches)
        self._device, self.gradient_state = accelerator.device, accelerator.gradient_state
        world_size, settings, parallelism = self.loader.world_size, self.loader.settings, accelerator.parallelism_config
        expected = parallelism.data_parallel_size if parallelism else accelerator.num_processes
        if world_size != expected:
            raise UsageError(
                f"the Loader's world_size is {world_size}, but the data-parallel size is {expected}. "
                "Pass the data-parallel `rank` and `world_size` to the Loader."
            )
        if world_size > 1 and not (settings.drop_last or settings.pad_last):
            raise UsageError("gathering needs a last batch of equal size on all ranks. Pass pad_last=True.")

    def __iter__(self) -> Iterator[Any]:
        self.begin()
        try:
            for batch in self._wrapped:
                self.end_of_dataloader = self.step % len(self) == 0
                self.remainder = self.global_real_row_count % self.loader.global_batch_size
                yield send_to_device(batch, self._device)
        finally:
            self.end()
