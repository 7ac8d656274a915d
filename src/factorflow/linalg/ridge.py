"""One small ridge regression for each row of a sparse matrix.

This is the inner step of every alternating method, and of fold-in. For row r, with entries t[r, c],

    A = precision + diag(ridge[r]) + row_weight[r] · Σ_c w[r, c] (x_c x_cᵀ + diag(variances_c))
    b = precision · prior_mean[r]  + row_weight[r] · Σ_c w[r, c] x_c (t[r, c] − offset_c)

and the coefficients are A⁻¹b. Sixteen rows are solved at once, one in each SIMD lane. If the prior is
diagonal, `short_rows` solves the rows with few entries instead.
"""

import threading
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from factorflow.linalg.jit import kernel
from factorflow.linalg.short_rows import solve_short_rows, split_rows_by_length
from factorflow.linalg.simd import (
    LANES,
    MAX_CACHED_ELEMENTS,
    allocate_aligned,
    broadcast,
    compute_maximum,
    compute_rsqrt,
    load_broadcast,
    load_vector,
    prefetch_line,
    store_vector,
)

CHUNK_SIZE = 128  # entries gathered at a time, sized to fit the L1 cache
PACK_CHUNK_ROWS = 2048  # sized to fit the L2 cache
TILE_ROWS = 6  # rows of the Gram matrix that are summed at once. More would not fit the registers of AVX2
PREFETCHES_PER_TILE = 6  # entries. A longer burst stalls the processor instead of overlapping the tile

_packing_lock = threading.Lock()  # without it, each thread that starts a pass would pack the same matrix


class RidgeSolution(NamedTuple):
    """The result of one ridge regression for each row."""

    coefficients: np.ndarray
    """(rows, d): A⁻¹b, or a sample around it."""
    variance: np.ndarray
    """(rows, d): the diagonal of A⁻¹. Zero unless the design matrix has `variances`."""
    sse: np.ndarray
    """(rows,): the weighted sum of squared errors, without `row_weight`. It includes the expected error due
    to the features' `variances`."""


class PackedDesign(NamedTuple):
    """The regressors in the layout that the kernels read."""

    packed: np.ndarray
    """Each column's d features, −offset and variances, in an array from `allocate_aligned`.

    The kernel adds t to the negated offset, so that one Gram matrix holds A, b and tᵀt.
    """
    d: int
    variance_count: int


@dataclass(frozen=True)
class DesignMatrix:
    """The regressors: a feature vector x_c for each column c of the sparse matrix.

    Blocks that share an instance also share the packed copy that the kernel reads.
    """

    features: np.ndarray
    """(columns, d). If `with_intercept`, (columns, d − 1), and a constant feature of 1 is appended."""
    offset: np.ndarray | None = None
    """(columns,): subtracted from the targets in each column."""
    variances: np.ndarray | None = None
    """(columns, at most d): the posterior variance of each feature."""
    with_intercept: bool = False

    @property
    def d(self) -> int:
        return self.features.shape[1] + self.with_intercept

    @property
    def variance_count(self) -> int:
        return 0 if self.variances is None else self.variances.shape[1]

    @cached_property
    def packed(self) -> np.ndarray:
        """See `PackedDesign.packed`."""
        (row_count, feature_count), d = self.features.shape, self.d
        packed = allocate_aligned(row_count, d + 1 + self.variance_count)
        for start in range(0, row_count, PACK_CHUNK_ROWS):
            chunk = packed[rows := slice(start, start + PACK_CHUNK_ROWS)]
            chunk[:, :feature_count], chunk[:, feature_count:d] = self.features[rows], 1
            if self.offset is not None:
                chunk[:, d] = -self.offset[rows]
            if self.variances is not None:
                chunk[:, d + 1 : d + 1 + self.variance_count] = self.variances[rows]
        return packed


