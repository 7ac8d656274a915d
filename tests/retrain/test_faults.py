"""Retrains that are killed, run out of disk space, run concurrently, or lose MLflow or HDFS."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import requests

from factorflow.errors import ServiceUnavailableError
from factorflow.pipelines.maintenance import promote_version, roll_back_champion
from factorflow.pipelines.retrain import run as retrain_run
from factorflow.pipelines.user_deletion import delete_user
from factorflow.storage import locking
from factorflow.tracking import registry
from factorflow.tracking.config import get_home_database_uri
from infra.ports import reserve_port
from tests.retrain.harness import compute_recommendation_set, read_recommendation_set, run_before_step
from tests.support.waiting import wait_until

# In execution order: one point inside each step, and one between consecutive writes of a promotion.
INJECTION_POINTS = {
    "kill": [
        "file.json",
        ".block",
        "fits/all/factorflow.json",
        "metrics.json",
        "judgement.json",
        "create_model_version",
        "set_registered_model_alias",
        "set_model_version_tag",
        "result.json",
        "_FACTORFLOW_LISTS",
    ],
    "disk-full": [
        "part-00000.parquet",
        "fits/training/factorflow.json",
        "log_model_artifacts",
        "set_registered_model_alias",
        "result.json",
    ],
}
EXPECTED_EXIT_CODES = {"kill": -signal.SIGKILL, "disk-full": 1}


def count_training_ratings(recommender):
    return len(recommender.histories.trained.items)


@pytest.mark.parametrize("fault", INJECTION_POINTS)
def test_retrain_recovers_from_a_fault_in_any_step(harness, small_ratings, config_path, fault):
    config_path.write_text(harness.build_config_entry(lists='"lists"'))
    output_directory = config_path.parent / "lists"
    harness.deliver_file("01.csv", small_ratings[:20_000])
    harness.retrain()
    first_recommendations = compute_recommendation_set(harness.load_model())
    harness.deliver_file("02.csv", small_ratings[20_000:])

    command = [sys.executable, Path(__file__).with_name("fault_injection.py"), harness.name]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as injector:
        for point in INJECTION_POINTS[fault]:
            print(fault, point, file=injector.stdin, flush=True)
            assert int(injector.stdout.readline()) == EXPECTED_EXIT_CODES[fault], point
            assert 1 <= harness.load_model().predict("1", "1")[0] <= 5
            assert read_recommendation_set(output_directory) == first_recommendations
            assert harness.versions in ([1], [1, 2])

    harness.retrain()
    assert (harness.versions, harness.champion) == ([1, 2], 2)
    assert registry.list_versions(harness.name)[1].tags["factorflow.verdict"] == "promoted"
    champion = harness.load_model()
    assert count_training_ratings(champion) == len(small_ratings)
    published = read_recommendation_set(output_directory)
    assert published == compute_recommendation_set(champion) != first_recommendations
    assert roll_back_champion(harness.name)["champion"] == 1


@pytest.fixture(params=["disk", "s3"])
def each_store(request, monkeypatch):
    if request.param == "s3":
        monkeypatch.setenv("FACTORFLOW_STORE", str(request.getfixturevalue("s3")))


@pytest.mark.usefixtures("each_store")
def test_retrain_registers_one_version_for_two_concurrent_runs(deployed_harness, small_ratings, monkeypatch):
    deployed_harness.deliver_file("02.csv", small_ratings[20_000:])
    barrier, decide_promotion = threading.Barrier(2, timeout=300), retrain_run.decide_promotion

    def decide_after_barrier(run):
        barrier.wait()
        return decide_promotion(run)

    monkeypatch.setattr(retrain_run, "decide_promotion", decide_after_barrier)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: deployed_harness.retrain(), range(2)))
    assert sorted(result["verdict"] for result in results) == ["promoted", "skipped"]
    assert (deployed_harness.versions, deployed_harness.champion) == ([1, 2], 2)


def test_retrain_keeps_a_manual_promotion_made_during_the_run(deployed_harness, small_ratings, monkeypatch):
    deployed_harness.deliver_file("02.csv", small_ratings[20_000:22_000])
    deployed_harness.retrain()
    deployed_harness.deliver_file("03.csv", small_ratings[22_000:])
    run_before_step(monkeypatch, "compare", lambda: promote_version(deployed_harness.name, 1))
    result = deployed_harness.retrain()
    assert (result["verdict"], result["champion"], deployed_harness.versions) == ("rejected", 1, [1, 2, 3])
    assert "Version 1 was made the champion while" in result["reason"]
    assert deployed_harness.retrain()["verdict"] == "skipped"


@contextmanager
def run_mlflow_server(port, artifact_directory):
    """Yields a function that stops the server. It uses the session's database, since creating one is slow."""
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", "1", "--backend-store-uri", get_home_database_uri()]
    command += ["--artifacts-destination", artifact_directory]
    disabled_features = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_ENABLE_AI_GATEWAY": "false"}
    server = psutil.Popen(command, env=os.environ | disabled_features, stderr=subprocess.DEVNULL)

    def is_healthy():
        assert server.poll() is None
        return requests.get(f"http://127.0.0.1:{port}/health", timeout=120).ok

    def stop_server():
        with suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                process.kill()
        server.wait()

    try:
        wait_until(is_healthy)
        yield stop_server
    finally:
        stop_server()


