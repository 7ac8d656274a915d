"""The operators, tasks and plugin behind the DAGs. This module itself does not import Airflow."""

import hashlib
from typing import Any

# The XComs from which `--airflow` reads a run's error message or result.
ERROR_XCOM_KEY = "error"
RESULT_XCOM_KEY = "result"


def get_run_key(dag_run: Any) -> str:
    """Returns the key that names the run directory and tags the MLflow run, for every task of `dag_run`."""
    digest = hashlib.sha256(f"{dag_run.dag_id} {dag_run.run_id}".encode()).hexdigest()
    return f"{dag_run.run_after:%Y%m%d-%H%M%S}-{digest[:8]}"
