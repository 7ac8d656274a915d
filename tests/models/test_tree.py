"""The model `tree`, its stored forest, and user-supplied regressors."""

import numpy as np
import pytest
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import ExtraTreesRegressor, GradientBoostingRegressor, HistGradientBoostingRegressor
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor
from threadpoolctl import threadpool_limits

import factorflow
from factorflow.errors import InvalidInputError
from factorflow.models.rating.tree import Forest
from tests.support.frames import make_checkerboard_ratings

RATINGS = make_checkerboard_ratings(60, 30)
PAIRS = ["u0", "u0", "u1", "u1"], ["i0", "i1", "i0", "i1"]


@pytest.fixture(autouse=True)
def limit_openmp_threads():
    """Limits OpenMP to one thread: under CPU contention, its barriers take seconds."""
    with threadpool_limits(1, user_api="openmp"):
        yield


def fit_tree(regressor):
    return factorflow.fit(RATINGS, "tree", k=2, ranker="none", regressor=regressor)


def test_forest_stump_predicts_mean_of_each_leaf():
    stump = DecisionTreeRegressor(max_depth=1).fit([[0], [1], [2], [3]], [1, 2, 10, 20])
    around_threshold = Forest.from_estimators([stump]).predict(np.array([[2.5], [2.6]], np.float32))
    assert around_threshold == pytest.approx([13 / 3, 20])


def test_forest_matches_scikit_learn():
    features = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
    forest = ExtraTreesRegressor(5, min_samples_leaf=3, random_state=0).fit(features, features.prod(axis=1))
    assert Forest.from_estimators(forest.estimators_).predict(-features) == pytest.approx(
        forest.predict(-features)
    )


def test_tree_adds_regressor_output_to_baseline():
    biases = factorflow.fit(RATINGS, "bias", ranker="none").predict(*PAIRS)
    assert fit_tree(DummyRegressor(strategy="constant", constant=0.5)).predict(*PAIRS) == pytest.approx(
        biases + 0.5
    )


@pytest.mark.parametrize(
    "regressor",
    [
        make_pipeline(StandardScaler(), SVR()),
        KNeighborsRegressor(),
        GradientBoostingRegressor(n_estimators=20, subsample=0.5),
        HistGradientBoostingRegressor(max_iter=20),
    ],
    ids=lambda regressor: type(regressor).__name__,
)
def test_tree_seeds_saves_and_loads_custom_regressor(regressor, tmp_path):
    fit_tree(regressor).save(tmp_path / "model")
    loaded = factorflow.load(tmp_path / "model")

    predicted = loaded.predict(*PAIRS)
    assert predicted == pytest.approx([4.4, 1.8, 1.8, 4.4], abs=0.7)
    assert np.array_equal(predicted, fit_tree(regressor).predict(*PAIRS))
    low, high = loaded.interval(RATINGS["user"], RATINGS["item"])
    assert 0.7 < RATINGS["rating"].between(low, high).mean() < 1


def double_values(values):
    return 2 * values


def test_tree_rejects_regressor_containing_code():
    with pytest.raises(InvalidInputError, match=r"holds a .*double_values.*could run stored code"):
        fit_tree(
            TransformedTargetRegressor(func=double_values, inverse_func=double_values, check_inverse=False)
        )


def test_tree_rejects_regressor_given_as_string():
    with pytest.raises(InvalidInputError, match=r"only to factorflow\.fit"):
        fit_tree("Ridge")
