"""EASE (Steck, 2019) for the most popular items, and a random walk for the long tail."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from pydantic import Field, PositiveFloat
from scipy.sparse import csr_array

from factorflow.data.block import Block, build_csr
from factorflow.data.dataset import Dataset
from factorflow.engine.base import add_results
from factorflow.linalg.jit import kernel
from factorflow.linalg.simd import LANES, broadcast, load_vector, pad_columns, store_vector
from factorflow.models.base import Ranker, Ranking
from factorflow.models.head import (
    build_head_indices,
    compute_gram,
    compute_mean_user_weight,
    select_head,
    select_head_columns,
    solve_ease,
)
from factorflow.models.item_item import ItemItemScorer
from factorflow.models.random_walk import compute_random_walk_weights, estimate_random_walk_bytes
from factorflow.models.rankers.popular import PopularityScorer
from factorflow.serialization import stored_as

POPULARITY_WEIGHT = 0.05  # the weight of popularity, which orders the items for a short history
STRIP_WIDTH = 4 * LANES
HEAD_COPIES = 5  # the Gram matrix, the weights, and three intermediate layouts


class Ease(Ranker):
    """scores(u) = A[u] B, where A is the binary interaction matrix.

    Among the `head` most popular items, column j of B is the ridge regression of column j of A on the other
    columns, with very active users down-weighted. That costs O(head³), so a pair that involves any other item
    gets its probability in a two-step random walk, item → user → item, which has the same scale. An empty
    history gives scores proportional to popularity.
    """

    head: int | None = Field(None, ge=1, le=30_000)
    """The number of most popular items that get exact weights. If empty, it is 2,048 to 4,096, depending on
    the number of interactions.
    """
    regularisation: PositiveFloat | None = None
    """The ridge penalty. If empty, it is half the square root of the number of interactions."""

    def fit(self, data: Dataset, rng: np.random.Generator) -> EaseScorer:
        counts, ridge = data.summary.item_counts, self.regularisation or np.sqrt(len(data)) / 2
        head = select_head(counts, self._get_head_size(data))
        head_indices = build_head_indices(head, len(counts))
        mean_weight = compute_mean_user_weight(data.summary.user_counts)
        weights = data.by_user.aggregate(
            add_results, partial(_solve_head, ridge), _compute_block_gram, head_indices, mean_weight
        )
        return EaseScorer(
            head,
            _align_strips(weights),
            ItemItemScorer(compute_random_walk_weights(data, head_indices >= 0, ridge)),
            PopularityScorer.from_dataset(data),
        )

    def estimate_driver_bytes(self, data: Dataset) -> int:
        head_size = self._get_head_size(data)
        return HEAD_COPIES * 4 * head_size**2 + (
            estimate_random_walk_bytes(data) if head_size < len(data.items) else 0
        )

    def _get_head_size(self, data: Dataset) -> int:
        return min(self.head or int(np.clip(2 * np.sqrt(len(data)), 2048, 4096)), len(data.items))


def _compute_block_gram(block: Block, head_indices: np.ndarray, mean_weight: float) -> np.ndarray:
    return compute_gram(block.matrix, head_indices, mean_weight)


def _solve_head(ridge: float, gram: np.ndarray) -> np.ndarray:
    """Returns B as (strips, head, STRIP_WIDTH): a strip of columns stays in the CPU cache across users."""
    weights = pad_columns(solve_ease(gram, ridge), spare=-len(gram) % STRIP_WIDTH)
    return np.ascontiguousarray(weights.reshape(len(weights), -1, STRIP_WIDTH).transpose(1, 0, 2))


def _align_strips(strips: np.ndarray) -> np.ndarray:
    return pad_columns(strips.reshape(-1, STRIP_WIDTH)).reshape(strips.shape)


@dataclass(frozen=True)
class EaseScorer(Ranking, kind="ease"):
    """The sum of dense head weights, sparse tail weights and a small popularity term."""

    head: np.ndarray = stored_as("head")
    """The ascending indices of the head items."""
    strips: np.ndarray = stored_as("strips")
    """The head weights, in the layout that `_solve_head` returns."""
    tail: ItemItemScorer = stored_as("tail")
    popularity: PopularityScorer = stored_as("bestsellers")

    @cached_property
    def _head_indices(self) -> np.ndarray:
        return build_head_indices(self.head, len(self.popularity.user_fractions))

    def _add_head_scores(self, scores: np.ndarray, histories: csr_array, columns: np.ndarray) -> np.ndarray:
        """Adds the head weights to `scores` in place. `columns` holds each head item's column in `scores`."""
        interactions = select_head_columns(histories, self._head_indices, len(self.head))
        _accumulate_head_scores(
            interactions.indptr, interactions.indices, self.strips, np.array(columns, np.int32), scores
        )
        return scores

    def scores(self, histories: csr_array) -> np.ndarray:
        scores = self._add_head_scores(self.tail.scores(histories), histories, self.head)
        scores += POPULARITY_WEIGHT * self.popularity.user_fractions
        return scores

    def score_candidates(
        self, histories: csr_array, depth: int, allowed: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        tail_weights = self.tail.weights[histories.indices]
        reachable_items = np.concatenate([self.head, histories.indices, tail_weights.indices])
        items = self.popularity.add_most_popular(reachable_items, depth, allowed)
        columns = np.searchsorted(items, tail_weights.indices)
        scores = build_csr(
            tail_weights.indptr[histories.indptr], columns, tail_weights.data, len(items)
        ).toarray()
        scores = self._add_head_scores(scores, histories, np.searchsorted(items, self.head))
        scores += POPULARITY_WEIGHT * self.popularity.user_fractions[items]
        return items, scores

    def similarity(self, items: np.ndarray) -> np.ndarray:
        interactions = build_csr(
            np.arange(len(items) + 1), items, np.ones(len(items)), len(self._head_indices)
        )
        return self._add_head_scores(self.tail.scores(interactions), interactions, self.head)

    def explain(self, history: csr_array, item: int) -> np.ndarray:
        contributions = self.tail.explain(history, item)
        head_indices, head_index = self._head_indices[history.indices], self._head_indices[item]
        if head_index >= 0:
            contributions += np.where(
                head_indices >= 0,
                self.strips[head_index // STRIP_WIDTH, head_indices, head_index % STRIP_WIDTH],
                0,
            )
        return contributions

    def with_items(self, columns: csr_array, histories: csr_array) -> Self:
        return replace(
            self,
            tail=self.tail.with_items(columns, histories),
            popularity=self.popularity.with_items(columns, histories),
        )


@kernel
def _accumulate_head_scores(
    indptr: np.ndarray, head_indices: np.ndarray, strips: np.ndarray, head: np.ndarray, scores: np.ndarray
) -> None:
    sums = np.empty(STRIP_WIDTH, np.float32)
    for strip_index in range(len(strips)):
        strip, items = strips[strip_index], head[strip_index * STRIP_WIDTH : (strip_index + 1) * STRIP_WIDTH]
        for row in range(len(scores)):
            a = b = c = d = broadcast(0.0)
            for head_index in head_indices[indptr[row] : indptr[row + 1]]:
                offset = head_index * STRIP_WIDTH
                a += load_vector(strip, offset)
                b += load_vector(strip, offset + LANES)
                c += load_vector(strip, offset + 2 * LANES)
                d += load_vector(strip, offset + 3 * LANES)
            for vector_index, total in enumerate((a, b, c, d)):
                store_vector(sums, vector_index * LANES, total)
            for n in range(len(items)):
                scores[row, np.uint32(items[n])] += sums[n]
