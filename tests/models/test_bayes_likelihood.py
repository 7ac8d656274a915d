"""The ordered probit likelihood and its normal distribution kernels, checked against SciPy and simulation."""

import numpy as np
import pytest
from scipy import stats

from factorflow.models.bayes.likelihood import (
    OrdinalLikelihood,
    compute_normal_cdf,
    compute_normal_density,
    compute_normal_quantile,
    sample_keyed_normals,
)

LIKELIHOOD = OrdinalLikelihood(np.array([1.0, 2, 3, 4, 5]), np.array([-1.5, -0.9, 0.0, 1.2]))
EDGES = np.array([-np.inf, *LIKELIHOOD.cutpoints, np.inf])


def make_constant_arrays(count, *values):
    return [np.full(count, value, np.float32) for value in values]


@pytest.mark.parametrize(("code", "fitted"), [(0, 0.3), (2, -0.2), (3, 4.0), (4, -2.0), (4, 3.0)])
def test_ordinal_residuals_follow_the_truncated_normal(code, fitted):
    deviation, count = 0.8, 20_000
    exact = stats.truncnorm(*(EDGES[code : code + 2] - fitted) / deviation, scale=deviation)
    arrays = make_constant_arrays(count, code, fitted, 1 / deviation)
    draws = LIKELIHOOD.sample_residuals(*arrays, np.arange(count, dtype=np.uint64))
    assert stats.kstest(draws, exact.cdf).statistic < 0.015
    assert LIKELIHOOD.compute_residual_moments(*arrays)[:, 0] == pytest.approx(
        [exact.mean(), exact.var()], abs=0.005
    )


@pytest.mark.parametrize(("code", "fitted"), [(0, 40.0), (1, 40.0), (4, -40.0)])
def test_ordinal_residuals_stay_in_bounds_for_an_improbable_rating(code, fitted):
    arrays = make_constant_arrays(1, code, fitted, 2)
    for residual in (
        LIKELIHOOD.sample_residuals(*arrays, np.ones(1, np.uint64)),
        LIKELIHOOD.compute_residual_moments(*arrays)[0],
    ):
        assert max(EDGES[code], -3) - 1e-4 <= fitted + residual[0] <= min(EDGES[code + 1], 3) + 1e-4


def test_compute_rating_moments_matches_simulated_ratings():
    scores = np.random.default_rng(0).normal(0.7, 0.9, 400_000)
    ratings = LIKELIHOOD.levels[np.searchsorted(LIKELIHOOD.cutpoints, scores)]
    moments = LIKELIHOOD.compute_rating_moments(np.array([0.7]), np.array([0.81]))[:, 0]
    assert moments == pytest.approx([ratings.mean(), ratings.var()], abs=0.006)


def test_update_parameters_converges_to_the_true_cutpoints():
    rng = np.random.default_rng(0)
    fitted, inverse_stds = rng.normal(size=50_000).astype(np.float32), np.full(50_000, 1.5, np.float32)
    codes = np.searchsorted(LIKELIHOOD.cutpoints, fitted + rng.normal(size=50_000) / inverse_stds).astype(
        np.float32
    )
    estimate = OrdinalLikelihood(LIKELIHOOD.levels, np.array([-0.3, -0.2, 0.5, 0.6]))
    for _ in range(12):
        estimate = estimate.update_parameters(estimate.compute_derivatives(codes, fitted, inverse_stds))
    assert estimate.cutpoints == pytest.approx(LIKELIHOOD.cutpoints, abs=0.02)


def test_normal_tables_keep_relative_accuracy_in_the_lower_tail():
    points = np.linspace(-6.5, 3, 500)
    np.testing.assert_allclose([compute_normal_cdf(x) for x in points], stats.norm.cdf(points), rtol=5e-4)
    np.testing.assert_allclose([compute_normal_density(x) for x in points], stats.norm.pdf(points), rtol=5e-4)
    np.testing.assert_allclose(
        [compute_normal_quantile(p) for p in stats.norm.cdf(points)], points, rtol=5e-4, atol=1e-5
    )


def test_sample_keyed_normals_is_normal_and_depends_only_on_the_key():
    keys = np.arange(20_000, dtype=np.uint64)
    draws = sample_keyed_normals(keys, 3)
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(np.hstack([draws[1:], draws[:-1]]).T) - np.eye(6)).max() < 0.03
    np.testing.assert_array_equal(sample_keyed_normals(keys[77:], 3), draws[77:])
