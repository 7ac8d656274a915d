"""User-based nearest neighbours (Resnick et al., 1994)."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt
from scipy.sparse import csr_array

from factorflow.data.dataset import Dataset
from factorflow.models.factorization import FactorScorer, compute_residuals
from factorflow.models.knn import (
    KnnModel,
    NeighbourIndex,
    Similarity,
    UserKnnScorer,
    build_sparse_neighbour_graph,
    centre_ratings,
    find_sparse_neighbours,
)
from factorflow.models.limits import collect_pairwise_input
from factorflow.models.matrices import remove_column, transpose_matrix
from factorflow.models.rating.bias import Bias
from factorflow.serialization import stored_as


class UserKnn(KnnModel):
    """prediction(u, i) = b[u, i] + Σ s[u, v] (r[v, i] − b[v, i]) / (Σ s[u, v] + damping)

    b is the prediction of `bias`, and v runs over the users most similar to u who have rated i.
    An unknown user or item gets b.
    """

    similarity: Similarity = "pearson-baseline"
    """The cosine of ratings centred on the baseline (pearson-baseline), the user's mean (pearson), the item's
    mean (adjusted-cosine) or zero (cosine).
    """
    shrinkage: NonNegativeFloat = 300
    """A similarity computed from n common items is multiplied by n / (n + shrinkage)."""
    neighbours: PositiveInt = 50
    """The maximum number of neighbours in a prediction: the most similar users who rated the item."""
    kept: PositiveInt = 500
    """The number of neighbours stored for each user."""

    def fit(self, data: Dataset, rng: np.random.Generator) -> UserKnnScorer:
        ratings = collect_pairwise_input(data, data.summary.item_counts, "user-knn")
        base, item_means = Bias().fit(data, rng), data.summary.item_means
        residuals = compute_residuals(base, ratings)
        user_vectors = centre_ratings(self.similarity, ratings, residuals, item_means)
        neighbours = build_sparse_neighbour_graph(data.engine, user_vectors, self.shrinkage, self.kept)
        neighbour_index = SparseNeighbourIndex(
            transpose_matrix(user_vectors), item_means, self.similarity, self.shrinkage, self.kept
        )
        return UserKnnScorer(base, transpose_matrix(residuals), neighbours, self.aggregator, neighbour_index)


@dataclass(frozen=True)
class SparseNeighbourIndex(NeighbourIndex, kind="shared-ratings"):
    """Finds neighbours by the similarity of their ratings on common items."""

    centred_ratings: csr_array = stored_as("voters")
    """(items, training users) ratings, centred as `similarity` requires."""
    item_means: np.ndarray = stored_as("item_means")
    similarity: Similarity = stored_as("similarity")
    shrinkage: float = stored_as("shrinkage")
    max_neighbours: int = stored_as("kept")

    def find_neighbours(self, rows: csr_array, folded_scorer: FactorScorer) -> csr_array:
        user_vectors = centre_ratings(
            self.similarity, rows, compute_residuals(folded_scorer, rows), self.item_means
        )
        return find_sparse_neighbours(user_vectors, self.centred_ratings, self.shrinkage, self.max_neighbours)

    def without_user(self, user: int) -> Self:
        return replace(self, centred_ratings=remove_column(self.centred_ratings, user))
