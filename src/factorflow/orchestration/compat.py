"""Every use of Airflow's private API, each with the reason that no public interface serves.

Review this module when upgrading Airflow. tests/dags/test_compat.py tests each use. Airflow's database and
API server are imported inside functions, because parsing a DAG imports this module.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from airflow.providers.apache.spark.hooks.spark_submit import SparkSubmitHook
from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import BaseOperatorLink, get_current_context
from airflow.sdk.bases.decorator import DecoratedOperator, task_decorator_factory

from factorflow.orchestration import ERROR_XCOM_KEY, RESULT_XCOM_KEY
from factorflow.orchestration.shared_application import shared_application


class LinkedTask(DecoratedOperator, PythonOperator):
    """The operator behind `@task`, for a subclass to give `operator_extra_links`. The public decorator
    accepts neither links nor an operator class, and a plugin's links would apply to other DAGs' tasks."""

    template_fields = ("op_args", "op_kwargs")
    custom_operator_name = "@task"

    def __init__(self, *, python_callable: Any, op_args: Any, op_kwargs: Any, **arguments: Any) -> None:
        call = {"python_callable": python_callable, "op_args": op_args, "op_kwargs": op_kwargs}
        super().__init__(kwargs_to_upstream=call, **call, **arguments)

    @classmethod
    def create_decorator(cls, task_id: str, **arguments: Any) -> Any:
        """Returns the equivalent of `@task(task_id=task_id, **arguments)` that instantiates `cls`."""
        return task_decorator_factory(decorated_operator_class=cls, task_id=task_id, **arguments)


class RuntimeLink(BaseOperatorLink):
    """A link whose URL the running task sets. A pushed XCom would not do: when the task ends, Airflow
    overwrites `xcom_key` with the result of calling `get_link` on `ti.task`, its copy of the operator."""

    def set_url(self, url: str) -> None:
        setattr(get_current_context()["ti"].task, self.xcom_key, url)

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return getattr(operator, self.xcom_key, "")


class IsolatedSparkSubmitOperator(SparkSubmitOperator):
    """Adds `process_environment` to the environment of spark-submit alone. The public `env_vars` would put
    the values, which can contain a password, on the command line for YARN and Kubernetes."""

    process_environment: dict[str, str] | None = None

    def _get_hook(self) -> Any:
        hook = super()._get_hook()
        hook._env = self.process_environment
        return hook


def create_dag_access_check(dag_id: str) -> Callable[..., Any]:
    """Returns a FastAPI dependency that rejects a user who may not read `dag_id`. Airflow does not
    authenticate a plugin's routes, and has no public interface with which a plugin could."""
    from airflow.api_fastapi.core_api.security import requires_access_dag

    return requires_access_dag("GET", param_dag_id=dag_id)


def run_dag(dag_id: str, conf_path: str, outcome_path: str) -> None:
    """Runs a DAG in this process with the JSON at `conf_path`, and writes its outcome to `outcome_path`.

    `airflow dags test` reports neither the run's XComs nor its failed tasks, and without an API server only
    the database has them. It would also take the conf, which can contain a password, as an argument.
    """
    from airflow.dag_processing.dagbag import DagBag
    from airflow.models.xcom import XComModel
    from airflow.utils.session import create_session
    from sqlalchemy import select

    shared_application.start_if_local(SparkSubmitHook.default_conn_name)
    dag_bag = DagBag()
    dag: Any = dag_bag.dags.get(dag_id)
    outcome: dict[str, Any]
    if dag is None:
        import_errors = " ".join(dag_bag.import_errors.values())
        outcome = {"state": "failed", ERROR_XCOM_KEY: f"There is no DAG {dag_id}. {import_errors}"}
    else:
        # `test` does not raise when a task fails.
        dag_run = dag.test(run_conf=json.loads(Path(conf_path).read_text()), logical_date=None)
        with create_session() as session:
            tasks = dag_run.get_task_instances(session=session)
            failed_task_ids = [task.task_id for task in tasks if task.state == "failed"]
            outcome = {"state": dag_run.state, "failed_task_ids": failed_task_ids}
            for xcom in session.scalars(select(XComModel).filter_by(dag_id=dag_id, run_id=dag_run.run_id)):
                if xcom.key in (ERROR_XCOM_KEY, RESULT_XCOM_KEY):
                    outcome[xcom.key] = XComModel.deserialize_value(xcom)
    Path(outcome_path).write_text(json.dumps(outcome))


def fail_interrupted_runs() -> None:
    """Marks interrupted `--airflow` runs as failed, or a scheduler would resume them.

    Airflow's command line cannot set a run's state, and the REST API is not yet listening.
    """
    from airflow.models.dagrun import DagRun
    from airflow.utils.session import create_session
    from airflow.utils.state import DagRunState, TaskInstanceState
    from airflow.utils.types import DagRunTriggeredByType
    from sqlalchemy import select

    query = select(DagRun).filter_by(triggered_by=DagRunTriggeredByType.TEST, state=DagRunState.RUNNING)
    with create_session() as session:
        for dag_run in session.scalars(query).all():
            dag_run.set_state(DagRunState.FAILED)
            for task in dag_run.get_task_instances(state=[TaskInstanceState.RUNNING], session=session):
                task.set_state(TaskInstanceState.FAILED, session=session)
