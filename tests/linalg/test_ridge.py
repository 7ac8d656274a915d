import numpy as np
import pytest
from scipy.sparse import csr_array, random_array

from factorflow.linalg.ridge import DesignMatrix, solve_rows


@pytest.mark.parametrize("d", [1, 7, 15, 16, 21, 40])
def test_solve_rows_matches_numpy(d):
    rng = np.random.default_rng(d)
    matrix = random_array((19, 400), density=0.4, format="csr", dtype=np.float32, rng=rng)
    matrix = matrix.multiply(np.arange(19)[:, None] > 0).tocsr()
    matrix.eliminate_zeros()  # the first row is empty
    features, variances, root = rng.normal(size=(400, d)), rng.random((400, d)), rng.normal(size=(d, d))
    precision, offset, weights = root @ root.T + np.eye(d), rng.normal(size=400), rng.random(matrix.nnz)
    mean, ridge, noise, row_weight = *rng.random((3, 19, d)), rng.random(19)
    options = {
        "weights": weights,
        "row_weight": row_weight,
        "prior_mean": mean,
        "ridge": ridge,
        "noise": noise,
    }

    solution = solve_rows(matrix, DesignMatrix(features, offset, variances), precision, **options)

    for row in range(19):
        span = slice(*matrix.indptr[row : row + 2])
        columns, w = matrix.indices[span], weights[span]
        x, t, summed_variances = (
            features[columns],
            matrix.data[span] - offset[columns],
            w @ variances[columns],
        )
        a = precision + np.diag(ridge[row]) + row_weight[row] * ((x.T * w) @ x + np.diag(summed_variances))
        expected = np.linalg.solve(a, precision @ mean[row] + row_weight[row] * (x.T * w) @ t)
        expected += np.linalg.solve(np.linalg.cholesky(a).T, noise[row])
        assert solution.coefficients[row] == pytest.approx(expected, abs=1e-3)
        assert solution.variance[row] == pytest.approx(np.diag(np.linalg.inv(a)), rel=1e-3)
        assert solution.sse[row] == pytest.approx(
            w @ (t - x @ expected) ** 2 + summed_variances @ expected**2, rel=1e-3
        )


@pytest.mark.parametrize(("d", "variance_count"), [(1, 1), (7, 0), (16, 16), (21, 20), (40, 3)])
@pytest.mark.parametrize("penalty", [0.01, 3])
def test_solve_rows_with_a_diagonal_prior_matches_numpy_for_every_row_length(d, variance_count, penalty):
    rng, row_count = np.random.default_rng(d), d + 4
    dense = np.tril(rng.normal(size=(row_count, row_count)), -1)  # row n has n entries
    features, offset = rng.normal(size=(row_count, d)), rng.normal(size=row_count)
    variances = np.pad(0.01 * rng.random((row_count, variance_count)), [(0, 0), (0, d - variance_count)])
    precision, (mean, ridge) = np.diag(penalty * (1 + rng.random(d))), penalty * rng.random((2, row_count, d))
    design = DesignMatrix(features, offset, variances[:, :variance_count] if variance_count else None)

    solution = solve_rows(csr_array(dense), design, precision, prior_mean=mean, ridge=ridge)

    for row in range(row_count):
        x, t, summed_variances = features[:row], dense[row, :row] - offset[:row], variances[:row].sum(axis=0)
        a = precision + np.diag(ridge[row] + summed_variances) + x.T @ x
        expected = np.linalg.solve(a, precision @ mean[row] + x.T @ t)
        assert solution.coefficients[row] == pytest.approx(expected, abs=2e-3)
        assert solution.variance[row] == pytest.approx(
            np.diag(np.linalg.inv(a)) * bool(variance_count), rel=2e-3
        )
        assert solution.sse[row] == pytest.approx(
            np.sum((t - x @ expected) ** 2) + summed_variances @ expected**2, abs=2e-3
        )


@pytest.mark.parametrize("rows", [slice(0, 0), slice(3, 25), slice(30, 99)])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_solve_rows_of_a_range_matches_those_rows_of_the_whole_solution(rows, is_weighted):
    rng = np.random.default_rng(0)
    matrix = random_array((40, 70_000), density=1e-4, format="csr", dtype=np.float32, rng=rng)
    design = DesignMatrix(rng.normal(size=(70_000, 7)), variances=rng.random((70_000, 7)))  # prefetched
    weights, mean = rng.random(matrix.nnz) if is_weighted else None, rng.random((40, 7))

    whole = solve_rows(matrix, design, np.eye(7), prior_mean=mean, weights=weights)
    part = solve_rows(matrix, design, np.eye(7), rows=rows, prior_mean=mean[rows], weights=weights)

    for actual, expected in zip(part, whole, strict=True):
        assert actual == pytest.approx(expected[rows], abs=1e-6)