def solve_rows(
    matrix: csr_array,
    design: DesignMatrix | PackedDesign,
    precision: np.ndarray,
    *,
    rows: slice = slice(None),
    prior_mean: np.ndarray | None = None,
    ridge: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    row_weight: np.ndarray | None = None,
    noise: np.ndarray | None = None,
) -> RidgeSolution:
    """Solves the module's ridge regression for each row of `matrix`.

    Args:
        matrix: (rows, columns), the targets t.
        design: The features of the columns.
        precision: (d, d), the prior precision.
        rows: The consecutive rows of `matrix` to solve. Arrays with an axis of rows have only those.
        prior_mean: Broadcastable to (rows, d). Zero by default.
        ridge: Broadcastable to (rows, d), added to the diagonal of A.
        weights: The weight w of each element of `matrix.data`. One by default.
        row_weight: (rows,), a multiplier of each row's weights.
        noise: (rows, d) standard normal draws. If given, the coefficients are a sample from N(A⁻¹b, A⁻¹).

    Returns:
        Each row's coefficients, their variances and the sum of squared errors.
    """
    start, stop, _ = rows.indices(matrix.shape[0])
    indptr, row_count, d = matrix.indptr[start : stop + 1].astype(np.int64), stop - start, design.d
    with _packing_lock:
        packed = design.packed
    if matrix.shape[1] > len(packed):
        raise ValueError(f"matrix has {matrix.shape[1]} columns, but design has features for {len(packed)}.")

    def to_float32(array: np.ndarray | None, *shape: int) -> np.ndarray:
        if array is None:
            return np.empty((0, *shape[1:]), np.float32)
        return np.require(
            array if np.shape(array) == shape else np.broadcast_to(array, shape), np.float32, ["C", "W"]
        )

    solution = RidgeSolution(
        np.empty((row_count, d), np.float32),
        (np.empty if design.variance_count else np.zeros)((row_count, d), np.float32),
        np.empty(row_count, np.float32),
    )
    indices, targets = matrix.indices.astype(np.int32, copy=False), matrix.data.astype(np.float32, copy=False)
    system = indptr, indices, targets, packed, design.variance_count
    prior = to_float32(precision, d, d), to_float32(prior_mean, row_count, d), to_float32(ridge, row_count, d)
    is_diagonal = np.count_nonzero(precision) == d and precision.diagonal().min() > 0
    if is_diagonal and weights is None and row_weight is None and noise is None:
        short_rows, long_rows = split_rows_by_length(indptr, d)
        solve_short_rows(short_rows, *system, *prior, *solution)
    else:
        long_rows = np.arange(row_count)
    optional = (
        to_float32(weights, matrix.nnz),
        to_float32(row_weight, row_count),
        to_float32(noise, row_count, d),
    )
    # It is called even without rows, so that a warm-up compiles it.
    _solve_batches(long_rows, *system, *prior, *optional, *solution)
    return solution


