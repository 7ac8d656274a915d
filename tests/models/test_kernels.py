"""The models' kernels, compared with dense arithmetic and scikit-learn."""

import numpy as np
import pytest
from scipy.sparse import csr_array, random_array
from sklearn.linear_model import ElasticNet

from factorflow.linalg import similarity, sparse
from factorflow.models.knn import find_sparse_neighbours
from factorflow.models.matrices import transpose_matrix
from factorflow.models.rankers.slim import Slim
from factorflow.models.rating.svd import Svd, sample_row_weights
from tests.support.frames import make_checkerboard_ratings, make_dataset


def make_sparse_matrix(shape, density, seed=0):
    rng = np.random.default_rng(seed)
    return random_array(
        shape, density=density, format="csr", dtype=np.float32, rng=rng, data_sampler=rng.normal
    )


@pytest.mark.parametrize("density", [0.03, 0.5])  # covers both code paths of the overlap kernel
def test_find_sparse_neighbours_matches_dense_formula(density, monkeypatch):
    monkeypatch.setattr(similarity, "CHUNK_CELLS", 700)
    rows = make_sparse_matrix((100, 30), density)
    values, known = rows.toarray().astype(float), (rows.toarray() != 0).astype(float)
    counts, squares = known @ known.T, values**2 @ known.T
    expected = values @ values.T / np.sqrt(squares * squares.T + 1e-30) * counts / (counts + 2)
    np.fill_diagonal(expected, 0)

    actual = find_sparse_neighbours(rows, transpose_matrix(rows), shrinkage=2, max_neighbours=5, start=0)

    for row, exact in enumerate(expected):
        span = slice(*actual.indptr[row : row + 2])
        assert actual.data[span] == pytest.approx(np.sort(exact[exact > 0])[::-1][:5], abs=1e-5)
        assert actual.data[span] == pytest.approx(exact[actual.indices[span]], abs=1e-5)


@pytest.mark.parametrize("max_matches", [3, 1000])
def test_matcher_sums_across_batches(max_matches):
    left, right, rng = (
        make_sparse_matrix((30, 50), 0.6),
        make_sparse_matrix((20, 50), 0.6, seed=1),
        np.random.default_rng(0),
    )
    rows, others = rng.integers(-1, 30, 40_000), rng.integers(-1, 20, 40_000)
    products = left.toarray()[rows] * right.toarray()[others] * ((rows >= 0) & (others >= 0))[:, None]
    mask = (products != 0) & (np.cumsum(products != 0, axis=1) <= max_matches)
    assert mask.sum() > sparse.MATCHES_PER_BATCH

    (sums,) = sparse.RowIntersector(left, right, max_matches).sum_terms(
        rows, others, lambda a, b: [left.data[a] * right.data[b]]
    )

    np.testing.assert_allclose(sums, (products * mask).sum(axis=1), atol=1e-4)


def test_matcher_matches_explicit_zero():
    zero = csr_array((np.zeros(1, np.float32), [1], [0, 1]), shape=(1, 2))
    assert len(sparse.RowIntersector(zero, zero).intersect_pair(0, 0).left_entries) == 1


def test_slim_matches_scikit_learn_elastic_net(local):
    data = make_dataset(make_checkerboard_ratings(60, 12, density=0.4), local)
    interactions = (data.matrix().toarray() > 0).astype(float)
    weights = Slim(lasso=2, regularisation=3).fit(data, np.random.default_rng(0)).weights.toarray()
    for item in range(12):
        net = ElasticNet(5 / len(interactions), l1_ratio=2 / 5, positive=True, fit_intercept=False, tol=1e-9)
        assert weights[:, item] == pytest.approx(
            net.fit(interactions * (np.arange(12) != item), interactions[:, item]).coef_, abs=1e-3
        )


def test_svd_sampled_solver_projects_all_users_onto_sample_svd(local):
    frame = make_checkerboard_ratings(80, 30, noise=1)
    table = frame.pivot(index="user", columns="item", values="rating").to_numpy()
    means = np.nanmean(table, axis=1, keepdims=True)
    filled = np.where(np.isnan(table), (means + np.nanmean(table, axis=0)) / 2, table) - means
    weights = sample_row_weights(np.isfinite(table).sum(axis=1), 20, np.random.default_rng(0))
    v = np.linalg.svd(weights[:, None] * filled)[2][:3].T

    model = Svd(k=3, solver="sampled", sampled_rows=20)
    scorer = model.fit(
        make_dataset(frame, local, 30), np.random.default_rng(0)
    )  # some blocks have no sampled row

    expected = (means + filled @ v @ v.T).ravel()
    assert scorer.predict(*np.indices(table.shape).reshape(2, -1)) == pytest.approx(expected, abs=2e-3)
