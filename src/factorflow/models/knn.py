"""k-nearest-neighbour models: the neighbour search, and the scorers that average neighbours' residuals."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, Self

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt
from scipy.sparse import csr_array

from factorflow.data.block import Block, compute_block_bounds, replace_values
from factorflow.engine.base import Engine
from factorflow.linalg.similarity import CHUNK_CELLS, iterate_overlaps, select_neighbours
from factorflow.linalg.sparse import RowIntersector
from factorflow.models.base import Model, Scorer
from factorflow.models.factorization import FactorScorer, compute_residuals, predict_baseline
from factorflow.models.matrices import map_row_blocks, remove_column, remove_row, stack_rows, transpose_matrix
from factorflow.serialization import Serializable, stored_as

Similarity = Literal["pearson-baseline", "pearson", "adjusted-cosine", "cosine"]


def centre_ratings(
    similarity: Similarity, ratings: csr_array, residuals: csr_array, column_means: np.ndarray
) -> csr_array:
    """Returns the matrix in which the cosine between two rows equals the given `similarity`."""
    if similarity == "pearson":
        block = Block(0, ratings)
        means = block.sum_rows(ratings.data) / np.maximum(block.counts, 1)
        return replace_values(ratings, ratings.data - np.repeat(means, block.counts))
    if similarity == "adjusted-cosine":
        return replace_values(ratings, ratings.data - column_means[ratings.indices])
    return residuals if similarity == "pearson-baseline" else ratings


def find_sparse_neighbours(
    rows: csr_array, columns: csr_array, shrinkage: float, max_neighbours: int, start: int | None = None
) -> csr_array:
    """Finds each row's nearest rows in the matrix whose transpose is `columns`, most similar first.

    The similarity is the cosine over the n columns that two rows share, times n / (n + shrinkage). If `rows`
    is a slice of that matrix, pass its first index as `start` to exclude each row itself.
    """
    chunks = []
    for pairs in iterate_overlaps(rows, columns, start):
        norms = np.sqrt(pairs.row_squares) * np.sqrt(pairs.other_squares) * (pairs.counts + shrinkage)
        similarity = pairs.products * pairs.counts / np.maximum(norms, np.float32(1e-30))
        chunks.append(select_neighbours(similarity, pairs.others, max_neighbours, columns.shape[1]))
    return stack_rows(chunks)


def build_sparse_neighbour_graph(
    engine: Engine, rows: csr_array, shrinkage: float, max_neighbours: int
) -> csr_array:
    """Runs `find_sparse_neighbours` among all `rows` on the engine. Returns (rows, rows) similarities."""
    return stack_rows(
        map_row_blocks(
            engine, rows, transpose_matrix(rows), _find_block_neighbours, shrinkage, max_neighbours
        )
    )


def _find_block_neighbours(
    block: Block, columns: csr_array, shrinkage: float, max_neighbours: int
) -> csr_array:
    return find_sparse_neighbours(block.matrix, columns, shrinkage, max_neighbours, block.start)


def find_dense_neighbours(
    queries: np.ndarray, unit_vectors: np.ndarray, max_neighbours: int, start: int | None = None
) -> csr_array:
    """Finds each query's nearest `unit_vectors` by cosine, most similar first.

    If `queries` is a slice of `unit_vectors`, pass its first index as `start` to exclude each row itself.
    """
    vector_count, chunks = len(unit_vectors), []
    chunk_size = max(CHUNK_CELLS // max(vector_count, 1), 16)
    for chunk_start in range(0, max(len(queries), 1), chunk_size):
        cosines = queries[chunk_start : chunk_start + chunk_size] @ unit_vectors.T
        if start is not None:
            np.fill_diagonal(cosines[:, start + chunk_start :], 0)
        chunks.append(select_neighbours(cosines, np.arange(vector_count), max_neighbours, vector_count))
    return stack_rows(chunks)


def build_dense_neighbour_graph(engine: Engine, unit_vectors: np.ndarray, max_neighbours: int) -> csr_array:
    """Runs `find_dense_neighbours` among all `unit_vectors` on the engine. Returns (n, n) similarities."""
    bounds = compute_block_bounds(np.ones(len(unit_vectors), int), engine.parallelism).tolist()
    return stack_rows(
        engine.distribute(list(pairwise(bounds))).collect(
            _find_range_neighbours, unit_vectors, max_neighbours
        )
    )


def _find_range_neighbours(
    row_range: tuple[int, int], unit_vectors: np.ndarray, max_neighbours: int
) -> csr_array:
    return find_dense_neighbours(unit_vectors[slice(*row_range)], unit_vectors, max_neighbours, row_range[0])


@dataclass(frozen=True)
class NeighbourAggregator(Serializable, kind="vote"):
    """Σ similarity · residual / (Σ similarity + damping), over the nearest neighbours with a residual."""

    max_neighbours: int = stored_as("most")
    damping: float = stored_as("damping")

    def average_residuals(
        self,
        neighbours: csr_array,
        neighbour_rows: np.ndarray,
        residuals: csr_array,
        residual_rows: np.ndarray,
    ) -> np.ndarray:
        """Averages each selected row of `residuals`, weighted by the paired row of `neighbours`."""

        def compute_terms(
            neighbour_offsets: np.ndarray, rating_offsets: np.ndarray
        ) -> tuple[np.ndarray, np.ndarray]:
            weights = neighbours.data.take(neighbour_offsets)
            return weights * residuals.data.take(rating_offsets), weights

        weighted_sums, weights = RowIntersector(neighbours, residuals, self.max_neighbours).sum_terms(
            neighbour_rows, residual_rows, compute_terms
        )
        return weighted_sums / np.maximum(weights + self.damping, 1e-30)


class KnnModel(Model, ABC):
    """The settings that the k-nearest-neighbour rating models share."""

    neighbours: PositiveInt = 30
    """The maximum number of neighbours in a prediction: the most similar ones that have a rating."""
    kept: PositiveInt = 300
    """The number of neighbours stored for each user or item."""
    damping: NonNegativeFloat = 0.1
    """Added to the sum of the neighbours' similarities, so that a few weak neighbours have little effect."""

    @property
    def aggregator(self) -> NeighbourAggregator:
        return NeighbourAggregator(self.neighbours, self.damping)


