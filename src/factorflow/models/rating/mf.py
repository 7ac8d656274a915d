"""Regularised matrix factorisation with biases (Koren, Bell and Volinsky, 2009)."""

from typing import Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from factorflow.data.block import Block
from factorflow.data.dataset import Dataset
from factorflow.linalg.ridge import DesignMatrix, solve_rows
from factorflow.models.factorization import Embeddings, FactorScorer, RidgeFoldIn, get_bias_ridge
from factorflow.models.limits import collect_matrix
from factorflow.models.rating.bias import Bias
from factorflow.models.sgd import SgdModel
from factorflow.runtime import track_progress


class Mf(SgdModel):
    """prediction(u, i) = mean + user_bias[u] + item_bias[i] + p[u] · q[i]

    An unknown user or item has a bias and factors of zero.
    """

    solver: Literal["als", "sgd"] = "als"
    """Alternating least squares (als), which is distributed over blocks, or stochastic gradient descent
    (sgd).
    """
    iterations: PositiveInt = 10
    """The number of passes over the ratings."""
    learning_rate: PositiveFloat = 0.065
    """For sgd: the learning rate of the first epoch. It decays linearly to a tenth of that value."""
    regularisation: PositiveFloat = 0.04
    """The L2 penalty on the factors, per rating."""
    ridge: PositiveFloat = 7.0
    """For als and for fold-in: an L2 penalty on each row's factors, independent of its rating count."""

    def fit(self, data: Dataset, rng: np.random.Generator) -> FactorScorer:
        k = self.resolve_rank(data)
        if self.solver == "als":
            return self._fit_als(data, k, rng)
        ratings = collect_matrix(data, "mf with solver=sgd")
        base, deviation = Bias().fit(data, rng), data.summary.standard_deviation
        parameters, rmse_history = self.run_sgd(ratings, base, deviation, k, rng, "p")
        factor_scale = np.sqrt(deviation)  # give both sides the same units, as ALS does
        users = Embeddings.from_arrays(parameters.user_bias, parameters.p / factor_scale)
        items = Embeddings.from_arrays(parameters.item_bias, parameters.q * factor_scale)
        return FactorScorer(
            base.mean, users, items, *self._build_solvers(base, k, deviation), {"convergence": rmse_history}
        )

    def _build_solvers(self, base: FactorScorer, k: int, deviation: float) -> tuple[RidgeFoldIn, RidgeFoldIn]:
        ridge_per_rating = np.append(np.full(k, self.regularisation * deviation), 0)
        user_solver, item_solver = (
            RidgeFoldIn(
                np.diag([*[self.ridge * deviation] * k, get_bias_ridge(bias_solver)]),
                np.zeros(k + 1),
                ridge_per_rating,
            )
            for bias_solver in (base.user_solver, base.item_solver)
        )
        return user_solver, item_solver

    def _fit_als(self, data: Dataset, k: int, rng: np.random.Generator) -> FactorScorer:
        base, deviation = Bias().fit(data, rng), data.summary.standard_deviation
        solvers = self._build_solvers(base, k, deviation)
        initial_factors = rng.normal(0, np.sqrt(deviation / k), (len(data.items), k))
        embeddings, rmse_history = [base.users, Embeddings.from_arrays(base.items.bias, initial_factors)], []
        for _ in track_progress(range(self.iterations), "Alternating"):
            for side, blocks in enumerate((data.by_user, data.by_item)):
                other = embeddings[1 - side]
                columns = DesignMatrix(other.factors, base.mean + other.bias, with_intercept=True)
                results = blocks.collect(_solve_block, solvers[side], columns)
                solution, squared_errors = map(np.concatenate, zip(*results, strict=True))
                embeddings[side] = Embeddings.from_arrays(solution[:, -1], solution[:, :-1])
            rmse_history.append(np.sqrt(squared_errors.sum(dtype=np.float64) / len(data)))
        return FactorScorer(
            base.mean, embeddings[0], embeddings[1], *solvers, {"convergence": np.array(rmse_history)}
        )


def _solve_block(block: Block, solver: RidgeFoldIn, columns: DesignMatrix) -> tuple[np.ndarray, np.ndarray]:
    ridge = block.counts[:, None] * solver.ridge_per_rating
    solution = solve_rows(block.matrix, columns, solver.precision, ridge=ridge)
    return solution.coefficients, solution.sse
