"""Selection of the largest entries of each row. Ties are broken deterministically."""

import numpy as np
from scipy.sparse import csr_array

from factorflow.linalg.jit import kernel
from factorflow.linalg.simd import prefetch_line

PREFETCH_DISTANCE = 6


@kernel
def select_top_k(scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the columns and the values of each row's `count` largest `scores`, in descending order.

    Both arrays are (rows, count). Ties go to the lower column. A score of −inf is never selected: a row with
    too few other scores is padded with column −1.
    """
    columns = np.full((len(scores), count), -1, np.int32)
    top_values = np.full((len(scores), count), -np.inf, np.float32)
    group_maxima = np.empty(4 * count, np.float32)
    for row in range(len(scores)):
        _insert_largest(
            scores[row], _estimate_threshold(scores[row], group_maxima, count), columns[row], top_values[row]
        )
    return columns, top_values


@kernel
def _estimate_threshold(values: np.ndarray, group_maxima: np.ndarray, count: int) -> np.float32:
    """Returns a lower bound on the `count`-th largest of `values`, from the maxima of strided groups."""
    group_count = len(group_maxima)
    if len(values) < 2 * group_count:
        return np.float32(-np.inf)
    group_maxima[:] = -np.inf
    for start in range(0, len(values), group_count):
        chunk = values[start : start + group_count]
        for n in range(len(chunk)):
            group_maxima[n] = chunk[n] if chunk[n] > group_maxima[n] else group_maxima[n]
    threshold = np.float32(-np.inf)
    for candidate in group_maxima[: group_count // 4]:  # vectorised counting is faster than a partition
        if candidate > threshold:
            rank = np.int32(0)
            for maximum in group_maxima:
                rank += np.int32(maximum >= candidate)
            threshold = candidate if rank >= count else threshold
    return threshold


@kernel
def _insert_largest(
    values: np.ndarray, threshold: np.float32, columns: np.ndarray, top_values: np.ndarray
) -> None:
    """Insertion-sorts the largest `values` that reach `threshold` into `top_values` and `columns`."""
    last, insert_count = len(top_values) - 1, 0
    for column in range(len(values)):
        value = values[column]
        if value >= threshold and value > top_values[last]:
            index = min(insert_count, last)
            while index and top_values[index - 1] < value:
                top_values[index], columns[index] = top_values[index - 1], columns[index - 1]
                index -= 1
            top_values[index], columns[index] = value, column
            insert_count += 1


def multiply_top_k(
    left: csr_array, right: csr_array, count: int, excluded: tuple[np.ndarray, np.ndarray] | None = None
) -> csr_array:
    """Returns `left @ right` with only each row's `count` largest entries, computed one row at a time.

    `excluded` is a mask of rows and a mask of columns. An entry that is in both is never selected.
    """
    arrays = (array for matrix in (left, right) for array in (matrix.indptr, matrix.indices, matrix.data))
    masks = excluded or (np.zeros(left.shape[0], np.bool_), np.zeros(right.shape[1], np.bool_))
    columns, values = _multiply_top_k(*arrays, *masks, count)
    mask = columns >= 0
    indptr = np.append(0, np.cumsum(mask.sum(axis=1))).astype(np.int32)
    return csr_array((values[mask], columns[mask], indptr), shape=(left.shape[0], right.shape[1]))


@kernel
def _multiply_top_k(
    left_indptr: np.ndarray,
    left_columns: np.ndarray,
    left_values: np.ndarray,
    right_indptr: np.ndarray,
    right_columns: np.ndarray,
    right_values: np.ndarray,
    excluded_rows: np.ndarray,
    excluded_columns: np.ndarray,
    count: int,
) -> tuple[np.ndarray, np.ndarray]:
    row_count, column_count = len(excluded_rows), len(excluded_columns)
    columns, top_values = (
        np.full((row_count, count), -1, np.int32),
        np.full((row_count, count), -np.inf, np.float32),
    )
    sums, group_maxima = np.zeros(column_count, np.float32), np.empty(4 * count, np.float32)
    touched, touched_sums = np.empty(column_count + 1, np.int32), np.empty(column_count, np.float32)
    for row in range(row_count):
        touched_count = np.uint64(0)
        for n in range(left_indptr[row], left_indptr[row + 1]):
            prefetch_line(right_indptr, left_columns[min(n + 2 * PREFETCH_DISTANCE, len(left_columns) - 1)])
            later = right_indptr[left_columns[min(n + PREFETCH_DISTANCE, len(left_columns) - 1)]]
            prefetch_line(right_columns, later)
            prefetch_line(right_values, later)
            span = slice(right_indptr[left_columns[n]], right_indptr[left_columns[n] + 1])
            span_columns, span_values, weight = right_columns[span], right_values[span], left_values[n]
            for m in range(len(span_columns)):
                column = np.uint32(span_columns[m])
                touched[touched_count] = column
                touched_count = min(touched_count + np.uint64(sums[column] == 0), np.uint64(column_count))
                sums[column] += weight * span_values[m]
        for n in range(touched_count):
            column = np.uint32(touched[n])
            is_excluded = sums[column] == 0 or (excluded_rows[row] and excluded_columns[column])
            touched_sums[n], sums[column] = -np.inf if is_excluded else sums[column], 0
        _insert_largest(
            touched_sums[:touched_count],
            _estimate_threshold(touched_sums[:touched_count], group_maxima, count),
            columns[row],
            top_values[row],
        )
        for n in range(count):
            columns[row, n] = touched[columns[row, n]] if columns[row, n] >= 0 else -1
    return columns, top_values
