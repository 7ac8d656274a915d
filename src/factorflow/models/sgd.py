"""Stochastic gradient descent for Koren's family of models (2008). Each model enables a subset of the terms:

    prediction(u, i) = mean + b[u] + b[i] + q[i] · (p[u] + Σ (y[j] + e[u, j] x[j]) / √n)
                       + Σ (c[i, j] + e[u, j] w[i, j]) / √m

The first sum is over the n items that u has rated, the second over the m of them that are neighbours of i,
and e is a rating minus a fixed baseline. Ratings are standardised, so one setting suits any scale.
"""

from abc import ABC
from typing import NamedTuple

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from scipy.sparse import csr_array

from factorflow.data.block import Block
from factorflow.errors import InvalidInputError
from factorflow.linalg.jit import kernel
from factorflow.models.base import Model
from factorflow.models.factorization import FactorScorer, FoldInSolver, compute_residuals, get_bias_ridge
from factorflow.runtime import track_progress

INITIAL_FACTOR_STD = 0.03
FINAL_RATE_FRACTION = 0.1  # the learning rate decays linearly to this fraction of its initial value


class SgdParameters(NamedTuple):
    """The parameters in the module's equation. A disabled term has zero rows."""

    user_bias: np.ndarray
    item_bias: np.ndarray
    p: np.ndarray
    q: np.ndarray
    y: np.ndarray
    x: np.ndarray
    w: np.ndarray
    c: np.ndarray


class SgdRates(NamedTuple):
    """The learning rates and L2 penalties of the factors and of the neighbour weights."""

    learning_rate: float
    penalty: float
    neighbour_rate: float
    neighbour_penalty: float


class SgdData(NamedTuple):
    """The standardised ratings by user and the neighbours by item, both as CSR arrays."""

    indptr: np.ndarray
    items: np.ndarray
    values: np.ndarray
    residuals: np.ndarray
    neighbour_indptr: np.ndarray
    neighbours: np.ndarray
    user_penalty: np.ndarray
    item_penalty: np.ndarray
    """Like `user_penalty`, the L2 penalty on each bias per rating."""


class SgdModel(Model, ABC):
    """The settings and the training loop of the models that are fitted by SGD."""

    k: PositiveInt = 20
    """The number of latent factors."""
    iterations: PositiveInt = 20
    """The number of epochs: passes over the ratings."""
    learning_rate: PositiveFloat = 0.02
    """The learning rate of the first epoch. It decays linearly to a tenth of that value."""
    regularisation: PositiveFloat = 0.03
    """The L2 penalty on the factors, per rating."""

    def get_rates(self) -> SgdRates:
        return SgdRates(self.learning_rate, self.regularisation, 0.0, 0.0)

    def run_sgd(
        self,
        ratings: csr_array,
        base: FactorScorer,
        deviation: float,
        k: int,
        rng: np.random.Generator,
        enabled_terms: str,
        neighbours: csr_array | None = None,
    ) -> tuple[SgdParameters, np.ndarray]:
        """Fits the parameters, starting from the biases of `base`.

        `enabled_terms` is a subset of the letters "pyx", and `neighbours` enables w and c. `deviation` is the
        ratings' standard deviation. Returns the parameters in rating units and each epoch's training RMSE.
        """
        user_count, item_count = ratings.shape
        neighbours = (
            csr_array((item_count, item_count), dtype=np.float32) if neighbours is None else neighbours
        )
        entry_order = np.argsort(Block(0, ratings).compute_entry_rows() + rng.random(ratings.nnz))
        scale = np.float32(deviation)
        data = SgdData(
            ratings.indptr.astype(np.int64),
            ratings.indices[entry_order].astype(np.uint32),
            (ratings.data[entry_order] - np.float32(base.mean)) / scale,
            compute_residuals(base, ratings).data[entry_order] / scale,
            neighbours.indptr.astype(np.int64),
            neighbours.indices.astype(np.uint32),
            _compute_bias_penalties(base.user_solver, np.diff(ratings.indptr)),
            _compute_bias_penalties(base.item_solver, np.bincount(ratings.indices, minlength=item_count)),
        )
        sizes = {"p": user_count, "y": item_count, "x": item_count}
        p, y, x = (np.zeros((size * (name in enabled_terms), k), np.float32) for name, size in sizes.items())
        q = INITIAL_FACTOR_STD * rng.standard_normal((item_count, k), np.float32)
        w, c = np.zeros((2, neighbours.nnz), np.float32)
        parameters = SgdParameters(base.users.bias / scale, base.items.bias / scale, p, q, y, x, w, c)

        rmse_history, rates = [], self.get_rates()
        for fraction in track_progress(np.linspace(1, FINAL_RATE_FRACTION, self.iterations), "SGD epochs"):
            epoch_rates = rates._replace(
                learning_rate=rates.learning_rate * fraction, neighbour_rate=rates.neighbour_rate * fraction
            )
            squared_error = run_epoch(
                data, rng.permutation(user_count), parameters, np.array(epoch_rates, np.float32)
            )
            rmse_history.append(deviation * np.sqrt(squared_error / ratings.nnz))
            if not rmse_history[-1] < 10 * deviation:
                neighbour_hint = (
                    f", or a neighbour_rate below {rates.neighbour_rate:g}" if neighbours.nnz else ""
                )
                raise InvalidInputError(
                    f"SGD diverged. Choose a learning_rate below {rates.learning_rate:g}{neighbour_hint}."
                )
        scaled = SgdParameters(
            parameters.user_bias * scale,
            parameters.item_bias * scale,
            p * scale,
            q,
            y * scale,
            x,
            w,
            c * scale,
        )
        return scaled, np.array(rmse_history)


