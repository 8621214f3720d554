"""Which dataset and lane fills each slot of each step. A schedule depends on neither chunks nor ranks.

Slots are divided among lanes once. The number of rows that a lane has taken by any step is computed, not replayed.
A feed is one dataset's rows in one lane.
"""

from abc import ABC, abstractmethod

import numpy as np
import numpy.typing as npt

from zephon_prep.reader.order.hashing import IntArray

EMPTY = -1


def assign_lanes(batch: int, lanes: int) -> tuple[IntArray, IntArray]:
    """Return the edges of the lanes' slots, and [slot] -> its lane."""
    edges = np.arange(lanes + 1) * batch // lanes
    return edges, np.repeat(np.arange(lanes), np.diff(edges))


class Schedule(ABC):
    steps: int
    shares: npt.NDArray[np.float64]  # [dataset] -> its fraction of the rows; if that varies, the largest

    def __init__(self, batch: int, lanes: int) -> None:
        self.batch, self.lanes = batch, lanes
        self.lane_edges, self._lane_of_slot = assign_lanes(batch, lanes)

    @abstractmethod
    def count_rows_before(self, step: int) -> IntArray:
        """Return [dataset, lane] -> rows taken in the steps before `step`, padding included."""

    @abstractmethod
    def get_feeds(self, steps: range, slots: range) -> IntArray:
        """Return [step, slot] -> dataset * lanes + lane, or EMPTY."""

    @abstractmethod
    def locate_rows(self, dataset: int, lane: int, start: int, stop: int) -> tuple[IntArray, IntArray]:
        """Return the step and the slot of each of rows [start, stop) that `lane` takes from `dataset`."""

    def count_padding(self, dataset: int) -> IntArray:
        """Return [lane] -> rows of `dataset` that only pad the last batch."""
        return np.zeros(self.lanes, np.int64)

    def count_real_rows(self, step: int, slots: range) -> int:
        """Count the rows in `slots` of `step` that are neither absent nor padding."""
        return len(slots)

    def get_lanes(self, slots: range) -> range:
        return range(self._lane_of_slot[slots[0]], self._lane_of_slot[slots[-1]] + 1)
