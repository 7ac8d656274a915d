"""`where`, `max_per` and `item_filter`, against a reference implementation in pure Python."""

import json
import operator
import pickle
import random
from collections import Counter
from datetime import date, datetime, timedelta
from functools import cache

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import factorflow
from factorflow import InvalidInputError
from factorflow.cli.main import factorflow as command_line
from factorflow.data.vocabulary import ANONYMOUS_PREFIX
from factorflow.recommender import catalog, filter_syntax
from factorflow.recommender.batch import write_recommendations
from factorflow.storage.path import StoragePath
from tests.recommender.shop import ITEM_ROWS, USERS, fit_shop, make_events
from tests.serving.server_fixtures import register_model

COMPARISONS = {"$lt": operator.lt, "$lte": operator.le, "$gt": operator.gt, "$gte": operator.ge}
CASES = {
    "two-stage": {"ranker": "two-stage"},
    "two-stage-repeats": {"ranker": "two-stage", "repeats": True},
    "two-stage-ratings": {"ranker": "two-stage", "model": "bias"},
    "ease": {"ranker": "ease", "ranker_head": 20},
    "ease-ratings": {"ranker": "ease", "model": "bias"},
    "popular": {"ranker": "popular", "repeats": True},
    "als": {"ranker": "als", "ranker_k": 4},
    "pure-svd": {"ranker": "pure-svd", "ranker_k": 4},
    "rules": {"ranker": "rules"},
    "slim": {"ranker": "slim"},
    "content": {"ranker": "content"},
    "none": {"ranker": "none", "model": "svd", "k": 3},
}


def list_values(row, column):
    value = row[column]
    return value if isinstance(value, list) else [] if value is None else [value]


def satisfies_condition(values, name, operand):
    if name in COMPARISONS:
        return any(COMPARISONS[name](value, operand) for value in values)
    operands = operand if name in ("$in", "$nin") else [operand]
    is_found = any(value in operands for value in values or [None])
    return is_found == (name in ("$eq", "$in"))


def matches_filter(item, where):
    if (row := ITEM_ROWS.get(item)) is None:
        return not where
    return all(
        any(matches_filter(item, alternative) for alternative in conditions)
        if key == "$or"
        else all(
            satisfies_condition(list_values(row, key), name, operand)
            for name, operand in (conditions if isinstance(conditions, dict) else {"$eq": conditions}).items()
        )
        for key, conditions in where.items()
    )


@cache
def list_operands(column):
    absent = {"brand": ["b", "zz"], "genres": ["g", "zz"], "price": [-1, 20], "stock": [1.5, 99]}
    return sorted({value for row in ITEM_ROWS.values() for value in list_values(row, column)}) + absent.get(
        column, []
    )


def draw_filter(rng, depth=0):
    where = {}
    for column in rng.sample(["brand", "genres", "price", "stock", "hidden", "added"], rng.randint(1, 2)):
        name, operands = rng.choice([*COMPARISONS, "$eq", "$ne", "$in", "$nin", None]), list_operands(column)
        operands = operands if name in COMPARISONS else [*operands, None]
        operand = (
            rng.choices(operands, k=rng.choice([0, 2, 12]))
            if name in ("$in", "$nin")
            else rng.choice(operands)
        )
        where[column] = operand if name is None else {name: operand}
    if depth < 2 and rng.random() < 0.25:
        return dict(list(where.items())[1:]) | {"$or": [draw_filter(rng, depth + 1) for _ in range(2)]}
    return where


def is_within_caps(items, max_per):
    return all(
        count <= limit
        for column, limit in max_per.items()
        for count in Counter(
            value for item in items if item in ITEM_ROWS for value in list_values(ITEM_ROWS[item], column)
        ).values()
    )


def assert_valid_and_full(rows, column, eligible, n, max_per):
    items = rows[column].tolist()
    assert set(items) <= eligible
    assert len(set(items)) == len(items) <= n
    assert rows["rank"].tolist() == list(range(1, len(items) + 1))
    assert rows["score"].is_monotonic_decreasing
    assert np.isfinite(rows["score"]).all()
    assert is_within_caps(items, max_per)
    if len(items) < n:
        assert not [item for item in eligible - set(items) if is_within_caps([*items, item], max_per)]