def test_retrain_recovers_from_an_mlflow_outage(harness, small_ratings, tmp_path, monkeypatch):
    registry.list_names()  # creates the database
    port, artifact_directory = reserve_port(), tmp_path / "artifacts"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    rows = small_ratings.assign(user="person-" + small_ratings.user.astype(str) + "-x")
    deleted_user, other_user = rows.user.unique()[:2]
    with run_mlflow_server(port, artifact_directory) as stop_server:
        harness.deliver_file("01.csv", rows[:20_000])
        harness.retrain()
        harness.deliver_file("02.csv", rows[20_000:])
        run_before_step(monkeypatch, "decide", stop_server)
        with pytest.raises(ServiceUnavailableError, match="MLflow does not answer"):
            harness.retrain()
    with run_mlflow_server(port, artifact_directory):
        assert count_training_ratings(harness.load_model()) == 20_000
        assert harness.retrain()["verdict"] == "promoted"
        assert harness.versions == [1, 2]
        # Reuses the server to test user deletion from artifacts that are reachable only through it.
        assert delete_user(harness.name, deleted_user)["versions"] == 2
        indices = harness.load_model(1).users.find_indices([deleted_user, other_user])
        assert indices.clip(max=0).tolist() == [-1, 0]
    artifacts = [path for path in artifact_directory.rglob("*") if path.is_file()]
    assert artifacts
    assert not [path for path in artifacts if deleted_user.encode() in path.read_bytes()]


def test_retrain_recovers_from_an_hdfs_outage(harness, small_ratings, hdfs, hdfs_server, monkeypatch):
    monkeypatch.setenv("FACTORFLOW_STORE", str(hdfs))
    monkeypatch.setattr(locking, "LEASE_SECONDS", 20)  # the failed run's locks must expire
    harness.deliver_file("01.csv", small_ratings[:20_000])
    harness.retrain()
    harness.deliver_file("02.csv", small_ratings[20_000:])
    run_before_step(monkeypatch, "decompose", hdfs_server.stop)
    try:
        with pytest.raises(ServiceUnavailableError, match="HDFS does not answer"):
            harness.retrain()
        assert count_training_ratings(harness.load_model()) == 20_000
    finally:
        hdfs_server.stop()
        hdfs_server.start()
    assert harness.retrain()["verdict"] == "promoted"
    assert harness.versions == [1, 2]
    user = small_ratings.user[0]
    assert delete_user(harness.name, str(user))["rows"] == sum(small_ratings.user == user)