@dataclass(frozen=True)
class ItemNeighbourhoodScorer(Scorer, ABC):
    """A scorer that combines the user's residuals on an item's neighbours. `base` gives the baseline."""

    base: FactorScorer = stored_as("base")
    residuals: csr_array = stored_as("residuals")
    """(users, items) ratings minus the baseline."""
    neighbours: csr_array = stored_as("neighbours")
    """(items, items) similarities, each row in descending order."""

    def fold_in(self, rows: csr_array) -> Self:
        base = self.base.fold_in(rows)
        return replace(self, base=base, residuals=compute_residuals(base, rows))

    def without_user(self, user: int) -> Self:
        return replace(self, base=self.base.without_user(user), residuals=remove_row(self.residuals, user))

    def similarity(self, items: np.ndarray) -> np.ndarray | None:
        return self.neighbours[items].toarray()

    def get_diagnostics(self) -> dict[str, np.ndarray]:
        return self.base.get_diagnostics()


@dataclass(frozen=True)
class ItemKnnScorer(ItemNeighbourhoodScorer, kind="item-votes"):
    """The baseline plus the weighted average of the user's residuals on similar items."""

    aggregator: NeighbourAggregator = stored_as("vote")

    def predict(self, users: np.ndarray, items: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
        mean_residuals = self.aggregator.average_residuals(self.neighbours, items, self.residuals, users)
        return predict_baseline(self.base, users, items) + mean_residuals

    def explain(self, user: int, history: csr_array, item: int) -> np.ndarray:
        user_residuals = compute_residuals(self.base, history, user)
        matcher = RowIntersector(self.neighbours, user_residuals, self.aggregator.max_neighbours)
        _, _, neighbour_offsets, rating_offsets = matcher.intersect_pair(item, 0)
        similarities = self.neighbours.data[neighbour_offsets]
        weights = similarities / (similarities.sum() + self.aggregator.damping)
        return np.bincount(rating_offsets, weights, user_residuals.nnz) * user_residuals.data


class NeighbourIndex(Serializable, ABC):
    """Searches the training users for the neighbours of a folded-in user."""

    @abstractmethod
    def find_neighbours(self, rows: csr_array, folded_scorer: FactorScorer) -> csr_array:
        """Returns (rows, training users) similarities. `folded_scorer` is the base scorer of `rows`."""

    @abstractmethod
    def without_user(self, user: int) -> Self:
        """Returns a copy without the training user at index `user`."""


@dataclass(frozen=True)
class UserKnnScorer(Scorer, kind="user-votes"):
    """The baseline plus the weighted average of similar users' residuals on the item."""

    base: FactorScorer = stored_as("base")
    residuals: csr_array = stored_as("residuals")
    """(items, training users) ratings minus the baseline."""
    neighbours: csr_array = stored_as("neighbours")
    """(users, training users) similarities, each row in descending order."""
    aggregator: NeighbourAggregator = stored_as("vote")
    neighbour_index: NeighbourIndex = stored_as("finder")
    users_are_neighbours: bool = stored_as("users_vote", default=True)
    """True if this scorer's users are the training users, and False if they are folded in."""

    def predict(self, users: np.ndarray, items: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
        mean_residuals = self.aggregator.average_residuals(self.neighbours, users, self.residuals, items)
        return predict_baseline(self.base, users, items) + mean_residuals

    def fold_in(self, rows: csr_array) -> Self:
        base = self.base.fold_in(rows)
        return replace(
            self,
            base=base,
            neighbours=self.neighbour_index.find_neighbours(rows, base),
            users_are_neighbours=False,
        )

    def without_user(self, user: int) -> Self:
        remaining = replace(
            self, base=self.base.without_user(user), neighbours=remove_row(self.neighbours, user)
        )
        if not self.users_are_neighbours:
            return remaining
        return replace(
            remaining,
            residuals=remove_column(self.residuals, user),
            neighbours=remove_column(remaining.neighbours, user),
            neighbour_index=self.neighbour_index.without_user(user),
        )

    def similarity(self, items: np.ndarray) -> np.ndarray | None:
        return self.base.similarity(items)

    def get_diagnostics(self) -> dict[str, np.ndarray]:
        return self.base.get_diagnostics()
