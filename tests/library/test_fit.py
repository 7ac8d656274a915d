import json
import sys
import tempfile

import numpy as np
import pandas as pd
import pytest

import factorflow
from factorflow import InvalidInputError
from factorflow.recommender.settings import FitSettings
from factorflow.recommender.training import fit_recommender
from tests.support.command import run_cli
from tests.support.frames import make_checkerboard_ratings, make_dataset


@pytest.mark.parametrize("model", ["svd", "em-svd"])
def test_fit_is_independent_of_engine_and_block_count_on_spark(local, spark, model):
    frame, settings = (
        make_checkerboard_ratings(noise=1),
        FitSettings.from_values(model=model, k=5, ranker="none"),
    )
    first, *others = (
        fit_recommender(make_dataset(frame, engine, block_count), settings).predict(
            frame["user"], frame["item"]
        )
        for engine, block_count in ((local, 1), (local, 11), (spark, 3))
    )
    assert others == [pytest.approx(first, abs=1e-3)] * 2


@pytest.mark.parametrize(("factor", "shift"), [(100, 0), (0.01, 0), (1, 1000), (2, -6)])
def test_fit_is_invariant_to_the_rating_scale(factor, shift):
    frame = make_checkerboard_ratings(noise=1)
    scaled = frame.assign(rating=frame["rating"] * factor + shift)
    expected, actual = (
        factorflow.fit(f, ranker="none").predict(f["user"], f["item"]) for f in (frame, scaled)
    )
    assert (actual - shift) / factor == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("model", ["svd", "em-svd", "bias"])
@pytest.mark.parametrize(
    "rows", [["a x 3"], ["a x 3", "b x 3", "b y 3"], ["a x 1", "b y 5"], ["a x 1", "a y 2"]]
)
def test_fit_accepts_minimal_data(model, rows):
    frame = pd.DataFrame([row.split() for row in rows], columns=["user", "item", "rating"]).astype(
        {"rating": int}
    )
    fitted = factorflow.fit(frame, model)
    predictions = np.concatenate([fitted.predict(["a", "?"], "x"), *fitted.interval(["a", "?"], "x")])
    assert ((frame["rating"].min() <= predictions) & (predictions <= frame["rating"].max())).all()
    assert "x" not in set(fitted.recommend("a")["item"])


def test_load_imports_no_airflow_spark_or_mlflow(tmp_path):
    model = factorflow.fit(make_checkerboard_ratings())
    model.save(tmp_path / "model")
    script = """import factorflow, json, sys
items = factorflow.load(sys.argv[1]).recommend("u1")["item"].tolist()
print(json.dumps([items, sorted({"airflow", "pyspark", "mlflow"} & set(sys.modules))]))"""
    stdout = run_cli("-c", script, tmp_path / "model", program=sys.executable).stdout
    assert json.loads(stdout) == [model.recommend("u1")["item"].tolist(), []]


def test_save_rejects_a_directory_that_is_not_a_model(tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    with pytest.raises(InvalidInputError, match="not a model"):
        factorflow.fit(make_checkerboard_ratings(), ranker="none").save(tmp_path)
    assert (tmp_path / "thesis.txt").read_text() == "years of work"


def test_load_rejects_a_damaged_model_and_a_later_format(tmp_path):
    factorflow.fit(make_checkerboard_ratings(), ranker="none").save(tmp_path)
    next(tmp_path.glob("*.npy")).write_bytes(b"")
    with pytest.raises(InvalidInputError, match="damaged"):
        factorflow.load(tmp_path)
    (tmp_path / "factorflow.json").write_text('{"format": 99}')
    with pytest.raises(InvalidInputError, match="later factorflow"):
        factorflow.load(tmp_path)


@pytest.mark.parametrize(
    "settings", [{"k": 200, "ranker": "none"}, {"ranker": "ease"}, {"ranker": "ease", "ranker_head": 1}]
)
def test_fit_rejects_a_model_that_exceeds_driver_memory(monkeypatch, settings):
    monkeypatch.setenv("FACTORFLOW_MEMORY_MB", "2")
    assert len(factorflow.fit("synthetic:200k", k=10, ranker="none").users) > 1000
    with pytest.raises(InvalidInputError, match=r"needs about \d+ MB on the driver"):
        factorflow.fit("synthetic:200k", **{"k": 10} | settings)


def test_fit_gives_the_same_model_when_partitions_spill(monkeypatch):
    def record_temporary_file(*arguments, **options):
        prefixes.append(options.get("prefix"))
        return create_temporary_file(*arguments, **options)

    prefixes, create_temporary_file = [], tempfile.NamedTemporaryFile
    monkeypatch.setattr(tempfile, "NamedTemporaryFile", record_temporary_file)
    ratings, pairs = factorflow.read_ratings("synthetic:300k"), (range(100), range(100))
    expected = factorflow.fit(ratings, ranker="none").predict(*pairs)
    assert "factorflow-spill-" not in prefixes
    monkeypatch.setenv("FACTORFLOW_MEMORY_MB", "4")
    assert factorflow.fit(ratings, ranker="none").predict(*pairs).tolist() == expected.tolist()
    assert "factorflow-spill-" in prefixes


@pytest.mark.parametrize("source", ["synthetic:50k", "synthetic:50k:shop"])
def test_synthetic_ratings_are_seeded_distinct_and_skewed(source):
    first, second = (factorflow.read_ratings(source).to_pandas() for _ in range(2))
    assert first.equals(second)
    assert len(first.drop_duplicates(["user", "item"])) == 50_000
    assert first["item"].value_counts().mean() > 1.5 * first["item"].value_counts().median()
