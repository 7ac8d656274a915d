import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics

import factorflow
from factorflow.evaluation.significance import estimate_paired_difference
from tests.support.datasets import split_dataset


def test_evaluate_matches_scikit_learn(data):
    train, test = split_dataset(data, "filmtrust")  # its test set has unknown users and items
    model = factorflow.fit(train)
    test = test.to_pandas().drop_duplicates(["user", "item"], keep="last")
    actual, predicted = factorflow.evaluate(model, test), model.predict(test["user"], test["item"])
    assert actual["mae"] == pytest.approx(metrics.mean_absolute_error(test["rating"], predicted))
    assert actual["rmse"] == pytest.approx(metrics.root_mean_squared_error(test["rating"], predicted))

    relevant_ratings = test[test["rating"] >= 3]
    recommendations = model.recommend(relevant_ratings["user"].unique())
    items = sorted({*relevant_ratings["item"], *recommendations["item"]})
    relevant = pd.crosstab(relevant_ratings["user"], relevant_ratings["item"]).reindex(
        columns=items, fill_value=0
    )
    order = (
        (11 - recommendations.pivot(index="user", columns="item", values="rank"))
        .reindex(columns=items)
        .fillna(0)
    )
    assert actual["ndcg_at_10"] == pytest.approx(metrics.ndcg_score(relevant, order, k=10))
    assert actual["precision_at_10"] == pytest.approx(
        metrics.precision_score(relevant, order > 0, average="samples")
    )
    assert actual["recall_at_10"] == pytest.approx(
        metrics.recall_score(relevant, order > 0, average="samples")
    )
    assert actual["coverage_at_10"] == recommendations["item"].nunique() / train.to_pandas()["item"].nunique()


def test_paired_difference_matches_the_paired_t_interval():
    first, second = np.random.default_rng(0).random((2, 30))
    _, *interval = estimate_paired_difference(first, second)
    assert interval == pytest.approx(list(stats.ttest_rel(first, second).confidence_interval()))
