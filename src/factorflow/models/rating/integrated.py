"""Factors together with learned neighbourhood weights (Koren, 2008)."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from scipy.sparse import csr_array

from factorflow.data.block import Block, replace_values
from factorflow.data.dataset import Dataset
from factorflow.linalg.sparse import RowIntersector
from factorflow.models.factorization import FactorScorer, compute_residuals
from factorflow.models.knn import ItemNeighbourhoodScorer
from factorflow.models.limits import collect_pairwise_input
from factorflow.models.rating.item_knn import ItemKnn
from factorflow.models.rating.svd_plus_plus import ImplicitFactorModel
from factorflow.models.sgd import SgdRates
from factorflow.serialization import stored_as


class Integrated(ImplicitFactorModel):
    """prediction(u, i) = svd++(u, i) + Σ (c[i, j] + (r[u, j] − b[u, j]) w[i, j]) / √m

    j runs over the m neighbours of i that u has rated, and b is the prediction of `bias`. All terms are
    learned together. An unknown user or item has a bias and factors of zero, and no neighbours.
    """

    kept: PositiveInt = 100
    """The number of neighbours of each item that get learned weights."""
    neighbour_rate: PositiveFloat = 0.003
    """The learning rate of the neighbour weights."""
    neighbour_regularisation: PositiveFloat = 0.1
    """The L2 penalty on the neighbour weights, per rating."""

    def get_rates(self) -> SgdRates:
        return SgdRates(
            self.learning_rate, self.regularisation, self.neighbour_rate, self.neighbour_regularisation
        )

    def fit(self, data: Dataset, rng: np.random.Generator) -> IntegratedScorer:
        k, ratings = (
            self.resolve_rank(data),
            collect_pairwise_input(data, data.summary.user_counts, "integrated"),
        )
        knn = ItemKnn(kept=self.kept).fit_matrix(data, ratings, rng)
        factors, parameters = self.fit_factors(
            ratings, knn.base, data.summary.standard_deviation, k, rng, "py", knn.neighbours
        )
        return IntegratedScorer(knn.base, knn.residuals, knn.neighbours, factors, parameters.w, parameters.c)


@dataclass(frozen=True)
class IntegratedScorer(ItemNeighbourhoodScorer, kind="learned-weights"):
    """The SVD++ prediction of `factors` plus the neighbourhood term."""

    factors: FactorScorer = stored_as("factors")
    w: np.ndarray = stored_as("w")
    """The weight on the residual, for each entry of `neighbours`."""
    c: np.ndarray = stored_as("c")
    """The implicit-feedback offset, for each entry of `neighbours`."""

    def _compute_neighbourhood_term(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        def compute_terms(
            neighbour_offsets: np.ndarray, rating_offsets: np.ndarray
        ) -> tuple[np.ndarray, np.ndarray]:
            return self.c[neighbour_offsets] + self.w[neighbour_offsets] * self.residuals.data[
                rating_offsets
            ], np.ones(len(neighbour_offsets))

        totals, counts = RowIntersector(self.neighbours, self.residuals).sum_terms(
            items, users, compute_terms
        )
        return totals / np.sqrt(np.maximum(counts, 1))

    def predict(self, users: np.ndarray, items: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
        return self.factors.predict(users, items) + self._compute_neighbourhood_term(users, items)

    def fold_in(self, rows: csr_array) -> Self:
        folded = super().fold_in(rows)
        explained = folded._compute_neighbourhood_term(Block(0, rows).compute_entry_rows(), rows.indices)
        return replace(folded, factors=self.factors.fold_in(replace_values(rows, rows.data - explained)))

    def without_user(self, user: int) -> Self:
        return replace(super().without_user(user), factors=self.factors.without_user(user))

    def explain(self, user: int, history: csr_array, item: int) -> np.ndarray:
        user_residuals = compute_residuals(self.base, history, user)
        _, _, neighbour_offsets, rating_offsets = RowIntersector(
            self.neighbours, user_residuals
        ).intersect_pair(item, 0)
        weights = (
            self.c[neighbour_offsets] + self.w[neighbour_offsets] * user_residuals.data[rating_offsets]
        ) / np.sqrt(max(len(neighbour_offsets), 1))
        return self.factors.explain(user, history, item) + np.bincount(
            rating_offsets, weights, user_residuals.nnz
        )

    def get_diagnostics(self) -> dict[str, np.ndarray]:
        return self.factors.get_diagnostics()
