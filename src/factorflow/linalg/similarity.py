"""Co-occurrence sums between the rows of a sparse matrix, and each row's nearest neighbours.

Rows are processed in chunks, so no (rows, rows) matrix is built.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from factorflow.linalg.jit import kernel

CHUNK_CELLS = 2**17  # pairs of rows in a chunk, sized to fit the CPU cache
MAX_INT32 = 2**31 - 1


class Overlaps(NamedTuple):
    """Sums over the columns that a row, with values a, shares with another row, with values b.

    Each array is (rows in the chunk, width). A row that overlaps fewer than `width` rows is zero-padded.
    """

    rows: slice
    """The rows in this chunk."""
    others: np.ndarray
    """The index of the other row of each pair."""
    products: np.ndarray
    """Σ ab"""
    row_squares: np.ndarray
    """Σ a²"""
    other_squares: np.ndarray
    """Σ b²"""
    counts: np.ndarray
    """The number of shared columns."""


def iterate_overlaps(rows: csr_array, columns: csr_array, start: int | None = None) -> Iterator[Overlaps]:
    """Yields, chunk by chunk, the overlaps of each of `rows` with each row of `columns.T`.

    If `rows` is the slice of `columns.T` that begins at row `start`, pass `start` to omit the overlap of each
    row with itself.
    """
    other_count = columns.shape[1]
    chunk_size = max(CHUNK_CELLS // max(other_count, 1), 1)
    accumulators = np.zeros((other_count, 4), np.float32)
    others = np.empty((chunk_size, other_count), np.int32)
    sums = np.empty((4, chunk_size, other_count), np.float32)
    for first in range(0, max(rows.shape[0], 1), chunk_size):
        indptr = rows.indptr[first : first + chunk_size + 1]
        self_start, row_count = -1 if start is None else start + first, len(indptr) - 1
        width = _sum_overlaps(
            (indptr, *get_csr_arrays(rows)[1:]),
            get_csr_arrays(columns),
            self_start,
            accumulators,
            others,
            sums,
        )
        yield Overlaps(
            slice(first, first + row_count), others[:row_count, :width], *sums[:, :row_count, :width]
        )


def select_neighbours(values: np.ndarray, columns: np.ndarray, count: int, column_count: int) -> csr_array:
    """Returns a (rows, column_count) matrix of each row's `count` largest positive `values`.

    `columns` gives the column of each value. A row's entries are stored in descending order of value, and
    ties go to the lower column.
    """
    # The insertion sort in `top_k` is too slow for hundreds of neighbours. Positive floats have the same
    # order as their bit patterns, so one vectorised sort of int64 keys orders by value and then by column.
    keys = np.negative(values, dtype=np.float32).view(np.int32).astype(np.int64)
    keys ^= MAX_INT32
    keys <<= 32
    keys |= columns
    if count < keys.shape[1]:
        keys.partition(count - 1, axis=1)
        keys = keys[:, :count]
    keys.sort(axis=1)
    values = -((keys >> 32) ^ MAX_INT32).astype(np.int32).view(np.float32)
    return build_masked_csr(values, keys.astype(np.int32), values > 0, column_count)


def build_masked_csr(
    values: np.ndarray, columns: np.ndarray, mask: np.ndarray, column_count: int
) -> csr_array:
    """Returns a (rows, column_count) matrix of the `values` selected by `mask`, at the given `columns`."""
    indptr = np.append(0, np.cumsum(np.count_nonzero(mask, axis=1))).astype(np.int32)
    return csr_array((values[mask], columns[mask], indptr), shape=(len(values), column_count))


CsrArrays = tuple[np.ndarray, np.ndarray, np.ndarray]


def get_csr_arrays(matrix: csr_array) -> CsrArrays:
    """Returns (indptr, indices, data) for a kernel. Unsigned indices avoid Numba's wraparound check."""
    indptr, indices = (np.asarray(array, np.int32) for array in (matrix.indptr, matrix.indices))
    return indptr, indices.view(np.uint32), np.asarray(matrix.data, np.float32)


@kernel
def _sum_overlaps(
    rows: CsrArrays,
    columns: CsrArrays,
    self_start: int,
    accumulators: np.ndarray,
    others: np.ndarray,
    sums: np.ndarray,
) -> int:
    """Writes one chunk's overlaps to `others` and `sums`, and returns their width.

    `self_start` is the index of the chunk's first row among the other rows, or −1 to keep self-overlaps.
    `accumulators` is (other rows, 4), and is zero on entry and on return.
    """
    (indptr, indices, values), (column_indptr, column_rows, column_values) = rows, columns
    overlap_counts = np.zeros(len(indptr) - 1, np.int64)
    for row in range(len(overlap_counts)):
        visit_count = 0
        for entry in range(indptr[row], indptr[row + 1]):
            a, start, stop = values[entry], column_indptr[indices[entry]], column_indptr[indices[entry] + 1]
            other_rows, other_values = column_rows[start:stop], column_values[start:stop]
            visit_count += len(other_rows)
            for n in range(len(other_rows)):
                other, b = other_rows[n], other_values[n]
                accumulators[other, 0] += a * b
                accumulators[other, 1] += a * a
                accumulators[other, 2] += b * b
                accumulators[other, 3] += np.float32(1)
        if self_start >= 0:
            for moment in range(4):
                accumulators[self_start + row, moment] = 0

        # Collect the overlapping rows by the cheaper method: scan all rows, or repeat the traversal.
        count = 0
        if visit_count > len(accumulators):
            for other in range(len(accumulators)):
                others[row, count] = other
                count += accumulators[other, 3] > 0
        else:
            for column in indices[indptr[row] : indptr[row + 1]]:
                for other in column_rows[column_indptr[column] : column_indptr[column + 1]]:
                    if accumulators[other, 3] > 0:
                        accumulators[other, 3] *= -1
                        others[row, count] = other
                        count += 1
        for n in range(count):
            other = others[row, n]
            accumulators[other, 3] = abs(accumulators[other, 3])
            for moment in range(4):
                sums[moment, row, n] = accumulators[other, moment]
                accumulators[other, moment] = 0
        overlap_counts[row] = count

    width = 0
    for row in range(len(overlap_counts)):
        width = max(width, overlap_counts[row])
    for row in range(len(overlap_counts)):
        for n in range(overlap_counts[row], width):
            others[row, n] = 0
            for moment in range(4):
                sums[moment, row, n] = 0
    return width
