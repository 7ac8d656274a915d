"""PureSVD (Cremonesi, Koren and Turrin, 2010)."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import PositiveInt
from scipy.sparse import csr_array

from factorflow.data.dataset import Dataset
from factorflow.linalg.svd import SparsePlusLowRank, compute_truncated_svd
from factorflow.models.base import Ranker
from factorflow.models.factorization import FactorRanking
from factorflow.models.matrices import binarise_block, binarise_matrix
from factorflow.serialization import stored_as


class PureSvd(Ranker):
    """scores(u) = A[u] V Vᵀ, with V from the truncated SVD of the binary interaction matrix A.

    An empty history gives scores of zero.
    """

    k: PositiveInt = 20
    """The number of singular values to keep."""

    def fit(self, data: Dataset, rng: np.random.Generator) -> PureSvdScorer:
        matrix = SparsePlusLowRank.from_sparse(data.by_user.map(binarise_block), data.shape)
        svd = compute_truncated_svd(matrix, self.resolve_rank(data), rng, tolerance=1e-3)
        return PureSvdScorer(svd.v.astype(np.float32), svd.s)


@dataclass(frozen=True)
class PureSvdScorer(FactorRanking, kind="pure-svd"):
    """Projects a binary history onto the right singular vectors V, which `factors` holds."""

    singular_values: np.ndarray = stored_as("singular_values")

    def compute_user_factors(self, histories: csr_array) -> np.ndarray:
        return binarise_matrix(histories) @ self.factors

    def explain(self, history: csr_array, item: int) -> np.ndarray:
        return self.factors[history.indices] @ self.factors[item]

    def with_items(self, columns: csr_array, histories: csr_array) -> Self:
        new_factors = (
            binarise_matrix(columns)
            @ self.compute_user_factors(histories)
            / np.maximum(self.singular_values**2, 1e-12)
        )
        return self.append_rows(new_factors)
