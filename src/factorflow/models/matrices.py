"""Transformations of the rating, interaction and factor matrices that models are fitted on."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import csr_array, vstack

from factorflow.data.block import Block, build_csr, compute_block_bounds, filter_entries, replace_values
from factorflow.data.vocabulary import UNKNOWN
from factorflow.engine.base import Engine


def binarise_matrix(matrix: csr_array) -> csr_array:
    """Replaces every stored value of `matrix` with 1."""
    return replace_values(matrix, np.ones(matrix.nnz, np.float32))


def binarise_block(block: Block) -> csr_array:
    return binarise_matrix(block.matrix)


def get_interaction_weights(matrix: csr_array, has_ratings: bool) -> csr_array:
    """Returns interaction weights: 1 for each rating, or the stored counts for implicit feedback."""
    return binarise_matrix(matrix) if has_ratings else matrix


def transpose_matrix(matrix: csr_array) -> csr_array:
    return stack_rows([matrix.T.tocsr()])


def stack_rows(chunks: Iterable[csr_array]) -> csr_array:
    """Concatenates `chunks` vertically, and preserves the order of the entries in each row."""
    matrix = vstack(list(chunks), format="csr")
    return build_csr(matrix.indptr, matrix.indices, matrix.data, matrix.shape[1])


def remove_row(matrix: csr_array, row: int) -> csr_array:
    return stack_rows([matrix[np.delete(np.arange(matrix.shape[0]), row)]])


def remove_column(matrix: csr_array, column: int) -> csr_array:
    """Deletes `column`, and decrements every larger column index."""
    shifted_indices = matrix.indices - (matrix.indices > column)
    return filter_entries(matrix.indices != column, matrix, shifted_indices, matrix.shape[1] - 1)


def truncate_columns(rows: csr_array, column_count: int) -> csr_array:
    """Returns the first `column_count` columns of `rows`."""
    if rows.shape[1] == column_count:
        return rows
    return filter_entries(rows.indices < column_count, rows, column_count=column_count)


def mask_indices(indices: np.ndarray, count: int) -> np.ndarray:
    """Returns `indices` as int32, with UNKNOWN for each one that is `count` or more."""
    return np.where(indices < count, indices, UNKNOWN).astype(np.int32, copy=False)


def drop_empty_columns(matrix: csr_array) -> tuple[csr_array, np.ndarray]:
    """Returns `matrix` without its empty columns, and the original index of each remaining column."""
    if matrix.nnz * 16 < matrix.shape[1]:  # the cost of one request must not grow with the catalog
        used_columns, indices = np.unique(matrix.indices, return_inverse=True)
    else:
        is_used = np.zeros(matrix.shape[1], np.bool_)
        is_used[matrix.indices] = True
        used_columns, indices = (
            np.flatnonzero(is_used),
            np.cumsum(is_used, dtype=np.int32)[matrix.indices] - 1,
        )
    return build_csr(matrix.indptr, indices, matrix.data, len(used_columns)), used_columns


def map_row_blocks(
    engine: Engine, rows: csr_array, columns: csr_array, function: Callable[..., Any], *arguments: Any
) -> list[Any]:
    """Collects `function(block, columns, *arguments)` for blocks of `rows`, whose transpose is `columns`.

    The blocks are balanced by their number of pairwise comparisons.
    """
    row_costs = Block(0, rows).sum_rows(np.diff(columns.indptr).astype(np.float32)[rows.indices])
    bounds = compute_block_bounds(row_costs.astype(np.int64), engine.parallelism).tolist()
    blocks = [Block(start, rows[start:stop]) for start, stop in pairwise(bounds)]
    return engine.distribute(blocks).collect(function, columns, *arguments)


def normalise_rows(factors: np.ndarray) -> np.ndarray:
    """Scales each row of `factors` to unit L2 norm. A zero row stays zero."""
    return factors / np.maximum(np.linalg.norm(factors, axis=1, keepdims=True), np.float32(1e-12))


def append_ones_column(factors: np.ndarray) -> np.ndarray:
    """Appends a column of ones to `factors`: the feature that multiplies a bias."""
    return np.column_stack([factors, np.ones(len(factors), factors.dtype)])
