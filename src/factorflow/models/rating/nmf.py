"""Non-negative matrix factorisation, fitted to the observed ratings only."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from scipy.sparse import csr_array

from factorflow.data.block import Block, replace_values
from factorflow.data.dataset import Dataset
from factorflow.linalg.jit import kernel
from factorflow.linalg.similarity import CsrArrays, get_csr_arrays
from factorflow.models.base import Model
from factorflow.models.factorization import Embeddings, FactorScorer, FoldInSolver
from factorflow.runtime import track_progress
from factorflow.serialization import stored_as

TRAINING_SWEEPS, FOLD_IN_SWEEPS = 2, 200
TOP_ITEM_COUNT = 10


class Nmf(Model):
    """prediction(u, i) = minimum rating + p[u] · q[i], where all factors are non-negative.

    Users and items are refitted alternately by coordinate descent (Cichocki and Phan, 2009). Each row is
    regularised towards its side's mean row, which is also what an unknown user or item gets.
    """

    k: PositiveInt = 15
    """The number of latent factors."""
    iterations: PositiveInt = 20
    """The number of alternating updates of the user and item factors."""
    regularisation: PositiveFloat = 0.03
    """The L2 penalty on a row's distance from the mean row, per rating."""
    ridge: PositiveFloat = 10.0
    """An additional L2 penalty on that distance, independent of the row's rating count."""

    def fit(self, data: Dataset, rng: np.random.Generator) -> NmfScorer:
        k, summary = self.resolve_rank(data), data.summary
        initial_scale = np.sqrt((summary.mean - summary.min_rating) / k)
        factors = [
            (initial_scale * rng.uniform(0.5, 1.5, (count, k))).astype(np.float32) for count in data.shape
        ]
        penalty, rmse_history = (
            (self.ridge * summary.standard_deviation, self.regularisation * summary.standard_deviation),
            [],
        )
        for _ in track_progress(range(self.iterations), "Alternating"):
            for side, blocks in enumerate((data.by_user, data.by_item)):
                solver = NonNegativeFoldIn(_compute_mean_row(factors[side]), *penalty)
                results = blocks.collect(
                    _refit_block, solver, summary.min_rating, factors[side], factors[1 - side]
                )
                factors[side] = np.concatenate([rows for rows, _ in results])
            rmse_history.append(np.sqrt(sum(squared_error for _, squared_error in results) / len(data)))
        users, items = (Embeddings.from_arrays(np.zeros(len(rows)), rows) for rows in factors)
        user_solver, item_solver = (NonNegativeFoldIn(_compute_mean_row(rows), *penalty) for rows in factors)
        series = {"convergence": np.array(rmse_history)}
        return NmfScorer(summary.min_rating, users, items, user_solver, item_solver, series)


def _compute_mean_row(rows: np.ndarray) -> np.ndarray:
    return rows.mean(axis=0, dtype=np.float64).astype(np.float32)


@dataclass(frozen=True)
class NonNegativeFoldIn(FoldInSolver, kind="non-negative-folding"):
    """Fits rows by non-negative least squares, regularised towards `prior_mean`."""

    prior_mean: np.ndarray = stored_as("average")
    ridge: float = stored_as("ridge")
    ridge_per_rating: float = stored_as("per_rating")

    def update_factors(
        self, rows: csr_array, min_rating: float, row_factors: np.ndarray, other: np.ndarray, sweeps: int
    ) -> float:
        """Runs `sweeps` of coordinate descent on `row_factors` in place. Returns the squared error."""
        shifted_ratings = get_csr_arrays(replace_values(rows, rows.data - np.float32(min_rating)))
        return _run_coordinate_descent(
            shifted_ratings, row_factors, other, self.prior_mean, self.ridge, self.ridge_per_rating, sweeps
        )

    def solve(self, rows: csr_array, mean: float, other: Embeddings) -> Embeddings:
        row_factors = np.tile(self.prior_mean, (rows.shape[0], 1))
        self.update_factors(rows, mean, row_factors, other.factors, FOLD_IN_SWEEPS)
        return Embeddings.from_arrays(np.zeros(len(row_factors)), row_factors)

    def compute_contributions(
        self, row: csr_array, mean: float, other: Embeddings, target: int
    ) -> np.ndarray:
        """Treats the positive factors as a ridge regression's solution, with the others fixed at zero."""
        active = self.solve(row, mean, other).factors[0] > 0
        features = other.factors[row.indices][:, active].astype(np.float64)
        system = features.T @ features + np.eye(active.sum()) * (self.ridge + self.ridge_per_rating * row.nnz)
        influence = features @ np.linalg.solve(system, other.factors[target, active])
        return influence * (row.data - mean - features @ self.prior_mean[active])


