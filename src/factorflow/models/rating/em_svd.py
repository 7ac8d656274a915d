"""The default model: the SVD of an incomplete matrix, by expectation-maximisation."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from pydantic import PositiveInt
from scipy.linalg import block_diag
from scipy.sparse import csr_array

from factorflow.data.block import Block, replace_values
from factorflow.data.dataset import Dataset
from factorflow.linalg.jit import kernel
from factorflow.linalg.ridge import TILE_ROWS, PackedDesign, add_gram_tile, solve_rows
from factorflow.linalg.simd import LANES
from factorflow.linalg.svd import estimate_right_singular_vectors
from factorflow.models.base import Model
from factorflow.models.exchange import ITEMS, USERS, FactorExchange, create_exchange
from factorflow.models.factorization import Embeddings, FactorScorer, RidgeFoldIn

# Initial variances, as fractions of the ratings' variance. All three are re-estimated.
INITIAL_NOISE_VARIANCE, INITIAL_BIAS_VARIANCE, INITIAL_FACTOR_VARIANCE = 0.7, 0.2, 0.15
MIN_VARIANCE_FRACTION = 1e-4
CHUNK_ROWS = 4096  # their temporary arrays stay in the CPU cache
SUM_CHUNK_ROWS = 128  # few enough for their sums to be accurate in float32


class EmSvd(Model):
    """prediction(u, i) = mean + user_bias[u] + item_bias[i] + (U S Vᵀ)[u, i]

    The initial factors come from a randomised SVD of the matrix imputed with the biases. Repeatedly imputing
    a row with its prediction and projecting it converges to a least-squares fit to the row's observed
    ratings. Each iteration solves for that fixed point directly, for the users and then for the items. The
    fit also tracks each estimate's variance (variational Bayes: Lim and Teh, 2007) and derives each
    component's shrinkage from it, so there is no regularisation setting.

    An unknown user or item gets zero factors and the prior mean bias of those with the minimum rating count.
    """

    k: PositiveInt = 20
    """The number of singular values to keep."""
    iterations: PositiveInt = 8
    """The number of alternating updates of the user and item factors."""

    def fit(self, data: Dataset, rng: np.random.Generator) -> FactorScorer:
        k, summary = self.resolve_rank(data), data.summary
        mean, variance = summary.mean, summary.standard_deviation**2
        users = _Posterior.from_counts(USERS, summary.user_counts, k, variance)
        items = _Posterior.from_counts(ITEMS, summary.item_counts, k, variance)
        exchange = create_exchange(data, _initialise_item_rows(data, items.prior_variance, rng))

        noise_variance, rmse_history = INITIAL_NOISE_VARIANCE * variance, []
        for iteration in range(self.iterations):
            for side, other in ((users, items), (items, users)):
                mean_squared_error = side.refit(exchange, other, mean, noise_variance)
                if iteration:  # the first fit is too inaccurate to estimate the noise from
                    noise_variance = max(mean_squared_error, MIN_VARIANCE_FRACTION * variance)
            if iteration:
                _update_priors(users, items, MIN_VARIANCE_FRACTION * variance)
            rmse_history.append(np.sqrt(mean_squared_error))

        singular_values = users.compute_factor_norms() * items.compute_factor_norms()
        return FactorScorer(
            mean,
            users.collect_embeddings(exchange, mean),
            items.collect_embeddings(exchange, mean),
            users.build_solver(items, noise_variance),
            items.build_solver(users, noise_variance),
            {"singular_values": np.sort(singular_values)[::-1], "convergence": np.array(rmse_history)},
        )


def _initialise_item_rows(data: Dataset, prior_variance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns the items' first table. Down-weighting dense rows and columns reduces the factors' noise."""
    counts, mean, k = data.summary.item_counts, data.summary.mean, len(prior_variance) - 1
    baselines = (mean + (data.summary.item_sums - mean * counts) / (counts + 5)).astype(np.float32)
    damping = ((counts + counts.mean()) ** -0.5).astype(np.float32)
    residuals = data.by_user.map(_compute_damped_residuals, baselines, damping, len(data) / len(data.users))
    v = estimate_right_singular_vectors(residuals, len(counts), k, rng) * damping[:, None]
    mean_squares = np.einsum("ij,ij->j", v, v, dtype=np.float64) / len(v)
    scales = np.sqrt(prior_variance[:k]) / np.maximum(np.sqrt(mean_squares), 1e-30)
    rows = np.zeros((len(counts), 2 * k + 2), np.float32)
    np.multiply(v, scales.astype(np.float32), out=rows[:, :k])
    rows[:, k], rows[:, k + 1] = 1, -baselines
    return rows


