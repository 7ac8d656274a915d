import numpy as np
import pytest

import factorflow
from tests.support.datasets import DATASETS, compute_metrics, split_dataset


def test_default_model_meets_its_targets_on_movielens_1m(data):
    assert compute_metrics(data, "ml-1m")["mae"] <= 0.671
    assert compute_metrics(data, "ml-1m")["ndcg_at_10"] >= 0.385


@pytest.mark.parametrize("name", DATASETS)
def test_em_svd_is_no_worse_than_the_bias_model(data, name):
    assert compute_metrics(data, name)["rmse"] <= 1.002 * compute_metrics(data, name, "bias", "none")["rmse"]


@pytest.mark.parametrize("name", [*DATASETS, "sample"])
def test_default_ranker_beats_the_popularity_baseline(data, name):
    assert compute_metrics(data, name)["ndcg_at_10"] > compute_metrics(data, name)["popular_ndcg_at_10"]


def test_fold_in_is_about_as_accurate_as_retraining(data):
    train, test = (ratings.to_pandas() for ratings in split_dataset(data, "ml-1m"))
    is_folded, folded_test = train["user"].str.endswith("7"), test[test["user"].str.endswith("7")]
    folded = factorflow.fit(train[~is_folded], ranker="none").fold_in(train[is_folded])
    retrained = factorflow.fit(train, ranker="none")
    maes = [factorflow.evaluate(model, folded_test)["mae"] for model in (folded, retrained)]
    assert maes[0] == pytest.approx(maes[1], abs=0.01)


@pytest.mark.parametrize("model", ["em-svd", "svd"])
def test_interval_coverage_matches_the_level(data, model):
    train, test = split_dataset(data, "ml-100k")
    test = test.to_pandas()
    low, high = factorflow.fit(train, model, ranker="none").interval(test["user"], test["item"], level=0.9)
    assert 0.87 <= np.mean((low <= test["rating"]) & (test["rating"] <= high)) <= 0.93


def test_chance_of_like_matches_the_observed_frequency(data):
    train, test = split_dataset(data, "ml-100k")
    test = test.to_pandas()
    probability = factorflow.fit(train, ranker="none").chance_of_like(test["user"], test["item"])
    for group in (probability < 0.3, probability > 0.7):
        assert probability[group].mean() == pytest.approx((test["rating"][group] >= 4).mean(), abs=0.04)
