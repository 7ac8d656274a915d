"""Sparse linear item weights (Ning and Karypis, 2011)."""

from itertools import pairwise

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from scipy.sparse import csr_array

from factorflow.data.block import Block, compute_block_bounds, filter_entries, replace_values
from factorflow.data.dataset import Dataset
from factorflow.linalg.jit import kernel
from factorflow.linalg.similarity import (
    CHUNK_CELLS,
    CsrArrays,
    get_csr_arrays,
    iterate_overlaps,
    select_neighbours,
)
from factorflow.models.base import Ranker
from factorflow.models.item_item import ItemItemScorer
from factorflow.models.limits import SCALABLE_RANKER, check_size_limit, collect_pairwise_input
from factorflow.models.matrices import map_row_blocks, stack_rows, transpose_matrix

MAX_ITEMS = 15_000
MAX_SWEEPS, TOLERANCE = 100, 1e-5


class Slim(Ranker):
    """scores(u) = A[u] W, where A is the binary interaction matrix.

    Column j of W minimises ½‖a[j] − A w‖² + ½ ridge ‖w‖² + lasso ‖w‖₁, with w ≥ 0 and w[j] = 0. Only the
    items most similar to j are candidates, as in the paper's fsSLIM. An empty history gives scores of zero.
    """

    lasso: NonNegativeFloat = 0.5
    """The L1 penalty, which makes the weights sparse. Its unit is a number of users."""
    regularisation: PositiveFloat | None = None
    """The ridge penalty. If empty, it is half the square root of the number of interactions."""
    candidates: PositiveInt = 200
    """The number of candidate predictors for each item: its nearest items by cosine."""

    def fit(self, data: Dataset, rng: np.random.Generator) -> ItemItemScorer:
        cost_template = "slim would hold a count for every pair of {} items"
        check_size_limit(MAX_ITEMS, len(data.items), cost_template, SCALABLE_RANKER)
        interactions = collect_pairwise_input(data, data.summary.user_counts, "slim", SCALABLE_RANKER)
        gram = np.concatenate(
            map_row_blocks(data.engine, transpose_matrix(interactions), interactions, _count_cooccurrences)
        )
        ridge = self.regularisation or np.sqrt(len(data)) / 2
        item_ranges = pairwise(
            compute_block_bounds(np.ones(len(gram), int), data.engine.parallelism).tolist()
        )
        columns = data.engine.distribute(list(item_ranges)).collect(_fit_columns, gram, self, float(ridge))
        return ItemItemScorer(transpose_matrix(stack_rows(columns)))


def _count_cooccurrences(block: Block, interactions: csr_array) -> np.ndarray:
    gram = np.zeros((block.matrix.shape[0], interactions.shape[1]), np.float32)
    for pairs in iterate_overlaps(block.matrix, interactions):
        nonzero = np.nonzero(pairs.counts)
        gram[pairs.rows][nonzero[0], pairs.others[nonzero]] = pairs.counts[nonzero]
    return gram


def _fit_columns(item_range: tuple[int, int], gram: np.ndarray, settings: Slim, ridge: float) -> csr_array:
    """Returns the columns of W in `item_range`, as the rows of a sparse matrix."""
    item_count, chunks = len(gram), []
    chunk_size, norms = max(CHUNK_CELLS // item_count, 1), np.sqrt(gram.diagonal())
    for start in range(*item_range, chunk_size):
        cooccurrences = gram[start : min(start + chunk_size, item_range[1])]
        # A co-occurrence count of at most `lasso` always gives a weight of zero.
        cosines = np.where(cooccurrences > settings.lasso, cooccurrences / norms, 0)
        np.fill_diagonal(cosines[:, start:], 0)
        candidates = select_neighbours(cosines, np.arange(item_count), settings.candidates, item_count)
        weights = _solve_elastic_nets(get_csr_arrays(candidates), gram, start, settings.lasso, ridge)
        chunks.append(filter_entries(weights > 0, replace_values(candidates, weights)))
    return stack_rows(chunks)


@kernel
def _solve_elastic_nets(
    candidates: CsrArrays, gram: np.ndarray, start: int, lasso: float, ridge: float
) -> np.ndarray:
    """Fits each row's weights by coordinate descent. `correlations` is Aᵀ(a[j] − A w) for its candidates."""
    indptr, indices, _ = candidates
    all_weights = np.zeros(len(indices), np.float32)
    for row in range(len(indptr) - 1):
        items, weights = indices[indptr[row] : indptr[row + 1]], all_weights[indptr[row] : indptr[row + 1]]
        candidate_count = len(items)
        candidate_gram = np.empty((candidate_count, candidate_count), np.float32)
        correlations = np.empty(candidate_count, np.float32)
        for m in range(candidate_count):
            correlations[m] = gram[start + row, items[m]]
            for n in range(candidate_count):
                candidate_gram[m, n] = gram[items[m], items[n]]
        for _sweep in range(MAX_SWEEPS):
            max_change = 0.0
            for m in range(candidate_count):
                weight = max(
                    (correlations[m] + candidate_gram[m, m] * weights[m] - lasso)
                    / (candidate_gram[m, m] + ridge),
                    0,
                )
                change = np.float32(weight - weights[m])
                if change:
                    weights[m], max_change = weight, max(max_change, abs(float(change)))
                    for n in range(candidate_count):
                        correlations[n] -= change * candidate_gram[m, n]
            if max_change < TOLERANCE:
                break
    return all_weights
