"""The options of `build` that run the user's code."""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta

from zephon_prep.options.models import FetchOptions, Option, PositiveInt, Stored, Topic
from zephon_prep.options.values import parse_quantity
from zephon_prep.quantities import SIZE_UNITS
from zephon_prep.storage import urls

MIN_FRACTION = 0.001  # of a CPU or a GPU

TransformOption = Annotated[
    Any,
    Option(
        "a function or class that maps each batch of rows to a batch; repeat for a chain",
        "FILE.py:NAME",
        Topic.TRANSFORMS,
        is_repeatable=True,
    ),
]
ReaderOption = Annotated[Any, Option("a function that yields the rows of one file", "FILE.py:FUNCTION", Topic.SOURCES)]
TransformInputOption = Annotated[
    list[str], Stored("a file or directory that the transform or reader reads", "PATH", Topic.TRANSFORMS)
]
TaskCpusOption = Annotated[
    Annotated[float, Meta(ge=MIN_FRACTION, le=1e6)] | None,
    Stored("CPUs, and so threads, for each worker that runs the transform (default: 1)", "N", Topic.TRANSFORMS),
]
TaskGpusOption = Annotated[
    Annotated[float, Meta(ge=0, le=1e6)] | None,
    Stored("GPUs for each such worker; with 0.5, two share one", "N", Topic.TRANSFORMS),
]
TaskMemoryOption = Annotated[
    int | str | None, Stored("memory to reserve for each such worker", "SIZE", Topic.TRANSFORMS)
]


class TaskResources(NamedTuple):
    """What each worker that runs the user's code reserves."""

    cpus: float
    gpus: float
    memory: int  # bytes; 0 if the user gave none

    def __str__(self) -> str:
        memory = f" and {self.memory / 1e9:.3g} GB of memory" if self.memory else ""
        return f"{self.cpus:g} CPU, {self.gpus:g} GPU{memory}"


def list_transforms(option: Any) -> list[Any]:
    """Return the steps of the `transform` option, which is None, one transform or a list."""
    return option if isinstance(option, list) else [] if option is None else [option]


class TransformOptions(FetchOptions, kw_only=True):
    reader: ReaderOption = None
    transform: TransformOption = None
    transform_input: TransformInputOption = []
    transform_format: Annotated[
        Literal["arrow", "pandas"], Stored("batch type of the transform", "arrow|pandas", Topic.TRANSFORMS)
    ] = "arrow"
    batch_rows: Annotated[PositiveInt | None, Stored("rows in each batch of a transform", "N", Topic.TRANSFORMS)] = None
    task_cpus: TaskCpusOption = None
    task_gpus: TaskGpusOption = None
    task_memory: TaskMemoryOption = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (transforms := list_transforms(self.transform)):
            self.transform = None
        if not all(isinstance(transform, str) or callable(transform) for transform in transforms):
            raise ValueError("--transform must be module:name, file.py:name, a callable, a class, or a list of them")
        if not (self.reader is None or isinstance(self.reader, str) or callable(self.reader)):
            raise ValueError("--reader must be module:function, file.py:function or a callable")
        if self.transform is None and (self.transform_format != "arrow" or self.batch_rows):
            raise ValueError(f"{'--batch-rows' if self.batch_rows else '--transform-format'} needs --transform")
        for name in ("transform_input", "task_cpus", "task_gpus", "task_memory"):
            if self.transform is None and self.reader is None and getattr(self, name):
                raise ValueError(f"--{name.replace('_', '-')} needs --transform or --reader")
        self.transform_input = [urls.make_absolute(path) for path in self.transform_input]
        if self.task_gpus and (self.task_gpus < MIN_FRACTION or (self.task_gpus > 1 and self.task_gpus % 1)):
            raise ValueError(f"--task-gpus must be a whole number, or a fraction from {MIN_FRACTION} to 1")
        if self.task_cpus and self.task_cpus > 1 and self.task_cpus % 1:
            raise ValueError(f"--task-cpus must be a whole number, or a fraction from {MIN_FRACTION} to 1")
        if self.task_memory is not None:
            self.task_memory = int(parse_quantity(self.task_memory, SIZE_UNITS, "task_memory", "4GB"))
            if 0 < self.task_memory < 1e6:
                raise ValueError(f"--task-memory is {self.task_memory} bytes. Give a unit, as in 4GB")

    @property
    def task_resources(self) -> TaskResources | None:
        if not (self.task_cpus or self.task_gpus or self.task_memory):
            return None
        return TaskResources(self.task_cpus or 1.0, self.task_gpus or 0.0, int(self.task_memory or 0))
