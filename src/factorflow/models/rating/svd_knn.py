"""Nearest neighbours in the latent space of an SVD."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt
from scipy.sparse import csr_array

from factorflow.data.dataset import Dataset
from factorflow.linalg.sparse import RowIntersector, compute_paired_dots
from factorflow.models.base import Scorer
from factorflow.models.factorization import (
    FactorScorer,
    compute_residuals,
    fit_residual_svd,
    predict_baseline,
)
from factorflow.models.knn import (
    ItemKnnScorer,
    KnnModel,
    NeighbourIndex,
    UserKnnScorer,
    build_dense_neighbour_graph,
    find_dense_neighbours,
)
from factorflow.models.limits import check_size_limit, collect_matrix
from factorflow.models.matrices import normalise_rows, transpose_matrix
from factorflow.models.rating.bias import Bias
from factorflow.serialization import stored_as

MAX_ROWS = 200_000


class SvdKnn(KnnModel):
    """The prediction of `user-knn` or `item-knn`, with similarities from a rank-k SVD.

    A similarity is the cosine between two rows or two columns of the SVD. Missing ratings are first imputed
    with the prediction of `bias`, which is also what an unknown user or item gets.
    """

    k: PositiveInt = 20
    """The number of singular values to keep."""
    variant: Literal["stochastic", "smoothed", "users"] = "stochastic"
    """stochastic: item neighbours from a randomised SVD (Lee and Chang). smoothed: item neighbours, with the
    SVD's estimate for each missing rating (Gong, Ye and Dai). users: user neighbours (Sarwar et al., 2000).
    """
    damping: NonNegativeFloat = 3.0
    """Added to the sum of the neighbours' similarities, so that a few weak neighbours have little effect."""

    def fit(self, data: Dataset, rng: np.random.Generator) -> Scorer:
        side, ids = ("users", data.users) if self.variant == "users" else ("items", data.items)
        check_size_limit(MAX_ROWS, len(ids), f"svd-knn would compare each of {{}} {side} with every other")
        k, ratings = self.resolve_rank(data), collect_matrix(data, "svd-knn")
        svd = fit_residual_svd(data, Bias().fit(data, rng), k, rng, stochastic=self.variant == "stochastic")
        residuals = compute_residuals(svd, ratings)
        if self.variant == "users":
            user_vectors = normalise_rows(svd.users.factors)
            neighbours = build_dense_neighbour_graph(data.engine, user_vectors, self.kept)
            return UserKnnScorer(
                svd,
                transpose_matrix(residuals),
                neighbours,
                self.aggregator,
                DenseNeighbourIndex(user_vectors, self.kept),
            )
        item_vectors = normalise_rows(svd.items.factors * np.linalg.norm(svd.users.factors, axis=0))
        if self.variant == "stochastic":
            return ItemKnnScorer(
                svd,
                residuals,
                build_dense_neighbour_graph(data.engine, item_vectors, self.kept),
                self.aggregator,
            )
        neighbours = build_dense_neighbour_graph(data.engine, item_vectors, min(self.neighbours, self.kept))
        return SmoothedItemKnnScorer(svd, residuals, neighbours, self.aggregator)


@dataclass(frozen=True)
class DenseNeighbourIndex(NeighbourIndex, kind="user-directions"):
    """Finds neighbours by the cosine of their latent factors."""

    unit_factors: np.ndarray = stored_as("voters")
    """(training users, k) factors with unit norm."""
    max_neighbours: int = stored_as("kept")

    def find_neighbours(self, rows: csr_array, folded_scorer: FactorScorer) -> csr_array:
        return find_dense_neighbours(
            normalise_rows(folded_scorer.users.factors), self.unit_factors, self.max_neighbours
        )

    def without_user(self, user: int) -> Self:
        return replace(self, unit_factors=np.delete(self.unit_factors, user, axis=0))


@dataclass(frozen=True)
class SmoothedItemKnnScorer(ItemKnnScorer, kind="smoothed-votes"):
    """Averages over all neighbours: the user's residual where it exists, and the SVD's estimate elsewhere."""

    def _compute_normalisers(self, items: np.ndarray) -> np.ndarray:
        return 1 / np.maximum(self.neighbours[items].sum(axis=1) + self.aggregator.damping, 1e-30)

    def predict(self, users: np.ndarray, items: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
        us, v, residuals = self.base.users.factors, self.base.items.factors, self.residuals

        def compute_corrections(
            neighbour_offsets: np.ndarray, rating_offsets: np.ndarray
        ) -> tuple[np.ndarray]:
            raters = (np.searchsorted(residuals.indptr, rating_offsets, "right") - 1).astype(np.int32)
            estimates = compute_paired_dots(us, raters, v, residuals.indices[rating_offsets])
            return (self.neighbours.data[neighbour_offsets] * (residuals.data[rating_offsets] - estimates),)

        unique_items, inverse = np.unique(items, return_inverse=True)
        estimates = compute_paired_dots(
            us, users.astype(np.int32), self.neighbours[unique_items] @ v, inverse.astype(np.int32)
        )
        weighted_sums = (
            estimates
            + RowIntersector(self.neighbours, residuals).sum_terms(items, users, compute_corrections)[0]
        )
        return predict_baseline(self.base, users, items) + np.where(
            items < 0, 0, weighted_sums * self._compute_normalisers(unique_items)[inverse]
        )

    def explain(self, user: int, history: csr_array, item: int) -> np.ndarray:
        residuals, v = compute_residuals(self.base, history, user), self.base.items.factors
        weights = self.neighbours[[item]].toarray()[0]
        rated_weights, weights[residuals.indices] = weights[residuals.indices], 0
        return (
            residuals.data
            * (rated_weights + v[residuals.indices] @ (weights @ v))
            * self._compute_normalisers(np.array([item]))
        )