@kernel
def _solve_batches(
    rows: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    targets: np.ndarray,
    packed: np.ndarray,
    variance_count: int,
    precision: np.ndarray,
    prior_mean: np.ndarray,
    ridge: np.ndarray,
    weights: np.ndarray,
    row_weight: np.ndarray,
    noise: np.ndarray,
    coefficients: np.ndarray,
    variance: np.ndarray,
    sse: np.ndarray,
) -> None:
    """Fills `rows` of `coefficients`, `variance` and `sse`. An absent optional input is an empty array."""
    d = coefficients.shape[1]
    width = (d // LANES + 1) * LANES
    gathered = np.zeros((CHUNK_SIZE + 1, width), np.float32)
    gram = np.zeros((width + TILE_ROWS + 2, width), np.float32)
    column_sums = gram[-2:].reshape(-1)
    # The last axis of the following arrays is the SIMD lane.
    grams = np.zeros((d + 1, d + 1, LANES), np.float32)
    factor = np.zeros((d, d, LANES), np.float32)
    vector = np.zeros((d + 1, LANES), np.float32)
    diagonal, draws = vector.copy(), vector.copy()
    means = np.zeros((d if len(prior_mean) else 0, LANES), np.float32)
    scale = np.ones(LANES, np.float32)

    for first in range(0, len(rows), LANES):
        batch = rows[first : first + LANES]
        for lane, row in enumerate(batch):
            next_row = rows[min(first + lane + 1, len(rows) - 1)]
            spans = indptr[row], indptr[row + 1], indptr[next_row], indptr[next_row + 1]
            _sum_gram(indices, targets, weights, spans, packed, variance_count, d, gathered, gram)
            for i in range(d + 1):
                for j in range(i + 1):
                    grams[i, j, lane] = gram[i, j]
            for i in range(variance_count):
                grams[i, i, lane] += column_sums[d + 1 + i]
            for i in range(len(means)):
                means[i, lane] = prior_mean[row, i]
            for i in range(d):
                diagonal[i, lane] = ridge[row, i] if len(ridge) else 0
                draws[i, lane] = noise[row, i] if len(noise) else 0
            scale[lane] = row_weight[row] if len(row_weight) else 1

        _factorise_cholesky(grams, scale, precision, diagonal, factor)
        _solve_triangular(grams, scale, precision, means, factor, draws, vector)
        _compute_sse(grams, vector)
        if variance_count:
            _compute_inverse_diagonal(factor, diagonal)
        for lane, row in enumerate(batch):
            sse[row] = max(vector[d, lane], 0)
            for i in range(d):
                coefficients[row, i] = vector[i, lane]
                if variance_count:
                    variance[row, i] = diagonal[i, lane]


@kernel
def _sum_gram(
    indices: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    spans: tuple[int, int, int, int],
    packed: np.ndarray,
    variance_count: int,
    d: int,
    gathered: np.ndarray,
    gram: np.ndarray,
) -> None:
    """Writes the lower triangle of one row's Gram matrix to `gram`.

    `spans` has the start and stop of its entries, and of the next row's, whose features are prefetched.
    The last two rows of `gram` receive the weighted sum of the rows of `packed`, at least of their variances.
    Its other elements past row or column `d` have no meaning.
    """
    start, stop, next_entry, next_stop = spans
    width, stride = gram.shape[1], packed.shape[1]
    next_stop = next_stop if packed.size > MAX_CACHED_ELEMENTS else next_entry
    for offset in range(0, gram.size, LANES):
        store_vector(gram, offset, broadcast(0.0))
    for chunk in range(start, stop, CHUNK_SIZE):
        columns = indices[chunk : min(chunk + CHUNK_SIZE, stop)]
        size = len(columns)
        for n in range(size):
            source = columns[n] * stride
            for lane in range(0, width, LANES):
                store_vector(gathered, n * width + lane, load_vector(packed, source + lane))
        for lane in range((d + 1) // LANES * LANES, stride if variance_count else 0, LANES):
            total = load_vector(gram, gram.size - 2 * width + lane)
            for n in range(size):
                weight = broadcast(weights[chunk + n] if len(weights) else 1)
                total += load_vector(packed, columns[n] * stride + lane) * weight
            store_vector(gram, gram.size - 2 * width + lane, total)
        chunk_targets = targets[chunk : chunk + size]
        for n in range(size):
            gathered[n, d] += chunk_targets[n]
        if len(weights):
            for n in range(size):
                sqrt_weight = broadcast(np.sqrt(weights[chunk + n]))
                for offset in range(n * width, (n + 1) * width, LANES):
                    store_vector(gathered, offset, load_vector(gathered, offset) * sqrt_weight)
        for top in range(0, d + 1, TILE_ROWS):
            for left in range(0, min(top + TILE_ROWS, d + 1), LANES):
                for entry in range(next_entry, min(next_entry + PREFETCHES_PER_TILE, next_stop)):
                    source = indices[np.uint64(entry)] * stride
                    for lane in (0, stride // 2, stride - 1):
                        prefetch_line(packed, source + lane)
                next_entry += PREFETCHES_PER_TILE
                add_gram_tile(gathered, size, top, left, gram)


@kernel
def add_gram_tile(x: np.ndarray, size: int, top: int, left: int, gram: np.ndarray) -> None:
    """Adds the (TILE_ROWS, LANES) tile of x[:size].T @ x[:size] at (`top`, `left`) to `gram`."""
    width = x.shape[1]
    s0 = s1 = s2 = s3 = s4 = s5 = broadcast(0.0)
    for n in range(size):
        offset = n * width + top
        columns = load_vector(x, n * width + left)
        s0 += load_broadcast(x, offset) * columns
        s1 += load_broadcast(x, offset + 1) * columns
        s2 += load_broadcast(x, offset + 2) * columns
        s3 += load_broadcast(x, offset + 3) * columns
        s4 += load_broadcast(x, offset + 4) * columns
        s5 += load_broadcast(x, offset + 5) * columns
    offset = top * width + left
    for total in (s0, s1, s2, s3, s4, s5):
        store_vector(gram, offset, load_vector(gram, offset) + total)
        offset += width


@kernel
def _factorise_cholesky(
    grams: np.ndarray, scale: np.ndarray, precision: np.ndarray, ridge: np.ndarray, factor: np.ndarray
) -> None:
    """Writes L, where L Lᵀ = A, to `factor`. The diagonal holds the reciprocals 1 / L[i, i]."""
    d = len(factor)
    for j in range(d):
        row_j = j * d * LANES
        pivot = broadcast(0.0)
        for i in range(j, d):
            row_i = i * d * LANES
            entry = load_vector(scale, 0) * load_vector(grams, (i * (d + 1) + j) * LANES) + broadcast(
                precision[i, j]
            )
            remainder = entry
            for offset in range(0, j * LANES, LANES):
                remainder -= load_vector(factor, row_i + offset) * load_vector(factor, row_j + offset)
            if i == j:
                # Rounding can take a nearly singular pivot below zero.
                floor = entry * broadcast(1e-6) + broadcast(1e-20)
                pivot = compute_rsqrt(compute_maximum(remainder + load_vector(ridge, j * LANES), floor))
                store_vector(factor, row_j + j * LANES, pivot)
            else:
                store_vector(factor, row_i + j * LANES, remainder * pivot)


@kernel
def _solve_triangular(
    grams: np.ndarray,
    scale: np.ndarray,
    precision: np.ndarray,
    means: np.ndarray,
    factor: np.ndarray,
    draws: np.ndarray,
    vector: np.ndarray,
) -> None:
    """Writes L⁻ᵀ (L⁻¹ b + draws) to `vector`. `means` are the prior means, or empty if those are zero."""
    d = len(factor)
    for i in range(d):
        remainder = load_vector(scale, 0) * load_vector(grams, (d * (d + 1) + i) * LANES)
        for j in range(len(means)):
            remainder += load_broadcast(precision, i * d + j) * load_vector(means, j * LANES)
        for j in range(i):
            remainder -= load_vector(factor, (i * d + j) * LANES) * load_vector(vector, j * LANES)
        store_vector(vector, i * LANES, remainder * load_vector(factor, (i * d + i) * LANES))
    for i in range(d - 1, -1, -1):
        remainder = load_vector(vector, i * LANES) + load_vector(draws, i * LANES)
        for j in range(d - 1, i, -1):
            remainder -= load_vector(factor, (j * d + i) * LANES) * load_vector(vector, j * LANES)
        store_vector(vector, i * LANES, remainder * load_vector(factor, (i * d + i) * LANES))


@kernel
def _compute_sse(grams: np.ndarray, vector: np.ndarray) -> None:
    """Writes zᵀ G z, where z = (coefficients, −1), to the last row of `vector`."""
    size = len(grams)
    store_vector(vector, (size - 1) * LANES, broadcast(-1.0))
    total = broadcast(0.0)
    for i in range(size):
        off_diagonal = broadcast(0.0)
        for j in range(i):
            off_diagonal += load_vector(grams, (i * size + j) * LANES) * load_vector(vector, j * LANES)
        coefficient = load_vector(vector, i * LANES)
        total += coefficient * (
            off_diagonal + off_diagonal + coefficient * load_vector(grams, (i * size + i) * LANES)
        )
    store_vector(vector, (size - 1) * LANES, total)


@kernel
def _compute_inverse_diagonal(factor: np.ndarray, result: np.ndarray) -> None:
    """Writes the diagonal of A⁻¹ to `result`.

    Column j of L⁻¹ is built in the unused upper triangle of row j of `factor`.
    """
    d = len(factor)
    for j in range(d):
        total = load_vector(factor, (j * d + j) * LANES) * load_vector(factor, (j * d + j) * LANES)
        for i in range(j + 1, d):
            entry = broadcast(0.0)
            for m in range(j, i):
                entry -= load_vector(factor, (i * d + m) * LANES) * load_vector(factor, (j * d + m) * LANES)
            entry *= load_vector(factor, (i * d + i) * LANES)
            store_vector(factor, (j * d + i) * LANES, entry)
            total += entry * entry
        store_vector(result, j * LANES, total)
