import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import factorflow
from factorflow.data.splits import build_training_filter, build_validation_filter
from factorflow.errors import FactorflowError, InvalidInputError
from factorflow.models.rating.bias import Bias
from factorflow.pipelines.sweep.run import run_sweep
from factorflow.pipelines.sweep.settings import SweepSettings
from factorflow.pipelines.train import run_training
from factorflow.tracking import registry
from factorflow.tracking.client import open_client
from factorflow.workspace.settings import TrainSettings
from factorflow.workspace.store import RecommenderDirectory
from tests.support.command import run_cli, run_cli_expect_error
from tests.support.frames import make_checkerboard_ratings, make_dataset, to_rating_dict


def sweep_source(source, name, **settings):
    return run_sweep(SweepSettings.from_values(source=str(source), name=name, **settings))


def write_csv(frame, directory, file="ratings.csv"):
    frame.to_csv(directory / file, index=False)
    return directory / file


def compute_mask(row_filter, frame, engine):
    """Returns True for each row of `frame` that `row_filter` selects."""
    selected = to_rating_dict(make_dataset(frame, engine).filter(row_filter))
    return np.array([pair in selected for pair in zip(frame["user"], frame["item"], strict=True)])


def download_artifacts(run_id, directory):
    with open_client() as client:
        return {
            path.name: path for path in Path(client.download_artifacts(run_id, "", str(directory))).iterdir()
        }


def test_sweep_logs_a_child_run_per_point_and_the_report_on_the_parent(
    source, name, get_logged_runs, tmp_path
):
    result = sweep_source(source, name, k="1,4", train_ratio="0.5,0.8", imputation="mean,zero")

    parent, children = get_logged_runs(name)
    assert {run.info.status for run in (parent, *children)} == {"FINISHED"}
    assert len(children) == len(result["points"]) == 8
    by_id = {run.info.run_id: run.data for run in children}
    for point in result["points"]:
        child = by_id[point["run_id"]]
        assert all(
            child.params[each] == str(point[each]) for each in ("model", "k", "train_ratio", "imputation")
        )
        assert all(child.metrics[each] == point[each] > 0 for each in ("mae", "rmse", "seconds"))
        assert "ndcg_at_10" not in child.metrics
    assert [key for key, child in by_id.items() if "factorflow.winner" in child.tags] == [
        result["best"]["run_id"]
    ]
    assert "k" not in parent.data.params
    assert not registry.list_versions(name)

    files = download_artifacts(parent.info.run_id, tmp_path)
    plots = {f"mae_{each}.png" for each in ("by_imputation", "by_k", "by_train_ratio", "heat_map")}
    assert files.keys() == plots | {"points.csv", "report.html"}
    assert pd.read_csv(files["points.csv"])["mae"].tolist() == pytest.approx(
        [p["mae"] for p in result["points"]]
    )
    page = files["report.html"].read_text()
    assert "Winner: svd imputation=mean k=1" in page
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 4


