"""The two dense linear sources over the most popular items: a sequential ridge regression, and EASE.

The ridge weights are (SᵀS + λI)⁻¹ SᵀT. A row of S holds the previous RIDGE_WINDOW steps, weighted by 1 /
distance, and the same row of T holds the next item.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.linalg import lapack

from factorflow.data.block import Block
from factorflow.engine.base import add_results
from factorflow.engine.local import LocalEngine
from factorflow.linalg.jit import kernel
from factorflow.linalg.top_k import select_top_k
from factorflow.models.head import (
    build_head_indices,
    compute_gram,
    compute_mean_user_weight,
    select_head,
    solve_ease,
)
from factorflow.models.two_stage.contexts import LONG, MEDIUM, Contexts
from factorflow.models.two_stage.retrieval import Candidates, Eligibility
from factorflow.models.two_stage.sequences import SequenceSelector, TrainingSequences
from factorflow.serialization import Serializable, stored_as

MAX_HEAD_SIZE = 4096
HEAD_SCALE = 4
"""The head has this many items for each square root of the number of events."""
RIDGE_WINDOW = 20
RIDGE_SCALE, RIDGE_DIAGONAL = 0.5, 1.5
"""λ is RIDGE_SCALE × √interactions, and the diagonal of SᵀS is scaled by RIDGE_DIAGONAL, as by dropout."""
RIDGE, EASE_RECENT, EASE_ALL = range(3)
"""The scores of a query."""
FEATURE_COUNT = 6
HEAD_COPIES = 8
"""The peak number of float32 (head, head) arrays during a fit."""


def get_head_size(event_count: int, item_count: int) -> int:
    return min(int(HEAD_SCALE * np.sqrt(event_count)), MAX_HEAD_SIZE, item_count)


@dataclass(frozen=True)
class LinearModels(Serializable, kind="two-stage-linear", since=2):
    head: np.ndarray = stored_as("head")
    """The ascending indices of the head items."""
    weights: np.ndarray = stored_as("weights")
    """(2, head, head) int16: those of the ridge and of EASE, from a history item to a scored item."""
    scales: np.ndarray = stored_as("scales")
    """The float32 value of one unit of each matrix of `weights`."""
    item_count: int = stored_as("item_count")

    @classmethod
    def fit(cls, sequences: TrainingSequences, counts: np.ndarray) -> LinearModels:
        data = sequences.data
        head = select_head(counts, get_head_size(data.summary.event_count, len(data.items)))
        head_indices = build_head_indices(head, sequences.item_count)
        mean_weight = compute_mean_user_weight(data.summary.user_counts)
        solve = partial(_solve_models, float(np.sqrt(len(data))))
        weights, scales = data.by_user.aggregate(
            add_results, solve, _compute_products, sequences.selector, head_indices, mean_weight
        )
        return cls(head, weights, scales, sequences.item_count)

    @cached_property
    def head_indices(self) -> np.ndarray:
        return build_head_indices(self.head, self.item_count)

    def score(self, contexts: Contexts) -> np.ndarray:
        """Returns the (3, queries, head) scores RIDGE, EASE_RECENT and EASE_ALL."""
        return _score_head(contexts, self.head_indices, self.weights, self.scales)

    def retrieve(self, scores: np.ndarray, eligibility: Eligibility, count: int) -> np.ndarray:
        """Returns the `count` best eligible items by (queries, head) `scores`."""
        return _select_eligible(scores, self.head, self.head_indices, eligibility, count)

    def write_features(
        self, contexts: Contexts, scores: np.ndarray, candidates: Candidates, features: np.ndarray
    ) -> None:
        """Writes the three scores, whether the item is in the head, and the last two steps' ridge weights."""
        _gather_scores(
            contexts, candidates, scores, self.head_indices, self.weights[0], self.scales[0], features
        )

    def with_items(self, item_count: int) -> LinearModels:
        return replace(self, item_count=item_count)


