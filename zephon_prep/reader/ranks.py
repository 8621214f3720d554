"""Find this process's rank and the world size."""

import os
import sys

from zephon_prep.errors import UsageError

# Slurm's own count of tasks is also set in a batch script that starts one process; that of the step is not.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Explicit values take precedence, then torch.distributed if it is running, then the launcher's environment."""
    if rank is None or world_size is None:
        actual_rank, actual_size = _detect_rank()
        world_size = actual_size if world_size is None else world_size
        if rank is None and world_size not in (1, actual_size):
            raise UsageError(f"world_size is {world_size}, but the launcher reports {actual_size}. Pass `rank` too.")
        rank = rank if rank is not None else actual_rank if world_size > 1 else 0
    if not 0 <= rank < world_size:
        raise UsageError(f"rank is {rank}, but must be at least 0 and below world_size, which is {world_size}.")
    return rank, world_size


def count_ranks_on_node() -> int:
    names = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    return next(filter(None, map(_read_integer_variable, names)), 1)


def reject_dataloader_worker() -> None:
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data and torch_data.get_worker_info():
        raise UsageError(
            "a DataLoader worker has only a copy of the Loader, and would repeat batches. "
            "A Loader prefetches without workers; if you need them, "
            "use zephon_prep.reader.torch.TorchLoader(loader, num_workers=N)."
        )


def _detect_rank() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for rank_name, size_name in _LAUNCHERS:
        rank, size = _read_integer_variable(rank_name), _read_integer_variable(size_name)
        if rank is not None and size is not None:
            return rank, size
    if (size := _read_integer_variable("WORLD_SIZE") or 1) > 1:
        if _read_integer_variable("NODE_RANK") == 0 and (rank := _read_integer_variable("LOCAL_RANK")) is not None:
            return rank, size  # a subprocess of Lightning's, before it joins the process group
        raise UsageError("WORLD_SIZE is set, but RANK is not. Pass `rank` and `world_size`.")
    return 0, 1


def _read_integer_variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise UsageError(f"the environment variable {name} is {text!r}, but must be a number.")
    return int(text) if text else None