@pytest.mark.parametrize("case", CASES)
def test_no_result_breaks_its_filter_or_is_short_while_matching_items_remain(case, monkeypatch):
    stored = {"hidden": {"$ne": True}} if list(CASES).index(case) % 2 else {}
    model, rng, events = (
        fit_shop(**CASES[case], item_filter=json.dumps(stored)),
        random.Random(case),
        make_events(),
    )
    all_items = sorted({*ITEM_ROWS, *events["item"]})
    histories = {} if "repeats" in CASES[case] else events.groupby("user")["item"].agg(set)
    monkeypatch.setattr("factorflow.models.rankers.popular.MAX_UNORDERED_COUNT", 10)
    for _ in range(40):
        monkeypatch.setattr(
            "factorflow.recommender.ranking.MAX_EXHAUSTIVE_ITEM_COUNT", rng.choice([0, 10**6])
        )
        where, n = draw_filter(rng) if rng.random() < 0.8 else {}, rng.choice([1, 10, 40])
        max_per = rng.choice([{}, {}, {"brand": 1}, {"genres": 2}, {"brand": 2, "stock": 3}])
        exclude, among = rng.sample(all_items, 5), rng.choice([None, None, rng.sample(all_items, 30)])
        options = {"n": n, "exclude": exclude, "among": among, "where": where, "max_per": max_per}
        eligible = {
            item
            for item in among or all_items
            if item not in exclude and matches_filter(item, where) and matches_filter(item, stored)
        }
        users = [*rng.sample(USERS, 2), "unknown"]
        result = model.recommend(users, **options)
        for user in users:
            remaining = eligible - histories.get(user, set())
            assert_valid_and_full(result[result["user"] == user], "item", remaining, n, max_per)
        if case != "popular" and (where or among or max_per):
            item = rng.choice(all_items)
            assert_valid_and_full(
                model.similar_items(item, **options), "similar", eligible - {item}, n, max_per
            )


@pytest.mark.parametrize("max_exhaustive_item_count", [0, 10**6])
def test_filters_keep_the_order_of_the_unfiltered_result(monkeypatch, max_exhaustive_item_count):
    model = fit_shop(ranker="ease", ranker_head=20)
    ranked = model.recommend("u1", 1000)["item"].tolist()
    monkeypatch.setattr("factorflow.recommender.ranking.MAX_EXHAUSTIVE_ITEM_COUNT", max_exhaustive_item_count)
    monkeypatch.setattr("factorflow.recommender.ranking.MIN_CAPPED_DEPTH", 1)
    where, max_per, expected = {"price": {"$lt": 60}}, {"brand": 1}, []
    for item in ranked:
        if matches_filter(item, where) and is_within_caps([*expected, item], max_per):
            expected.append(item)
    assert model.recommend("u1", 6, where=where, max_per=max_per)["item"].tolist() == expected[:6]


@pytest.mark.parametrize("repeats", [False, True])
def test_max_per_gives_the_same_result_with_blocked_lists_as_with_masks(monkeypatch, repeats):
    monkeypatch.setattr("factorflow.recommender.ranking.MIN_CAPPED_DEPTH", 1)
    model, users = fit_shop(ranker="two-stage", repeats=repeats), [*USERS, "unknown"]
    options = {"n": 4, "max_per": {"brand": 1}, "where": {"price": {"$lt": 80}}}
    batched = model.recommend(users, **options)
    monkeypatch.setattr("factorflow.recommender.ranking.MAX_BLOCKED_LIST_LENGTH", 0)
    assert len(batched) == 4 * len(users)
    pd.testing.assert_frame_equal(batched, model.recommend(users, **options))


def test_among_scores_few_items_of_a_large_catalog(monkeypatch):
    model = fit_shop(ranker="ease", ranker_head=20)
    expected = model.recommend("u1", among=list(ITEM_ROWS)[::7])
    monkeypatch.setattr("factorflow.recommender.ranking.MAX_EXHAUSTIVE_ITEM_COUNT", 0)
    monkeypatch.delattr(type(model.pipeline.ranking), "scores")
    pd.testing.assert_frame_equal(model.recommend("u1", among=list(ITEM_ROWS)[::7]), expected)


