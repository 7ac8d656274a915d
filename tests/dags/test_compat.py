"""Tests of each use of Airflow's private API. They run in subprocesses, because importing Airflow
reconfigures logging and creates AIRFLOW_HOME."""

import json
import sqlite3
import subprocess
from contextlib import closing

import pytest

from factorflow.local_services.environment import (
    PYTHON_COMMAND,
    build_airflow_environment,
    prepare_for_scheduler,
    run_dag_in_subprocess,
)

DAG_FILE = """
from airflow.sdk import DAG

from factorflow.errors import InvalidInputError
from factorflow.orchestration import operators


@operators.python_task("publish")
def publish_version(version):
    operators.publish_result({"name": "shop", "version": version})


@operators.python_task("fail")
def raise_error():
    with operators.translate_errors():
        raise InvalidInputError("injected failure")


with DAG("example") as dag:
    publish_version(7) >> raise_error()
"""
SPARK_SCRIPT = """
import os, sys
from factorflow.orchestration.compat import IsolatedSparkSubmitOperator

operator = IsolatedSparkSubmitOperator(task_id="job", application="job.py", deploy_mode="client")
operator.process_environment = {"PATH": sys.argv[1], "SECRET": "secret-value"}
operator.execute({})
assert "SECRET" not in os.environ
"""
ACCESS_SCRIPT = """
from fastapi.testclient import TestClient
from factorflow.orchestration.plugin.routes import app

assert TestClient(app).get("/recommenders.json").status_code == 401
"""


def run_script(script, *arguments, **variables):
    environment = build_airflow_environment() | variables
    subprocess.run([*PYTHON_COMMAND, "-c", script, *arguments], env=environment, check=True, timeout=300)


@pytest.fixture(scope="module")
def example_run(tmp_path_factory):
    """The environment, the outcome and a database connection, after one run of `DAG_FILE`."""
    directory = tmp_path_factory.mktemp("compat")
    (directory / "dags").mkdir()
    (directory / "dags" / "example.py").write_text(DAG_FILE)
    environment = build_airflow_environment() | {
        "AIRFLOW_HOME": str(directory),
        "AIRFLOW__CORE__DAGS_FOLDER": str(directory / "dags"),
        "FACTORFLOW_MLFLOW_URL": "http://mlflow.invalid",
    }
    outcome, _ = run_dag_in_subprocess("example", {}, environment)
    with closing(sqlite3.connect(directory / "airflow.db", autocommit=True)) as database:
        yield environment, outcome, database


def test_run_dag_reports_the_failed_tasks_and_the_xcoms(example_run):
    _, outcome, _ = example_run
    assert outcome == {
        "state": "failed",
        "failed_task_ids": ["fail"],
        "error": "injected failure",
        "result": {"name": "shop", "version": 7},
    }


def test_linked_task_stores_the_url_that_it_set_at_runtime(example_run):
    _, _, database = example_run
    dump = json.dumps(list(database.iterdump()))
    assert "http://mlflow.invalid/#/models/shop/versions/7" in dump


def test_fail_interrupted_runs_fails_the_run_and_its_running_task(example_run):
    environment, _, database = example_run
    database.execute("UPDATE dag_run SET state = 'running'")
    database.execute("UPDATE task_instance SET state = 'running' WHERE task_id = 'fail'")

    prepare_for_scheduler(environment)

    assert database.execute("SELECT state FROM dag_run").fetchall() == [("failed",)]
    task_states = dict(database.execute("SELECT task_id, state FROM task_instance"))
    assert task_states == {"publish": "success", "fail": "failed"}


@pytest.mark.parametrize("master", ["local", "yarn"])
def test_submit_operator_passes_its_environment_only_to_the_subprocess(tmp_path, master):
    (program := tmp_path / "spark-submit").write_text('#!/bin/sh\necho "$SECRET|$*" > "$0.txt"\n')
    program.chmod(0o700)
    connection = json.dumps({"conn_type": "spark", "host": master})

    run_script(SPARK_SCRIPT, str(tmp_path), AIRFLOW_CONN_SPARK_DEFAULT=connection)

    secret, arguments = (tmp_path / "spark-submit.txt").read_text().split("|")
    assert secret == "secret-value"
    assert secret not in arguments


def test_dag_access_check_rejects_an_anonymous_request():
    run_script(ACCESS_SCRIPT)
