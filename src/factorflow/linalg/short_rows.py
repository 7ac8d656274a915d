"""The regressions of `linalg.ridge` for rows with few entries, which most of a shop's users and items have.

Without its entries' outer products, such a row's matrix A is diagonal. Each entry then updates the solution
and A⁻¹ by the Sherman-Morrison formula, so a row of n entries costs O(n² d) instead of O(d³). The last axis
of a work array is the SIMD lane, which holds one row.
"""

import numpy as np

from factorflow.linalg.jit import kernel
from factorflow.linalg.segments import group_by_row
from factorflow.linalg.simd import (
    LANES,
    TILE_COLUMNS,
    broadcast,
    compute_maximum,
    gather_columns,
    gather_tile,
    load_broadcast,
    load_vector,
    prefetch_line,
    scatter_columns,
    store_vector,
)


@kernel
def split_rows_by_length(indptr: np.ndarray, max_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows with at most `max_length` entries, in ascending order of length, and the others."""
    lengths, offsets = np.minimum(indptr[1:] - indptr[:-1], max_length + 1), np.zeros(max_length + 3, np.intp)
    for length in lengths:
        offsets[length + 1] += 1
    offsets = np.cumsum(offsets)
    rows, short_count = group_by_row(lengths, offsets), offsets[max_length + 1]
    return rows[:short_count], rows[short_count:]


@kernel
def solve_short_rows(
    rows: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    targets: np.ndarray,
    packed: np.ndarray,
    variance_count: int,
    precision: np.ndarray,
    prior_mean: np.ndarray,
    ridge: np.ndarray,
    coefficients: np.ndarray,
    variance: np.ndarray,
    sse: np.ndarray,
) -> None:
    """Fills `rows` of the last three arrays. They are in ascending order of length, which is at most d."""
    d, stride = coefficients.shape[1], packed.shape[1]
    entries, updates = np.zeros((d + 2, d + 1, LANES), np.float32), np.zeros((d, d, LANES), np.float32)
    variance_sums, diagonal = np.zeros((d, LANES), np.float32), np.zeros((d, LANES), np.float32)
    solution, column_sums = np.zeros((d + 1, LANES), np.float32), np.zeros((LANES, stride), np.float32)
    multipliers, gains = np.zeros((d, d, LANES), np.float32), np.zeros((d, LANES), np.float32)
    batch, starts, offsets = [np.empty(LANES, np.intp) for _ in range(3)]
    first = 0
    while first < len(rows):
        # A batch has rows of one length. Its spare lanes repeat its last row.
        size, last = indptr[rows[first] + 1] - indptr[rows[first]], first
        for lane in range(LANES):
            candidate = min(first + lane, len(rows) - 1)
            row = rows[candidate]
            last = candidate if indptr[row + 1] - indptr[row] == size else last
            batch[lane], starts[lane] = rows[last], indptr[rows[last]]
        first = last + 1
        for lane in range(LANES):
            later = rows[min(first + lane, len(rows) - 1)]
            for entry in range(indptr[later], indptr[later + 1]):
                for offset in range(0, stride, LANES):
                    prefetch_line(packed, indices[np.uint64(entry)] * stride + offset)
            for offset in range((d + 1) // LANES * LANES, stride if variance_count else 0, LANES):
                total = broadcast(0.0)
                for entry in range(starts[lane], starts[lane] + size):
                    total += load_vector(packed, indices[np.uint64(entry)] * stride + offset)
                store_vector(column_sums, lane * stride + offset, total)
            offsets[lane] = lane * stride + d + 1
        gather_columns(column_sums, offsets, variance_count, variance_sums)
        for n in range(size):
            for lane in range(LANES):
                offsets[lane] = indices[np.uint64(starts[lane] + n)] * stride
            for column in range(0, d + 1, TILE_COLUMNS):  # the excess lands in the next entry
                gather_tile(packed, offsets, column, entries, (n * (d + 1) + column) * LANES)
            for lane in range(LANES):
                entries[n, np.uint64(d), lane] += targets[np.uint64(starts[lane] + n)]

        for lane in range(LANES):
            offsets[lane] = batch[lane] * d
        for i in range(0, d * LANES, LANES):
            store_vector(solution, i, broadcast(0.0))
            store_vector(diagonal, i, broadcast(0.0))
        gather_columns(prior_mean, offsets, d if len(prior_mean) else 0, solution)
        gather_columns(ridge, offsets, d if len(ridge) else 0, diagonal)
        for i in range(d):
            prior = load_broadcast(precision, i * (d + 1))
            total = prior + load_vector(diagonal, i * LANES) + load_vector(variance_sums, i * LANES)
            inverse = broadcast(1.0) / total
            store_vector(diagonal, i * LANES, inverse)
            store_vector(solution, i * LANES, load_vector(solution, i * LANES) * prior * inverse)
        _add_entries(entries, size, diagonal, solution, updates, multipliers, gains)
        _finish_lanes(size, variance_sums, updates, multipliers, gains, diagonal, solution)
        scatter_columns(coefficients, offsets, d, solution)
        scatter_columns(variance, offsets, d if variance_count else 0, diagonal)
        for lane in range(LANES):
            sse[batch[lane]] = solution[d, lane]


@kernel
def _add_entries(
    entries: np.ndarray,
    size: int,
    diagonal: np.ndarray,
    solution: np.ndarray,
    updates: np.ndarray,
    multipliers: np.ndarray,
    gains: np.ndarray,
) -> None:
    """Fills the last three arrays. `diagonal` and `solution` are A⁻¹ and A⁻¹b without any entry.

    Each of the first `size` rows of `entries` holds d features x and a target. With u = updates[n], entry n
    subtracts multipliers[n, n] · u uᵀ from A⁻¹, and adds gains[n] · u to the solution. For m < n,
    multipliers[n, m] is the multiple of updates[m] that was subtracted from u.
    """
    span = len(diagonal) * LANES
    for n in range(size):
        entry, update = n * (span + LANES), n * span
        leverage, error = broadcast(1.0), load_vector(entries, entry + span)
        for m in range(n):
            even = odd = broadcast(0.0)  # two accumulators shorten the dependency chain
            for i in range(0, span, LANES):
                even, odd = odd + load_vector(updates, m * span + i) * load_vector(entries, entry + i), even
            error -= (even + odd) * load_vector(gains, m * LANES)
            store_vector(
                multipliers, update + m * LANES, (even + odd) * load_vector(multipliers, m * (span + LANES))
            )
        for i in range(0, span, LANES):
            feature = load_vector(entries, entry + i)
            direction = load_vector(diagonal, i) * feature
            for m in range(n):
                direction -= load_vector(multipliers, update + m * LANES) * load_vector(updates, m * span + i)
            store_vector(updates, update + i, direction)
            leverage += direction * feature
            error -= load_vector(solution, i) * feature
        weight = broadcast(1.0) / compute_maximum(leverage, broadcast(1.0))
        store_vector(multipliers, update + n * LANES, weight)
        store_vector(gains, n * LANES, error * weight)


@kernel
def _finish_lanes(
    size: int,
    variance_sums: np.ndarray,
    updates: np.ndarray,
    multipliers: np.ndarray,
    gains: np.ndarray,
    diagonal: np.ndarray,
    solution: np.ndarray,
) -> None:
    """Applies the result of `_add_entries`, and writes the squared error to the last row of `solution`."""
    span, squares = len(diagonal) * LANES, broadcast(0.0)
    for i in range(0, span, LANES):
        coefficient, variance = load_vector(solution, i), load_vector(diagonal, i)
        for n in range(size):
            direction = load_vector(updates, n * span + i)
            coefficient += direction * load_vector(gains, n * LANES)
            variance -= direction * load_vector(multipliers, n * (span + LANES)) * direction
        squares += load_vector(variance_sums, i) * coefficient * coefficient
        store_vector(solution, i, coefficient)
        store_vector(diagonal, i, compute_maximum(variance, broadcast(0.0)))
    for n in range(size - 1, -1, -1):  # back substitution turns the gains into the entries' errors
        error = load_vector(gains, n * LANES)
        for later in range(n + 1, size):
            error -= load_vector(multipliers, later * span + n * LANES) * load_vector(gains, later * LANES)
        store_vector(gains, n * LANES, error)
        squares += error * error
    store_vector(solution, span, squares)
