"""Runs docker-compose.yml's commands without containers: pytest tests/platform/compose_smoke.py

Each service runs with its command, environment and health check, with host names, ports and /opt/airflow
mapped to local ones. PostgreSQL comes from PATH, and HDFS from the test fixture. `make test` excludes this.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import pandas as pd
import psutil
import pytest
import requests

from factorflow.engine.spark_config import find_java_home
from infra.ports import reserve_port
from tests.platform.cluster import kill_tree
from tests.platform.compose import ROOT, load_compose_services
from tests.support.frames import make_checkerboard_ratings
from tests.support.waiting import wait_until

HOST_PATTERN = r"postgres(?=:)|mlflow(?=:)|spark-master|airflow-api-server|0\.0\.0\.0"
CONFIG = """
[[recommender]]
name = "films"
source = "ratings.csv"
lists = "published/films"
"""


class LocalDeployment:
    def __init__(self, directory, hdfs, stack):
        self.directory, self.stack, self.services = directory, stack, load_compose_services(directory)
        self.ports = {
            port: str(reserve_port()) for port in ("5432", "5001", "7077", "8000", "8080", "8081", "8082")
        }
        self.replacements = {
            "namenode:8020": hdfs.url.removeprefix("hdfs://"),
            "namenode:9870": hdfs.web_address,
            "/data/": f"{directory}/data/",
            "/opt/airflow": str(directory),
        }
        (directory / "data" / "published").mkdir(parents=True)
        for name in ("dags", "plugins"):
            shutil.copytree(ROOT / name, directory / name)
        self.image_environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(directory),
            "AIRFLOW_HOME": str(directory),
            "JAVA_HOME": str(find_java_home()),
            "SPARK_LOCAL_IP": "127.0.0.1",
        }

    def localize(self, text):
        text = re.sub(r"\b\d{4}\b", lambda port: self.ports.get(port[0], port[0]), text.replace("$$", "$"))
        for old, new in self.replacements.items():
            text = text.replace(old, new)
        return re.sub(HOST_PATTERN, "127.0.0.1", text)

    def build_environment(self, name):
        return self.image_environment | {
            key: self.localize(value) for key, value in self.services[name].get("environment", {}).items()
        }

    def start_service(self, name, command=None, **options):
        command = command or [self.localize(part) for part in self.services[name]["command"]]
        with (self.directory / f"{name}.log").open("ab") as log:
            process = psutil.Popen(
                command,
                env=self.build_environment(name),
                stdout=log,
                stderr=log,
                **{"cwd": self.directory} | options,
            )
        self.stack.callback(kill_tree, process)
        return process

    def wait_until_healthy(self, *names):
        for name in names:
            check = [self.localize(part) for part in self.services[name]["healthcheck"]["test"][1:]]
            options = {"env": self.build_environment(name), "capture_output": True}
            wait_until(
                lambda check=check, options=options: subprocess.run(check, **options).returncode == 0,
                interval_seconds=2,
            )

    def start_postgres(self):
        """Initialises and starts PostgreSQL, as its image's entry point does."""
        settings, bin_directory = (
            self.build_environment("postgres"),
            Path(shutil.which("postgres")).resolve().parent,
        )
        server_directory = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        (server_directory / "password").write_text(settings["POSTGRES_PASSWORD"])
        options = {"cwd": server_directory} | (
            {"user": "nobody"} if os.getuid() == 0 else {}
        )  # it cannot run as root
        shutil.chown(server_directory, options.get("user", os.getuid()))
        user, port = f"--username={settings['POSTGRES_USER']}", self.ports["5432"]
        initdb = [
            bin_directory / "initdb",
            "data",
            user,
            "--pwfile=password",
            "--auth-host=scram-sha-256",
            "-E",
            "UTF8",
        ]
        assert self.start_service("postgres", initdb, **options).wait() == 0
        self.start_service(
            "postgres",
            [bin_directory / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", server_directory],
            **options,
        )
        self.wait_until_healthy("postgres")
        script = ["-c", f"CREATE DATABASE {settings['POSTGRES_DB']}", "-f", ROOT / "infra" / "databases.sql"]
        subprocess.run(
            [bin_directory / "psql", "-h", server_directory, "-p", port, user, "postgres", *script],
            check=True,
        )


@pytest.fixture
def deployment(tmp_path, hdfs_server):
    with ExitStack() as stack:
        yield LocalDeployment(tmp_path, hdfs_server, stack)


def run_dag(session, dag_url):
    """Returns the final state of a new run, as a set of one."""
    wait_until(lambda: session.get(dag_url).ok, interval_seconds=2)
    run_id = session.post(f"{dag_url}/dagRuns", json={"logical_date": None}).json()["dag_run_id"]
    run = f"{dag_url}/dagRuns/{quote(run_id, safe='')}"
    return wait_until(
        lambda: {session.get(run).json()["state"]} - {"queued", "running"}, 1500, interval_seconds=3
    )


def test_compose_services_train_and_serve_a_recommender(deployment):
    make_checkerboard_ratings().to_csv(deployment.localize("/data/ratings.csv"), index=False)
    Path(deployment.localize("/data/factorflow.toml")).write_text(CONFIG)
    if os.getuid() == 0:  # as in its container
        assert deployment.start_service("published-permissions").wait() == 0
    deployment.start_postgres()
    migration = deployment.start_service("airflow-migrate")
    for name in ("mlflow", "spark-master", "spark-worker"):
        deployment.start_service(name)
    assert migration.wait() == 0
    airflow_services = ("airflow-api-server", "airflow-dag-processor", "airflow-scheduler")
    for name in airflow_services:
        deployment.start_service(name)
    deployment.wait_until_healthy("mlflow", "spark-master", "spark-worker", *airflow_services)

    url, session = deployment.localize("http://0.0.0.0:8080"), requests.Session()
    login = {
        "username": "admin",
        "password": deployment.build_environment("airflow-api-server")["AIRFLOW_PASSWORD"],
    }
    session.headers["Authorization"] = (
        f"Bearer {session.post(f'{url}/auth/token', json=login).json()['access_token']}"
    )
    for dag_id in ("factorflow_train", "factorflow_retrain_films"):
        assert run_dag(session, f"{url}/api/v2/dags/{dag_id}") == {"success"}
    assert len(pd.read_parquet(deployment.localize("/data/published/films")))
    registry = deployment.localize("http://mlflow:5001/api/2.0/mlflow/registered-models/search")
    assert requests.get(registry, timeout=60).status_code == 401
    assert "Champion: version 1" in session.get(f"{url}/factorflow/").text

    deployment.start_service("server")
    deployment.wait_until_healthy("server")
    token = {"Authorization": f"Bearer {deployment.build_environment('server')['FACTORFLOW_SERVE_TOKEN']}"}
    recommend_url = deployment.localize("http://0.0.0.0:8000/recommend?user=1")
    assert requests.get(recommend_url, timeout=60).status_code == 401
    assert requests.get(recommend_url, headers=token, timeout=60).ok
