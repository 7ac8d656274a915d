"""Cleared runs, failure reporting, and what a run passes on to the next."""

import errno
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import factorflow
from factorflow import InvalidInputError, ServiceUnavailableError
from factorflow.cli.training import format_training_result
from factorflow.pipelines import train as train_module
from factorflow.pipelines.retrain.run import resolve_retrain_settings, run_retrain
from factorflow.pipelines.sweep.run import run_sweep
from factorflow.pipelines.sweep.settings import SweepSettings
from factorflow.pipelines.train import run_training
from factorflow.pipelines.user_deletion import delete_user
from factorflow.storage import locking
from factorflow.tracking import registry
from factorflow.tracking.client import open_client
from factorflow.workspace import run_directory, snapshots
from factorflow.workspace.run_directory import list_runs
from factorflow.workspace.settings import TrainSettings
from factorflow.workspace.store import RecommenderDirectory
from tests.pipelines.conftest import write_older_settings
from tests.support.frames import make_checkerboard_ratings


@pytest.fixture
def settings(tmp_path, name, monkeypatch):
    monkeypatch.setenv("FACTORFLOW_CONFIG", str(tmp_path / "factorflow.toml"))
    ratings = make_checkerboard_ratings().sample(frac=1, random_state=0)
    ratings.assign(timestamp=1_600_000_000 + np.arange(len(ratings))).to_csv(tmp_path / "r.csv", index=False)
    return {"source": str(tmp_path / "r.csv"), "name": name, "model": "bias", "ranker": "none"}


@pytest.fixture
def fixed_run_key(monkeypatch):
    """Every run reuses one run directory, as a cleared DAG run does."""
    monkeypatch.setattr(run_directory, "generate_run_key", lambda: "cleared")


def get_mlflow_run(run_id):
    with open_client() as client:
        return client.get_run(run_id)


def run_command(command, settings):
    if command == "train":
        return run_training(TrainSettings.from_values(**settings))
    return run_sweep(SweepSettings.from_values(**settings, register_winner=True))


@pytest.mark.usefixtures("fixed_run_key")
@pytest.mark.parametrize("command", ["train", "sweep"])
def test_cleared_run_fails_only_if_its_data_changed(settings, name, tmp_path, command):
    (items := tmp_path / "items.csv").write_text("item,title\ni1,Old\n")
    settings |= {"items": str(items)}
    first = run_command(command, settings)
    (run,) = list_runs(RecommenderDirectory.from_name(name))
    stored_settings = run.settings_record.read()

    (tmp_path / "r.csv").touch()
    assert run_command(command, settings)["version"] == 1
    items.write_text("item,title\ni1,New\n")
    with pytest.raises(InvalidInputError, match=r"items\.csv has changed .* Trigger a new run"):
        run_command(command, settings)
    make_checkerboard_ratings()[:-1].to_csv(settings["source"], index=False)
    with pytest.raises(InvalidInputError, match=r"r\.csv has changed .* Trigger a new run"):
        run_command(command, settings)

    assert run.settings_record.read() == stored_settings
    assert get_mlflow_run(first["run_id"]).info.status == "FINISHED"


@pytest.mark.usefixtures("fixed_run_key")
def test_run_that_succeeds_after_clear_loses_failure_tag(settings, name, monkeypatch):
    def raise_timeout(_):
        raise ServiceUnavailableError("timeout")

    with monkeypatch.context() as patch:
        patch.setattr(train_module, "fit_models", raise_timeout)
        with pytest.raises(ServiceUnavailableError):
            run_command("train", settings)
    (run,) = list_runs(RecommenderDirectory.from_name(name))
    assert get_mlflow_run(run.run_id).data.tags["factorflow.failure"] == "timeout"

    run_command("train", settings)
    assert "factorflow.failure" not in get_mlflow_run(run.run_id).data.tags


def test_train_after_rejected_first_retrain_becomes_champion(settings, name, tmp_path):
    noise = make_checkerboard_ratings().assign(
        rating=lambda frame: np.random.default_rng(0).permutation(frame["rating"])
    )
    noise.to_csv(tmp_path / "noise.csv", index=False)
    overfitted = {"source": str(tmp_path / "noise.csv"), "model": "svd", "k": 2, "imputation": "zero"}
    assert run_retrain(*resolve_retrain_settings(settings | overfitted))["verdict"] == "rejected"

    result = run_command("train", settings)
    assert (result["version"], result["champion"]) == (2, 2)
    assert "There is no champion" in format_training_result(result | {"champion": None})