def _compute_bias_penalties(solver: FoldInSolver | None, counts: np.ndarray) -> np.ndarray:
    return (get_bias_ridge(solver) / counts).astype(np.float32)


@kernel
def run_epoch(data: SgdData, user_order: np.ndarray, parameters: SgdParameters, rates: np.ndarray) -> float:
    """Updates `parameters` in place, one step per rating, user by user. Returns the sum of squared errors.

    Each step has the same gradient for all of the user's y and x rows. Only their sum is therefore updated
    per rating, and the rows receive `pending_step` after the user's last rating, which makes the cost linear
    in the ratings. They then decay √n times, because n decays for one very active user would zero them.
    """
    user_bias, item_bias, p, q, y, x, w, c = parameters
    learning_rate, neighbour_rate, one = rates[0], rates[2], np.float32(1)
    decay, neighbour_decay = one - learning_rate * rates[1], one - neighbour_rate * rates[3]
    k = q.shape[1]
    user_vector, explicit = np.zeros(k, np.float32), np.zeros(k, np.float32)
    implicit, pending_step = np.zeros(k, np.float32), np.zeros(k, np.float32)
    last_rater, item_residuals = np.zeros(len(q), np.int32), np.zeros(len(q), np.float32)
    matches = np.zeros(len(q) + 1, np.uint64)
    squared_error = 0.0
    for user in user_order:
        start, stop = data.indptr[user], data.indptr[user + 1]
        items, residuals = data.items[start:stop], data.residuals[start:stop]
        inverse_sqrt_count = np.float32(len(items) ** -0.5)
        gain = np.float32(len(y) > 0)  # the change in `implicit` per unit step of y and x
        for f in range(k):
            implicit[f], pending_step[f], explicit[f] = 0, 0, p[user, f] if len(p) else 0
        for n in range(len(items)):
            item, scaled_residual = items[n], residuals[n] * inverse_sqrt_count
            last_rater[item], item_residuals[item] = user + 1, residuals[n]
            if len(y):
                for f in range(k):
                    implicit[f] += inverse_sqrt_count * y[item, f]
            if len(x):
                gain += scaled_residual * scaled_residual
                for f in range(k):
                    implicit[f] += scaled_residual * x[item, f]

        for n in range(len(items)):
            item, scaled_residual, match_count = items[n], residuals[n] * inverse_sqrt_count, 0
            for offset in range(data.neighbour_indptr[item], data.neighbour_indptr[item + 1]):
                matches[np.uint64(match_count)] = offset
                match_count += last_rater[data.neighbours[np.uint64(offset)]] == user + 1
            neighbour_scale = one / np.sqrt(np.float32(max(match_count, 1)))
            error = data.values[start + n] - user_bias[user] - item_bias[item]
            for m in range(match_count):
                error -= neighbour_scale * (
                    c[matches[m]] + w[matches[m]] * item_residuals[data.neighbours[matches[m]]]
                )
            for f in range(k):
                user_vector[f] = explicit[f] + implicit[f] + gain * pending_step[f]
            if len(x):  # a rating must not contribute to its own prediction
                for f in range(k):
                    user_vector[f] -= scaled_residual * x[item, f]
            factors = q[item]
            for f in range(k):
                error -= factors[f] * user_vector[f]
            squared_error += error * error

            update = learning_rate * error
            user_bias[user] = (user_bias[user] + update) / (one + learning_rate * data.user_penalty[user])
            item_bias[item] = (item_bias[item] + update) / (one + learning_rate * data.item_penalty[item])
            if len(p):
                for f in range(k):
                    explicit[f] = decay * explicit[f] + update * factors[f]
            if len(x):
                for f in range(k):
                    x[item, f] -= scaled_residual * update * factors[f]
            for f in range(k):
                pending_step[f] += update * factors[f]
                factors[f] = decay * factors[f] + update * user_vector[f]
            update = neighbour_rate * error * neighbour_scale
            for m in range(match_count):
                w[matches[m]] = (
                    neighbour_decay * w[matches[m]] + update * item_residuals[data.neighbours[matches[m]]]
                )
                c[matches[m]] = neighbour_decay * c[matches[m]] + update

        user_decay = np.float32(np.float64(decay) ** np.sqrt(len(items)))
        if len(p):
            for f in range(k):
                p[user, f] = explicit[f]
        for n in range(len(items)):
            item, scaled_residual = items[n], residuals[n] * inverse_sqrt_count
            if len(y):
                for f in range(k):
                    y[item, f] = user_decay * y[item, f] + inverse_sqrt_count * pending_step[f]
            if len(x):
                for f in range(k):
                    x[item, f] = user_decay * x[item, f] + scaled_residual * pending_step[f]
    return squared_error
