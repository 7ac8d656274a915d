"""The building blocks of every DAG: default arguments, links to MLflow, error reporting, and the operators
for Python and Spark tasks."""

import errno
import logging
import os
import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from airflow.sdk import get_current_context
from airflow.sdk.exceptions import AirflowFailException

from factorflow import paths
from factorflow.engine.spark_config import build_spark_environment
from factorflow.errors import FactorflowError, InvalidInputError
from factorflow.orchestration import ERROR_XCOM_KEY, RESULT_XCOM_KEY, compat
from factorflow.orchestration.connections import configure_storage
from factorflow.orchestration.params import rewrite_cli_advice
from factorflow.orchestration.shared_application import shared_application
from factorflow.readers.uri import redact_uri
from factorflow.storage.object_store import get_s3_environment
from factorflow.storage.webhdfs import get_endpoint_environment
from factorflow.tracking.config import configure_mlflow
from factorflow.workspace.settings import SOURCES

if TYPE_CHECKING:
    from factorflow.workspace.run_directory import RunDirectory

LOG_WIDTH = 90  # Airflow's log view does not wrap lines by default
# Selects the view that has the runs table. MLflow's default is its view for language models.
MLFLOW_VIEW_QUERY = "workflowType=machine_learning"
# Spark's Python workers print BrokenPipeError when the driver stops, whatever the cause.
EXCEPTION_LINE = re.compile(r"^(?!BrokenPipe)[\w.]*(?:Error|Exception): .+", re.MULTILINE)
DISK_FULL_LINE = re.compile(rf"^.*{os.strerror(errno.ENOSPC)}.*", re.MULTILINE)
log = logging.getLogger(__name__)


def log_failure_cause(context: Any) -> None:
    """Ends a task's log with the error message, which Airflow prints above the traceback."""
    if error := context.get("exception"):
        log.info("::endgroup::")  # callbacks run inside the collapsed "Post Execute" group
        wrapper = textwrap.TextWrapper(LOG_WIDTH, break_long_words=False, break_on_hyphens=False)
        log.error("%s", "\n".join(map(wrapper.fill, (str(error) or type(error).__name__).splitlines())))


def configure_task_process(context: Any) -> None:
    """Configures MLflow before a task imports it, and silences a spurious warning."""
    configure_mlflow()
    # Airflow ends a task's process without running finalizers, so multiprocessing's resource tracker would
    # end the log with a warning about a semaphore that it then removes itself. The standard library starts
    # that subprocess and accepts no environment for it, so the filter has to be inherited.
    filters = [os.environ.get("PYTHONWARNINGS"), "ignore:resource_tracker:UserWarning"]
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))


DAG_DEFAULTS: dict[str, Any] = {
    "catchup": False,
    "tags": ["factorflow"],
    "default_args": {
        "owner": "factorflow",
        "retries": 2,
        "on_execute_callback": [configure_task_process],
        "on_failure_callback": [log_failure_cause],
        "on_retry_callback": [log_failure_cause],
        "retry_delay": timedelta(seconds=float(os.environ.get("FACTORFLOW_RETRY_SECONDS", "60"))),
        "execution_timeout": timedelta(hours=float(os.environ.get("FACTORFLOW_TASK_HOURS", "4"))),
    },
}


class MlflowLink(compat.RuntimeLink):
    """A button on a task's page that opens a page of MLflow. Airflow stores its URL under `xcom_key`."""

    def set_route(self, *segments: object) -> None:
        """Links to the page at the path `segments`. If MLflow has no known UI, the button stays hidden."""
        base_url = os.environ.get("FACTORFLOW_MLFLOW_URL") or os.environ.get("MLFLOW_TRACKING_URI", "")
        if base_url.startswith(("http://", "https://")):
            route = "/".join(quote(str(segment), safe="") for segment in segments)
            self.set_url(f"{redact_uri(base_url).rstrip('/')}/#/{route}?{MLFLOW_VIEW_QUERY}")


class RunLink(MlflowLink):
    name = "MLflow run"
    xcom_key = "_link_RunLink"


class VersionLink(MlflowLink):
    name = "Model version"
    xcom_key = "_link_VersionLink"


MLFLOW_LINKS = (RunLink(), VersionLink())