@pytest.mark.parametrize("ranker", ["ease", "two-stage", "als", "none"])
def test_item_filter_hides_an_item_everywhere_after_save_and_fold_in(ranker, tmp_path):
    (items := tmp_path / "items.csv").write_text(
        "item,title,IsHidden\n" + "".join(f"i{n},Thing {n},{str(n == 1).lower()}\n" for n in range(200))
    )
    fitted = factorflow.fit(make_events(), "svd", items=items, item_filter={"IsHidden": False}, ranker=ranker)
    fitted.save(tmp_path / "model")
    new_ratings = pd.DataFrame({"user": "new", "item": ["i2", "unlisted"], "rating": 5})
    model = factorflow.load(tmp_path / "model").fold_in(new_ratings)
    recommended = set(model.recommend([*USERS, "new", "unknown"], 500)["item"])
    assert recommended == {f"i{n}" for n in range(200)} - {"i1"}
    assert model.recommend("unknown", among=["i1"]).empty
    assert model.recommend("unknown", where={"IsHidden": True}).empty
    assert "i1" not in {
        *model.similar_items(["i0", "i2", "i4"], 500)["similar"],
        *model.search_items("i1")["item"],
    }
    assert model.recommend_users("i1").empty


@pytest.mark.parametrize(
    ("where", "equivalent"),
    [
        ('{"stock": 2}', {"stock": np.int64(2)}),
        ({"stock": "2"}, {"stock": 2.0}),
        ({"hidden": 0}, {"hidden": False}),
        ({"brand": {"$in": {"b1", "b2"}}}, {"brand": {"$in": pd.Series(["b1", "b2"])}}),
        ({"added": {"$gt": "2024-02-01T01:00:00+01:00"}}, {"added": {"$gt": date(2024, 2, 1)}}),
        ({"added": {"$gt": 1706745600}}, {"added": {"$gt": datetime(2024, 1, 31) + timedelta(days=1)}}),
    ],
)
def test_where_accepts_equivalent_values(where, equivalent):
    model = fit_shop(ranker="popular")
    first, second = (model.recommend("u1", 500, where=each)["item"].tolist() for each in (where, equivalent))
    assert first == second
    assert 0 < len(first) < len(ITEM_ROWS) - 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": {"colour": "red"}}, 'no column "colour"'),
        ({"where": {"$or": [{"stock": 1}, {"1=1; DROP TABLE items": 1}]}}, 'no column "1=1; DROP'),
        ({"where": {"price": {"$regex": "a"}}}, r'"\$regex" on "price" is unknown'),
        ({"where": {"$where": "__import__('os')"}}, r'"\$where"'),
        ({"where": {"price": {}}}, "no operator"),
        ({"where": {"price": "cheap"}}, '"price" takes a number, not "cheap"'),
        ({"where": {"price": float("nan")}}, "takes a number"),
        ({"where": {"price": 10**400}}, "takes a number"),
        ({"where": {"hidden": "no"}}, "takes true or false"),
        ({"where": {"added": 1e18}}, "takes ISO 8601"),
        ({"where": {"brand": "\ud800"}}, "takes text"),
        ({"where": {"brand": ["b1"]}}, r"Use \$in"),
        ({"where": {"brand": {"$in": "b1"}}}, "needs a list"),
        ({"where": {"price": {"$lt": None}}}, "null"),
        ({"where": {"$or": []}}, "one or more"),
        ({"where": {"price": object()}}, "type object"),
        ({"where": "price < 3"}, "not valid JSON"),
        ({"where": "[" * 30_000}, "not valid JSON"),
        ({"where": [1]}, "must be an object"),
        ({"where": '{"price": {"$gt": 1}, "price": {"$lt": 9}}'}, '"price" occurs twice'),
        ({"where": {"brand": "b" * 40_000}}, "limit is 32,768"),
        ({"where": {"stock": {"$in": list(range(1001))}}}, "1,001 values"),
        ({"where": {"$or": [{"stock": 1}] * 65}}, "65 conditions"),
        ({"where": '{"$or":[' * 5 + '{"stock": 1}' + "]}" * 5}, "4 levels"),
        ({"max_per": {"colour": 1}}, 'no column "colour"'),
        ({"max_per": {"brand": 0}}, "at least 1"),
        ({"max_per": "2"}, "must be an object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_filter_is_an_error_that_names_the_cause(options, message):
    with pytest.raises(InvalidInputError, match=message) as error:
        fit_shop(ranker="popular").recommend("u1", **options)
    assert len(str(error.value).encode()) < 400


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"item_filter": {"price": {"$near": 1}}}, r'item_filter: The operator "\$near"'),
        ({"item_filter": {"colour": 1}}, 'item_filter: The items have no column "colour"'),
        ({"item_filter": {"price": -1}}, "matches no item"),
        ({"item_filter": {"price": 1}, "items": None}, "Train it with the setting items"),
    ],
)
def test_fit_rejects_an_invalid_item_filter(settings, message):
    with pytest.raises(InvalidInputError, match=message):
        factorflow.fit(make_events(), **{"items": pd.DataFrame(ITEM_ROWS.values())} | settings)


