import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import factorflow
from factorflow.pipelines.train import run_training
from factorflow.pipelines.user_deletion import delete_user
from factorflow.serving.reloader import CHECKS_BETWEEN_RETRIES, ChampionSource, ModelReloader
from factorflow.tracking import registry
from factorflow.workspace.settings import TrainSettings
from infra.ports import reserve_port
from tests.serving.server_fixtures import (
    build_reloader,
    make_ratings,
    register_model,
    serve_in_process,
    serve_in_subprocess,
)
from tests.support.command import FACTORFLOW
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def inverted_model():
    """A model trained on inverted ratings, so that its results differ from those of `model`."""
    return factorflow.fit(make_ratings().assign(rating=lambda frame: 6 - frame["rating"]), k=3)


@pytest.fixture(scope="module")
def registered_name(model_directory, inverted_model, tmp_path_factory):
    inverted_model.save(inverted_directory := tmp_path_factory.mktemp("inverted_model") / "model")
    versions = [register_model("reloaded", directory) for directory in (model_directory, inverted_directory)]
    assert versions == [1, 2]
    return "reloaded"


@pytest.fixture
def name(registered_name):
    registry.set_champion(registered_name, 1)
    return registered_name


def test_server_fails_no_request_while_the_champion_changes(name, model, inverted_model):
    expected_items = {
        version: list(recommender.recommend(["u9"])["item"])
        for version, recommender in ((1, model), (2, inverted_model))
    }
    assert expected_items[1] != expected_items[2]
    response_counts, stop_event = Counter(), threading.Event()

    def send_requests():
        while not stop_event.is_set():
            response = client.get("/recommend?user=u9").raise_for_status().json()
            assert [row["item"] for row in response["items"]] == expected_items[response["version"]]
            response_counts[response["version"]] += 1

    def wait_for_responses(version, count):
        wait_until(lambda: response_counts[version] >= count or any(future.done() for future in futures))

    command = (FACTORFLOW, "serve", "--name", name, "--check-every", 0.2)
    with serve_in_subprocess(*command) as client, ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(send_requests) for _ in range(4)]
        try:
            for version in (1, 2, 1):
                registry.set_champion(name, version)
                wait_for_responses(version, response_counts[version] + 200)
        finally:
            stop_event.set()
        for future in futures:
            future.result()


def test_reloader_keeps_the_model_while_mlflow_is_unavailable(name, monkeypatch):
    reloader = ModelReloader(ChampionSource(name))
    registry.set_champion(name, 2)
    with serve_in_process(reloader) as client:
        with monkeypatch.context() as patch:
            patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{reserve_port()}")
            patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
            reloader.check_source()
        assert client.get("/recommend?user=u9").json()["version"] == 1
        assert client.get("/health").json()["status"] == "stale"
        assert "MLflow does not answer" in client.get("/model").json()["problem"]
        assert "factorflow_model_stale 1.0" in client.get("/metrics").text
        reloader.check_source()
        assert client.get("/health").json() == {"name": name, "version": 2, "status": "ok"}


def test_reloader_delays_the_retry_of_a_version_that_fails_to_load(name, home, model_directory):
    reloader = ModelReloader(ChampionSource(name))
    old_manifests = set(home.rglob("factorflow.json"))
    registry.set_champion(name, corrupt_version := register_model(name, model_directory))
    [manifest] = set(home.rglob("factorflow.json")) - old_manifests
    manifest.write_text("{")
    reloader.check_source()
    assert f"Version {corrupt_version} does not load" in reloader.error_message

    shutil.copy(model_directory / "factorflow.json", manifest)
    for _ in range(CHECKS_BETWEEN_RETRIES):
        reloader.check_source()
    assert reloader.service.version == 1
    assert reloader.service.recommend_for_users(["u9"], 3)[0]["items"]
    reloader.check_source()
    assert (reloader.service.version, reloader.error_message) == (corrupt_version, None)


def test_reloader_reloads_a_version_after_user_deletion(tmp_path):
    make_ratings().to_csv(file := tmp_path / "ratings.csv", index=False)
    run_training(TrainSettings.from_values(source=str(file), name="user-deletion", model="bias"))
    reloader = ModelReloader(ChampionSource("user-deletion"))
    old_service = reloader.service
    delete_user("user-deletion", "u9")
    assert old_service.recommend_for_users(["u9"], 3)[0]["known_user"]  # its mapped files outlive the rewrite
    reloader.check_source()
    assert reloader.service.version == old_service.version
    responses = reloader.service.recommend_for_users(["u8", "u9"], 3)
    assert [response["known_user"] for response in responses] == [True, False]


def test_reloader_calibrates_a_model_that_was_saved_without_calibration(model, tmp_path):
    model.save(tmp_path / "model")
    recommender = build_reloader(tmp_path / "model").service.recommender
    assert recommender.calibrate() is recommender


def test_reloader_follows_a_saved_directory_and_survives_its_deletion(model, inverted_model, tmp_path):
    model.save(tmp_path / "model")
    reloader = build_reloader(tmp_path / "model")
    first_service = reloader.service
    inverted_model.save(tmp_path / "model")
    reloader.check_source()
    assert reloader.service.version > first_service.version

    shutil.rmtree(tmp_path / "model")
    reloader.check_source()
    assert "no saved model" in reloader.error_message
    assert reloader.service.recommender.predict("u9", "i9") == inverted_model.predict("u9", "i9")
    assert first_service.recommender.predict("u9", "i9") == model.predict("u9", "i9")


@pytest.mark.parametrize("change", ["tag", "alias"])
def test_reloader_reports_no_error_when_a_promotion_overlaps_a_load(name, monkeypatch, caplog, change):
    """A retrain moves the alias first, and then tags the version with its verdict."""
    reloader, load = ModelReloader(ChampionSource(name)), ChampionSource.load_model

    def load_during_promotion(source, revision):
        if change == "tag":
            registry.tag_version(name, 2, {registry.REASON_TAG: "No worse than the champion."})
        else:
            registry.set_champion(name, 1)
        return load(source, revision)

    registry.set_champion(name, 2)
    monkeypatch.setattr(ChampionSource, "load_model", load_during_promotion)
    reloader.check_source()
    assert (reloader.service.version, reloader.error_message) == (registry.get_champion_version(name), None)
    assert "Still serving" not in caplog.text


def test_server_survives_files_that_are_overwritten_in_place(model, tmp_path):
    """`cp` truncates each file before it writes, and reading a truncated mapping raises SIGBUS."""
    model.save(directory := tmp_path / "model")
    with serve_in_subprocess(FACTORFLOW, "serve", directory, "--check-every", 0.1) as client:
        expected_items = client.get("/recommend?user=u9").json()["items"]
        contents = {file: file.read_bytes() for file in directory.glob("*.npy")}
        for file in contents:
            file.write_bytes(b"")
        wait_until(lambda: client.get("/health").json()["status"] == "stale")
        assert client.get("/recommend?user=u9").json()["items"] == expected_items
        for file, content in contents.items():
            file.write_bytes(content)
        wait_until(lambda: client.get("/health").json()["status"] == "ok")
        assert client.get("/recommend?user=u9").json()["items"] == expected_items
