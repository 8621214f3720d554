"""Show tqdm's meter on stderr: redrawn in place on a terminal, and as periodic plain lines otherwise."""

import shutil
import sys
import time
from collections.abc import Hashable
from typing import Self

from zephon_prep.engines.engine import ProgressUpdate

TERMINAL_INTERVAL_SECONDS = 0.2
LOG_INTERVAL_SECONDS = 5.0
_LINE_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}{postfix}]"
_CLEAR_LINE = "\r\x1b[K"


class ProgressMeter:
    """Counts the source bytes of finished tasks, since a running one reads far ahead of a slow transform.

    It creates no tqdm instance, whose monitor thread would prevent forking.
    """

    def __init__(
        self, description: str, task_count: int, total_bytes: int, quiet: bool, counts_running_bytes: bool = False
    ) -> None:
        """`counts_running_bytes` is for downloads, where a byte that was read is finished work."""
        self._counts_running_bytes = counts_running_bytes
        self._description, self._task_count, self._total_bytes = description, task_count, total_bytes
        self._quiet, self._is_terminal = quiet, sys.stderr.isatty()
        self._start_time = self._display_time = time.monotonic()
        self._finished_tasks = self._finished_rows = self._finished_bytes = 0
        self.running: dict[Hashable, ProgressUpdate] = {}  # the latest update of each running task

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_terminal and self._display_time > self._start_time:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)

    def add_finished_task(self, row_count: int, byte_count: int) -> None:
        self._finished_tasks += 1
        self._finished_rows += row_count
        self._finished_bytes += byte_count

    def refresh(self) -> None:
        now = time.monotonic()
        interval = TERMINAL_INTERVAL_SECONDS if self._is_terminal else LOG_INTERVAL_SECONDS
        if self._quiet or now - self._display_time < interval:
            return
        from tqdm import tqdm  # imported late, to keep start-up and short runs fast

        self._display_time = now
        row_count = self._finished_rows + sum(update.row_count for update in self.running.values())
        byte_count = self._finished_bytes
        if self._counts_running_bytes:
            byte_count += sum(update.byte_count for update in self.running.values())
        fraction = byte_count / self._total_bytes if self._total_bytes else self._finished_tasks / self._task_count
        fraction = 1.0 if self._finished_tasks == self._task_count else min(fraction, 0.99)
        details = [tqdm.format_sizeof(byte_count / (now - self._start_time), "B/s")] if byte_count else []
        details.append(f"{self._finished_tasks:,}/{self._task_count:,} tasks")
        if row_count:
            details.append(f"{row_count:,} rows")
        line = tqdm.format_meter(
            fraction,
            1.0,
            now - self._start_time,
            ncols=shutil.get_terminal_size().columns - 1 if self._is_terminal else None,
            prefix=self._description,
            ascii=True,
            bar_format=_LINE_FORMAT if self._is_terminal else _LINE_FORMAT.replace("|{bar}|", ""),
            postfix=", ".join(details),
        )
        # The cursor returns to column 0, so that a log line overwrites the meter.
        print(f"{_CLEAR_LINE}{line}\r" if self._is_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