def test_mask_cache_is_bounded_and_is_not_pickled(monkeypatch):
    model = pickle.loads(pickle.dumps(fit_shop(ranker="popular")))
    monkeypatch.setattr(catalog, "MAX_MASK_CACHE_BYTES", 3 * len(model.items))
    masks = [model.catalog.build_filter(where={"price": {"$lt": n}}).allowed for n in range(4)]
    assert model.catalog.build_filter(where={"price": {"$lt": 3}}).allowed is masks[3]
    assert model.catalog.build_filter(where={"price": {"$lt": 0}}).allowed is not masks[0]
    assert len(pickle.loads(pickle.dumps(model)).recommend("u1", max_per={"brand": 1})) == 10


def test_normalise_filter_gives_equal_filters_the_same_text():
    assert filter_syntax.normalise_filter('{"b":1,"a":2}') == filter_syntax.normalise_filter({"a": 2, "b": 1})
    assert filter_syntax.normalise_filter({}) is None


def test_batch_output_takes_users_and_filters_and_omits_anonymous_visits(local, tmp_path):
    visit, filters = ANONYMOUS_PREFIX + "7", {"where": {"stock": 1}, "max_per": {"brand": 2}}
    model = fit_shop(ranker="ease").fold_in(pd.DataFrame({"user": [visit, "u2"], "item": "i26"}))
    directory = StoragePath.parse(tmp_path)
    assert write_recommendations(model, local, directory, 1) == len(USERS)
    assert sorted(pd.read_parquet(tmp_path)["user"]) == sorted(USERS)
    assert write_recommendations(model, local, directory, users=["u2", visit, "new", "u2"], **filters) == 2
    with pytest.raises(InvalidInputError, match='no column "colour"'):
        write_recommendations(model, local, directory, where={"colour": 1})
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path), model.recommend(["u2", "new"], **filters))
    assert write_recommendations(model, local, directory, users=[visit]) == 0
    assert pd.read_parquet(tmp_path).empty


def test_recommend_command_takes_a_file_of_users_and_filters(name, tmp_path):
    (model := fit_shop(ranker="ease")).save(tmp_path / "model")
    version = register_model(name, tmp_path / "model")
    (tmp_path / "users.txt").write_text("u1\nu2\n")
    where, max_per = '{"stock": {"$gte": 1}}', '{"brand": 1}'
    expected = model.recommend(["u1", "u2"], where=where, max_per=max_per)
    command = f"recommend --name {name} --version {version} --json --users {tmp_path}/users.txt".split()
    command += ["--where", where, "--max-per", max_per]
    printed = json.loads(CliRunner().invoke(command_line, command, catch_exceptions=False).stdout)
    assert [row["item"] for row in printed["recommendations"]] == expected["item"].tolist()
    CliRunner().invoke(command_line, [*command, "--out", str(tmp_path / "lists")], catch_exceptions=False)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "lists"), expected)
    assert "either some users" in CliRunner().invoke(command_line, [*command, "u3"]).stderr
