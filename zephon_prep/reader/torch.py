"""Batches as torch tensors, optionally prepared by DataLoader workers.

The parent keeps the position and sends each worker the steps that it should make, as a DataLoader sends indices. So
workers hold no position of their own, and the order is the Loader's whether they are forked, spawned or persistent.
"""

import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from zephon_prep.errors import UsageError
from zephon_prep.reader.loader import EpochHook, Loader
from zephon_prep.reader.order.hashing import derive_key
from zephon_prep.reader.ranks import reject_dataloader_worker
from zephon_prep.reader.stream import BatchStream

_RESERVED_OPTIONS = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "collate_fn", "in_order")


class LoaderAdapter:
    """Base of the classes that wrap a Loader. They share its length, position and state."""

    batch_sampler = None

    def __init__(self, wrapped: Loader | LoaderAdapter) -> None:
        self._wrapped, self.loader = wrapped, get_loader(wrapped)
        self.sampler: EpochHook = wrapped.sampler

    def __iter__(self) -> Iterator[Any]:
        return iter(self._wrapped)

    def __len__(self) -> int:
        return len(self._wrapped)

    @property
    def epoch(self) -> int:
        return self._wrapped.epoch

    @property
    def step(self) -> int:
        return self._wrapped.step

    @property
    def global_step(self) -> int:
        return self.loader.global_step

    @property
    def real_row_count(self) -> int:
        return self.loader.real_row_count

    @property
    def global_real_row_count(self) -> int:
        return self.loader.global_real_row_count

    def set_epoch(self, epoch: int) -> None:
        self._wrapped.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], *, allow_changes: bool = False) -> None:
        self._wrapped.load_state_dict(state, allow_changes=allow_changes)


def get_loader(batches: Loader | LoaderAdapter) -> Loader:
    return batches.loader if isinstance(batches, LoaderAdapter) else batches


class FixedEpochLoader(LoaderAdapter):
    """The same sequence of batches, divided into epochs that all have the length of epoch 0.

    Trainers read `len()` once, but under a mixture schedule a Loader's epochs differ in length.
    """

    def __init__(self, batches: Loader | LoaderAdapter) -> None:
        super().__init__(batches)
        self.sampler = EpochHook(self.set_epoch)
        self._is_resumed = False

    def __iter__(self) -> Iterator[Any]:
        while True:
            for batch in self._wrapped:
                yield batch
                if not self.step:
                    return

    def __len__(self) -> int:
        return self.loader.count_first_epoch_steps()

    @property
    def epoch(self) -> int:
        return self.global_step // len(self)

    @property
    def step(self) -> int:
        return self.global_step % len(self)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. After `load_state_dict`, the batches follow the state, whatever the number."""
        if not self._is_resumed:
            self.loader.set_global_step(epoch * len(self))

    def load_state_dict(self, state: Mapping[str, Any], *, allow_changes: bool = False) -> None:
        super().load_state_dict(state, allow_changes=allow_changes)
        self._is_resumed = True


class TorchLoader(LoaderAdapter):
    """Passes each batch, in the Loader's format, through `transform`, and makes tensors of the arrays in the result.

    Token blocks arrive as int64, which embeddings and losses need. `options` go to torch's DataLoader. This class is
    not a DataLoader itself, because trainers shard those across ranks a second time.
    """

    def __init__(
        self, loader: Loader, transform: Callable[[Any], Any] | None = None, num_workers: int = 0, **options: Any
    ) -> None:
        if reserved := [name for name in _RESERVED_OPTIONS if name in options]:
            raise UsageError(f"the Loader makes the batches and their order, so omit {', '.join(reserved)}.")
        super().__init__(loader)
        self._transform = _PicklableTransform(transform)
        # Python's default, forkserver, imports the main script again, which fails without a main guard.
        defaults = {"multiprocessing_context": "fork"} if num_workers and sys.platform == "linux" else {}
        self._options: dict[str, Any] = defaults | options | {"num_workers": num_workers}
        self._data_loader: DataLoader[Any] | None = None
        self._steps: _StepDataset

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["_data_loader", "_steps", "_generator"])

    def __iter__(self) -> Iterator[Any]:
        reject_dataloader_worker()
        return self.loader.iterate(self._read_batches)

    def _read_batches(self, stream: BatchStream, epoch: int, steps: range) -> Generator[Any]:
        # Persistent workers hold a copy of the stream, so they are replaced when the rank or the schedule changes.
        if self._data_loader is None or not self._steps.has_layout_of(stream):
            self._requests, self._generator = _StepSampler(), torch.Generator()
            self._steps = _StepDataset(stream, self._transform, max(1, self._options["num_workers"]))
            options: dict[str, Any] = {"generator": self._generator} | self._options
            self._data_loader = DataLoader(self._steps, None, sampler=self._requests, collate_fn=to_tensors, **options)
        self._requests.epoch, self._requests.steps = epoch, steps
        # Drawing the workers' seed from torch's global generator would change the dropout masks of a resumed run.
        self._generator.manual_seed(derive_key(torch.initial_seed(), epoch, steps.start, stream.slots.start))
        try:
            yield from self._data_loader
        finally:
            self._steps.stop()


def to_tensors(value: Any) -> Any:
    """Numeric arrays, at any depth, become tensors; arrays of objects become lists."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biufc":
            return torch.from_numpy(np.require(value, requirements=["C", "W"]))
        return to_tensors(value.tolist()) if value.dtype.kind in "OUS" else value
    if type(value) is dict:
        return {key: to_tensors(member) for key, member in value.items()}
    return type(value)(map(to_tensors, value)) if type(value) in (list, tuple) else value


class _PicklableTransform:
    """A transform that is pickled by value, so that a lambda reaches spawned ranks and workers."""

    def __init__(self, function: Callable[[Any], Any] | None) -> None:
        self._function = function

    def __call__(self, batch: Any) -> Any:
        return batch if self._function is None else self._function(batch)

    def __getstate__(self) -> bytes:
        return bytes(cloudpickle.dumps(self._function))

    def __setstate__(self, pickled: bytes) -> None:
        self._function = cloudpickle.loads(pickled)


class _StepSampler:
    epoch, steps = 0, range(0)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        epoch = self.epoch
        return ((epoch, step) for step in self.steps)


class _StepDataset(Dataset[Any]):
    """A worker expects every `stride`-th step and prefetches for them. Any other request restarts it."""

    def __init__(self, stream: BatchStream, transform: _PicklableTransform, stride: int) -> None:
        self._stream, self._transform, self._stride = stream, transform, stride
        self._batches: Generator[Any] | None = None
        self._expected: tuple[int, int] | None = None

    def __getitem__(self, request: tuple[int, int]) -> Any:
        epoch, step = request
        if self._batches is None or request != self._expected:
            self.stop()
            self._batches = self._stream.iter_batches(epoch, range(step, self._stream.schedule.steps, self._stride))
        self._expected = None  # a failure ends the generator
        batch = next(self._batches)
        self._expected = epoch, step + self._stride
        if isinstance(batch, np.ndarray) and self._stream.datasets[0].block_size and batch.dtype.kind in "iu":
            batch = batch.astype(np.int64)
        return self._transform(batch)

    def has_layout_of(self, stream: BatchStream) -> bool:
        return stream.schedule is self._stream.schedule and stream.slots == self._stream.slots

    def stop(self) -> None:
        if self._batches is not None:
            self._batches.close()
        self._batches = None
