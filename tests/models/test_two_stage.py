import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import factorflow
from factorflow.data.indexing import build_dataset
from factorflow.models.two_stage import linear, neighbours, reranker, trends
from factorflow.models.two_stage.sequences import SequenceSelector, TrainingSequences
from factorflow.recommender.settings import FitSettings
from factorflow.recommender.training import fit_recommender

START, HOUR = 1_700_000_000, 3600
CYCLE_LENGTH = 40


def make_log(rows):
    log = pd.DataFrame(rows, columns=["user", "item", "timestamp"])
    return log.assign(timestamp=log.timestamp + START)


def make_cycle_log(user_count=400):
    """Each user takes six consecutive items of a cycle, so only their order reveals the next one."""
    rng = np.random.default_rng(0)
    firsts = rng.integers(0, CYCLE_LENGTH, user_count)
    return make_log(
        (f"u{user}", f"i{(first + step) % CYCLE_LENGTH}", user * HOUR + step * 60)
        for user, first in enumerate(firsts)
        for step in range(6)
    )


def get_top_items(model, history, n=1):
    return model.rank(model.build_anonymous_query(history), n).to_dicts()[0]["item"]


def build_sequences(rows, engine):
    data = build_dataset(factorflow.read_ratings(make_log(rows)), engine, block_count=2)
    return TrainingSequences(data, len(data.items), SequenceSelector(has_ratings=False))


@pytest.fixture(scope="module")
def model():
    items = pd.DataFrame({"item": [*(f"i{n}" for n in range(CYCLE_LENGTH)), "unsold"]})
    items["tags"] = [f"shelf{n // 4}" for n in range(CYCLE_LENGTH)] + ["shelf2"]
    return factorflow.fit(make_cycle_log(), items=items)


@pytest.fixture(scope="module")
def shop():
    return factorflow.read_ratings("synthetic:30k:events")


def test_auto_selects_two_stage_only_for_whole_sequences():
    log = make_cycle_log(20)
    random_part, earlier_part = (factorflow.read_ratings(log).split(by=by)[0] for by in ("random", "time"))
    sources = log, earlier_part, random_part, log[["user", "item"]]
    rankers = [factorflow.fit(source).settings["ranker"] for source in sources]
    assert rankers == ["two-stage", "two-stage", "ease", "ease"]
    assert factorflow.fit(log, ranker_head=5).settings["ranker"] == "ease"


def test_two_stage_predicts_the_next_item_from_the_order(model):
    assert get_top_items(model, ["i20", "i21", "i4", "i5"]) == ["i6"]
    assert get_top_items(model, ["i4", "i5", "i20", "i21"]) == ["i22"]


def test_two_stage_learns_from_row_order_without_timestamps():
    model = factorflow.fit(make_cycle_log()[["user", "item"]], ranker_holdout="last")
    assert get_top_items(model, ["i20", "i4", "i5"]) == ["i6"]


def test_two_stage_reaches_an_item_without_events_through_its_tags(model):
    assert "unsold" in set(model.similar_items("i9", 15)["similar"])
    assert set(model.similar_items("unsold", 4)["similar"]) == {"i8", "i9", "i10", "i11"}
    assert set(get_top_items(model, ["unsold"], 4)) & {"i8", "i9", "i10", "i11"}


def test_two_stage_gives_an_unknown_user_the_trending_items():
    rows = [(f"old{n}", item, n * HOUR) for n in range(300) for item in ("classic", f"other{n % 9}")]
    rows += [
        (f"new{n}", item, (300 + n) * HOUR + step)
        for n in range(90)
        for step, item in enumerate([f"other{n % 9}", "hit"])
    ]
    model = factorflow.fit(make_log(rows))
    assert model.recommend("unknown", 1)["item"].tolist() == ["hit"]
    assert model.explain("unknown", "hit")["reason"].tolist() == ["trending"]
    mixed = model.recommend(["unknown", "old1"], 3)
    pd.testing.assert_frame_equal(mixed[:3], model.recommend("unknown", 3))


