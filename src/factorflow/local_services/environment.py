"""The local Airflow installation: its environment variables, its database, and commands that run in it."""

import hashlib
import importlib.util
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from factorflow import paths
from factorflow.engine.spark_config import build_spark_environment
from factorflow.errors import FactorflowError
from factorflow.storage.locking import hold_lock
from factorflow.storage.path import StoragePath
from factorflow.storage.webhdfs import Endpoint
from factorflow.tracking.config import is_same_file

HOST = "127.0.0.1"
DEFAULT_PORTS = {"airflow": 8080, "mlflow": 5001}  # macOS reserves 5000
# With -P, an airflow.py or mlflow.py in the working directory does not shadow the library.
PYTHON_COMMAND = (sys.executable, "-P")
# Calls the function named by its first argument. The garbage collector is tuned before Airflow is imported.
COMPAT_SCRIPT = """import sys
from factorflow.runtime import tune_garbage_collector
tune_garbage_collector()
from factorflow.orchestration import compat
getattr(compat, sys.argv[1])(*sys.argv[2:])"""
AIRFLOW_DEFAULTS = {
    "AIRFLOW__CORE__PARALLELISM": "4",
    "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
    # Airflow's processes must not time out while Spark uses every core.
    "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "120",
    "AIRFLOW__DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": "150",
    "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "30",
    # The delay before a task that `down` or a crash interrupted is rescheduled.
    "AIRFLOW__SCHEDULER__ORPHANED_TASKS_CHECK_INTERVAL": "30",
    "AIRFLOW_CONN_SPARK_DEFAULT": json.dumps({"conn_type": "spark", "host": "local[*]"}),
}
# These determine where a run reads, computes and writes.
CONFIG_VARIABLES = (
    "FACTORFLOW_STORE",
    "FACTORFLOW_CONFIG",
    "MLFLOW_TRACKING_URI",
    "AIRFLOW_CONN_SPARK_DEFAULT",
    "AIRFLOW_CONN_WEBHDFS_DEFAULT",
)
log = logging.getLogger(__name__)


def build_airflow_environment(config_path: Path | None = None) -> dict[str, str]:
    """Returns the environment for Airflow's processes. The user's variables override `AIRFLOW_DEFAULTS`, and
    `config_path` overrides FACTORFLOW_CONFIG."""
    if importlib.util.find_spec("airflow") is None:
        raise FactorflowError('Running a DAG needs the "airflow" extra of factorflow.')
    defaults = dict(AIRFLOW_DEFAULTS)
    if webhdfs_url := os.environ.get("FACTORFLOW_WEBHDFS_URL"):
        defaults["AIRFLOW_CONN_WEBHDFS_DEFAULT"] = json.dumps(Endpoint.from_url(webhdfs_url).to_connection())
    config_path = config_path or Path(os.environ.get("FACTORFLOW_CONFIG") or "factorflow.toml")
    overrides = {
        "FACTORFLOW_HOME": str(paths.create_home()),
        "FACTORFLOW_CONFIG": str(config_path.expanduser().absolute()),
        "AIRFLOW_HOME": str(paths.get_home() / "airflow"),
        "AIRFLOW__CORE__DAGS_FOLDER": str(paths.get_shipped_directory("dags")),
        "AIRFLOW__CORE__PLUGINS_FOLDER": str(paths.get_shipped_directory("plugins")),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
    }
    if (store := os.environ.get("FACTORFLOW_STORE")) and "://" not in store:
        overrides["FACTORFLOW_STORE"] = str(StoragePath.parse(store))
    return defaults | dict(os.environ) | overrides | build_spark_environment()


def compute_config_digests(environment: dict[str, str]) -> dict[str, str]:
    """Returns the SHA-256 of each of `CONFIG_VARIABLES`. The values themselves may contain passwords."""
    return {name: hashlib.sha256(environment.get(name, "").encode()).hexdigest() for name in CONFIG_VARIABLES}


def create_log_directory() -> Path:
    (directory := paths.get_home() / "logs").mkdir(mode=0o700, exist_ok=True)
    return directory


def migrate_airflow(environment: dict[str, str]) -> None:
    """Creates or upgrades Airflow's database, once for each version of Airflow."""
    (airflow_home := Path(environment["AIRFLOW_HOME"])).mkdir(mode=0o700, exist_ok=True)
    marker = airflow_home / f"migrated-{version('apache-airflow')}"
    with hold_lock(airflow_home / "migration.lock"):
        _relocate_airflow_config(airflow_home)
        if not marker.exists():
            _run_database_command(["-m", "airflow", "db", "migrate"], environment)
            marker.touch()


def _relocate_airflow_config(airflow_home: Path) -> None:
    """Rewrites the absolute paths in airflow.cfg, or a copied home would use the original's database."""
    config_path = airflow_home / "airflow.cfg"
    if not (config_path.exists() and (airflow_home / "airflow.db").exists()):
        return
    text = config_path.read_text()
    pattern = rf"^sql_alchemy_conn = sqlite:///(/.*/{airflow_home.name})/airflow\.db$"
    if (match := re.search(pattern, text, re.MULTILINE)) and not is_same_file(Path(match[1]), airflow_home):
        StoragePath.parse(config_path).write_bytes(text.replace(f"{match[1]}/", f"{airflow_home}/").encode())


def prepare_for_scheduler(environment: dict[str, str]) -> None:
    """Stores the DAGs in Airflow's database, and marks interrupted `--airflow` runs as failed."""
    # The DAG processor stores them too, but does not signal when it has parsed every file.
    _run_database_command(["-m", "airflow", "dags", "reserialize"], environment)
    _run_database_command(["-c", COMPAT_SCRIPT, "fail_interrupted_runs"], environment)


def _run_database_command(arguments: list[str], environment: dict[str, str]) -> None:
    process = subprocess.run([*PYTHON_COMMAND, *arguments], env=environment, capture_output=True, text=True)
    if process.returncode:
        raise FactorflowError(f"Airflow could not prepare its database:\n{process.stderr[-2000:]}")


def run_dag_in_subprocess(
    dag_id: str, conf: dict[str, Any], environment: dict[str, str]
) -> tuple[dict[str, Any], str]:
    """Runs a DAG without a scheduler. Returns the run's outcome and the path of its log."""
    if not environment.get("MLFLOW_TRACKING_URI"):  # so that the run's links work after a later `up`
        environment = {"FACTORFLOW_MLFLOW_URL": f"http://{HOST}:{DEFAULT_PORTS['mlflow']}"} | environment
    migrate_airflow(environment)
    with (
        tempfile.TemporaryDirectory() as directory,
        tempfile.NamedTemporaryFile(
            prefix=f"{dag_id}-", suffix=".log", dir=create_log_directory(), delete=False
        ) as log_file,
    ):
        log.info("Airflow is running %s. Its log: %s", dag_id, log_file.name)
        conf_path, outcome_path = Path(directory, "conf.json"), Path(directory, "outcome.json")
        conf_path.write_text(json.dumps(conf))
        command = [*PYTHON_COMMAND, "-c", COMPAT_SCRIPT, "run_dag", dag_id, str(conf_path), str(outcome_path)]
        if subprocess.run(command, env=environment, stdout=log_file, stderr=log_file).returncode:
            raise FactorflowError(f"Airflow exited before the run ended. See {log_file.name}")
        return json.loads(outcome_path.read_text()), log_file.name
