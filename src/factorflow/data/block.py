"""A block of consecutive rows of the ratings matrix, and the functions that build its CSR matrices."""

import copy
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from factorflow.data.events import Events
from factorflow.data.splits import NO_TIME
from factorflow.linalg.jit import kernel
from factorflow.linalg.segments import counts_to_indptr


@dataclass(frozen=True)
class Block:
    """The unit of data that an engine passes to a task."""

    start: int
    """The index of the first row in the whole matrix."""
    matrix: csr_array
    """(rows, all columns), float32, with sorted int32 indices. A stored zero is a rating of zero."""
    times: np.ndarray | None = None
    """Each rating's Unix timestamp in seconds, or NO_TIME. Implicit feedback has times only in `events`."""
    events: Events | None = None
    """The events that `matrix` aggregates. None in a block of items, and for data that has no order."""

    @classmethod
    def from_events(cls, start: int, events: Events, item_count: int, *, has_ratings: bool) -> Block:
        pairs = (events if has_ratings else replace(events, times=None)).aggregate(
            item_count, has_ratings=has_ratings
        )
        return cls(start, build_csr(pairs.indptr, pairs.items, pairs.values, item_count), pairs.times, events)

    def get_events(self) -> Events:
        """Returns `events`, or if that is None an event for each entry of `matrix`."""
        if self.events is not None:
            return self.events
        return Events(self.matrix.indptr.astype(np.int64), self.matrix.indices, self.matrix.data, self.times)

    @property
    def rows(self) -> slice:
        """The slice of this block's rows in the whole matrix."""
        return slice(self.start, self.start + self.matrix.shape[0])

    @property
    def counts(self) -> np.ndarray:
        """The number of entries in each row."""
        return np.diff(self.matrix.indptr)

    def compute_entry_rows(self) -> np.ndarray:
        """Returns the row index of each entry in the whole matrix."""
        return np.repeat(np.arange(self.rows.start, self.rows.stop, dtype=np.int32), self.counts)

    def select_timestamps(self) -> np.ndarray:
        """Returns the timestamps of the events that have one."""
        times = self.times if self.events is None else self.events.times
        return np.empty(0, np.int64) if times is None else times[times != NO_TIME]

    def sum_rows(self, values: np.ndarray) -> np.ndarray:
        """Returns each row's float64 sum of `values`, which has an element for each entry."""
        return _sum_rows(self.matrix.indptr, values)

    def sum_columns(self, values: np.ndarray) -> np.ndarray:
        """Returns each column's float64 sum of `values`, which has an element for each entry."""
        return _sum_columns(self.matrix.indices, values, self.matrix.shape[1])


def build_csr(indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, column_count: int) -> csr_array:
    """Builds a CSR matrix with float32 values and int32 indices, the types for which kernels are compiled."""
    arrays = np.asarray(values, np.float32), np.asarray(indices, np.int32), np.asarray(indptr, np.int32)
    return csr_array(arrays, shape=(len(indptr) - 1, column_count))


def replace_values(matrix: csr_array, values: np.ndarray) -> csr_array:
    """Returns a matrix that shares the structure of `matrix` and holds `values`."""
    result = copy.copy(matrix)  # the constructor's validation would cost more than ranking one query
    result.data = np.asarray(values, np.float32)
    return result


def filter_entries(
    mask: np.ndarray, matrix: csr_array, columns: np.ndarray | None = None, column_count: int | None = None
) -> csr_array:
    """Returns the entries of `matrix` where `mask` is true.

    `columns` replaces the column index of each entry, and `column_count` the number of columns, if provided.
    """
    indices = np.asarray(matrix.indices if columns is None else columns, np.int32)
    indptr, indices, values = _filter_entries(
        mask, np.count_nonzero(mask), matrix.indptr, indices, matrix.data
    )
    return build_csr(indptr, indices, values, matrix.shape[1] if column_count is None else column_count)


def compute_block_bounds(counts: np.ndarray, block_count: int) -> np.ndarray:
    """Returns the bounds of at most `block_count` blocks of equal cost, for rows of length `counts`."""
    costs = counts_to_indptr(counts + 8)  # a row costs about as much as eight entries
    return np.unique(np.searchsorted(costs, np.linspace(0, costs[-1], block_count + 1)))


@kernel
def _filter_entries(
    mask: np.ndarray, count: int, indptr: np.ndarray, indices: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    new_indptr, size = np.zeros(len(indptr), np.int32), np.uint64(0)
    new_indices, new_values = np.empty(count + 1, np.int32), np.empty(count + 1, np.float32)
    for row in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            new_indices[size], new_values[size] = indices[entry], values[entry]  # avoids a branch
            size += np.uint64(mask[entry])
        new_indptr[row + 1] = size
    return new_indptr, new_indices[:count], new_values[:count]


@kernel
def _sum_rows(indptr: np.ndarray, values: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(indptr) - 1)
    for row in range(len(sums)):
        total = 0.0
        for value in values[indptr[row] : indptr[row + 1]]:
            total += value
        sums[row] = total
    return sums


@kernel
def _sum_columns(indices: np.ndarray, values: np.ndarray, column_count: int) -> np.ndarray:
    sums = np.zeros(column_count)
    for entry in range(len(indices)):
        sums[indices[entry]] += values[entry]
    return sums
