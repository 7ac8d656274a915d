"""Runs the sweep DAG while a model is broken, fixes it, and clears the failed task as the UI does.

Usage: python clear_failed_task.py DIRECTORY
DIRECTORY contains conf.json and the file `broken`, and receives outcomes.json and report.html.
"""

import json
import sys
from pathlib import Path
from unittest.mock import patch

from airflow.dag_processing.dagbag import DagBag
from airflow.models.dagrun import DagRun
from airflow.models.serialized_dag import SerializedDagModel
from airflow.utils.session import create_session
from airflow.utils.state import DagRunState

from factorflow.orchestration.operators import DAG_DEFAULTS
from factorflow.workspace.run_directory import list_runs
from factorflow.workspace.store import RecommenderDirectory


def read_outcome(run_id):
    with create_session() as session:
        run = session.query(DagRun).filter_by(dag_id="factorflow_sweep", run_id=run_id).one()
        tasks = {
            f"{task.task_id} {task.rendered_map_index}" if task.task_id == "measure" else task.task_id: [
                task.state,
                task.try_number,
            ]
            for task in run.get_task_instances(session=session)
        }
        return {"state": run.state, "tasks": tasks}


directory = Path(sys.argv[1])
conf = json.loads((directory / "conf.json").read_text())
DAG_DEFAULTS["default_args"]["retries"] = 0  # each retry would start Spark again
dag = DagBag().dags["factorflow_sweep"]

first_run = dag.test(run_conf=conf, logical_date=None)
run_id, before = first_run.run_id, read_outcome(first_run.run_id)
[run_directory] = list_runs(RecommenderDirectory.from_name(conf["name"]))
(directory / "report.html").write_bytes(run_directory.report_path.read_bytes())

(directory / "broken").unlink()
cleared_task_ids = [("measure", 0), *dag.get_task("measure").get_flat_relative_ids(upstream=False)]
SerializedDagModel.get_dag(dag.dag_id).clear(
    task_ids=cleared_task_ids, run_id=run_id, dag_run_state=DagRunState.RUNNING
)


def get_existing_run(session, **_):
    run = session.query(DagRun).filter_by(dag_id=dag.dag_id, run_id=run_id).populate_existing().one()
    run.dag = SerializedDagModel.get_dag(dag.dag_id)
    return run


with patch("airflow.models.dagrun.get_or_create_dagrun", get_existing_run):  # or `test` would start a new one
    dag.test(logical_date=None)
(directory / "outcomes.json").write_text(json.dumps([before, read_outcome(run_id)]))
