"""Item-based nearest neighbours (Sarwar et al., 2001)."""

import numpy as np
from pydantic import NonNegativeFloat
from scipy.sparse import csr_array

from factorflow.data.dataset import Dataset
from factorflow.models.factorization import compute_residuals
from factorflow.models.knn import (
    ItemKnnScorer,
    KnnModel,
    Similarity,
    build_sparse_neighbour_graph,
    centre_ratings,
)
from factorflow.models.limits import collect_pairwise_input
from factorflow.models.matrices import transpose_matrix
from factorflow.models.rating.bias import Bias


class ItemKnn(KnnModel):
    """prediction(u, i) = b[u, i] + Σ s[i, j] (r[u, j] − b[u, j]) / (Σ s[i, j] + damping)

    b is the prediction of `bias`, and j runs over the items most similar to i that u has rated.
    An unknown user or item gets b.
    """

    similarity: Similarity = "pearson-baseline"
    """The cosine of ratings centred on the baseline (pearson-baseline), the item's mean (pearson), the user's
    mean (adjusted-cosine) or zero (cosine).
    """
    shrinkage: NonNegativeFloat = 300
    """A similarity computed from n common users is multiplied by n / (n + shrinkage)."""

    def fit(self, data: Dataset, rng: np.random.Generator) -> ItemKnnScorer:
        return self.fit_matrix(data, collect_pairwise_input(data, data.summary.user_counts, "item-knn"), rng)

    def fit_matrix(self, data: Dataset, ratings: csr_array, rng: np.random.Generator) -> ItemKnnScorer:
        """Fits on `ratings`, the collected matrix of `data`, for models that reuse the item neighbours."""
        base = Bias().fit(data, rng)
        residuals = compute_residuals(base, ratings)
        item_vectors = centre_ratings(
            self.similarity, transpose_matrix(ratings), transpose_matrix(residuals), data.summary.user_means
        )
        return ItemKnnScorer(
            base,
            residuals,
            build_sparse_neighbour_graph(data.engine, item_vectors, self.shrinkage, self.kept),
            self.aggregator,
        )
