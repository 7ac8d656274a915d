import numpy as np
import pandas as pd
import pytest

import factorflow
from factorflow import InvalidInputError
from factorflow.recommender import fold_in
from tests.support.frames import make_checkerboard_ratings


def make_ratings(*rows):
    return pd.DataFrame(rows, columns=["user", "item", "rating"])


def make_history(user):
    """Returns ratings in which `user` prefers the odd-numbered items."""
    return make_ratings(*[(user, f"i{n}", 5 if n % 2 else 1) for n in range(12)])


@pytest.fixture(scope="module")
def model():
    return factorflow.fit(make_checkerboard_ratings(density=0.3))


def test_fold_in_adds_a_user_and_leaves_the_original_unchanged(model):
    before = model.predict("new", ["i21", "i22"])
    folded = model.fold_in(make_history("new"))
    liked, disliked = folded.predict("new", ["i21", "i22"])
    assert liked > 4 > 2.2 > disliked
    assert all(int(item[1:]) % 2 and int(item[1:]) > 12 for item in folded.recommend("new", 5)["item"])
    assert model.predict("new", ["i21", "i22"]).tolist() == before.tolist()
    assert folded.scorer.trained is model.scorer.trained


def test_anonymous_query_ranks_like_a_folded_in_user(model):
    history = make_history("new")
    folded, query = model.fold_in(history), model.build_anonymous_query(history["item"], history["rating"])
    assert model.rank(query).to_dicts() == folded.rank(folded.build_queries(["new"])).to_dicts()
    query = model.build_anonymous_query(["?"], [3])
    assert model.rank(query).to_dicts() == model.rank(model.build_queries(["unknown"])).to_dicts()


def test_fold_in_extends_the_history_of_a_trained_user(model):
    first, *_ = before = model.recommend("u1", 60)["item"].tolist()
    after = model.fold_in(make_ratings(("u1", first, 5))).recommend("u1", 60)["item"]
    assert set(after) == set(before) - {first}


@pytest.mark.parametrize("ranker", ["ease", "als", "pure-svd", "popular", "none"])
def test_fold_in_fits_a_new_item_from_its_ratings(ranker):
    model = factorflow.fit(make_checkerboard_ratings(density=0.3), ranker=ranker)
    folded = model.fold_in(make_ratings(*[(f"u{n}", "new", 5 if n % 2 else 1) for n in range(30)]))
    liked, disliked = folded.predict(["u51", "u52"], "new")
    assert liked > 4 > 2.2 > disliked
    assert "new" in set(folded.recommend("u51", 61)["item"])
    assert len(folded.similar_items("new", 3)) == 3


def test_fold_in_twice_keeps_both_users_after_saving(model, tmp_path):
    model.fold_in(make_history("a")).fold_in(make_history("b")).save(tmp_path)
    recommendations = factorflow.load(tmp_path).recommend(["a", "b", "u1"])
    assert recommendations["known_user"].all()
    assert recommendations["item"][:10].tolist() == recommendations["item"][10:20].tolist()


@pytest.mark.parametrize("user", ["u7", "u1", "new"])
def test_without_user_leaves_other_users_unchanged(model, user, tmp_path):
    folded = model.fold_in(pd.concat([make_history("new"), make_history("u1")]))
    others = sorted({"u0", "u7", "u1", "u99", "new"} - {user})
    folded.without_user(user).save(tmp_path)
    reduced = factorflow.load(tmp_path)
    assert user not in reduced.users.text.to_pylist()
    assert not reduced.recommend(user)["known_user"].any()
    pd.testing.assert_frame_equal(reduced.recommend(others), folded.recommend(others))


def test_fold_in_rejects_ratings_on_another_scale(model):
    with pytest.raises(InvalidInputError, match="far outside the scale"):
        model.fold_in(make_ratings(("new", "i1", 10)))
    with pytest.raises(InvalidInputError, match="far outside the scale"):
        model.build_anonymous_query(["i1"], [np.nan])


@pytest.mark.parametrize("ranker", ["ease", "two-stage"])
def test_fold_in_chain_equals_one_call_and_refits_few_users(ranker, monkeypatch, tmp_path):
    monkeypatch.setattr(fold_in, "MIN_SEGMENT_EVENTS", 1)
    monkeypatch.setattr(fold_in, "SEGMENT_SIZE_RATIO", 2)
    base = factorflow.fit(make_checkerboard_ratings(density=0.3).assign(timestamp=10**9), ranker=ranker)
    rng, users = np.random.default_rng(0), ["u1", "u2", *(f"new-{index}" for index in range(150))]
    batches = [
        make_ratings(*[(user, f"i{item}", rng.integers(1, 6)) for item in rng.choice(40, 3, replace=False)])
        for user in rng.choice(users, 54)
    ]
    chained, refitted_count = base, 0
    for batch in batches:
        chained = chained.fold_in(batch)
        refitted_count += len(chained.users.segments[-1])
    assert len(chained.histories.folded_segments) >= 3
    assert refitted_count < 6 * len(batches)  # refitting everyone on each call would be over 20 times

    expected, first_user = base.fold_in(pd.concat(batches)), batches[0]["user"][0]
    chained.save(tmp_path)
    for model in (chained, factorflow.load(tmp_path)):
        pd.testing.assert_frame_equal(model.recommend(users), expected.recommend(users), rtol=1e-4)
        pd.testing.assert_frame_equal(model.explain(first_user, "i50"), expected.explain(first_user, "i50"))
        pd.testing.assert_frame_equal(
            model.recommend_users("i50").sort_values("user", ignore_index=True)[["user", "score"]],
            expected.recommend_users("i50").sort_values("user", ignore_index=True)[["user", "score"]],
            rtol=1e-4,
        )
    assert first_user not in chained.without_user(first_user).users.text.to_pylist()
    new_item = make_ratings(("u3", "new-item", 5))
    assert chained.fold_in(new_item).predict(users, "new-item") == pytest.approx(
        expected.fold_in(new_item).predict(users, "new-item"), abs=1e-4
    )
