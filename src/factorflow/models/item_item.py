"""The scorer of sparse item-to-item weights."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_array, hstack, vstack

from factorflow.data.block import build_csr, replace_values
from factorflow.linalg.jit import kernel
from factorflow.models.base import Ranking
from factorflow.models.matrices import binarise_matrix
from factorflow.serialization import stored_as


@dataclass(frozen=True)
class ItemItemScorer(Ranking, kind="item-weights"):
    """score(u, j) = Σ weights[i, j] over the items i in u's history. Interaction counts are ignored."""

    weights: csr_array = stored_as("weights")
    """(items, items) float32. The row is the history item and the column is the scored item."""

    def scores(self, histories: csr_array) -> np.ndarray:
        weights = self.weights
        scores = np.zeros((histories.shape[0], weights.shape[1]), np.float32)
        _add_weight_rows(
            histories.indptr, histories.indices, weights.indptr, weights.indices, weights.data, scores
        )
        return scores

    def similarity(self, items: np.ndarray) -> np.ndarray:
        return self.weights[items].toarray()

    def explain(self, history: csr_array, item: int) -> np.ndarray:
        return self.weights[history.indices][:, [item]].toarray().ravel()

    def with_items(self, columns: csr_array, histories: csr_array) -> Self:
        """Appends items, with weights from a damped item → user → new item walk over the given users.

        A new item has no outgoing weights until the next fit.
        """
        interactions = binarise_matrix(histories)
        user_weights = 1 / (np.diff(interactions.indptr) + 10.0)
        incoming = (replace_values(columns, user_weights[columns.indices]) @ interactions).T.tocsr()
        incoming = incoming.multiply(1 / (interactions.sum(axis=0)[:, None] + 10.0))
        item_count = self.weights.shape[0] + columns.shape[0]
        extended = vstack(
            [hstack([self.weights, incoming]), csr_array((columns.shape[0], item_count))], format="csr"
        )
        return replace(self, weights=build_csr(extended.indptr, extended.indices, extended.data, item_count))


@kernel
def _add_weight_rows(
    indptr: np.ndarray,
    history_items: np.ndarray,
    weight_indptr: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    scores: np.ndarray,
) -> None:
    for row in range(len(scores)):
        row_scores = scores[row]
        for item in history_items[indptr[row] : indptr[row + 1]]:
            row_targets = targets[weight_indptr[item] : weight_indptr[item + 1]]
            row_weights = weights[weight_indptr[item] : weight_indptr[item + 1]]
            for n in range(len(row_targets)):
                row_scores[np.uint32(row_targets[n])] += row_weights[n]