def test_two_stage_explains_a_related_item_and_a_repeat(model):
    folded = model.fold_in(make_log([("new", "i30", 0), ("new", "i5", 60)]))
    assert folded.explain("new", "i6").loc[0, ["item", "reason"]].tolist() == ["i5", "related"]
    staples = make_log([("ann", "milk", day * 24 * HOUR) for day in range(9)] + [("bob", "tea", 0)] * 30)
    explanation = factorflow.fit(staples, repeats=True).explain("ann", "milk")
    assert explanation.loc[0, ["item", "reason"]].tolist() == ["milk", "buy again"]


def test_two_stage_with_ratings_ranks_what_the_user_will_like():
    rows = [
        (f"u{n}", item, n * HOUR + step)
        for n in range(200)
        for step, item in enumerate(["start", ("good", "bad")[n % 2]])
    ]
    log = make_log(rows).assign(rating=lambda frame: frame["item"].map({"start": 3, "good": 5, "bad": 1}))
    model = factorflow.fit(log, "bias")
    result = model.rank(model.build_anonymous_query(["start"], [3])).to_dicts()[0]
    assert result["item"] == ["good", "bad"]
    assert result["score"][0] > 10 * result["score"][1]


def test_fold_in_adds_an_item_and_changes_no_other_users_result(model):
    before = model.recommend(["u1", "unknown"], 5, time=START)
    same_items = model.fold_in(make_cycle_log(50).assign(user=lambda frame: "new-" + frame.user))
    pd.testing.assert_frame_equal(same_items.recommend(["u1", "unknown"], 5, time=START), before)
    rows = [(f"new{n}", item, step) for n in range(30) for step, item in enumerate(["i7", "novelty"])]
    extended = model.fold_in(make_log(rows))
    assert extended.similar_items("novelty", 1)["similar"].tolist() == ["i7"]
    assert "novelty" in get_top_items(extended, ["i7"], 10)
    np.testing.assert_array_equal(
        extended.pipeline.ranking.sources.trends.features[:-1], model.pipeline.ranking.sources.trends.features
    )


def test_two_stage_survives_save_and_without_user(model, tmp_path):
    users = ["u0", "u2", "u399", "unknown"]
    model.without_user("u1").save(tmp_path)
    loaded = factorflow.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.recommend(users), model.recommend(users))
    assert not loaded.recommend("u1")["known_user"].any()
    assert json.loads((tmp_path / "factorflow.json").read_text())["format"] == 2
    assert {file.suffix for file in tmp_path.iterdir()} == {".json", ".npy", ".arrow"}


def test_two_stage_agrees_on_both_engines(shop, local, spark):
    fit_settings = FitSettings.from_values(repeats=True)
    first, second = (
        fit_recommender(build_dataset(shop, engine, 2), fit_settings) for engine in (local, spark)
    )
    users = first.users.get_ids(range(0, len(first.users), 10))
    pd.testing.assert_frame_equal(first.recommend(users), second.recommend(users), atol=1e-4)


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 3), st.integers(0, 5), st.integers(0, 3), st.sampled_from(["view", "return"])
        ),
        max_size=20,
    ),
    st.booleans(),
    st.sampled_from(["time", "last"]),
)
def test_two_stage_fills_each_list_on_tiny_logs(rows, repeats, holdout):
    log = pd.DataFrame([(9, 9, 0, "view"), *rows], columns=["user", "item", "timestamp", "event"])
    log = log.assign(timestamp=START + log.timestamp * HOUR)
    model = factorflow.fit(log, repeats=repeats, ranker_holdout=holdout)
    values = log.event.map({"view": 1, "return": -5}).groupby([log.user, log["item"]]).sum()
    for user in {*log.user, -1}:
        blocked = {
            item for (owner, item), value in values.items() if owner == user and (value < 0 or not repeats)
        }
        result = model.recommend(user)
        assert sorted(map(int, result["item"])) == sorted({*log["item"]} - blocked)
        assert result["score"].between(0, 1).all()
        assert result["score"].is_monotonic_decreasing