def _compute_damped_residuals(
    block: Block, item_baselines: np.ndarray, damping: np.ndarray, mean_count: float
) -> csr_array:
    matrix, counts = block.matrix, block.counts
    residuals = matrix.data - item_baselines.take(matrix.indices)
    residuals -= np.repeat((block.sum_rows(residuals) / (counts + 5)).astype(np.float32), counts)
    residuals *= damping.take(matrix.indices)
    residuals *= np.repeat(((counts + mean_count) ** -0.5).astype(np.float32), counts)
    return replace_values(matrix, residuals)


@dataclass
class _Posterior:
    """What the driver knows of one side's posterior. A row's prior mean is linear in log(count).

    The side's table is the other side's `PackedDesign`. A row holds the means of its k factors, a one,
    −(mean + bias), and the factors' variances.
    """

    side: int
    row_count: int
    rating_count: int
    min_count: int
    prior_variance: np.ndarray
    coefficients: np.ndarray
    """(2, k + 1): from a row's covariates to its prior mean."""
    moments: np.ndarray
    """The Gram matrix of the rows' two covariates and k + 1 means."""
    variance_sums: np.ndarray
    """(2, k + 1): the sums of the rows' variances, unweighted and weighted by the rows' counts."""
    rotation: np.ndarray | None = None
    """The rotation of the factors that the table does not have yet."""

    @classmethod
    def from_counts(cls, side: int, counts: np.ndarray, k: int, variance: float) -> Self:
        prior = np.append(
            np.full(k, np.sqrt(INITIAL_FACTOR_VARIANCE * variance / k)), INITIAL_BIAS_VARIANCE * variance
        )
        sizes = len(counts), int(counts.sum()), int(counts.min())
        return cls(side, *sizes, prior, np.zeros((2, k + 1)), np.zeros((k + 3, k + 3)), np.zeros((2, k + 1)))

    def refit(self, exchange: FactorExchange, other: _Posterior, mean: float, noise_variance: float) -> float:
        """Runs the E-step for this side. Returns the expected squared error per rating."""
        ridge = noise_variance / self.prior_variance
        self.moments, self.variance_sums, squared_error = exchange.solve_side(
            self.side,
            partial(_rotate_rows, other.rotation),
            partial(
                _solve_block,
                ridge,
                self.coefficients.astype(np.float32),
                self.min_count,
                mean,
                noise_variance,
            ),
        )
        self.coefficients, self.rotation = (
            np.linalg.pinv(self.moments[:2, :2], 1e-10) @ self.moments[:2, 2:],
            None,
        )
        degrees_of_freedom = self.row_count * len(ridge) - self.variance_sums[0] @ (1 / self.prior_variance)
        total = squared_error + noise_variance * degrees_of_freedom + other.variance_sums[1, -1]
        return float(total / self.rating_count)

    def compute_covariance(self) -> np.ndarray:
        """Returns the (k + 1, k + 1) covariance of the rows around their prior means."""
        scatter = self.moments[2:, 2:] - self.moments[2:, :2] @ self.coefficients
        return (scatter + np.diag(self.variance_sums[0])) / self.row_count

    def compute_factor_norms(self) -> np.ndarray:
        return np.sqrt(np.maximum(self.moments.diagonal()[2:-1], 0))

    def rotate(self, rotation: np.ndarray) -> None:
        with_bias, with_covariates = block_diag(rotation, 1), block_diag(np.eye(2), rotation, 1)
        self.coefficients, self.variance_sums = (
            self.coefficients @ with_bias,
            self.variance_sums @ with_bias**2,
        )
        self.moments, self.rotation = (
            with_covariates.T @ self.moments @ with_covariates,
            rotation.astype(np.float32),
        )

    def collect_embeddings(self, exchange: FactorExchange, mean: float) -> Embeddings:
        rotation = (
            np.eye(len(self.prior_variance) - 1, dtype=np.float32) if self.rotation is None else self.rotation
        )
        factors, biases = zip(
            *exchange.collect_side(self.side, partial(_get_means, mean, rotation)), strict=True
        )
        return Embeddings(np.concatenate(biases), np.concatenate(factors), float(self.coefficients[0, -1]))

    def build_solver(self, other: _Posterior, noise_variance: float) -> RidgeFoldIn:
        mean_variance = np.append(other.variance_sums[1, :-1] / other.rating_count, 0)
        precision = np.diag(noise_variance / self.prior_variance)
        return RidgeFoldIn(
            precision, self.coefficients[0], mean_variance, self.coefficients[1], self.min_count
        )


