"""User and item biases: the baseline predictor (Koren, 2008)."""

import numpy as np

from factorflow.data.block import Block
from factorflow.data.dataset import Dataset
from factorflow.linalg.jit import kernel
from factorflow.models.base import Model
from factorflow.models.factorization import Embeddings, FactorScorer, RidgeFoldIn

ITERATIONS = 8


class Bias(Model):
    """prediction(u, i) = mean + user_bias[u] + item_bias[i]

    Each side's ridge penalty is the noise variance divided by the variance of its biases, both estimated from
    the data (empirical Bayes). An unknown user or item has a bias of zero.
    """

    def fit(self, data: Dataset, rng: np.random.Generator) -> FactorScorer:
        summary = data.summary
        mean, noise_variance = summary.mean, 0.7 * summary.standard_deviation**2
        user_ridge = item_ridge = 5.0
        item_bias = (summary.item_sums - mean * summary.item_counts) / (summary.item_counts + item_ridge)
        for _ in range(ITERATIONS):
            user_bias, item_sums, squared_error = data.by_user.reduce(
                _merge_results, _fit_user_biases, mean + item_bias, user_ridge
            )
            item_bias = (item_sums + item_bias * summary.item_counts) / (summary.item_counts + item_ridge)
            user_dof = np.sum(summary.user_counts / (summary.user_counts + user_ridge))
            item_dof = np.sum(summary.item_counts / (summary.item_counts + item_ridge))
            noise_variance = squared_error / max(summary.count - user_dof - item_dof, 1)
            user_ridge = _estimate_ridge(user_bias, user_dof, noise_variance)
            item_ridge = _estimate_ridge(item_bias, item_dof, noise_variance)
        return FactorScorer(
            mean,
            Embeddings.from_arrays(user_bias),
            Embeddings.from_arrays(item_bias),
            _build_solver(user_ridge),
            _build_solver(item_ridge),
        )


def _estimate_ridge(biases: np.ndarray, degrees_of_freedom: float, noise_variance: float) -> float:
    """Returns MacKay's fixed-point update of the penalty, which maximises the marginal likelihood."""
    return float(np.clip(noise_variance * degrees_of_freedom / max(biases @ biases, 1e-30), 1e-2, 1e4))


def _build_solver(ridge: float) -> RidgeFoldIn:
    return RidgeFoldIn(np.array([[ridge]]), np.zeros(1))


_BlockResult = tuple[np.ndarray, np.ndarray, float]


def _fit_user_biases(block: Block, item_baselines: np.ndarray, ridge: float) -> _BlockResult:
    """Returns the block's user biases, its residual sum per item, and its sum of squared residuals."""
    matrix = block.matrix
    return _fit_rows(matrix.indptr, matrix.indices, matrix.data, item_baselines, float(ridge))


@kernel
def _fit_rows(
    indptr: np.ndarray, items: np.ndarray, ratings: np.ndarray, item_baselines: np.ndarray, ridge: float
) -> _BlockResult:
    residuals = np.empty(len(items))
    for entry in range(len(items)):  # a loop without rows overlaps the cache misses
        residuals[entry] = ratings[entry] - item_baselines[np.uint32(items[entry])]
    user_bias, item_sums, squared_error = np.empty(len(indptr) - 1), np.zeros(len(item_baselines)), 0.0
    for user in range(len(user_bias)):
        start, stop, total = np.uint64(indptr[user]), np.uint64(indptr[user + 1]), 0.0
        for entry in range(start, stop):
            total += residuals[entry]
        user_bias[user] = bias = total / (stop - start + ridge)
        for entry in range(start, stop):
            item_sums[np.uint32(items[entry])] += residuals[entry] - bias
            squared_error += (residuals[entry] - bias) ** 2
    return user_bias, item_sums, squared_error


def _merge_results(first: _BlockResult, second: _BlockResult) -> _BlockResult:
    return np.concatenate([first[0], second[0]]), first[1] + second[1], first[2] + second[2]