def test_neighbours_match_counts_by_hand(local, monkeypatch):
    monkeypatch.setattr(neighbours, "MAX_PAIRS_PER_PASS", 3)
    rows = [
        ("u", "a", 0),
        ("u", "b", 60),
        ("u", "b", 70),
        ("u", "c", 9 * HOUR),
        ("v", "a", 0),
        ("v", "b", 60),
    ]
    fitted = neighbours.Neighbours.fit(
        build_sequences(rows, local), np.array([2, 2, 1]), np.empty(0, np.int64)
    )
    channels = [fitted.get_matrix(channel).toarray() for channel in range(neighbours.CHANNEL_COUNT)]
    scales = np.outer(np.array([3, 3, 2]) ** -0.6, np.array([3, 3, 2]) ** -0.4)
    transitions = np.array([[0, 2, 0.4], [0, 0, 1], [0, 0, 0]])
    nearby = np.array([[0, 2, 2**-0.7], [0, 0, 1], [0, 0, 0]])
    assert channels[neighbours.FORWARD] == pytest.approx(transitions / [[3], [3], [2]])
    assert channels[neighbours.BACKWARD] == pytest.approx(transitions.T / [[3], [3], [2]])
    assert channels[neighbours.NEARBY] == pytest.approx((nearby + 0.6 * nearby.T) * scales)
    assert channels[neighbours.RECENT] == pytest.approx(
        np.array([[0, 2, 0], [1.2, 0, 0], [0, 0, 0]]) * scales
    )


def test_sequential_ridge_matches_its_normal_equations(local):
    rng = np.random.default_rng(0)
    walks = [np.cumsum(rng.integers(1, 6, length)) % 6 for length in (2, 5, 30, 45)]
    sequences = build_sequences(
        [(u, item, step) for u, walk in enumerate(walks) for step, item in enumerate(walk)], local
    )
    inputs = np.array(
        [
            np.bincount(
                walk[:step][::-1][: linear.RIDGE_WINDOW],
                1 / np.arange(1, min(step, linear.RIDGE_WINDOW) + 1),
                6,
            )
            for walk in walks
            for step in range(1, len(walk))
        ]
    )
    targets, gram = np.eye(6)[np.concatenate([walk[1:] for walk in walks])], inputs.T @ inputs
    penalty = gram.diagonal() * (linear.RIDGE_DIAGONAL - 1) + linear.RIDGE_SCALE * np.sqrt(
        len(sequences.data)
    )
    fitted = linear.LinearModels.fit(sequences, np.ones(6))
    expected = np.linalg.solve(gram + np.diag(penalty), inputs.T @ targets)
    assert fitted.weights[0] * fitted.scales[0] == pytest.approx(expected, abs=1e-5)


def make_examples(query_count, rng):
    """The target is the candidate with the largest feature 0."""
    features = rng.random((query_count, 10, 3), np.float32)
    labels = (features[..., 0] == features[..., 0].max(axis=1, keepdims=True)).astype(np.float32)
    indptr, keys = np.arange(query_count + 1) * 10, np.arange(query_count, dtype=np.uint64)
    return reranker.Examples(indptr, features.reshape(-1, 3), labels.ravel(), keys)


@pytest.mark.parametrize(
    ("query_count", "prior_column", "expected_column"), [(3000, 1, 0), (20, 1, 1), (60, 0, 0)]
)
def test_reranker_leaves_its_prior_only_with_enough_queries(query_count, prior_column, expected_column):
    rng = np.random.default_rng(0)
    fitted = reranker.Reranker.fit(
        make_examples(query_count, rng), np.eye(3, dtype=np.float32)[prior_column], rng
    )
    test = make_examples(200, rng)
    expected = test.features[:, expected_column].reshape(-1, 10).argmax(axis=1)
    predicted = fitted.predict(test.indptr, test.features).reshape(-1, 10).argmax(axis=1)
    assert np.mean(predicted == expected) > 0.85


def test_argsort_descending_equals_a_stable_argsort():
    rng = np.random.default_rng(0)
    scores = rng.choice(np.array([0, 1e-40, 1e-9, 0.5, 3, 1e20], np.float32), (500, 2))[:, 0]
    np.testing.assert_array_equal(trends._argsort_descending(scores), np.argsort(-scores, kind="stable"))
