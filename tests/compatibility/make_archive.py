"""Writes the archive of stored data that the compatibility tests open.

Run it with the release to be pinned on PYTHONPATH: python make_archive.py WORK_DIRECTORY ARCHIVE

MLflow records absolute paths, so WORK_DIRECTORY must be a neutral one, such as /srv/shop. The script uses
only documented interfaces, and all its data is generated.
"""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge

import factorflow

MODELS = {
    **{name: {"model": name} for name in ("bias", "item-knn", "user-knn", "slope-one", "naive-bayes")},
    **{
        name: {"model": name, "k": 3}
        for name in ("svd", "em-svd", "bayes-svd", "mf", "nmf", "svd++", "integrated", "svd-knn")
    },
    "svd-knn-smoothed": {"model": "svd-knn", "k": 3, "variant": "smoothed"},
    "svd-knn-users": {"model": "svd-knn", "k": 3, "variant": "users"},
    "svd++-asymmetric": {"model": "svd++", "k": 3, "asymmetric": True},
    "mf-sgd": {"model": "mf", "k": 3, "solver": "sgd"},
    "tree": {"model": "tree", "k": 3, "trees": 3},
    "tree-regressor": {"model": "tree", "k": 3, "regressor": Ridge()},
    **{
        f"ranker-{name}": {"model": "bias", "ranker": name}
        for name in ("als", "content", "none", "popular", "pure-svd", "rules", "slim")
    },
}
USERS = ["u0", "u1", "u17", "new-user", "unknown-user"]
ITEMS = ["i0", "i3", "i21", "new-item", "unknown-item"]
NEW_RATINGS = pd.DataFrame(
    {
        "user": ["new-user", "new-user", "u1", "u0", "u17"],
        "item": ["i2", "i5", "i21", "new-item", "new-item"],
        "rating": [5, 1, 2, 4, 2],
    }
)
ANONYMOUS_RATINGS = pd.DataFrame({"user": "visitor", "item": ["i1", "i4", "i7"], "rating": [5, 2, 4]})
FORGOTTEN_USER = "u42"
CONFIG = """[[recommender]]
name = "films"
source = "inbox"
lists = "published"
list_length = 3
settings = { k = 3 }
"""


def make_ratings(user_count, item_count, density):
    """Ratings in time order. Users choose, and rate highly, the items of their own parity."""
    rng = np.random.default_rng(0)
    is_match = np.add.outer(np.arange(user_count), np.arange(item_count)) % 2 == 0
    users, items = np.nonzero(rng.random(is_match.shape) < density * np.where(is_match, 1.5, 0.5))
    exact = np.where(is_match[users, items], 4.1, 2.1) + rng.normal(0, 0.4, item_count)[items]
    ratings = pd.DataFrame(
        {
            "user": [f"u{user}" for user in users],
            "item": [f"i{item}" for item in items],
            "rating": np.clip(np.round(exact + rng.normal(0, 0.5, len(users))), 1, 5).astype(int),
            "timestamp": rng.integers(1_600_000_000, 1_650_000_000, len(users)),
        }
    )
    return ratings.sort_values("timestamp", ignore_index=True)


def make_items(item_count):
    indices = range(item_count)
    return pd.DataFrame(
        {
            "item": [f"i{index}" for index in indices],
            "title": [f"Film number {index}" for index in indices],
            "genres": [f"{('Drama', 'Comedy')[index % 2]}|Genre{index % 5}" for index in indices],
        }
    )


def record_outputs(model, has_ratings=True):
    """Calls each public method of `model`, and returns the results as JSON values."""
    anonymous_ratings = ANONYMOUS_RATINGS if has_ratings else ANONYMOUS_RATINGS.drop(columns="rating")
    frames = {
        "recommend": model.recommend(USERS, n=5),
        "fold_in": model.fold_in(anonymous_ratings).recommend("visitor", n=5),
        "explain": model.explain("u1", "i3"),
    }
    try:
        frames["similar_items"] = model.similar_items(ITEMS, n=3)
    except ValueError:  # not every model compares items
        frames["similar_items"] = pd.DataFrame()
    if has_ratings:
        users, items = np.repeat(USERS, len(ITEMS)), np.tile(ITEMS, len(USERS))
        low, high = model.interval(users, items)
        frames["predict"] = pd.DataFrame(
            {
                "rating": model.predict(users, items),
                "rating_in_2021": model.predict(users, items, time="2021-06-01"),
                "low": low,
                "high": high,
                "chance_of_like": model.chance_of_like(users, items),
            }
        )
    return {name: json.loads(frame.to_json(orient="records")) for name, frame in frames.items()}


def write_models(directory):
    ratings, items = make_ratings(60, 40, 0.4), make_items(42)
    models = {name: factorflow.fit(ratings, items=items, **settings) for name, settings in MODELS.items()}
    models |= {f"{name}-folded-in": models[name].fold_in(NEW_RATINGS) for name in ("em-svd", "bayes-svd")}
    continuous = ratings.assign(rating=ratings.rating + np.random.default_rng(0).random(len(ratings)))
    models["bayes-svd-continuous"] = factorflow.fit(continuous, "bayes-svd", k=3)
    purchases = ratings[["user", "item"]]
    models["purchases"] = factorflow.fit(pd.concat([purchases, purchases[::7]]), repeats=True)
    for name, model in models.items():
        model.save(directory / name)
    return {name: record_outputs(factorflow.load(directory / name), name != "purchases") for name in models}


def run_command(*arguments):
    command = [sys.executable, "-c", "from factorflow.cli.main import main; main()", *arguments, "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def write_home():
    ratings = make_ratings(200, 60, 0.4)
    Path("inbox").mkdir()
    Path("factorflow.toml").write_text(CONFIG)
    ratings[:3600].to_csv("inbox/01.csv", index=False)
    run_command("train", "inbox", "--name", "films", "--k", "3")
    ratings[3600:4000].to_csv("inbox/02.csv", index=False)
    ratings[4000:4200].assign(rating=lambda rows: rows.rating * 2).to_csv("inbox/doubled.csv", index=False)
    assert run_command("retrain")["set_aside"]
    ratings[4200:4500].to_csv("inbox/03.csv", index=False)
    assert run_command("retrain")["champion"] == 3
    ratings[4500:].to_csv("next.csv", index=False)
    run_command("forget", FORGOTTEN_USER)
    versions = {version: factorflow.load(f"models:/films/{version}") for version in (1, 2, 3)}
    return {version: record_outputs(model) for version, model in versions.items()}


def record_split():
    _, test = factorflow.read_ratings(make_ratings(60, 40, 0.4)).split(0.8, seed=7)
    return sorted(test.to_pandas()[["user", "item"]].to_numpy().tolist())


def reset_owner(member):
    member.uname = member.gname = ""
    return member


def write_archive(work_directory, archive_path):
    work_directory.mkdir()
    os.chdir(work_directory)
    expected = {"models": write_models(Path("models")), "versions": write_home(), "split": record_split()}
    Path("expected.json").write_text(json.dumps(expected))
    with tarfile.open(archive_path, "w:xz") as archive:
        archive.add(".", filter=reset_owner)


if __name__ == "__main__":
    write_archive(Path(sys.argv[1]), Path(sys.argv[2]).absolute())
