"""`Loader`: shuffled batches for one rank, resumable on any number of ranks."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import msgspec

from zephon_prep.cpus import get_cpu_count
from zephon_prep.errors import UsageError
from zephon_prep.reader.causal_lm import CAUSAL_LM, CausalLMFormatter
from zephon_prep.reader.dataset import Dataset
from zephon_prep.reader.fields import BatchFields, check_columns
from zephon_prep.reader.formatting import BATCH_FORMATS
from zephon_prep.reader.io.cache import Cache, parse_cache_size
from zephon_prep.reader.order.epochs import OrderSettings
from zephon_prep.reader.ranks import count_ranks_on_node, find_rank, reject_dataloader_worker
from zephon_prep.reader.settings import (
    Mixture,
    check_block_sizes,
    find_min_cache_size,
    make_planner,
    require_choice,
    require_integer,
    select_datasets,
)
from zephon_prep.reader.state import LoaderPosition, describe_position, parse_state, restore_position
from zephon_prep.reader.stream import BatchStream


class Loader:
    """Iterating gives the rest of the current epoch or, if all its batches were taken, the whole next one.

    Joined over ranks, the batches depend on the datasets, the epoch, `global_batch_size`, `seed`, `shuffle`,
    `drop_last`, `pad_last`, `lanes`, `mixture`, `on_exhausted` and a loaded state, and on nothing else. All ranks take
    `len(loader)` steps. Rank and world size are looked up when a loop starts, so a Loader may be created before its
    process group.
    """

    batch_sampler = None  # Lightning reads it wherever there is a `sampler`
    _position: LoaderPosition
    _loaded: _SavedStep | None  # until the next seek
    _finished: _SavedStep | None  # `set_epoch` named the loaded epoch, which has no steps left

    def __init__(
        self,
        datasets: Dataset | Sequence[Dataset],
        global_batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = True,
        pad_last: bool = False,
        lanes: int = 16,
        mixture: Mixture | None = None,
        on_exhausted: Literal["stop", "repeat"] = "stop",
        rank: int | None = None,
        world_size: int | None = None,
        batch_format: Literal["rows", "arrow", "numpy", "pandas", "causal_lm"] = "rows",
        columns: Sequence[str] | None = None,
        eos_token_id: int | None = None,
        cu_seq_lens: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
        verify: bool = True,
        threads: int | None = None,
    ) -> None:
        self.datasets, weights = select_datasets(
            datasets if isinstance(datasets, list | tuple) else [datasets], mixture
        )
        self.global_batch_size = batch = require_integer(1, "global_batch_size", global_batch_size)
        require_choice([*BATCH_FORMATS, CAUSAL_LM], "batch_format", batch_format)
        require_choice(("stop", "repeat"), "on_exhausted", on_exhausted)
        lanes = min(batch, require_integer(1, "lanes", lanes)) if shuffle else 1
        self.settings = OrderSettings(
            require_integer(0, "seed", seed), batch, bool(shuffle), bool(drop_last), lanes, on_exhausted, bool(pad_last)
        )
        self._rank, self._world_size = rank, world_size
        self._cache_size = parse_cache_size(cache_size)
        self._planner = make_planner(self.datasets, weights, self.settings)
        self.has_mixture_schedule = len(self._planner.phases) > 1  # if so, epochs may differ in length
        self.causal_lm = None
        if batch_format == CAUSAL_LM:
            if columns is not None:
                raise UsageError('batch_format="causal_lm" has fixed fields. Omit `columns`.')
            eos_token_id = None if eos_token_id is None else require_integer(0, "eos_token_id", eos_token_id)
            self.causal_lm = CausalLMFormatter(self.datasets, eos_token_id, bool(cu_seq_lens), bool(pad_last))
        elif eos_token_id is not None or cu_seq_lens:
            raise UsageError('eos_token_id and cu_seq_lens apply only to batch_format="causal_lm".')
        else:
            check_block_sizes(self.datasets)
        threads = min(4, get_cpu_count()) if threads is None else require_integer(1, "threads", threads)
        cache = Cache(cache_dir, self._cache_size, find_min_cache_size(None, self.datasets, 1, threads))
        selection = check_columns(columns, self.datasets, cache)
        fields = BatchFields(self.datasets, selection, cache)
        common_batch = None if batch_format in ("rows", CAUSAL_LM) else fields.get_common_batch()
        plan = self._planner.plan_epoch(0, 0)
        self._global_stream = BatchStream(
            self.datasets,
            plan.schedule,
            plan.pools,
            self.settings.seed if shuffle else None,
            range(batch),
            batch_format,
            fields.make_formatter(batch_format),
            selection,
            cache,
            verify,
            threads,
            common_batch,
            self.causal_lm,
        )
        self._seek_count, self._is_resumed, self._is_resumed_at_epoch_end = 0, False, False
        self._seek(LoaderPosition(plan, 0))
        if rank is not None and world_size is not None:
            self.make_stream()  # checks both, and cache_size

    @property
    def epoch(self) -> int:
        return (self._finished or self._position.plan).epoch

    @property
    def step(self) -> int:
        """The number of batches of this epoch that have been returned."""
        return (self._finished or self._position).step

    @property
    def global_step(self) -> int:
        """The number of steps since the start of epoch 0, by which a mixture schedule counts."""
        return self._position.plan.epoch_start + self._position.step

    @property
    def rank(self) -> int:
        return find_rank(self._rank, self._world_size)[0]

    @property
    def world_size(self) -> int:
        return find_rank(self._rank, self._world_size)[1]

    @property
    def real_row_count(self) -> int:
        """The number of rows at the start of this rank's latest batch that are not padding."""
        return self._count_real_rows(self._find_slots())

    @property
    def global_real_row_count(self) -> int:
        """The number of rows at the start of the latest global batch that are not padding."""
        return self._count_real_rows(range(self.global_batch_size))

    @property
    def sampler(self) -> EpochHook:
        """The object on which Lightning calls `set_epoch`."""
        return EpochHook(self._follow_trainer_epoch)

    def __len__(self) -> int:
        return self._finished.step if self._finished else self._position.plan.step_count

    def __iter__(self) -> Iterator[Any]:
        reject_dataloader_worker()
        return self.iterate(BatchStream.iter_batches)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. Directly after `load_state_dict`, the saved epoch keeps the saved position."""
        if self._loaded and epoch == self._position.plan.epoch:
            self._finished = None
        elif self._loaded and epoch == self._loaded.epoch:
            self._finished = self._loaded
        else:
            self._start_epoch(require_integer(0, "epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return small JSON, equal on all ranks. It counts the batches returned, not those prefetched."""
        state: dict[str, Any] = msgspec.to_builtins(describe_position(self._position, self.datasets))
        return state

    def load_state_dict(self, state: Mapping[str, Any], *, allow_changes: bool = False) -> None:
        """Resume after the saved batch. If that was an epoch's last, `epoch` becomes the next one.

        With `allow_changes`, the state may have other settings or datasets, and the epoch continues with the rows
        that it has not returned. Raises UsageError if those cannot be identified.
        """
        loaded = parse_state(state)
        self._seek(restore_position(loaded, self._planner, self.datasets, allow_changes))
        self._loaded, self._is_resumed = _SavedStep(loaded.epoch, loaded.step), True
        self._is_resumed_at_epoch_end = self.epoch > loaded.epoch

    def set_global_step(self, global_step: int) -> None:
        """Go to the epoch and the step that have this `global_step`. For adapters."""
        if global_step < self._position.plan.epoch_start + self._position.plan.first_step:
            self._start_epoch(0)
        while global_step >= (plan := self._position.plan).epoch_start + plan.step_count:
            self._start_epoch(plan.epoch + 1)
        self._seek(self._position._replace(step=global_step - plan.epoch_start))

    def count_first_epoch_steps(self) -> int:
        """Return the length of epoch 0 under this Loader's settings. For adapters."""
        return self._global_stream.schedule.steps

    def make_stream(self) -> BatchStream:
        """Describe this rank's batches of the current epoch. For adapters."""
        stream, slots, plan = self._global_stream, self._find_slots(), self._position.plan
        node_lanes = min(self.settings.lanes, len(plan.schedule.get_lanes(slots)) * count_ranks_on_node())
        min_size = find_min_cache_size(self._cache_size, self.datasets, node_lanes, stream.threads)
        cache = Cache(stream.cache.directory, self._cache_size, min_size)
        return replace(stream, schedule=plan.schedule, pools=plan.pools, slots=slots, cache=cache)

    def iterate(self, read_batches: Callable[[BatchStream, int, range], Generator[Any]]) -> Iterator[Any]:
        """Yield `read_batches(stream, epoch, steps)` for the rest of the epoch, and keep the position. For adapters.

        `steps` are those of the stream's schedule, which begins at the latest change of settings.
        """
        if self._finished:
            self._seek(self._position)
            return
        if self.step == len(self):  # the previous loop took every batch, but did not exhaust its iterator
            self._start_epoch(self.epoch + 1)
        elif self._loaded or self.settings.shuffle or self.settings.drop_last:
            self._seek(self._position)
        else:  # an evaluation that follows a peek, or an interrupted one, must not start in the middle
            self._start_epoch(self.epoch)
        seek_count, plan = self._seek_count, self._position.plan
        steps = range(self.step - plan.first_step, plan.schedule.steps)
        with closing(read_batches(self.make_stream(), plan.epoch, steps)) as batches:
            for batch in batches:
                self._position = self._position._replace(step=self._position.step + 1)
                yield batch
                if self._seek_count != seek_count:
                    raise UsageError("the Loader was moved, or iterated again, during this loop. Start a new loop.")
        self._start_epoch(plan.epoch + 1)

    def _follow_trainer_epoch(self, epoch: int) -> None:
        """Start Lightning's next epoch. At an epoch's end, it restores only this number and not the state.

        A restored state takes precedence: after `max_steps` ended a run in mid-epoch, the number is one too high.
        The rest of an unfinished epoch is skipped for `limit_train_batches`, which a run that completed an epoch did
        not use. Lightning ends such a run's next epoch after one batch if its checkpoint was saved after `fit`.
        """
        if not self._is_resumed:
            self.set_epoch(epoch)
        elif self.step and not self._loaded and (self.step == len(self) or not self._is_resumed_at_epoch_end):
            self.set_epoch(self.epoch + 1)
        if self.has_mixture_schedule and len(self) != self.count_first_epoch_steps():
            raise UsageError(
                f"under this mixture schedule, epoch {self.epoch} has {len(self):,} steps, but Lightning expects "
                f"{self.count_first_epoch_steps():,}. Pass it zephon_prep.reader.torch.FixedEpochLoader(batches)."
            )

    def _start_epoch(self, epoch: int) -> None:
        """Global steps continue from the current epoch, since earlier ones may have had other settings."""
        plan = self._position.plan
        if epoch > plan.epoch:
            epoch_start = self._planner.find_epoch_start(epoch - plan.epoch - 1, plan.epoch_start + plan.step_count)
        else:
            epoch_start = plan.epoch_start if epoch == plan.epoch else self._planner.find_epoch_start(epoch)
        self._seek(LoaderPosition(self._planner.plan_epoch(epoch, epoch_start), 0))

    def _seek(self, position: LoaderPosition) -> None:
        self._position, self._loaded, self._finished = position, None, None
        self._seek_count += 1

    def _count_real_rows(self, slots: range) -> int:
        plan = self._position.plan
        return plan.schedule.count_real_rows((self._position.step - plan.first_step - 1) % plan.schedule.steps, slots)

    def _find_slots(self) -> range:
        rank, world_size = find_rank(self._rank, self._world_size)
        size, remainder = divmod(self.global_batch_size, world_size)
        if remainder:
            raise UsageError(
                f"global_batch_size is {self.global_batch_size}, but must be a multiple of world_size, {world_size}."
            )
        return range(rank * size, (rank + 1) * size)


class _SavedStep(NamedTuple):
    epoch: int
    step: int


class EpochHook(NamedTuple):
    set_epoch: Callable[[int], None]
