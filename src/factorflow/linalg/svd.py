"""Truncated SVD of a distributed sparse-plus-low-rank matrix."""

from dataclasses import dataclass
from operator import iadd
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh
from scipy.sparse import csr_array

from factorflow.engine.base import PartitionedCollection
from factorflow.linalg.simd import LANES, allocate_aligned
from factorflow.linalg.sparse import gram_matmul, sparse_matmul

MAX_PASSES = 20
CHUNK_ROWS = 2048  # sized to fit the L2 cache
MAX_DRIVER_ELEMENTS = 1 << 21
"""A larger block is summed and orthonormalised on the engine, which costs one more stage."""


@dataclass(frozen=True)
class SparsePlusLowRank:
    """The matrix A = S + left @ right.T as a linear operator. A is never materialised."""

    sparse: PartitionedCollection[csr_array]
    """S, partitioned into blocks of rows."""
    left: np.ndarray
    right: np.ndarray
    sparse_t_left: np.ndarray
    """S.T @ left."""

    @classmethod
    def from_sparse(
        cls, sparse: PartitionedCollection[csr_array], shape: tuple[int, int]
    ) -> SparsePlusLowRank:
        """Wraps a sparse matrix of the given `shape`, with a low-rank term of rank 0."""
        return cls(sparse, np.zeros((shape[0], 0)), np.zeros((shape[1], 0)), np.zeros((shape[1], 0)))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.left), len(self.right)

    def matmul(self, dense: np.ndarray) -> np.ndarray:
        """Returns A @ dense."""
        product = np.concatenate(self.sparse.collect(sparse_matmul, dense.astype(np.float32)))
        return product + self.left @ (self.right.T @ dense)

    def gram_matmul(self, dense: np.ndarray) -> np.ndarray:
        """Returns Aᵀ A @ dense in one pass. The low-rank terms can dominate, so they stay in float64."""
        weights = self.right.T @ dense
        right_weights = self.sparse_t_left.T @ dense + (self.left.T @ self.left) @ weights
        low_rank = np.hstack([self.sparse_t_left, self.right]) @ np.vstack([weights, right_weights])
        low_rank += self.sparse.sum(gram_matmul, dense.astype(np.float32))
        return low_rank


class Decomposition(NamedTuple):
    """A rank-k SVD, A ≈ us @ v.T."""

    us: np.ndarray
    """(rows, k): U times the singular values."""
    s: np.ndarray
    """(k,): the singular values, in descending order."""
    v: np.ndarray
    """(columns, k): the right singular vectors."""
    changes: list[float]
    """For each pass after the first, the largest relative change in a singular value."""


def compute_truncated_svd(
    matrix: SparsePlusLowRank, k: int, rng: np.random.Generator, tolerance: float = 1e-4
) -> Decomposition:
    """Computes the rank-`k` SVD of `matrix` by block Krylov iteration (Musco and Musco, 2015).

    Stops when no singular value has a relative change above `tolerance` in a pass. The remaining error is
    typically tens of times smaller than that last change.
    """
    column_count = matrix.shape[1]
    width = min(-(-(k + 8) // LANES) * LANES, column_count)
    basis = np.empty((min(width * MAX_PASSES, column_count), column_count))  # unwritten rows use no memory
    projected = np.zeros((len(basis), len(basis)))
    block = orthonormalise(rng.standard_normal((column_count, width)))
    basis_size, s, changes = 0, np.zeros(k), []
    while True:
        new_rows = slice(basis_size, basis_size := basis_size + block.shape[1])
        basis[new_rows] = block.T
        product = matrix.gram_matmul(block)
        coefficients = basis[:basis_size] @ product
        projected[new_rows, :basis_size] = coefficients.T
        eigenvalues = eigh(projected[:basis_size, :basis_size], eigvals_only=True, check_finite=False)[::-1][
            :k
        ]
        previous, s = s, np.sqrt(np.maximum(eigenvalues, 0))
        if new_rows.start:
            changes.append(float(np.max(np.abs(s - previous) / (s + 1e-4 * s[0] + 1e-30))))
        if basis_size == len(basis) or (changes and changes[-1] < tolerance):
            break
        block = _build_next_block(
            product - basis[:basis_size].T @ coefficients, basis[:basis_size], len(basis) - basis_size, rng
        )
    _, eigenvectors = eigh(
        projected[:basis_size, :basis_size],
        subset_by_index=(basis_size - k, basis_size - 1),
        check_finite=False,
    )
    v = basis[:basis_size].T @ eigenvectors[:, ::-1]
    v *= np.sign(v[np.abs(v).argmax(axis=0), np.arange(k)])
    return Decomposition(matrix.matmul(v), s, v, changes)


def estimate_right_singular_vectors(
    sparse: PartitionedCollection[csr_array],
    column_count: int,
    k: int,
    rng: np.random.Generator,
    pass_count: int = 3,
) -> np.ndarray:
    """Approximates V, (column_count, k), by randomised SVD (Halko, Martinsson and Tropp, 2011).

    Columns beyond the rank of `sparse` are zero.
    """
    block = allocate_aligned(column_count, k + 4)
    for chunk in _split_into_chunks(block):
        chunk[:] = rng.standard_normal(chunk.shape)
    for _ in range(pass_count):
        if block.size > MAX_DRIVER_ELEMENTS:
            block = sparse.aggregate(iadd, _orthonormalise_product, gram_matmul, block)
        else:
            block = _orthonormalise_product(sparse.sum(gram_matmul, block))
    return block[:, :k] if k <= block.shape[1] else np.pad(block, [(0, 0), (0, k - block.shape[1])])


def _split_into_chunks(block: np.ndarray) -> list[np.ndarray]:
    return np.array_split(block, len(block) // CHUNK_ROWS + 1)


def _orthonormalise_product(product: np.ndarray) -> np.ndarray:
    """Orthonormalises the float32 `product` in place. Only its Gram matrix needs float64."""
    gram = np.zeros((product.shape[1], product.shape[1]))
    for chunk in _split_into_chunks(product):
        gram += (values := chunk.astype(np.float64)).T @ values
    transform = _compute_whitening(gram).astype(np.float32)
    for chunk in _split_into_chunks(product):
        chunk[:, : transform.shape[1]] = chunk @ transform
    return product[:, : transform.shape[1]]


def _build_next_block(
    residual: np.ndarray, basis: np.ndarray, max_width: int, rng: np.random.Generator
) -> np.ndarray:
    """Returns at most `max_width` orthonormal columns that extend `basis` in the span of `residual`."""
    block = orthonormalise(residual)[:, :max_width]
    if missing_count := min(residual.shape[1], max_width) - block.shape[1]:  # rank-deficient residual
        block = np.hstack([block, rng.standard_normal((len(block), missing_count))])
        block = orthonormalise(block - basis.T @ (basis @ block))
    return orthonormalise(block - basis.T @ (basis @ block))


def orthonormalise(block: np.ndarray) -> np.ndarray:
    """Returns an orthonormal basis of the columns of `block`, in descending order of singular value.

    It uses the Gram matrix, which is much faster than QR for a tall block.
    """
    return block @ _compute_whitening(block.T @ block)


def _compute_whitening(gram: np.ndarray) -> np.ndarray:
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    retained = np.flatnonzero(eigenvalues > max(eigenvalues.max(initial=0) * 1e-13, 1e-200))[::-1]
    return eigenvectors[:, retained] / np.sqrt(eigenvalues[retained])
