"""Weighted Slope One (Lemire and Maclachlan, 2005)."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from factorflow.data.block import Block, replace_values
from factorflow.data.dataset import Dataset
from factorflow.linalg.similarity import build_masked_csr, iterate_overlaps
from factorflow.linalg.sparse import RowIntersector
from factorflow.models.base import Model, Scorer
from factorflow.models.factorization import FactorScorer
from factorflow.models.limits import check_size_limit, collect_pairwise_input, count_comparisons
from factorflow.models.matrices import map_row_blocks, remove_row, stack_rows, transpose_matrix
from factorflow.models.rating.bias import Bias
from factorflow.serialization import stored_as

MAX_PAIRS = 200_000_000


class SlopeOne(Model):
    """prediction(u, i) = Σ n[i, j] (r[u, j] + d[i, j]) / Σ n[i, j], over the items j that u has rated.

    n[i, j] users have rated both items, and d[i, j] is how much higher they rated i, on average.
    Where no such j exists, as for an unknown user or item, the prediction is that of `bias`.
    """

    def fit(self, data: Dataset, rng: np.random.Generator) -> SlopeOneScorer:
        counts = data.summary.user_counts
        pairs = min(len(data.items) ** 2, count_comparisons(counts))
        check_size_limit(MAX_PAIRS, pairs, "slope-one would store up to {} pairs of items")
        ratings = collect_pairwise_input(data, counts, "slope-one")
        # The overlap kernel sums squares, so square roots as input give sums of ratings.
        sqrt_ratings = replace_values(ratings, np.sqrt(ratings.data - np.float32(data.summary.min_rating)))
        pair_counts, differences = zip(
            *map_row_blocks(data.engine, transpose_matrix(sqrt_ratings), sqrt_ratings, _compute_differences),
            strict=True,
        )
        return SlopeOneScorer(
            Bias().fit(data, rng), ratings, stack_rows(pair_counts), np.concatenate(differences)
        )


def _compute_differences(block: Block, sqrt_ratings: csr_array) -> tuple[csr_array, np.ndarray]:
    pair_counts, differences = [], []
    for pairs in iterate_overlaps(block.matrix, sqrt_ratings, block.start):
        mask = pairs.counts > 0
        pair_counts.append(build_masked_csr(pairs.counts, pairs.others, mask, sqrt_ratings.shape[1]))
        differences.append((pairs.row_squares - pairs.other_squares)[mask] / pair_counts[-1].data)
    return stack_rows(pair_counts), np.concatenate(differences)


@dataclass(frozen=True)
class SlopeOneScorer(Scorer, kind="slopes"):
    """The fitted Slope One tables. `base` predicts the pairs that they do not cover."""

    base: FactorScorer = stored_as("base")
    ratings: csr_array = stored_as("ratings")
    """(users, items) ratings."""
    pair_counts: csr_array = stored_as("shared")
    """(items, items) n: the number of users who rated both items."""
    differences: np.ndarray = stored_as("differences")
    """d: the mean rating difference, for each entry of `pair_counts`."""

    def predict(self, users: np.ndarray, items: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
        def compute_terms(
            rating_offsets: np.ndarray, pair_offsets: np.ndarray
        ) -> tuple[np.ndarray, np.ndarray]:
            weights = self.pair_counts.data.take(pair_offsets)
            return weights * (
                self.ratings.data.take(rating_offsets) + self.differences.take(pair_offsets)
            ), weights

        weighted_sums, weights = RowIntersector(self.ratings, self.pair_counts).sum_terms(
            users, items, compute_terms
        )
        return np.divide(weighted_sums, weights, out=self.base.predict(users, items), where=weights > 0)

    def fold_in(self, rows: csr_array) -> Self:
        return replace(self, base=self.base.fold_in(rows), ratings=rows)

    def without_user(self, user: int) -> Self:
        return replace(self, base=self.base.without_user(user), ratings=remove_row(self.ratings, user))

    def explain(self, user: int, history: csr_array, item: int) -> np.ndarray:
        _, _, rating_offsets, pair_offsets = RowIntersector(history, self.pair_counts).intersect_pair(0, item)
        weights = self.pair_counts.data[pair_offsets]
        above_mean = history.data[rating_offsets] + self.differences[pair_offsets] - self.base.mean
        return np.bincount(rating_offsets, above_mean * weights / weights.sum(), history.nnz)
