import numpy as np
import pandas as pd
import pytest

import factorflow
from factorflow import InvalidInputError
from factorflow.recommender.batch import write_recommendations
from factorflow.storage.path import StoragePath
from tests.support.frames import make_checkerboard_ratings

RANKERS = ["ease", "als", "pure-svd"]


@pytest.fixture(scope="module")
def frame():
    return make_checkerboard_ratings(density=0.3)


@pytest.fixture(scope="module")
def model(frame):
    return factorflow.fit(frame)


@pytest.fixture(scope="module")
def purchases():
    """Users buy only items of their own parity."""
    return make_checkerboard_ratings(density=0.6).query("rating > 3.5")[["user", "item"]]


def get_parities(ids):
    return {int(id_[1:]) % 2 for id_ in ids}


def test_recommend_returns_relevant_items_outside_the_history(frame, model):
    result = model.recommend(["u3", "u2"], n=5)
    assert result[["user", "rank"]].to_numpy().tolist() == [[u, r] for u in ("u3", "u2") for r in range(1, 6)]
    assert result.merge(frame, on=["user", "item"]).empty
    assert (get_parities(result["item"][:5]), get_parities(result["item"][5:])) == ({1}, {0})
    assert result["rating"].to_numpy() == pytest.approx(model.predict(result["user"], result["item"]))
    assert model.rank(model.build_queries(["u3"]), 5).to_dicts()[0]["item"] == result["item"][:5].tolist()


def test_recommend_applies_exclude_and_among(model):
    first, second, third = model.recommend("u1", 3)["item"]
    assert model.recommend("u1", 2, exclude=[first, "?"])["item"].tolist() == [second, third]
    assert model.recommend("u1", 9, among=[third, first, "?"])["item"].tolist() == [first, third]
    assert model.recommend("u1", among=[]).empty
    assert model.recommend([]).empty


def test_recommend_gives_an_unknown_user_popular_items_with_ties_in_id_order(frame, model):
    counts = frame["item"].value_counts().sort_index().sort_values(ascending=False, kind="stable")
    result = model.recommend("unknown", n=60)
    assert result["item"].tolist() == counts.index.tolist()
    assert not result["known_user"].any()


@pytest.mark.parametrize("settings", [{"ranker": name} for name in RANKERS] + [{"ranker_head": 10}])
def test_fit_on_implicit_feedback_trains_only_the_ranker(purchases, settings):
    rank_settings = {"ranker_k": 2} if settings.get("ranker") in ("als", "pure-svd") else {}
    model = factorflow.fit(purchases, **settings, **rank_settings)
    result = model.recommend("u1", 5)
    assert get_parities(result["item"]) == get_parities(model.similar_items("i1", 5)["similar"]) == {1}
    assert result["rating"].isna().all()
    with pytest.raises(InvalidInputError, match="no ratings"):
        model.predict("u1", "i1")


@pytest.mark.parametrize("ranker", ["als", "pure-svd"])
def test_explain_contributions_sum_to_the_score(purchases, ranker):
    model = factorflow.fit(purchases, ranker=ranker, ranker_k=2)
    best = model.recommend("u1", 1).iloc[0]
    explanation = model.explain("u1", best["item"], n=99)
    assert set(explanation["item"]) <= set(purchases.query("user == 'u1'")["item"])
    assert explanation["contribution"].sum() == pytest.approx(best["score"], rel=0.02)


def test_recommend_with_repeats_includes_a_frequently_bought_item(purchases):
    repeated = pd.concat([purchases, purchases, *[purchases.query("user == 'u1'")[:1]] * 30])
    frequent_item = repeated.iloc[-1]["item"]
    assert frequent_item in set(factorflow.fit(repeated, repeats=True).recommend("u1", 5)["item"])
    assert frequent_item not in set(factorflow.fit(repeated).recommend("u1", 60)["item"])


def test_titles_appear_in_recommendations_explanations_and_search(frame):
    titles = pd.DataFrame({"item": [f"i{n}" for n in range(60)], "title": [f"Film {n}" for n in range(60)]})
    model = factorflow.fit(frame, items=titles)
    result = model.recommend("u1", 3)
    for table in (result, model.explain("u1", result["item"][0])):
        assert table["title"].tolist() == [f"Film {item[1:]}" for item in table["item"]] != []
    assert model.search_items("film 59") == {"item": ["i59"], "title": ["Film 59"]}
    with pytest.raises(InvalidInputError, match="No id in the items file"):
        factorflow.fit(frame, items=titles.assign(item="x" + titles["item"]))


def test_write_recommendations_matches_recommend_on_each_engine(model, frame, engine, hdfs):
    write_recommendations(model, engine, hdfs / "output", n=7)
    write_recommendations(model, engine, hdfs / "output", n=3)
    with (hdfs / "output").localise() as directory:
        pd.testing.assert_frame_equal(
            pd.read_parquet(directory), model.recommend(np.unique(frame["user"]), 3)
        )


def test_write_recommendations_rejects_a_directory_with_other_files(model, local, tmp_path):
    (tmp_path / "keep.txt").touch()
    with pytest.raises(InvalidInputError, match="not factorflow's lists"):
        write_recommendations(model, local, StoragePath.parse(tmp_path))
    assert (tmp_path / "keep.txt").exists()


@pytest.mark.parametrize(
    "settings", [{"ranker_head": 40}, {"ranker": "popular"}, {"ranker_head": 40, "repeats": True}]
)
def test_candidate_retrieval_matches_scoring_every_item(monkeypatch, settings):
    events = factorflow.read_ratings("synthetic:40k:shop").to_pandas()
    model = factorflow.fit(events[["user", "item"]] if "repeats" in settings else events, **settings)
    users = ["unknown", *events["user"].unique()[:20]]
    history = model.histories.get_rows(model.users.find_indices(users), len(model.items))
    assert len(model.pipeline.ranking.score_candidates(history, 50)[0]) < len(model.items) * 0.75
    expected = model.recommend(users)
    monkeypatch.setattr("factorflow.recommender.ranking.MAX_EXHAUSTIVE_ITEM_COUNT", 0)
    pd.testing.assert_frame_equal(model.recommend(users), expected)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("columns", [["user", "item", "rating"], ["user", "item"]])
def test_rank_in_batches_matches_one_batch(frame, monkeypatch, columns, parallel):
    model = factorflow.fit(frame[columns])
    queries = model.build_queries([*frame["user"].unique(), "unknown"], time=0)
    expected = model.rank(queries, 5, exclude="i1").to_dicts()
    monkeypatch.setattr("factorflow.recommender.ranking.MAX_SCORES_PER_BATCH", 1)
    actual = model.rank(queries, 5, exclude="i1", parallel=parallel).to_dicts()
    for key in ("item", "known_user"):
        assert [result[key] for result in actual] == [result[key] for result in expected]


def test_rank_passes_each_request_time_to_the_rating_model(model, monkeypatch):
    monkeypatch.setattr(type(model.scorer.trained), "predict", lambda _, users, items, times: times / 100)
    result = model.rank(model.build_queries(["u1", "u2"], time=[200, 400]), 2)
    assert result.ratings.tolist() == [[2, 2], [4, 4]]
