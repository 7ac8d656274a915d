"""The model `svd`, compared with a dense SVD."""

import numpy as np
import pytest

import factorflow
from factorflow.models.rating.svd import Svd
from tests.support.frames import make_checkerboard_ratings, make_dataset


def predict_with_dense_svd(table, imputation, k):
    user_means, item_means = (
        np.nanmean(table, axis=1, keepdims=True),
        np.nanmean(table, axis=0, keepdims=True),
    )
    fill = {"zero": 0, "user": user_means, "item": item_means, "mean": (user_means + item_means) / 2}[
        imputation
    ]
    u, s, vt = np.linalg.svd(np.where(np.isnan(table), fill, table) - user_means, full_matrices=False)
    return user_means + (u[:, :k] * s[:k]) @ vt[:k], s[:k]


@pytest.mark.parametrize("imputation", ["mean", "item", "user", "zero"])
@pytest.mark.parametrize(("users", "items", "k"), [(6, 5, 2), (5, 40, 5), (40, 30, 5), (150, 200, 10)])
def test_svd_matches_dense_svd_of_imputed_centred_matrix(local, imputation, users, items, k):
    frame = make_checkerboard_ratings(users, items, density=0.7, noise=1)
    table = frame.pivot(index="user", columns="item", values="rating").to_numpy()
    expected, singular_values = predict_with_dense_svd(table, imputation, k)

    scorer = Svd(k=k, imputation=imputation).fit(make_dataset(frame, local, 3), np.random.default_rng(0))

    assert scorer.predict(*np.indices(table.shape).reshape(2, -1)) == pytest.approx(
        expected.ravel(), abs=2e-3
    )
    assert scorer.get_diagnostics()["singular_values"] == pytest.approx(singular_values, rel=1e-5, abs=1e-3)


@pytest.mark.parametrize("imputation", ["mean", "item", "user", "zero"])
def test_svd_fold_in_reproduces_training_factors(local, imputation):
    data = make_dataset(make_checkerboard_ratings(), local)
    scorer = Svd(k=4, imputation=imputation).fit(data, np.random.default_rng(0))
    assert scorer.fold_in(data.matrix()).users.factors == pytest.approx(scorer.users.factors, abs=1e-3)


def test_svd_fit_each_k_matches_separate_fit(local):
    data, pairs = make_dataset(make_checkerboard_ratings(noise=1), local), (np.arange(50), np.arange(50))
    truncated, _ = Svd().fit_each_k(data, [3, 30], seed=0)
    separate = Svd(k=3).fit(data, np.random.default_rng(0))
    assert truncated.predict(*pairs) == pytest.approx(separate.predict(*pairs), abs=2e-3)


def test_svd_predicts_means_for_unknown_ids():
    frame = make_checkerboard_ratings()
    predicted = factorflow.fit(frame, "svd", k=2, ranker="none").predict(["?", "u1", "?"], ["i1", "?", "?"])
    means = [frame.query(rows)["rating"].mean() for rows in ("item == 'i1'", "user == 'u1'", "rating > 0")]
    assert predicted == pytest.approx(means, abs=1e-5)
