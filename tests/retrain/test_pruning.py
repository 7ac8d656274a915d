"""`prune`, alone and with `forget`, on a small home that each test restores."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from factorflow.errors import FactorflowError
from factorflow.pipelines import ingest
from factorflow.pipelines.pruning import prune_recommender
from factorflow.pipelines.user_deletion import delete_user
from factorflow.tracking import registry
from tests.retrain.small_home import (
    NAME,
    USER,
    PausePoint,
    count_users,
    find_files_containing,
    get_client,
    restore_each_crash_state,
    train_model,
    write_ratings,
)
from tests.support.prerequisites import skip_or_fail


def list_versions():
    return [int(version.version) for version in registry.list_versions(NAME)]


def hash_files(directory):
    return {file: hash(file.read_bytes()) for file in directory.rglob("*") if file.is_file()}


def raise_error(*_):
    raise RuntimeError("Injected failure.")


def test_prune_and_forget_keep_a_copied_version_loadable(small_home):
    get_client().copy_model_version(f"models:/{NAME}/2", "production")
    assert prune_recommender(NAME, 0, delete=True)["versions"] == [2]
    assert count_users(1, "production") == 20
    delete_user(NAME, USER)
    assert count_users(1, "production") == 19
    assert find_files_containing(USER, small_home) == []


@pytest.mark.parametrize("is_from_release", [False, True])
def test_forget_fails_and_prune_keeps_runs_in_another_mlflow(
    small_home, tmp_path, monkeypatch, is_from_release
):
    records = sorted(small_home.glob("store/*/runs/*/mlflow.json"))
    for file in records if is_from_release else []:
        file.write_text(json.dumps({"run_id": json.loads(file.read_text())["run_id"]}))
    shutil.copy(small_home / "mlflow.db", other := tmp_path / "other.db")
    with closing(sqlite3.connect(other, autocommit=True)) as connection:
        connection.executescript("DELETE FROM runs; DELETE FROM model_versions; DELETE FROM logged_models;")
        connection.execute("UPDATE experiments SET artifact_location = ?", [str(tmp_path / "artifacts")])
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{other}")
        with pytest.raises(FactorflowError, match=rf"{records[0].parent.name}.*MLFLOW_TRACKING_URI"):
            delete_user(NAME, USER)
        assert find_files_containing(USER, small_home / "store", small_home / "lists") == []
        for file in (small_home / "store").rglob("*"):
            os.utime(file, (1, 1))
        assert prune_recommender(NAME, 0, delete=True)["runs"] == []
    assert delete_user(NAME, USER)["versions"] == 2


def test_prune_and_forget_in_a_copy_leave_the_original_unchanged(small_home, tmp_path, monkeypatch):
    shutil.copytree(small_home, copy := tmp_path / "copy")
    expected = hash_files(small_home)
    monkeypatch.setenv("FACTORFLOW_HOME", str(copy))
    prune_recommender(NAME, 0, delete=True)
    delete_user(NAME, USER)
    assert hash_files(small_home) == expected
    assert find_files_containing(USER, copy) == []
    assert len(list(copy.rglob("MLmodel"))) == 1


def test_prune_in_a_copy_keeps_a_shared_store(small_home, tmp_path, monkeypatch):
    shutil.copytree(small_home, copy := tmp_path / "copy", ignore=shutil.ignore_patterns("store"))
    monkeypatch.setenv("FACTORFLOW_HOME", str(copy))
    monkeypatch.setenv("FACTORFLOW_STORE", str(small_home / "store"))
    result = prune_recommender(NAME, 0, delete=True)
    assert (result["versions"], result["runs"], result["snapshots"]) == ([2], [], [])


def test_prune_waits_for_a_train_that_reuses_an_idle_snapshot(small_home, tmp_path, monkeypatch):
    source = write_ratings(tmp_path / "new.csv", 2)
    with monkeypatch.context() as patch:  # the run fails after storing the file, so nothing references it
        patch.setattr(ingest, "write_inputs", raise_error)
        with pytest.raises(RuntimeError):
            train_model(source)
    for path in (small_home / "store" / NAME / "files").rglob("*"):
        os.utime(path, (1, 1))
    (idle_snapshot,) = prune_recommender(NAME, 5, delete=False)["snapshots"]

    def pause_and_write(*arguments, write_inputs=ingest.write_inputs):
        pause_point.pause()
        write_inputs(*arguments)

    pause_point = PausePoint()
    monkeypatch.setattr(ingest, "write_inputs", pause_and_write)

    training_result, prune_result = pause_point.run_concurrently(
        lambda: train_model(source), lambda: prune_recommender(NAME, 5, delete=True)
    )

    assert prune_result["snapshots"] == []
    assert Path(idle_snapshot).is_dir()
    assert count_users(training_result["version"]) == 20


def test_prune_frees_a_full_disk(small_home, tmp_path):
    unshare = ["unshare", "--user", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], check=False).returncode:
        skip_or_fail("A small file system needs a mount namespace, which is not permitted here.")
    (disk := tmp_path / "disk").mkdir()
    script = """
        mount -t tmpfs -o size=8m tmpfs "$1" && cp -r "$2" "$1/home" || exit 9
        export FACTORFLOW_HOME="$1/home"
        "$3" -c "from factorflow.tracking.config import *; relocate_artifacts('sqlite:///$1/home/mlflow.db')"
        cat /dev/zero > "$1/filler"
        "$4" prune --keep 0 --yes && find "$1" -name MLmodel
    """
    programs = sys.executable, Path(sys.executable).with_name("factorflow")
    command = [*unshare, "sh", "-c", script, "sh", disk, small_home, *programs]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "Versions kept: 1." in result.stdout
    assert result.stdout.count("MLmodel") == 1


def test_prune_resumes_after_each_interruption(small_home, initial_state):
    def list_files():
        return {
            path
            for name in ("store", "artifacts")
            for path in (small_home / name).rglob("*")
            if path.is_file()
        }

    def prune():
        prune_recommender(NAME, 0, delete=True)

    prune()
    expected_files = list_files()
    initial_state.restore()
    for operation in restore_each_crash_state(small_home, prune):
        assert all(count_users(version) == 20 for version in {1, *list_versions()}), operation
        prune()
        assert (list_versions(), list_files()) == ([1], expected_files), operation
