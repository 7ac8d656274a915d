"""Reads the state of a task from Airflow's database, for runs that have no API server."""

import sqlite3
from contextlib import closing

from factorflow import paths

QUERY = """
SELECT task_instance.state, try_number FROM task_instance JOIN dag_run USING (dag_id, run_id)
WHERE task_id = :task_id AND (:name IS NULL OR json_extract(dag_run.conf, '$.name') = :name)
ORDER BY dag_run.id DESC, try_number DESC
"""


def get_task_attempts(name, task_id, home=None):
    """Returns the state and the try number of the last attempt at `task_id`.

    The DAG run is the latest for the recommender `name`, or the latest of all if `name` is None.
    """
    with closing(sqlite3.connect((home or paths.get_home()) / "airflow" / "airflow.db")) as connection:
        return connection.execute(QUERY, {"name": name, "task_id": task_id}).fetchone()