def _refit_block(
    block: Block, solver: NonNegativeFoldIn, min_rating: float, row_factors: np.ndarray, other: np.ndarray
) -> tuple[np.ndarray, float]:
    row_factors = row_factors[block.rows].copy()
    return row_factors, solver.update_factors(block.matrix, min_rating, row_factors, other, TRAINING_SWEEPS)


@kernel
def _run_coordinate_descent(
    matrix: CsrArrays,
    row_factors: np.ndarray,
    other: np.ndarray,
    prior_mean: np.ndarray,
    ridge: float,
    ridge_per_rating: float,
    sweeps: int,
) -> float:
    indptr, indices, values = matrix
    k, max_count = row_factors.shape[1], 0
    for row in range(len(row_factors)):
        max_count = max(max_count, indptr[row + 1] - indptr[row])
    features, errors = np.empty((k, max_count), np.float32), np.empty(max_count, np.float32)
    squared_error = 0.0
    for row in range(len(row_factors)):
        start, count = indptr[row], indptr[row + 1] - indptr[row]
        for n in range(count):
            errors[n] = values[start + n]
            for f in range(k):
                features[f, n] = other[indices[start + n], f]
        for f in range(k):
            _subtract_scaled(errors, row_factors[row, f], features[f], count)
        penalty = ridge + ridge_per_rating * count
        for _ in range(sweeps):
            for f in range(k):
                feature, gradient, curvature = features[f], np.float32(0), np.float32(0)
                for n in range(count):
                    gradient += feature[n] * errors[n]
                    curvature += feature[n] * feature[n]
                previous = row_factors[row, f]
                row_factors[row, f] = max(
                    previous + (gradient + penalty * (prior_mean[f] - previous)) / (curvature + penalty), 0
                )
                _subtract_scaled(errors, row_factors[row, f] - previous, feature, count)
        for n in range(count):
            squared_error += errors[n] * errors[n]
    return squared_error


@kernel
def _subtract_scaled(errors: np.ndarray, scale: np.float32, feature: np.ndarray, count: int) -> None:
    for n in range(count):
        errors[n] -= scale * feature[n]


@dataclass(frozen=True)
class NmfScorer(FactorScorer, kind="nmf"):
    """A factor scorer that uses the mean row for an unknown user or item."""

    def predict(self, users: np.ndarray, items: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
        assert isinstance(self.user_solver, NonNegativeFoldIn)
        assert isinstance(self.item_solver, NonNegativeFoldIn)
        predictions, unknown = super().predict(users, items), np.flatnonzero((users < 0) | (items < 0))
        p = np.where(
            users[unknown, None] < 0, self.user_solver.prior_mean, self.users.factors[users[unknown]]
        )
        q = np.where(
            items[unknown, None] < 0, self.item_solver.prior_mean, self.items.factors[items[unknown]]
        )
        predictions[unknown] += (p * q).sum(axis=1)
        return predictions

    def get_top_items(self, n: int = TOP_ITEM_COUNT) -> np.ndarray:
        """Returns the (k, n) indices of the items with the largest value of each factor."""
        return np.argsort(-self.items.factors.T, axis=1, kind="stable")[:, :n]

    def render_reports(self, item_names: Sequence[str]) -> dict[str, str]:
        lines = []
        for factor, items in enumerate(self.get_top_items().tolist()):
            lines.append(f"Factor {factor + 1}")
            lines += [f"  {self.items.factors[item, factor]:.2f}  {item_names[item]}" for item in items]
        return {"factors.txt": "\n".join(lines) + "\n"}