def _set_run_link(run_id: str, experiment_id: str | None = None) -> None:
    """Without `experiment_id`, MLflow redirects to the run's page and drops `MLFLOW_VIEW_QUERY`."""
    experiment_route = ("experiments", experiment_id) if experiment_id else ()
    RunLink().set_route(*experiment_route, "runs", run_id)


def publish_result(result: dict[str, Any]) -> None:
    """Pushes `result` for `--airflow` to print, and links the task to its MLflow run and model version."""
    get_current_context()["ti"].xcom_push(RESULT_XCOM_KEY, result)
    if result.get("run_id"):
        _set_run_link(result["run_id"])
    if result.get("name") and result.get("version"):
        VersionLink().set_route("models", result["name"], "versions", result["version"])


@contextmanager
def translate_errors() -> Iterator[None]:
    """Pushes an error's message for `--airflow`, and fails the task without a retry on invalid input."""
    try:
        yield
    except (FactorflowError, OSError) as error:
        context = get_current_context()
        with suppress(Exception):  # on a full disk this fails too, and must not replace `error`
            context["ti"].xcom_push(ERROR_XCOM_KEY, str(error))  # not rewritten, since the CLI prints it
        if isinstance(error, InvalidInputError):
            message = rewrite_cli_advice(str(error), has_form=bool(context["dag"].params))
            raise AirflowFailException(message) from None
        raise


@contextmanager
def open_run_context(run_path: str) -> Iterator[RunDirectory]:
    """Yields the run directory at `run_path`, and reports an error in the block to Airflow and MLflow."""
    from factorflow.workspace.run_directory import RunDirectory

    with translate_errors():
        configure_storage(run_path)
        run = RunDirectory.from_path(run_path)
        try:
            yield run
        except BaseException:
            # Importing MLflow takes seconds, and a task that submits a Spark job needs it only here.
            from factorflow.pipelines.train import mark_failed_on_error

            with mark_failed_on_error(run):
                raise
        finally:
            with suppress(OSError, FactorflowError):  # there is no MLflow run yet, or no store
                record = run.tracking.read()
                _set_run_link(record.run_id, record.experiment_id)


class PythonStepOperator(compat.LinkedTask):
    """Runs a Python function. `open_run_context` and `publish_result` set the URLs of its links."""

    operator_extra_links = MLFLOW_LINKS


python_task = PythonStepOperator.create_decorator


class SparkStepOperator(compat.IsolatedSparkSubmitOperator):
    """Submits a file of `spark_jobs/`, or runs its step on the shared application if there is one.

    `application_args` starts with the path of the run directory, where the step records its error under
    `step_name`. That tells invalid input from a failure worth retrying.
    """

    operator_extra_links = MLFLOW_LINKS

    def __init__(self, *, step_name: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.step_name = step_name

    def execute(self, context: Any) -> None:
        arguments = list(map(str, self.application_args or []))
        with open_run_context(arguments[0]) as run:
            configure_storage(*(getattr(run.settings, name) for name in SOURCES))
            self.process_environment = (
                build_spark_environment() | get_endpoint_environment() | get_s3_environment()
            )
            run.get_step_failure(self.step_name).remove()
            try:
                if shared_application.is_available:
                    shared_application.run_step(self.step_name, *arguments)
                else:
                    super().execute(context)
            except Exception as error:
                raise run.read_step_error(self.step_name) or _extract_cause(error) from None


def _extract_cause(error: Exception) -> Exception:
    """Quotes the cause from spark-submit's output in `error`, for a job that could not record its error."""
    lines = DISK_FULL_LINE.findall(str(error)) or EXCEPTION_LINE.findall(str(error))
    return FactorflowError(f"The Spark job failed: {lines[-1]}") if lines else error


def build_spark_arguments(step_name: str) -> dict[str, Any]:
    """Returns the arguments with which a `SparkStepOperator` submits spark_jobs/`step_name`.py."""
    return {
        "step_name": step_name,
        "application": str(paths.get_shipped_directory("spark_jobs") / f"{step_name}.py"),
        "name": f"factorflow {step_name}",
        "deploy_mode": "client",
    }


def create_spark_task(task_id: str, run_path: Any, **arguments: Any) -> SparkStepOperator:
    """Returns a task that runs the step named `task_id`. `run_path` is the output of the ingest task."""
    arguments |= build_spark_arguments(task_id)
    return SparkStepOperator(task_id=task_id, application_args=[run_path], **arguments)
