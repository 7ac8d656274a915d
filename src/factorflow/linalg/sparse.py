"""Sparse matrix kernels: products with a narrow dense matrix, and intersections of pairs of rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from factorflow.linalg.jit import kernel
from factorflow.linalg.simd import (
    LANES,
    MAX_CACHED_ELEMENTS,
    allocate_aligned,
    broadcast,
    is_aligned,
    load_vector,
    pad_columns,
    prefetch_line,
    store_vector,
)
from factorflow.linalg.similarity import MAX_INT32, CsrArrays, get_csr_arrays

PREFETCH_DISTANCE = 12


def sparse_matmul(matrix: csr_array, dense: np.ndarray) -> np.ndarray:
    """Returns `matrix @ dense` in float32."""
    padded_dense = pad_columns(dense)
    result = allocate_aligned(matrix.shape[0], padded_dense.shape[1])
    _multiply_csr(matrix.indptr, matrix.indices, matrix.data, padded_dense, result, False)
    return result[:, : dense.shape[1]]


def gram_matmul(matrix: csr_array, dense: np.ndarray) -> np.ndarray:
    """Returns `matrix.T @ matrix @ dense` in float32, in one pass over `matrix`."""
    padded_dense = dense if is_aligned(dense) else pad_columns(dense)
    result = allocate_aligned(*padded_dense.shape)
    _multiply_csr(matrix.indptr, matrix.indices, matrix.data, padded_dense, result, True)
    return result[:, : dense.shape[1]]


@kernel
def _multiply_csr(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    dense: np.ndarray,
    result: np.ndarray,
    is_gram: bool,
) -> None:
    """Writes A @ dense to `result` for the CSR matrix A, or adds Aᵀ A @ dense if `is_gram`."""
    width = dense.shape[1]
    for row in range(len(indptr) - 1):
        start, stop = indptr[row], indptr[row + 1]
        columns, weights = indices[start:stop], values[start:stop]
        for entry in range(start, stop if dense.size > MAX_CACHED_ELEMENTS else start):
            later = indices[min(entry + PREFETCH_DISTANCE, len(indices) - 1)] * width
            for offset in range(later, later + width, LANES):
                prefetch_line(dense, offset)
                if is_gram:
                    prefetch_line(result, offset)
        for lane in range(0, width, LANES):
            even = odd = broadcast(0.0)  # two accumulators shorten the dependency chain
            for n in range(1, len(columns), 2):
                even += broadcast(weights[n - 1]) * load_vector(dense, columns[n - 1] * width + lane)
                odd += broadcast(weights[n]) * load_vector(dense, columns[n] * width + lane)
            if len(columns) % 2:
                even += broadcast(weights[-1]) * load_vector(dense, columns[-1] * width + lane)
            total = even + odd
            if is_gram:
                for n in range(len(columns)):
                    offset = columns[n] * width + lane
                    store_vector(result, offset, load_vector(result, offset) + broadcast(weights[n]) * total)
            else:
                store_vector(result, row * width + lane, total)


@kernel
def compute_paired_dots(
    left: np.ndarray, rows: np.ndarray, right: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Returns left[rows[n]] · right[columns[n]] for each n, or 0 where either index is negative."""
    result = np.zeros(len(rows), np.float32)
    for n in range(len(rows)):
        if rows[n] >= 0 and columns[n] >= 0:
            a, b = left[rows[n]], right[columns[n]]
            total = np.float32(0)
            for j in range(len(a)):
                total += a[j] * b[j]
            result[n] = total
    return result


MATCHES_PER_BATCH = 2**16


class MatchBatch(NamedTuple):
    """The matches of some pairs of rows. A match is a column in which both rows have an entry."""

    pairs: np.ndarray
    """The indices of the pairs in this batch. A pair without a match is omitted."""
    starts: np.ndarray
    """The offset of each pair's first match in the two arrays below."""
    left_entries: np.ndarray
    """For each match, the index of its entry in the left matrix's `data`."""
    right_entries: np.ndarray
    """For each match, the index of its entry in the right matrix's `data`."""