def _get_means(mean: float, rotation: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the factors and the biases in `rows` of a side's table."""
    k = len(rotation)
    return rows[:, :k] @ rotation, -rows[:, k + 1] - np.float32(mean)


def _rotate_rows(rotation: np.ndarray | None, rows: np.ndarray) -> None:
    if rotation is None:
        return
    k = len(rotation)
    for start in range(0, len(rows), CHUNK_ROWS):
        chunk = rows[start : start + CHUNK_ROWS]
        chunk[:, :k] = chunk[:, :k] @ rotation
        chunk[:, k + 2 : 2 * k + 2] = chunk[:, k + 2 : 2 * k + 2] @ rotation**2


def _solve_block(
    ridge: np.ndarray,
    coefficients: np.ndarray,
    min_count: int,
    mean: float,
    noise_variance: float,
    block: Block,
    other_table: np.ndarray,
    table: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Fills `table`, and returns the block's `moments`, its `variance_sums` and its squared error."""
    all_counts, d = block.counts, len(ridge)
    design, precision = PackedDesign(other_table, d, d - 1), np.diag(ridge)
    log_counts = np.log(all_counts / min_count, dtype=np.float32)
    products, squared_error = np.zeros((d + 3, 2 * d + 3)), 0.0
    for start in range(0, len(table), CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        prior_means = _compute_prior_means(log_counts[rows], coefficients)
        means, variances, errors = solve_rows(
            block.matrix, design, precision, rows=rows, prior_mean=prior_means
        )
        _store_rows(means, variances, mean, noise_variance, table[rows])
        _add_products(all_counts[rows], log_counts[rows], means, variances, products)
        squared_error += errors.sum(dtype=np.float64)
    moments = np.triu(products[1:, 1 : d + 3])
    # The covariates can be nearly collinear, so their own sums need float64.
    moments[0, 1], moments[1, 1] = (covariate := log_counts.astype(np.float64)).sum(), covariate @ covariate
    return moments + np.triu(moments, 1).T, products[[1, 0], d + 3 :] * noise_variance, squared_error


@kernel
def _compute_prior_means(log_counts: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    result = np.empty((len(log_counts), coefficients.shape[1]), np.float32)
    for row, log_count in enumerate(log_counts):
        for i in range(result.shape[1]):
            result[row, i] = coefficients[0, i] + log_count * coefficients[1, i]
    return result


@kernel
def _store_rows(
    means: np.ndarray, variances: np.ndarray, mean: float, noise_variance: float, table: np.ndarray
) -> None:
    k = means.shape[1] - 1
    for row in range(len(table)):
        for i in range(k):
            table[row, i] = means[row, i]
        table[row, k], table[row, k + 1] = 1, -(mean + means[row, k])
        for i in range(k):
            table[row, np.uint64(k + 2 + i)] = variances[row, i] * np.float32(noise_variance)


@kernel
def _add_products(
    counts: np.ndarray, log_counts: np.ndarray, means: np.ndarray, variances: np.ndarray, products: np.ndarray
) -> None:
    """Adds a part of the Gram matrix of the rows (count, 1, log_count, means, variances) to `products`.

    That part is the first two rows, and the upper triangle before the variances' columns.
    """
    d, width = means.shape[1], -(-products.shape[1] // LANES) * LANES
    chunk = np.zeros((SUM_CHUNK_ROWS + 1, width), np.float32)
    gram = np.zeros((len(products) + TILE_ROWS, width), np.float32)
    for start in range(0, len(means), SUM_CHUNK_ROWS):
        size = min(SUM_CHUNK_ROWS, len(means) - start)
        for n in range(size):
            row = np.uint64(start + n)
            chunk[n, 0], chunk[n, 1], chunk[n, 2] = counts[row], 1, log_counts[row]
            for i in range(d):
                chunk[n, np.uint64(3 + i)] = means[row, i]
            for i in range(d):
                chunk[n, np.uint64(3 + d + i)] = variances[row, i]
        gram[:] = 0
        for top in range(0, d + 3, TILE_ROWS):
            for left in range(top // LANES * LANES, d + 3 if top else width, LANES):
                add_gram_tile(chunk, size, top, left, gram)
        for i in range(len(products)):
            for j in range(products.shape[1]):
                products[i, j] += gram[i, j]


def _update_priors(users: _Posterior, items: _Posterior, min_variance: float) -> None:
    """Runs the M-step, and rotates both sides to the SVD's axes.

    The rotation changes no prediction, and makes EM converge in a few iterations instead of hundreds
    (Luttinen and Ilin, 2010).
    """
    user_covariance, item_covariance = users.compute_covariance(), items.compute_covariance()
    cholesky_factor = np.linalg.cholesky(user_covariance[:-1, :-1])
    eigenvalues, eigenvectors = np.linalg.eigh(
        cholesky_factor.T @ item_covariance[:-1, :-1] @ cholesky_factor
    )
    eigenvalues, eigenvectors = eigenvalues[::-1], eigenvectors[:, ::-1]
    rotation = cholesky_factor @ eigenvectors / eigenvalues**0.25
    users.rotate(np.linalg.inv(rotation).T)
    items.rotate(rotation)
    users.prior_variance = np.append(np.sqrt(eigenvalues), max(user_covariance[-1, -1], min_variance))
    items.prior_variance = np.append(np.sqrt(eigenvalues), max(item_covariance[-1, -1], min_variance))
