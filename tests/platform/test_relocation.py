"""A copied or moved home uses its own files, and does not modify the original's."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from factorflow.local_services.environment import build_airflow_environment, migrate_airflow
from factorflow.local_services.supervisor import INSTANCE_ID_VARIABLE, ServiceGroup, stop_services
from factorflow.tracking.client import open_client
from factorflow.tracking.model_io import load_model
from tests.compatibility.conftest import extract_archive
from tests.support.command import run_cli, run_cli_json


@pytest.fixture
def moved_home(tmp_path, monkeypatch):
    """The compatibility archive's home, at a different path from the one recorded in its database."""
    home = extract_archive(tmp_path / "my shop%") / ".factorflow"
    monkeypatch.setenv("FACTORFLOW_HOME", str(home))
    return home


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def execute_sql(home, statement):
    with closing(sqlite3.connect(home / "mlflow.db")) as connection, connection:
        return connection.execute(statement).fetchall()


@pytest.mark.parametrize("uri", ["", "sqlite:///.factorflow/mlflow.db", "sqlite:///link/mlflow.db"])
def test_prune_in_a_copy_deletes_only_the_copys_files(moved_home, tmp_path, uri):
    load_model("models:/films@champion")
    original_files = read_files(moved_home)
    copy = shutil.copytree(moved_home, tmp_path / "copy" / ".factorflow")
    (copy.parent / "link").symlink_to(copy)

    run_cli_json("prune", "--keep=1", "--yes", cwd=copy.parent, FACTORFLOW_HOME=copy, MLFLOW_TRACKING_URI=uri)

    assert read_files(moved_home) == original_files
    assert 0 < len(list(copy.rglob("MLmodel"))) < len(list(moved_home.rglob("MLmodel")))


def test_stock_mlflow_loads_a_version_from_a_moved_home(moved_home):
    with open_client() as client:
        version = client.get_model_version("films", "1")
        assert client.get_run(version.run_id).info.artifact_uri.startswith(moved_home.as_uri())
    script = "import mlflow; print(mlflow.pyfunc.load_model('models:/films/1').metadata.run_id)"
    uri = f"sqlite:///{moved_home}/mlflow.db"
    result = run_cli("-P", "-c", script, program=sys.executable, MLFLOW_TRACKING_URI=uri)
    assert version.run_id in result.stdout, result.stderr


def test_relocation_writes_nothing_for_another_path_to_the_same_home(moved_home, tmp_path, monkeypatch):
    load_model("models:/films/1")
    before = (moved_home / "mlflow.db").read_bytes()
    (tmp_path / "link").symlink_to(moved_home)
    monkeypatch.setenv("FACTORFLOW_HOME", str(tmp_path / "link"))
    load_model("models:/films/1")
    assert (moved_home / "mlflow.db").read_bytes() == before


def test_relocation_keeps_artifacts_that_are_outside_the_home(moved_home):
    shutil.rmtree(moved_home / "artifacts")
    before = execute_sql(moved_home, "SELECT artifact_location FROM experiments")
    with open_client():
        assert execute_sql(moved_home, "SELECT artifact_location FROM experiments") == before


def test_relocation_moves_an_experiment_that_has_no_files_yet(moved_home, tmp_path, monkeypatch):
    with open_client() as client:
        client.create_experiment("empty", (moved_home / "artifacts" / "empty").as_uri())
    copy = shutil.copytree(moved_home, tmp_path / "copy")
    monkeypatch.setenv("FACTORFLOW_HOME", str(copy))
    with open_client() as client:
        location = client.get_experiment_by_name("empty").artifact_location
    assert location == (copy / "artifacts" / "empty").as_uri()


def test_airflow_in_a_copy_uses_the_copys_database_and_logs(tmp_path, monkeypatch):
    monkeypatch.setenv("FACTORFLOW_HOME", str(tmp_path / "original"))
    migrate_airflow(build_airflow_environment())
    copy = shutil.copytree(tmp_path / "original", tmp_path / "copy")
    monkeypatch.setenv("FACTORFLOW_HOME", str(copy))

    migrate_airflow(build_airflow_environment())

    config = copy / "airflow" / "airflow.cfg"
    assert f"sqlite:///{copy}/airflow/airflow.db" in config.read_text()
    assert str(tmp_path / "original") not in config.read_text()
    assert config.stat().st_mode & 0o077 == 0


def test_down_in_a_copy_leaves_the_originals_services_running(tmp_path, monkeypatch):
    (original := Path(tmp_path, "original")).mkdir()
    monkeypatch.setenv("FACTORFLOW_HOME", str(original))
    command, environment = [sys.executable, "-c", "input()"], os.environ | {INSTANCE_ID_VARIABLE: "instance"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True) as service:
        ServiceGroup("instance", {"airflow": 1}, "", {}, {"scheduler": service.pid}).save()
        monkeypatch.setenv("FACTORFLOW_HOME", str(shutil.copytree(original, tmp_path / "copy")))
        assert stop_services() == 0
        monkeypatch.setenv("FACTORFLOW_HOME", str(original))
        assert stop_services() == 1
