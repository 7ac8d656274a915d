"""The plugin's entry points: the Recommenders page, and a listener that closes a failed run in MLflow.

Every Airflow process loads plugins, so FastAPI and MLflow are imported only when they are used.
"""

import logging
import subprocess
import sys
import threading
import time
from typing import Any
from urllib.parse import urlsplit

from airflow.listeners import hookimpl
from airflow.sdk import conf

from factorflow.orchestration import get_run_key

URL_PREFIX = "/factorflow"
# An `ingest` task can still open the MLflow run between being marked as failed and being killed.
TASK_KILL_SECONDS = 30
CLOSE_RUN_SCRIPT = f"import sys; from {__name__} import close_mlflow_run; close_mlflow_run(*sys.argv[1:])"
log = logging.getLogger(__name__)


def get_page_url() -> str:
    base_path = urlsplit(conf.get("api", "base_url", fallback="") or "").path
    return f"{base_path.rstrip('/')}{URL_PREFIX}/"


async def handle_request(scope: Any, receive: Any, send: Any) -> None:
    """The ASGI application that Airflow mounts at `URL_PREFIX`."""
    from factorflow.orchestration.plugin.routes import app

    await app(scope, receive, send)


@hookimpl
def on_dag_run_failed(dag_run: Any, msg: str) -> None:
    """Closes the MLflow run, which a task does when it raises, but not if it is killed or never started.

    This runs in the scheduler or the API server. Neither may block on MLflow, so a subprocess calls it.
    """
    # `dag.test()` runs its tasks in its own process, so they are never killed separately.
    if not dag_run.dag_id.startswith("factorflow_") or dag_run.triggered_by.value == "test":
        return
    message = f"The Airflow run {dag_run.run_id} failed: {msg}"
    command = [sys.executable, "-P", "-c", CLOSE_RUN_SCRIPT, get_run_key(dag_run), message]
    threading.Thread(target=_run_subprocess, args=[command], daemon=True).start()


def _run_subprocess(command: list[str]) -> None:
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if process.returncode:
        log.warning("Could not close the MLflow run of a failed DAG run: %s", process.stderr[-2000:])


def close_mlflow_run(run_key: str, message: str) -> None:
    """Marks the MLflow run tagged with `run_key` as FAILED, with `message` as the cause, if it is RUNNING."""
    from factorflow.tracking.config import configure_mlflow

    configure_mlflow()
    from factorflow.tracking import runs

    if not (matches := runs.find_runs_by_key(run_key)):
        time.sleep(TASK_KILL_SECONDS)
        matches = runs.find_runs_by_key(run_key)
    for run in matches:
        if run.info.status == "RUNNING":
            runs.log_batch(run.info.run_id, tags={runs.FAILURE_TAG: message})
            runs.close_run(run.info.run_id, "FAILED")
