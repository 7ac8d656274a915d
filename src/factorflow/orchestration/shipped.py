"""Registers factorflow's DAGs in an existing Airflow, which has its own DAG directory."""

import runpy

from factorflow import paths


def register_dags() -> None:
    """Adds all of factorflow's DAGs to the DAG file that calls this function."""
    for path in sorted(paths.get_shipped_directory("dags").glob("*.py")):
        runpy.run_path(str(path))