@dataclass(frozen=True)
class RowIntersector:
    """Intersects rows of `left` with rows of `right`.

    Every neighbourhood prediction is a sum over such an intersection: the item's neighbours that the user has
    rated. A row of `left` is scanned in its stored order until `max_matches` of its columns are found in the
    row of `right`. A negative row index matches nothing.
    """

    left: csr_array
    right: csr_array
    max_matches: int = MAX_INT32

    def iterate_batches(self, left_rows: np.ndarray, right_rows: np.ndarray) -> Iterator[MatchBatch]:
        """Yields the matches of each pair (left_rows[n], right_rows[n]), in at least one batch.

        The batches share a buffer, so each is valid only until the next is produced.
        """
        rows = np.array(left_rows, np.int32), np.array(right_rows, np.int32)
        order, column_count = np.argsort(rows[1], kind="stable"), self.left.shape[1]
        entry_by_column = np.zeros(column_count, np.int32)
        buffer = np.empty((4, MATCHES_PER_BATCH + column_count + 1), np.int64)
        matrices = get_csr_arrays(self.left), get_csr_arrays(self.right)
        while True:
            consumed_count, pair_count, match_count = _intersect_rows(
                *matrices, *rows, order, self.max_matches, entry_by_column, buffer
            )
            yield MatchBatch(*buffer[:2, :pair_count], *buffer[2:, :match_count])
            if not len(order := order[consumed_count:]):
                return

    def intersect_pair(self, left_row: int, right_row: int) -> MatchBatch:
        """Returns the matches of one pair of rows."""
        return next(self.iterate_batches(np.array([left_row]), np.array([right_row])))

    def sum_terms(
        self,
        left_rows: np.ndarray,
        right_rows: np.ndarray,
        compute_terms: Callable[[np.ndarray, np.ndarray], Sequence[np.ndarray]],
    ) -> np.ndarray:
        """Returns (terms, pairs): each term summed over the matches of each pair of rows.

        `compute_terms` takes the matches' entry indices in `left` and in `right`, and returns one array for
        each term, with an element for each match.
        """
        totals = None
        for batch in self.iterate_batches(left_rows, right_rows):
            terms = compute_terms(batch.left_entries, batch.right_entries)
            totals = np.zeros((len(terms), len(left_rows))) if totals is None else totals
            for total, term in zip(totals, terms, strict=True):
                total[batch.pairs] = np.add.reduceat(term, batch.starts)
        return np.asarray(totals)


@kernel
def _intersect_rows(
    left: CsrArrays,
    right: CsrArrays,
    left_rows: np.ndarray,
    right_rows: np.ndarray,
    order: np.ndarray,
    max_matches: int,
    entry_by_column: np.ndarray,
    buffer: np.ndarray,
) -> tuple[int, int, int]:
    """Fills `buffer` with one batch. Returns the counts of pairs consumed, pairs written and matches."""
    (left_indptr, left_columns, _), (right_indptr, right_columns, _) = left, right
    left_entries, right_entries = buffer[2], buffer[3]
    consumed_count = pair_count = match_count = start = stop = 0
    indexed_row = -1
    while consumed_count < len(order) and match_count < MATCHES_PER_BATCH:
        pair = order[consumed_count]
        consumed_count += 1
        left_row, right_row = left_rows[pair], right_rows[pair]
        if left_row < 0 or right_row < 0:
            continue
        if right_row != indexed_row:
            # No reset is needed: a stale index from an earlier row is outside [start, stop).
            indexed_row, start, stop = right_row, right_indptr[right_row], right_indptr[right_row + 1]
            for entry in range(start, stop):
                entry_by_column[right_columns[np.uint64(entry)]] = entry + 1
        pair_start = match_count
        for entry in range(left_indptr[left_row], left_indptr[left_row + 1]):
            right_entry = entry_by_column[left_columns[np.uint64(entry)]] - 1
            left_entries[np.uint64(match_count)], right_entries[np.uint64(match_count)] = entry, right_entry
            match_count += (start <= right_entry) & (right_entry < stop)
            if match_count - pair_start == max_matches:
                break
        if match_count > pair_start:
            buffer[0, pair_count], buffer[1, pair_count] = pair, pair_start
            pair_count += 1
    return consumed_count, pair_count, match_count