@pytest.mark.parametrize("split", [{}, {"folds": 3}, {"split": "time"}, {"test": "test.csv"}], ids=str)
def test_sweep_point_matches_a_training_run_with_the_same_settings(split, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = make_checkerboard_ratings().sample(frac=1, random_state=0)
    source = write_csv(frame.assign(timestamp=10**9 + 60 * np.arange(len(frame)))[300:], tmp_path)
    write_csv(frame[:300], tmp_path, "test.csv")

    points = sweep_source(source, name, model="svd,em-svd", k="2,9", seed=3, **split)["points"]

    for point in points[0], points[3]:
        settings = {"model": point["model"], "k": point["k"], "ranker": "none", "seed": 3, **split}
        training_result = run_training(TrainSettings.from_values(source=str(source), name=name, **settings))
        metrics = ["mae", "rmse"] + ["mae_std"] * ("folds" in split)
        assert [point[each] for each in metrics] == pytest.approx(
            [training_result[each] for each in metrics], abs=1e-3
        )


def test_sweep_winner_does_not_depend_on_the_test_set(name, local, tmp_path):
    frame = make_checkerboard_ratings()
    is_test = ~compute_mask(build_training_filter(0.8, 0), frame, local)
    frame.loc[is_test, "rating"] = (
        6 - frame.loc[is_test, "rating"]
    )  # the test set now favours the worse model

    result = sweep_source(write_csv(frame, tmp_path), name, model="bias,em-svd")

    bias, factors = result["points"]
    assert bias["mae"] < factors["mae"]
    assert result["best"] == factors


def test_sweep_margin_is_a_paired_difference_on_the_validation_set(source, name, local):
    result = sweep_source(source, name, k="1,12", imputation="mean", train_ratio="0.5,0.8")

    frame = make_checkerboard_ratings()
    train = frame[compute_mask(build_training_filter(0.8, 0), frame, local)]
    is_validation = compute_mask(build_validation_filter(0), train, local)
    fits = [factorflow.fit(train[~is_validation], "svd", k=k, ranker="none") for k in (1, 12)]
    first, second = (factorflow.evaluate(fit, train[is_validation])["mae"] for fit in fits)
    assert (result["best"]["k"], result["best"]["train_ratio"]) == (1, 0.8)
    assert result["best"]["validation_mae"] == pytest.approx(first, abs=1e-3)
    margin = result["margin"]
    assert 0 < margin["low"] < margin["estimate"] == pytest.approx(second - first, abs=1e-3)


def test_sweep_skips_and_reports_a_k_larger_than_the_matrix(source, name, get_logged_runs):
    result = sweep_source(source, name, model="svd,em-svd", k="500,2,61")

    assert [(point["model"], point["k"]) for point in result["points"]] == [("svd", 2), ("em-svd", 2)]
    reasons = {each["point"]: each["reason"] for each in result["left_out"]}
    assert reasons.keys() == {"svd k=61", "svd k=500", "em-svd k=61", "em-svd k=500"}
    assert "k=61 is larger than the matrix" in reasons["svd k=61"]
    assert reasons["svd k=61"] in Path(result["report"]).read_text()
    assert len(get_logged_runs(name)[1]) == 2


def test_sweep_skips_and_reports_a_model_over_its_size_limit(name, tmp_path):
    source = write_csv(make_checkerboard_ratings(users=4, items=20_000, density=1), tmp_path)

    result = sweep_source(source, name, model="slope-one,bias,svd")

    (left_out,) = result["left_out"]
    assert left_out["point"] == "slope-one"
    assert "its limit is" in left_out["reason"]
    assert {model["method"] for model in result["models"]} == {"bias", "svd"}
    assert "mae_against_time.png" in download_artifacts(result["run_id"], tmp_path)


def test_sweep_fails_with_the_cause_if_every_point_is_skipped(source, name, get_logged_runs):
    with pytest.raises(InvalidInputError, match="needs a time"):
        sweep_source(source, name, model="bias,svd", split="time")
    assert get_logged_runs(name)[0].info.status == "FAILED"


def test_sweep_reports_a_failed_point_escaped_and_keeps_the_others(
    source, name, get_logged_runs, monkeypatch, tmp_path
):
    def raise_error(*_):
        raise RuntimeError("<b>injected failure</b>")

    monkeypatch.setattr(Bias, "fit", raise_error)
    with pytest.raises(FactorflowError, match="bias failed: RuntimeError"):
        sweep_source(source, name, model="bias,svd", register_winner=True)

    parent, children = get_logged_runs(name)
    assert parent.info.status == "FAILED"
    assert {run.data.params["model"]: run.info.status for run in children} == {
        "bias": "FAILED",
        "svd": "FINISHED",
    }
    page = download_artifacts(parent.info.run_id, tmp_path)["report.html"].read_text()
    assert "<b>bias</b>: RuntimeError: &lt;b&gt;injected failure" in page
    assert not registry.list_versions(name)


def test_sweep_fits_requested_rankers_and_selects_by_ndcg(source, name):
    result = sweep_source(source, name, model="svd", k="1,3", ranker="popular,pure-svd", choose_by="ndcg")

    training_result = run_training(
        TrainSettings.from_values(source=source, name=name, model="svd", k=1, ranker="pure-svd")
    )
    assert result["points"][2]["ndcg_at_10"] == pytest.approx(training_result["ndcg_at_10"], abs=1e-3)
    ranked = sorted((point["validation_ndcg_at_10"] for point in result["points"]), reverse=True)
    assert result["best"]["validation_ndcg_at_10"] == ranked[0] > ranked[-1]
    assert result["margin"]["estimate"] == pytest.approx(ranked[0] - ranked[1], abs=1e-6)


def test_sweep_of_implicit_feedback_compares_only_rankers(name, tmp_path):
    frame = make_checkerboard_ratings()
    source = write_csv(frame.loc[frame["rating"] > 3, ["user", "item"]], tmp_path)
    with pytest.raises(InvalidInputError, match="--ranker all"):
        sweep_source(source, name)

    result = sweep_source(source, name, ranker="popular,pure-svd", ranker_k=2, k="2,3")

    assert [(point["ranker"], point["mae"]) for point in result["points"]] == [
        ("popular", None),
        ("pure-svd", None),
    ]
    assert result["best"]["ranker"] == "pure-svd"


def test_sweep_command_registers_the_winner_fitted_on_all_ratings(source, name):
    process = run_cli("sweep", source, "--name", name, "--model", "bias,svd", "--k", "1,12", "--register")

    assert process.returncode == 0, process.stderr
    assert "The winner is svd k=1," in process.stdout
    assert f"registered as {name} version 1" in process.stdout
    champion, expected = factorflow.load(f"models:/{name}@champion"), factorflow.fit(source, "svd", k=1)
    pairs = ["u0", "u1"], ["i0", "i0"]
    assert champion.predict(*pairs) == pytest.approx(expected.predict(*pairs), abs=1e-4)
    assert champion.settings == expected.settings


def test_sweep_does_not_change_the_run_settings_to_register_the_winner(source, name, home, monkeypatch):
    def read_settings_file():
        (file,) = (home / "store" / name).glob("runs/*/settings.json")
        return file.read_bytes()

    def record_settings_and_fit(*arguments, fit=Bias.fit):
        settings_during_trials.append(read_settings_file())
        return fit(*arguments)

    settings_during_trials = []
    monkeypatch.setattr(Bias, "fit", record_settings_and_fit)

    sweep_source(source, name, model="bias", ranker="popular", register_winner=True)

    assert read_settings_file() == settings_during_trials[0]
    settings = factorflow.load(f"models:/{name}/1").settings
    assert (settings["model"], settings["ranker"]) == ("bias", "popular")


def test_sweep_command_rejects_an_invalid_grid_before_creating_a_run(source, name):
    assert "The list for k is empty" in run_cli_expect_error("sweep", source, "--name", name, "--k", "")
    assert not RecommenderDirectory.from_name(name).exists()
