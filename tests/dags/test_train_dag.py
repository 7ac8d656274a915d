import json
import re
import sys

import pytest

import factorflow
from factorflow.tracking import registry
from infra.ports import reserve_port
from tests.dags.model_plugin import install_model_plugin
from tests.dags.task_instances import get_task_attempts
from tests.support.command import run_cli, run_cli_expect_error, run_cli_json
from tests.support.frames import make_checkerboard_ratings

PREDICT_SCRIPT = """import factorflow, json, sys
print(json.dumps(factorflow.load(sys.argv[1]).predict(*json.loads(sys.argv[2])).tolist()))"""
FAULTY_MODEL = """
import errno
import os
from pathlib import Path

from factorflow.errors import ServiceUnavailableError
from factorflow.models.rating.bias import Bias


class Faulty(Bias):
    def fit(self, data, rng):
        if not (marker := Path(__file__).with_name("attempted")).exists():
            marker.touch()
            raise ServiceUnavailableError("The service is unavailable.")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
"""
JVM_KILLING_MODEL = """
import json
from pathlib import Path

import psutil
from pyspark import SparkContext

from factorflow.models.rating.bias import Bias


class Killer(Bias):
    def fit(self, data, rng):
        if not (marker := Path(__file__).with_name("master.json")).exists():
            marker.write_text(json.dumps(SparkContext.getOrCreate().master))
            (jvm,) = (child for child in psutil.Process().children() if child.name() == "java")
            jvm.kill()
        return super().fit(data, rng)
"""


def read_latest_log(home):
    return max((home / "logs").iterdir(), key=lambda path: path.stat().st_mtime).read_text()


def list_submitted_steps(home):
    return re.findall(r"Spark-Submit cmd: .*/(\w+)\.py", read_latest_log(home))


def test_train_dag_reproduces_the_paper_on_movielens_1m_in_hdfs(data, hdfs, home, name):
    ratings = data / "ml-1m" / "ratings.dat.gz"
    (hdfs / "in" / ratings.name).write_bytes(ratings.read_bytes())
    settings = ("--model", "svd", "--k", 20, "--train-ratio", 0.8, "--name", name)

    result = run_cli_json("train", hdfs / "in", "--airflow", *settings, FACTORFLOW_STORE=hdfs / "store")

    assert result["mae"] == pytest.approx(0.724, abs=0.004)
    assert (result["version"], registry.get_champion_version(name)) == (1, 1)
    assert list_submitted_steps(home) == []
    assert any(file.location.name.endswith(".parquet") for file in (hdfs / "store").list_files())
    pairs = [["6040", "1", "77", "1", "nobody"], ["1", "1193", "2858", "661", "1193"]]
    predictions = json.loads(
        run_cli("-c", PREDICT_SCRIPT, result["model_uri"], json.dumps(pairs), program=sys.executable).stdout
    )
    local_model = factorflow.fit(ratings, "svd", k=20, ranker="none")
    assert predictions == pytest.approx(
        [local_model.predict(*pair)[0] for pair in zip(*pairs, strict=True)], abs=1e-3
    )


def test_spark_task_fails_on_invalid_input_without_a_retry(home, tmp_path, name):
    make_checkerboard_ratings().to_csv(tmp_path / "ratings.csv", index=False)
    message = run_cli_expect_error("train", tmp_path / "ratings.csv", "--airflow", "--k", 500, "--name", name)
    assert "k=500 is larger than the matrix" in message
    assert "k=500 is larger than the matrix" in read_latest_log(home)
    assert get_task_attempts(name, "decompose") == ("failed", 1)
    assert not registry.list_versions(name)


def test_spark_task_retries_a_transient_error_and_reports_a_full_disk(tmp_path, name):
    python_path = install_model_plugin(tmp_path, "faulty", FAULTY_MODEL)
    settings = ("--model", "faulty", "--ranker", "none", "--name", name)

    message = run_cli_expect_error("train", "synthetic:10k", "--airflow", *settings, PYTHONPATH=python_path)

    assert "No space left on device" in message
    assert get_task_attempts(name, "decompose") == ("failed", 3)


def test_spark_tasks_submit_their_own_applications_after_the_shared_jvm_dies(home, tmp_path, name):
    variables = {
        "PYTHONPATH": install_model_plugin(tmp_path, "killer", JVM_KILLING_MODEL),
        "AIRFLOW_CONN_SPARK_DEFAULT": json.dumps({"conn_type": "spark", "host": "local[1]"}),
    }
    settings = ("--model", "killer", "--ranker", "none", "--name", name)

    assert run_cli_json("train", "synthetic:10k", "--airflow", *settings, **variables)["version"] == 1

    assert json.loads((tmp_path / "master.json").read_text()) == "local[1]"
    assert list_submitted_steps(home) == ["decompose", "evaluate"]
    assert get_task_attempts(name, "decompose") == ("success", 2)


def test_train_dag_reports_the_url_of_an_unavailable_hdfs(name):
    address = f"127.0.0.1:{reserve_port()}"
    message = run_cli_expect_error(
        "train", "hdfs:///r", "--airflow", "--name", name, FACTORFLOW_WEBHDFS_URL=f"http://{address}"
    )
    assert f"HDFS does not answer at http://{address}" in message
    assert not registry.list_versions(name)
