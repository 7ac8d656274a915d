"""SVD++ and its asymmetric form (Koren, 2008)."""

from abc import ABC
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from factorflow.data.block import Block, replace_values
from factorflow.data.dataset import Dataset
from factorflow.linalg.sparse import compute_paired_dots
from factorflow.models.factorization import (
    Embeddings,
    FactorScorer,
    FoldInSolver,
    RidgeFoldIn,
    drop_factors,
    get_bias_ridge,
    subtract_biases,
)
from factorflow.models.limits import collect_matrix
from factorflow.models.matrices import binarise_matrix
from factorflow.models.rating.bias import Bias
from factorflow.models.sgd import SgdModel, SgdParameters
from factorflow.serialization import stored_as

NEW_USER_RIDGE = 10.0  # approximates the regularisation that early stopping gives to trained users


class ImplicitFactorModel(SgdModel, ABC):
    """The base class of the SGD models that have implicit item factors y."""

    def fit_factors(
        self,
        ratings: csr_array,
        base: FactorScorer,
        deviation: float,
        k: int,
        rng: np.random.Generator,
        enabled_terms: str,
        neighbours: csr_array | None = None,
    ) -> tuple[FactorScorer, SgdParameters]:
        """Calls `run_sgd` with these arguments. Returns the factor scorer and the raw parameters."""
        parameters, rmse_history = self.run_sgd(ratings, base, deviation, k, rng, enabled_terms, neighbours)
        explicit_rank = k if len(parameters.p) else 0
        precision = np.diag([*[NEW_USER_RIDGE] * explicit_rank, get_bias_ridge(base.user_solver)])
        ridge = RidgeFoldIn(precision, np.zeros(explicit_rank + 1), self.regularisation)
        solver = ImplicitFoldIn(ridge, parameters.y, parameters.x, base.user_solver, drop_factors(base.items))
        factors = solver.compute_implicit_factors(ratings, base.mean) + (parameters.p if explicit_rank else 0)
        users = Embeddings.from_arrays(parameters.user_bias, factors)
        items = Embeddings.from_arrays(parameters.item_bias, parameters.q)
        return FactorScorer(base.mean, users, items, solver, series={"convergence": rmse_history}), parameters


class SvdPlusPlus(ImplicitFactorModel):
    """prediction(u, i) = mean + user_bias[u] + item_bias[i] + q[i] · (p[u] + Σ y[j] / √n)

    j runs over the n items that u has rated, so the set of rated items matters regardless of the ratings.
    An unknown user or item has a bias and factors of zero.
    """

    asymmetric: bool = False
    """Replace p[u] by Σ (r[u, j] − b[u, j]) x[j] / √n, so that there are no per-user factors."""

    def fit(self, data: Dataset, rng: np.random.Generator) -> FactorScorer:
        k, ratings = self.resolve_rank(data), collect_matrix(data, "svd++")
        enabled_terms = "yx" if self.asymmetric else "py"
        return self.fit_factors(
            ratings, Bias().fit(data, rng), data.summary.standard_deviation, k, rng, enabled_terms
        )[0]


@dataclass(frozen=True)
class ImplicitFoldIn(FoldInSolver, kind="implicit-folding"):
    """Sums a user's implicit factors, then fits the bias and p to the residuals by ridge regression."""

    ridge: RidgeFoldIn = stored_as("ridge")
    y: np.ndarray = stored_as("y")
    x: np.ndarray = stored_as("x")
    """Has zero rows unless the model is asymmetric."""
    baseline_solver: FoldInSolver = stored_as("baseline")
    baseline_items: Embeddings = stored_as("baseline_items")
    """Defines the fixed baseline b, together with `baseline_solver`."""

    def _compute_baseline_residuals(self, rows: csr_array, mean: float) -> csr_array:
        bias = self.baseline_solver.solve(rows, mean, self.baseline_items).bias
        return subtract_biases(rows, mean, bias, self.baseline_items.bias)

    def compute_implicit_factors(self, rows: csr_array, mean: float) -> np.ndarray:
        total = binarise_matrix(rows) @ self.y
        if len(self.x):
            total += self._compute_baseline_residuals(rows, mean) @ self.x
        return total / np.sqrt(np.maximum(np.diff(rows.indptr), 1), dtype=np.float32)[:, None]

    def _subtract_implicit_term(
        self, implicit_factors: np.ndarray, rows: csr_array, other: Embeddings
    ) -> csr_array:
        explained = compute_paired_dots(
            implicit_factors, Block(0, rows).compute_entry_rows(), other.factors, rows.indices
        )
        return replace_values(rows, rows.data - explained)

    def solve(self, rows: csr_array, mean: float, other: Embeddings) -> Embeddings:
        implicit_factors = self.compute_implicit_factors(rows, mean)
        residuals = self._subtract_implicit_term(implicit_factors, rows, other)
        if len(self.x):
            return Embeddings.from_arrays(
                self.ridge.solve(residuals, mean, drop_factors(other)).bias, implicit_factors
            )
        explicit = self.ridge.solve(residuals, mean, other)
        return Embeddings.from_arrays(explicit.bias, explicit.factors + implicit_factors)

    def compute_contributions(
        self, row: csr_array, mean: float, other: Embeddings, target: int
    ) -> np.ndarray:
        scaled_target = other.factors[target] / np.sqrt(max(row.nnz, 1))
        implicit_terms = self.y[row.indices] @ scaled_target
        if len(self.x):
            return implicit_terms + self._compute_baseline_residuals(row, mean).data * (
                self.x[row.indices] @ scaled_target
            )
        residuals = self._subtract_implicit_term(self.compute_implicit_factors(row, mean), row, other)
        return implicit_terms + self.ridge.compute_contributions(residuals, mean, other, target)