def _compute_products(
    block: Block, selector: SequenceSelector, head_indices: np.ndarray, mean_weight: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns a matrix M with SᵀS = M + Mᵀ, TᵀS, and the Gram matrix of EASE."""
    events, size = selector.select_steps(block), int(head_indices.max()) + 1
    matrix = Block.from_events(0, events, len(head_indices), has_ratings=True).matrix
    products = np.zeros((2, size, size), np.float32)
    _accumulate_steps(events.indptr, head_indices[events.items], _tabulate_step_products(), products)
    return products[0], products[1], compute_gram(matrix, head_indices, mean_weight)


def _tabulate_step_products() -> np.ndarray:
    """Element (r, d) is the sum over rows of S of the product of the weights of two steps that are d apart.

    r is the number of steps after the later one, up to RIDGE_WINDOW. So a step costs O(window), not
    O(window²).
    """
    weights = np.pad(1 / np.arange(1, RIDGE_WINDOW + 1), (0, RIDGE_WINDOW + 1))
    products = np.array([weights[k] * weights[k : k + RIDGE_WINDOW + 1] for k in range(RIDGE_WINDOW)])
    products[:, 0] /= 2
    return np.pad(products.cumsum(axis=0), [(1, 0), (0, 0)]).astype(np.float32)


def _solve_models(ridge: float, products: tuple[np.ndarray, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `weights` and the `scales` of `LinearModels`, from the sum of `_compute_products`."""
    steps, targets, gram = products
    tasks = [(_solve_ridge, steps, targets, ridge * RIDGE_SCALE), (solve_ease, gram, ridge / 2)]
    weights, scales = zip(*LocalEngine().distribute(tasks).collect(_solve_and_quantise), strict=True)
    return np.stack(weights), np.array(scales, np.float32)


def _solve_ridge(steps: np.ndarray, targets: np.ndarray, ridge: float) -> np.ndarray:
    gram = steps + steps.T
    np.fill_diagonal(gram, gram.diagonal() * RIDGE_DIAGONAL + ridge)
    factor, _ = lapack.spotrf(gram.T, overwrite_a=True)
    return lapack.spotrs(factor, targets.T, overwrite_b=True)[0]


def _solve_and_quantise(task: tuple) -> tuple[np.ndarray, float]:
    solve, *arguments = task
    weights = solve(*arguments)
    scale = float(max(weights.max(), -weights.min(), 1e-12)) / np.iinfo(np.int16).max
    weights /= scale
    return np.ascontiguousarray(np.rint(weights, out=weights).astype(np.int16)), scale


@kernel
def _accumulate_steps(
    indptr: np.ndarray, head_items: np.ndarray, table: np.ndarray, products: np.ndarray
) -> None:
    window = len(table) - 1
    for row in range(len(indptr) - 1):
        for step in range(indptr[row], indptr[row + 1]):
            item = head_items[step]
            if item < 0:
                continue
            steps, targets = products[0, item], products[1, item]
            weights = table[min(indptr[row + 1] - 1 - step, window)]
            steps[item] += weights[0]
            for distance in range(1, min(window, step - indptr[row]) + 1):
                earlier = head_items[np.uint64(step - distance)]
                if earlier >= 0:
                    steps[np.uint32(earlier)] += weights[distance]
                    targets[np.uint32(earlier)] += np.float32(1) / np.float32(distance)


@kernel
def _score_head(
    contexts: Contexts, head_indices: np.ndarray, weights: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    scores = np.zeros((3, len(contexts.indptr) - 1, weights.shape[1]), np.float32)
    for query in range(scores.shape[1]):
        ridge_scores, recent_scores, all_scores = (
            scores[RIDGE, query],
            scores[EASE_RECENT, query],
            scores[EASE_ALL, query],
        )
        for step, index in enumerate(range(contexts.indptr[query], contexts.indptr[query + 1])):
            item = head_indices[contexts.items[index]]
            if item < 0:
                continue
            if step < RIDGE_WINDOW:
                row, weight = weights[0, item], np.float32(scales[0] / (1 + step))
                for column in range(len(row)):
                    ridge_scores[column] += weight * np.float32(row[column])
            row = weights[1, item]
            recent_weight, weight = (
                scales[1] * contexts.views[index, MEDIUM],
                scales[1] * contexts.views[index, LONG],
            )
            for column in range(len(row)):
                recent_scores[column] += recent_weight * np.float32(row[column])
                all_scores[column] += weight * np.float32(row[column])
    return scores


@kernel
def _select_eligible(
    scores: np.ndarray, head: np.ndarray, head_indices: np.ndarray, eligibility: Eligibility, count: int
) -> np.ndarray:
    blocked_indptr, blocked_items, allowed = eligibility
    top_items, eligible = np.full((len(scores), count), -1, np.int32), np.empty((1, len(head)), np.float32)
    for query in range(len(scores)):
        for column in range(len(head)):
            eligible[0, column] = scores[query, column] if scores[query, column] > 0 else -np.inf
        if len(allowed):
            for column in range(len(head)):
                if not allowed[head[column]]:
                    eligible[0, column] = -np.inf
        for item in blocked_items[blocked_indptr[query] : blocked_indptr[query + 1]]:
            if head_indices[item] >= 0:
                eligible[0, head_indices[item]] = -np.inf
        for rank, column in enumerate(select_top_k(eligible, count)[0][0]):
            top_items[query, rank] = head[column] if column >= 0 else -1
    return top_items


@kernel
def _gather_scores(
    contexts: Contexts,
    candidates: Candidates,
    scores: np.ndarray,
    head_indices: np.ndarray,
    ridge_weights: np.ndarray,
    ridge_scale: float,
    features: np.ndarray,
) -> None:
    for query in range(len(candidates.indptr) - 1):
        last_items = contexts.items[contexts.indptr[query] : contexts.indptr[query + 1]][:2]
        for candidate in range(candidates.indptr[query], candidates.indptr[query + 1]):
            column = head_indices[candidates.items[candidate]]
            if column < 0:
                continue
            for index in range(3):
                features[candidate, index] = scores[index, query, column]
            features[candidate, 3] = 1
            for step, item in enumerate(last_items):
                if head_indices[item] >= 0:
                    features[candidate, 4 + step] = ridge_scale * ridge_weights[head_indices[item], column]