def test_sweep_keeps_its_settings_and_retrain_inherits_the_winner(settings, name):
    run_command("sweep", settings | {"model": "svd", "k": "3", "imputation": "item", "train_ratio": "0.7"})
    (run,) = list_runs(RecommenderDirectory.from_name(name))
    assert (run.settings.k, run.settings.train_ratio) == (None, 0.8)
    inherited, _ = resolve_retrain_settings({"name": name})
    for winner in (run.training_settings, inherited):
        assert (winner.model, winner.k, winner.imputation, winner.train_ratio) == ("svd", 3, "item", 0.7)
    assert run_retrain(inherited)["verdict"] == "skipped"


def test_retrain_does_not_inherit_computed_cutoff(settings, name):
    result = run_command("train", settings | {"split": "time"})
    inherited, _ = resolve_retrain_settings({"name": name})
    assert (inherited.split, inherited.split_time) == ("time", None)

    # Older runs wrote the computed cutoff to their settings, and their retrains inherited it.
    (run,) = list_runs(RecommenderDirectory.from_name(name))
    cutoff = get_mlflow_run(result["run_id"]).data.tags["factorflow.split_time"]
    write_older_settings(run, split_time=cutoff)
    assert resolve_retrain_settings({"name": name})[0].split_time is None

    registry.set_champion(
        name,
        run_retrain(*resolve_retrain_settings({"name": name, "split_time": cutoff, "seed": 1}))["version"],
    )
    assert resolve_retrain_settings({"name": name})[0].split_time.isoformat() == cutoff
    (retrain_run,) = (other for other in list_runs(RecommenderDirectory.from_name(name)) if other != run)
    write_older_settings(retrain_run)
    assert resolve_retrain_settings({"name": name})[0].split_time is None


def test_retrain_inherits_explicit_cutoff_of_older_run(settings, name):
    run_command("train", settings | {"split_time": "2020-09-13T12:50:00"})
    (run,) = list_runs(RecommenderDirectory.from_name(name))
    write_older_settings(run)
    assert resolve_retrain_settings({"name": name})[0].split_time.isoformat() == "2020-09-13T12:50:00+00:00"


def test_retrain_reports_full_disk_and_quarantines_nothing(settings, name, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(snapshots, "_write_parts", raise_disk_full)
    with pytest.raises(ServiceUnavailableError, match="The disk is full"):
        run_retrain(*resolve_retrain_settings(settings))
    assert RecommenderDirectory.from_name(name).read_file_manifest() == {}


@pytest.mark.parametrize("command", ["train", "sweep"])
def test_ingest_does_not_store_concurrently_deleted_user(settings, name, tmp_path, monkeypatch, command):
    user = "private-person"
    make_checkerboard_ratings().replace({"user": {"u1": user}}).to_csv(settings["source"], index=False)
    pd.DataFrame({"user": [user, "u2"], "country": "fr"}).to_csv(tmp_path / "users.csv", index=False)
    write_parts, is_waiting_or_done, futures = snapshots._write_parts, threading.Event(), []
    monkeypatch.setattr(locking.log, "info", lambda *_: is_waiting_or_done.set())

    with ThreadPoolExecutor(1) as pool:

        def delete_user_then_write(*arguments):
            futures.append(pool.submit(delete_user, name, user))
            futures[0].add_done_callback(lambda _: is_waiting_or_done.set())
            assert is_waiting_or_done.wait(300)
            return write_parts(*arguments)

        monkeypatch.setattr(snapshots, "_write_parts", delete_user_then_write)
        result = run_command(command, settings | {"users": str(tmp_path / "users.csv")})
    futures[0].result()

    assert not factorflow.load(result["model_uri"]).recommend(user)["known_user"].any()
    for file in (info.location for info in RecommenderDirectory.from_name(name).path.list_files()):
        assert user.encode() not in file.read_bytes(), file
        if file.name.endswith(".parquet"):
            assert user not in set(pd.read_parquet(file.path)["user"]), file
