"""Training runs, through the command and `run_training`."""

import pandas as pd
import pytest

import factorflow
from factorflow import InvalidInputError
from factorflow.pipelines.train import evaluate_model, register_and_finish, run_training
from factorflow.tracking import registry
from factorflow.tracking.client import open_client
from factorflow.workspace.run_directory import list_runs
from factorflow.workspace.settings import TrainSettings
from factorflow.workspace.store import RecommenderDirectory
from infra.ports import reserve_port
from tests.support.command import run_cli_expect_error, run_cli_json
from tests.support.frames import make_checkerboard_ratings


@pytest.fixture
def ratings_file(tmp_path):
    make_checkerboard_ratings().to_csv(tmp_path / "ratings.csv", index=False)
    return str(tmp_path / "ratings.csv")


def test_train_command_evaluates_one_model_and_registers_another(ratings_file, name, tmp_path):
    result = run_cli_json(
        "train", "ratings.csv", "--name", name, "--k", 4, "--set", "iterations=5", cwd=tmp_path
    )

    training_set, test_set = factorflow.read_ratings(ratings_file).split(0.8)
    expected = factorflow.evaluate(factorflow.fit(training_set, k=4, iterations=5), test_set)
    assert {key: result[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    recommendations = factorflow.load(result["model_uri"]).recommend(
        make_checkerboard_ratings()["user"].unique(), n=60
    )
    assert len(recommendations) == 120 * 60 - len(make_checkerboard_ratings())
    with open_client() as client:
        logged = client.get_run(result["run_id"])
        plots = {file.path for file in client.list_artifacts(result["run_id"], "plots")}
    assert logged.info.status == "FINISHED"
    assert logged.data.params.items() >= {"model": "em-svd", "k": "4", "iterations": "5", "seed": "0"}.items()
    assert len(logged.data.params["data_digest"]) == 64
    baselines = {"global_mean_mae", "item_mean_mae", "biases_rmse", "popular_ndcg_at_10"}
    assert logged.data.metrics.keys() >= baselines | {"mae", "seconds_decompose", "interval_coverage_90"}
    assert plots >= {
        f"plots/{plot}.png" for plot in ("singular_values", "errors", "convergence", "calibration")
    }
    assert [path.name for path in tmp_path.iterdir()] == ["ratings.csv"]

    printed = run_cli_json("recommend", "u1", "--name", name, "-n", 3)["recommendations"]
    assert [row["item"] for row in printed] == recommendations.query("user == 'u1'")["item"][:3].tolist()
    run_cli_json("recommend", "--all", "--out", tmp_path / "lists", "--name", name)
    assert len(pd.read_parquet(tmp_path / "lists")) == 1200


def test_train_steps_are_idempotent_and_later_run_keeps_champion(ratings_file, name):
    first = run_training(TrainSettings.from_values(source=ratings_file, name=name))
    (run,) = list_runs(RecommenderDirectory.from_name(name))
    evaluate_model(run)
    assert register_and_finish(run) == first
    assert len(registry.list_versions(name)) == 1
    assert run_training(TrainSettings.from_values(source=ratings_file, name=name))["version"] == 2
    assert registry.get_champion_version(name) == 1
    assert len(run.recommender.list_file_directories()) == 1  # the file was read once


def test_train_uses_test_source_only_for_evaluation(ratings_file, name, tmp_path):
    (tmp_path / "test.csv").write_text("user,item,rating\nunknown,i1,5\nunknown,i2,1\n")
    result = run_training(
        TrainSettings.from_values(source=ratings_file, name=name, test=str(tmp_path / "test.csv"))
    )
    assert (result["held_out_ratings"], result["mae_users_unknown"]) == (2, result["mae"])
    assert not factorflow.load(result["model_uri"]).recommend("unknown")["known_user"].any()


def test_train_reports_only_ranking_metrics_for_implicit_data(tmp_path, name):
    make_checkerboard_ratings().query("rating > 3.5")[["user", "item"]].to_csv(
        tmp_path / "orders.csv", index=False
    )
    result = run_training(TrainSettings.from_values(source=str(tmp_path / "orders.csv"), name=name))
    assert "mae" not in result
    assert result["ndcg_at_10"] > 1.5 * result["popular_ndcg_at_10"]


def test_train_rejects_default_name_of_another_source(tmp_path, name):
    for directory in "ab":
        (tmp_path / directory).mkdir()
        make_checkerboard_ratings().to_csv(tmp_path / directory / f"{name}.csv", index=False)
    assert run_training(TrainSettings.from_values(source=str(tmp_path / "a" / f"{name}.csv")))["name"] == name
    with pytest.raises(InvalidInputError, match="--name"):
        run_training(TrainSettings.from_values(source=str(tmp_path / "b" / f"{name}.csv")))


@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        ("", [], "empty"),
        (None, [], "does not exist"),
        ("user,item,rating\na,x,4\nb,x,five\n", [], 'line 3: the rating "five" is not a number'),
        (make_checkerboard_ratings().to_csv(index=False), ["--k", 61], "k=61 is larger than the matrix"),
        ("", ["--train-ratio", 1], "train_ratio cannot be '1'"),
        ("", ["--set", "kk=1"], "no setting kk"),
    ],
    ids=["empty", "missing", "rating", "k", "ratio", "setting"],
)
def test_train_command_reports_invalid_input_and_registers_nothing(tmp_path, name, content, arguments, cause):
    if content is not None:
        (tmp_path / "ratings.csv").write_text(content)
    assert cause in run_cli_expect_error("train", tmp_path / "ratings.csv", "--name", name, *arguments)
    assert not registry.list_versions(name)


def test_train_command_names_unavailable_service(ratings_file, name):
    address = f"http://127.0.0.1:{reserve_port()}"
    assert f"MLflow does not answer at {address}" in run_cli_expect_error(
        "train", ratings_file, "--name", name, MLFLOW_TRACKING_URI=address
    )
    store = {"FACTORFLOW_STORE": "hdfs:///store", "FACTORFLOW_WEBHDFS_URL": address}
    assert f"HDFS does not answer at {address}" in run_cli_expect_error(
        "train", ratings_file, "--name", name, **store
    )
    assert not registry.list_versions(name)
