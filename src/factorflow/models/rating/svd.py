"""The method of Almohsen and Al-Jobori (IJECE 5(6), 2015)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import PositiveInt
from scipy.sparse import csr_array

from factorflow.data.block import Block, replace_values
from factorflow.data.dataset import Dataset
from factorflow.errors import InvalidInputError
from factorflow.linalg.svd import Decomposition, SparsePlusLowRank, compute_truncated_svd
from factorflow.models.base import Model
from factorflow.models.factorization import Embeddings, FactorScorer, FoldInSolver
from factorflow.serialization import stored_as

Imputation = Literal["mean", "item", "user", "zero"]
# A missing rating is imputed as user_weight · user mean + item_weight · item mean.
IMPUTATION_WEIGHTS = {"mean": (0.5, 0.5), "item": (0.0, 1.0), "user": (1.0, 0.0), "zero": (0.0, 0.0)}


class Svd(Model):
    """Truncated SVD of the imputed, user-centred matrix.

    prediction(u, i) = user_mean[u] + (U S Vᵀ)[u, i]
    An unknown user gets the item's mean; an unknown item, the user's.
    """

    k: PositiveInt = 20
    """The number of singular values to keep."""
    imputation: Imputation = "mean"
    """The value of a missing rating: the item's mean, the user's mean, the mean of those two, or zero."""
    solver: Literal["krylov", "sampled"] = "krylov"
    """Decompose every row, or a weighted sample of users and project the rest (Zhou et al.)."""
    sampled_rows: PositiveInt = 2000
    """For the sampled solver: the number of users to sample, with probability proportional to their rating
    count.
    """

    def fit(self, data: Dataset, rng: np.random.Generator) -> SvdScorer:
        k = self.resolve_rank(data)
        return self._build_scorer(data, self.compute_svd(data, k, rng), k)

    def fit_each_k(self, data: Dataset, ks: Sequence[int], seed: int) -> Iterator[SvdScorer]:
        max_k = self.model_copy(update={"k": max(ks)}).resolve_rank(data)
        decomposition = self.compute_svd(data, max_k, np.random.default_rng(seed))
        return (self._build_scorer(data, decomposition, k) for k in ks)

    def compute_svd(self, data: Dataset, k: int, rng: np.random.Generator) -> Decomposition:
        matrix = build_centred_matrix(data, self.imputation)
        if self.solver == "krylov" or self.sampled_rows >= len(data.users):
            return compute_truncated_svd(matrix, k, rng)
        if self.sampled_rows < k:
            raise InvalidInputError(
                f"sampled_rows={self.sampled_rows} is below k={k}. Set it to at least {k}."
            )
        weights = sample_row_weights(data.summary.user_counts, self.sampled_rows, rng)
        sample_svd = compute_truncated_svd(build_centred_matrix(data, self.imputation, weights), k, rng)
        return sample_svd._replace(us=matrix.matmul(sample_svd.v))

    def _build_scorer(self, data: Dataset, svd: Decomposition, k: int) -> SvdScorer:
        summary = data.summary
        user_weight, item_weight = IMPUTATION_WEIGHTS[self.imputation]
        v, item_fill = svd.v[:, :k], item_weight * summary.item_means
        return SvdScorer(
            mean=summary.mean,
            users=Embeddings.from_arrays(summary.user_means - summary.mean, svd.us[:, :k]),
            items=Embeddings.from_arrays(np.zeros(len(v)), v),
            user_solver=SvdProjectionFoldIn(user_weight, item_fill, v.sum(axis=0), item_fill @ v),
            series={"singular_values": svd.s[:k], "singular_value_changes": np.array(svd.changes)},
            item_means=summary.item_means,
        )


def sample_row_weights(counts: np.ndarray, sample_size: int, rng: np.random.Generator) -> np.ndarray:
    """Samples `sample_size` rows with probability proportional to `counts`.

    Returns a weight for each row: 1 / √probability if it is sampled and 0 otherwise, so that AᵀA is unbiased.
    """
    probabilities, saturated = np.ones(len(counts)), np.zeros(len(counts), bool)
    while True:
        probabilities[~saturated] = (
            (sample_size - saturated.sum()) * counts[~saturated] / counts[~saturated].sum()
        )
        if probabilities.max() <= 1:
            break
        saturated |= probabilities > 1
        probabilities[saturated] = 1
    # Systematic sampling selects exactly `sample_size` rows, without replacement.
    sampled = np.diff(np.floor(np.append(0, np.cumsum(probabilities)) + rng.random())) > 0
    return sampled / np.sqrt(np.maximum(probabilities, 1e-300))


def build_centred_matrix(
    data: Dataset, imputation: Imputation, row_weights: np.ndarray | None = None
) -> SparsePlusLowRank:
    """Represents the imputed, user-centred matrix without materialising it.

    The imputed value is a[u] + b[i], so the matrix is the sparse (ratings − imputed values) plus a rank-two
    term. With `row_weights`, each row is multiplied by its weight, and rows of weight zero are dropped.
    """
    user_weight, item_weight = IMPUTATION_WEIGHTS[imputation]
    user_means = data.summary.user_means
    fills = user_weight * user_means, item_weight * data.summary.item_means
    left = np.column_stack([fills[0] - user_means, np.ones(len(data.users))])
    right = np.column_stack([np.ones(len(data.items)), fills[1]])
    if row_weights is not None:
        sparse = data.by_user.map(_subtract_fill_and_weight, row_weights, *fills)
        left = left * row_weights[:, None]
        cross_product = data.by_user.sum(_multiply_transposed, left * row_weights[:, None], *fills)
        return SparsePlusLowRank(sparse, left[row_weights > 0], right, cross_product)
    sparse = data.by_user.map(_subtract_fill, *fills)
    return SparsePlusLowRank(sparse, left, right, data.by_user.sum(_multiply_transposed, left, *fills))


def _subtract_fill(block: Block, user_fill: np.ndarray, item_fill: np.ndarray) -> csr_array:
    matrix = block.matrix
    fill = np.repeat(user_fill[block.rows], block.counts) + item_fill[matrix.indices]
    return replace_values(matrix, matrix.data - fill)


def _subtract_fill_and_weight(block: Block, weights: np.ndarray, *fills: np.ndarray) -> csr_array:
    block_weights = weights[block.rows]
    sampled = _subtract_fill(block, *fills)[block_weights > 0]
    return replace_values(
        sampled, sampled.data * np.repeat(block_weights[block_weights > 0], np.diff(sampled.indptr))
    )


def _multiply_transposed(block: Block, left: np.ndarray, *fills: np.ndarray) -> np.ndarray:
    return _subtract_fill(block, *fills).T @ left[block.rows]


@dataclass(frozen=True)
class SvdProjectionFoldIn(FoldInSolver, kind="svd-projection"):
    """Imputes and centres a new user's row, and projects it onto V (Sarwar et al., 2002)."""

    user_weight: float = stored_as("user_share")
    item_fill: np.ndarray = stored_as("item_fill")
    projected_ones: np.ndarray = stored_as("ones_times_v")
    projected_fill: np.ndarray = stored_as("fill_times_v")

    def _centre_rows(self, rows: csr_array, mean: float) -> tuple[np.ndarray, csr_array]:
        block = Block(0, rows)
        means = np.where(block.counts, block.sum_rows(rows.data) / np.maximum(block.counts, 1), mean)
        return means, _subtract_fill(block, self.user_weight * means, self.item_fill)

    def solve(self, rows: csr_array, mean: float, other: Embeddings) -> Embeddings:
        means, sparse = self._centre_rows(rows, mean)
        filled = np.outer((self.user_weight - 1) * means, self.projected_ones) + self.projected_fill
        return Embeddings.from_arrays(means - mean, sparse @ other.factors + filled)

    def compute_contributions(
        self, row: csr_array, mean: float, other: Embeddings, target: int
    ) -> np.ndarray:
        return self._centre_rows(row, mean)[1].data * (other.factors[row.indices] @ other.factors[target])


@dataclass(frozen=True, kw_only=True)
class SvdScorer(FactorScorer, kind="svd"):
    """A factor scorer that predicts the item's mean rating for an unknown user."""

    item_means: np.ndarray = stored_as("item_means")

    def predict(self, users: np.ndarray, items: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
        return np.where((users < 0) & (items >= 0), self.item_means[items], super().predict(users, items))
