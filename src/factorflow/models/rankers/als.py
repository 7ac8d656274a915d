"""Weighted factorisation for implicit feedback (Hu, Koren and Volinsky, 2008)."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from scipy.sparse import csr_array

from factorflow.data.block import Block, replace_values
from factorflow.data.dataset import Dataset
from factorflow.linalg.ridge import DesignMatrix, solve_rows
from factorflow.linalg.svd import estimate_right_singular_vectors
from factorflow.models.base import Ranker
from factorflow.models.factorization import FactorRanking
from factorflow.models.matrices import binarise_block, get_interaction_weights
from factorflow.serialization import stored_as


class Als(Ranker):
    """score(u, i) = x[u] · y[i], fitted to 1 where u interacted with i and to 0 elsewhere.

    An interaction has the weight 1 + confidence · log2(1 + count), and every other entry has the weight 1. An
    empty history gives scores of zero.
    """

    k: PositiveInt = 63
    """The number of latent factors. One less than a multiple of 16 is fastest."""
    confidence: PositiveFloat = 3.0
    """The additional weight of an interaction, relative to an unobserved entry."""
    regularisation: PositiveFloat | None = None
    """The ridge penalty. If empty, it grows with the fourth root of the number of interactions."""
    iterations: PositiveInt = 4
    """The number of alternating updates of the user and item factors. An SVD initialises them, so few are
    needed.
    """

    def fit(self, data: Dataset, rng: np.random.Generator) -> AlsScorer:
        ridge = self.regularisation or 0.58 * (1 + self.confidence) * len(data) ** 0.25
        singular_vectors = estimate_right_singular_vectors(
            data.by_user.map(binarise_block), len(data.items), self.resolve_rank(data), rng, 2
        )
        item_factors = (singular_vectors * np.sqrt(ridge)).astype(np.float32)
        for _ in range(self.iterations):
            user_factors = np.concatenate(
                data.by_user.collect(_refit_block, self._build_scorer(item_factors, ridge), data.has_ratings)
            )
            item_factors = np.concatenate(
                data.by_item.collect(_refit_block, self._build_scorer(user_factors, ridge), data.has_ratings)
            )
        return self._build_scorer(item_factors, ridge, _compute_regularised_gram(user_factors, ridge))

    def _build_scorer(
        self, factors: np.ndarray, ridge: float, user_gram: np.ndarray | None = None
    ) -> AlsScorer:
        return AlsScorer(factors, _compute_regularised_gram(factors, ridge), self.confidence, user_gram)


def _compute_regularised_gram(factors: np.ndarray, ridge: float) -> np.ndarray:
    return factors.T @ factors + ridge * np.eye(factors.shape[1])


def _refit_block(block: Block, other: AlsScorer, has_ratings: bool) -> np.ndarray:
    return other.compute_user_factors(get_interaction_weights(block.matrix, has_ratings))


@dataclass(frozen=True)
class AlsScorer(FactorRanking, kind="als"):
    """The item factors Y. A user's factors are solved from their history for each request."""

    item_gram: np.ndarray = stored_as("system")
    """YᵀY + λI: the part of a user's normal equations that is independent of their history."""
    confidence: float = stored_as("confidence")
    user_gram: np.ndarray | None = stored_as("item_system")
    """XᵀX + λI, for folding in items. None during the fit."""

    def _compute_extra_confidence(self, histories: csr_array) -> np.ndarray:
        return np.float32(self.confidence) * np.log2(1 + np.maximum(histories.data, np.float32(1e-3)))

    def _solve_factors(self, interactions: csr_array, factors: np.ndarray, gram: np.ndarray) -> np.ndarray:
        extra_confidence = self._compute_extra_confidence(interactions)
        return solve_rows(
            replace_values(interactions, 1 + 1 / extra_confidence),
            DesignMatrix(factors),
            gram,
            weights=extra_confidence,
        ).coefficients

    def compute_user_factors(self, histories: csr_array) -> np.ndarray:
        return self._solve_factors(histories, self.factors, self.item_gram)

    def explain(self, history: csr_array, item: int) -> np.ndarray:
        history_factors = self.factors[history.indices]
        extra_confidence = self._compute_extra_confidence(history)
        gram = self.item_gram + (history_factors.T * extra_confidence) @ history_factors
        return (1 + extra_confidence) * (history_factors @ np.linalg.solve(gram, self.factors[item]))

    def with_items(self, columns: csr_array, histories: csr_array) -> Self | None:
        if self.user_gram is None:
            return None
        return self.append_rows(
            self._solve_factors(columns, self.compute_user_factors(histories), self.user_gram)
        )
