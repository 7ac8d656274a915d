"""Size limits, invalid settings, and the removal of a user from neighbourhoods."""

import numpy as np
import pandas as pd
import pytest

import factorflow
from factorflow.data.dataset import Dataset
from factorflow.errors import InvalidInputError
from factorflow.models import limits, registry
from tests.support.frames import make_checkerboard_ratings, make_dataset


@pytest.fixture(scope="module")
def oversized_dataset(local):
    """One user has rated 320,000 items, and one item has as many users: 10¹¹ pairs either way."""
    other_ids, first_id = np.arange(1, 320_000), np.zeros(319_999, int)
    return make_dataset(
        pd.DataFrame({"user": [*first_id, *other_ids], "item": [*other_ids, *first_id], "rating": 3.0}), local
    )


def get_fit_error_message(name, data, monkeypatch, **settings):
    monkeypatch.setattr(
        Dataset, "matrix", lambda _: pytest.fail("The fit collected the matrix before checking its limit.")
    )
    load_class = (
        registry.load_model_class if name in registry.list_model_names() else registry.load_ranker_class
    )
    with pytest.raises(InvalidInputError) as raised:
        load_class(name)(**settings).fit(data, np.random.default_rng(0))
    return str(raised.value)


@pytest.mark.parametrize(
    "name", ["user-knn", "item-knn", "slope-one", "svd-knn", "integrated", "naive-bayes", "rules", "slim"]
)
def test_quadratic_algorithm_fails_early_and_names_alternative(name, oversized_dataset, monkeypatch):
    message = get_fit_error_message(name, oversized_dataset, monkeypatch)
    assert message.startswith(f"{name} would")
    assert "its limit is" in message
    assert ("the ranker als" if name in ("rules", "slim") else "the model em-svd") in message


@pytest.mark.parametrize(("name", "settings"), [("svd++", {}), ("mf", {"solver": "sgd"}), ("svd-knn", {})])
def test_single_machine_algorithm_rejects_too_many_ratings(name, settings, local, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RATINGS", 99)
    message = get_fit_error_message(
        name, make_dataset(make_checkerboard_ratings(10, 10, density=1), local), monkeypatch, **settings
    )
    assert "all 100 ratings on one machine, and its limit is 99" in message


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"model": "svd++", "learning_rate": 50}, "Choose a learning_rate below 50"),
        ({"model": "integrated", "neighbour_rate": 50}, "neighbour_rate below 50"),
        ({"model": "svd", "solver": "sampled", "sampled_rows": 5}, "Set it to at least 20"),
        ({"model": "bias", "ranker": "content"}, "--items"),
    ],
)
def test_fit_error_names_setting_to_change(settings, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        factorflow.fit(make_checkerboard_ratings(), **{"ranker": "none"} | settings)


@pytest.mark.parametrize(
    "settings", [{"model": "user-knn"}, {"model": "svd-knn", "variant": "users", "k": 2}]
)
def test_without_user_removes_user_from_all_neighbourhoods(settings):
    ratings = make_checkerboard_ratings(40, 20)
    only_rater = pd.DataFrame({"user": ["u0"], "item": ["rare"], "rating": [5.0]})
    fitted = factorflow.fit(pd.concat([ratings, only_rater]), ranker="none", **settings)
    fitted = fitted.fold_in(ratings.query("user == 'u2'").assign(user="late"))

    def compute_neighbour_term(recommender):
        """Returns two users' predicted difference between "rare" and "?", minus an unknown user's."""
        differences = np.subtract(*(recommender.predict(["u2", "late", "?"], item) for item in ("rare", "?")))
        return differences[:2] - differences[2]

    assert (compute_neighbour_term(fitted) > 0.01).all()
    assert compute_neighbour_term(fitted.without_user("u0")) == pytest.approx(0, abs=1e-6)
