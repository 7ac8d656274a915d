"""Starts and stops Airflow and MLflow as background processes on loopback, and runs a DAG for `--airflow`."""

import logging
import os
import socket
import subprocess
import time
import uuid
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil
import requests

from factorflow import paths
from factorflow.errors import FactorflowError, InvalidInputError
from factorflow.local_services.airflow_client import (
    USER,
    AirflowClient,
    create_loopback_session,
    get_or_create_password,
    get_passwords_path,
)
from factorflow.local_services.environment import (
    DEFAULT_PORTS,
    HOST,
    PYTHON_COMMAND,
    build_airflow_environment,
    compute_config_digests,
    create_log_directory,
    migrate_airflow,
    prepare_for_scheduler,
    run_dag_in_subprocess,
)
from factorflow.orchestration import ERROR_XCOM_KEY, RESULT_XCOM_KEY
from factorflow.readers.uri import redact_uri
from factorflow.settings import Settings
from factorflow.storage.locking import hold_lock
from factorflow.storage.path import StoragePath
from factorflow.tracking.config import (
    QUIET_ENVIRONMENT,
    find_login,
    get_tracking_uri,
    is_same_file,
    prepare_server_login,
    record_server_login,
    relocate_artifacts,
)

STATE_FILE_NAME = "platform.json"
STATE_FORMAT = 1
# Maps each field of `ServiceGroup` to its key in the state file.
STATE_KEYS = {
    "instance_id": "mark",
    "ports": "ports",
    "mlflow_url": "mlflow_url",
    "config_digests": "placement",
    "session_ids": "sessions",
}
INSTANCE_ID_VARIABLE = "FACTORFLOW_STARTED_BY"
STARTUP_TIMEOUT_SECONDS = 600
SHUTDOWN_TIMEOUT_SECONDS = 8
# Short delays, so that an interactive command reports a failure quickly.
INTERACTIVE_DEFAULTS = {"FACTORFLOW_RETRY_SECONDS": "1", "FACTORFLOW_WAIT_SECONDS": "10"}
log = logging.getLogger(__name__)


@dataclass
class ServiceGroup:
    """The services that one `factorflow up` started, as saved in the home's state file."""

    instance_id: str
    """Set in the environment of every process, because the system can reuse a process id."""
    ports: dict[str, int]
    mlflow_url: str
    config_digests: dict[str, str]
    session_ids: dict[str, int] = field(default_factory=dict)
    """Each service leads a POSIX session, in which its descendants remain after it has exited."""

    @classmethod
    def load(cls) -> ServiceGroup | None:
        """Returns the saved group, or None if there is no state file."""
        if not (path := _get_state_path()).exists():
            return None
        state = path.read_json()
        if state["format"] != STATE_FORMAT:
            raise FactorflowError(f"Another version of factorflow wrote {path}. Run its `down` first.")
        return cls(**{name: state[key] for name, key in STATE_KEYS.items()})

    def save(self) -> None:
        state = {key: getattr(self, name) for name, key in STATE_KEYS.items()}
        _get_state_path().write_json({"format": STATE_FORMAT, **state})

    @property
    def airflow_url(self) -> str:
        return f"http://{HOST}:{self.ports['airflow']}"

    def find_processes(self) -> set[psutil.Process]:
        """Returns the live processes of the services, with their descendants."""
        processes = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getsid(process.pid) in self.session_ids.values() and self._owns_process(process):
                    processes |= {process, *process.children(recursive=True)}
        return set(filter(_is_alive, processes))

    def _owns_process(self, process: psutil.Process) -> bool:
        environment = process.environ()
        if environment.get(INSTANCE_ID_VARIABLE) != self.instance_id:
            return False
        # A copy of a running home has the same instance id, but the processes belong to the original.
        home = Path(environment.get("FACTORFLOW_HOME", paths.get_home()))
        return not (home / STATE_FILE_NAME).exists() or is_same_file(home, paths.get_home())

    def list_stopped_services(self) -> list[str]:
        live_pids = {process.pid for process in self.find_processes()}
        return [service for service, pid in self.session_ids.items() if pid not in live_pids]

    def is_running(self) -> bool:
        """Returns whether every service was started and is alive. The scheduler is started last."""
        return "scheduler" in self.session_ids and not self.list_stopped_services()

    def stop(self) -> int:
        """Terminates the processes, kills any that outlive the timeout, and returns the process count."""
        remaining = self.find_processes()
        process_count, deadline = len(remaining), time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        for process in remaining:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        while remaining := set(filter(_is_alive, remaining)) | self.find_processes():
            for process in remaining if time.monotonic() > deadline else ():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.1)
        _get_state_path().remove()
        return process_count


def _get_state_path() -> StoragePath:
    return StoragePath.parse(paths.get_home() / STATE_FILE_NAME)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _lock_airflow_database(*, shared: bool = False) -> AbstractContextManager[Any]:
    """Runs without a scheduler share this lock. Starting or stopping the scheduler holds it exclusively."""
    message = f"Waiting for another factorflow command that is using Airflow in {paths.get_home()}"
    return hold_lock(paths.create_home() / "platform.lock", shared=shared, waiting_message=message)


def start_services(requested_ports: dict[str, int]) -> dict[str, Any]:
    """Starts the services unless they are running. Returns their URLs, the credentials and the DAG ids."""
    environment = build_airflow_environment()
    with _lock_airflow_database():
        group = ServiceGroup.load()
        if group and group.is_running() and not _lacks_mlflow_login(group):
            _check_running_config(group, requested_ports, environment)
            _wait_until_ready(group, datetime.min.replace(tzinfo=UTC))
        else:
            if group and group.stop():
                log.info("Stopped the processes that remained from an earlier start.")
            group = _start_group(
                DEFAULT_PORTS | (group.ports if group else {}) | requested_ports, environment
            )
    client = AirflowClient(group.airflow_url)
    for error in client.fetch_json("importErrors")["import_errors"]:
        log.warning("%s did not load: %s", error["filename"], error["stack_trace"].strip().splitlines()[-1])
    return {
        "airflow": group.airflow_url,
        "mlflow": group.mlflow_url,
        "user": USER,
        "password": get_or_create_password(),
        "dags": [dag["dag_id"] for dag in client.fetch_json("dags?limit=100")["dags"]],
    }


def stop_services() -> int:
    """Stops the services of this home, and returns the number of processes that were stopped."""
    if ServiceGroup.load() is None:
        return 0
    with _lock_airflow_database():
        group = ServiceGroup.load()
        return group.stop() if group else 0


def _lacks_mlflow_login(group: ServiceGroup) -> bool:
    """Returns whether the MLflow server was started without authentication, by an earlier release."""
    return "mlflow" in group.ports and find_login(group.mlflow_url) is None


def _check_running_config(
    group: ServiceGroup, requested_ports: dict[str, int], environment: dict[str, str]
) -> None:
    """Raises if `group` uses other ports than `requested_ports`, and warns if `environment` differs."""
    if any(requested_ports.get(service, port) != port for service, port in group.ports.items()):
        raise InvalidInputError(
            f"Airflow is already running at {group.airflow_url}, and MLflow at {group.mlflow_url}. "
            "To change a port, first run: factorflow down"
        )
    digests = compute_config_digests(environment)
    if changed := ", ".join(name for name in digests if group.config_digests[name] != digests[name]):
        log.warning("The services are running with a different %s. To apply it, run down, then up.", changed)


def _start_group(ports: dict[str, int], environment: dict[str, str]) -> ServiceGroup:
    if get_tracking_uri().startswith(("http", "databricks")):
        ports, mlflow_url = {"airflow": ports["airflow"]}, redact_uri(get_tracking_uri())
    else:
        mlflow_url = f"http://{HOST}:{ports['mlflow']}"
    _check_ports_are_free(ports)
    group = ServiceGroup(uuid.uuid4().hex, ports, mlflow_url, compute_config_digests(environment))
    defaults = QUIET_ENVIRONMENT | {"FACTORFLOW_MLFLOW_URL": mlflow_url}
    environment = defaults | environment | _build_service_overrides(group)
    log.info("Starting Airflow and MLflow. Their logs: %s", create_log_directory())
    start_time = datetime.now(UTC)
    try:
        with hold_lock(paths.get_home() / "mlflow.lock"):  # MLflow's server may be creating its database
            if "mlflow" in ports:
                launch_mlflow(group, environment)
            _launch_airflow(group, environment)
            _wait_until_ready(group, start_time)
    except BaseException:
        group.stop()
        raise
    return group


def _check_ports_are_free(ports: dict[str, int]) -> None:
    if len(set(ports.values())) < len(ports):
        raise InvalidInputError(
            f"Airflow and MLflow cannot share port {ports['airflow']}. Choose two different ports."
        )
    for service, port in ports.items():
        try:
            socket.create_server((HOST, port)).close()
        except OSError as error:
            raise InvalidInputError(
                f"Port {port} is not free: {os.strerror(error.errno or 0).lower()}. "
                f"Stop the process that uses it, or choose another port with --{service}-port."
            ) from None


def _build_service_overrides(group: ServiceGroup) -> dict[str, str]:
    return {
        INSTANCE_ID_VARIABLE: group.instance_id,
        "SPT_NOENV": "1",  # or setproctitle, which Airflow calls, overwrites the process's environment
        "AIRFLOW__API__HOST": HOST,
        "AIRFLOW__API__PORT": str(group.ports["airflow"]),
        "AIRFLOW__API__BASE_URL": group.airflow_url,
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(get_passwords_path()),
        "no_proxy": ",".join(filter(None, [HOST, os.environ.get("no_proxy") or os.environ.get("NO_PROXY")])),
    }


def launch_mlflow(group: ServiceGroup, environment: dict[str, str]) -> None:
    """Starts the MLflow server in `group`, with the same credentials as Airflow. Does not wait for it."""
    relocate_artifacts(get_tracking_uri())
    overrides = {
        "MLFLOW_BACKEND_STORE_URI": get_tracking_uri(),  # not an argument, which any user could read
        "MLFLOW_ARTIFACTS_DESTINATION": str(paths.get_home() / "artifacts"),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
    }
    password, port = get_or_create_password(), group.ports["mlflow"]
    overrides |= prepare_server_login(USER, password)
    options = ["--host", HOST, "--port", str(port), "--workers", "1", "--app-name", "basic-auth"]
    _launch_service(group, "mlflow", ["mlflow", "server", *options], environment | overrides)
    record_server_login(USER, password, port, group.session_ids["mlflow"])


def _launch_airflow(group: ServiceGroup, environment: dict[str, str]) -> None:
    migrate_airflow(environment)
    get_or_create_password()
    _launch_service(group, "api-server", ["airflow", "api-server"], environment)
    prepare_for_scheduler(environment)
    _launch_service(group, "dag-processor", ["airflow", "dag-processor"], environment)
    # The scheduler's log server would listen on every interface, and the API server reads the same disk.
    _launch_service(group, "scheduler", ["airflow", "scheduler", "--skip-serve-logs"], environment)


def _get_log_path(service: str) -> Path:
    return create_log_directory() / f"{service}.log"


def _launch_service(
    group: ServiceGroup, service: str, module_arguments: list[str], environment: dict[str, str]
) -> None:
    if (log_path := _get_log_path(service)).exists():
        log_path.replace(_get_log_path(f"{service}.previous"))
    with log_path.open("wb") as log_file:
        group.session_ids[service] = subprocess.Popen(
            [*PYTHON_COMMAND, "-m", *module_arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        ).pid
    group.save()


def _wait_until_ready(group: ServiceGroup, start_time: datetime) -> None:
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while service := _find_unready_service(group, start_time):
        time.sleep(0.4)
        if stopped := group.list_stopped_services():
            log_path = _get_log_path(stopped[0])
            last_log_line = "".join(log_path.read_text(errors="replace").strip().splitlines()[-1:])
            raise FactorflowError(f"The {stopped[0]} service stopped: {last_log_line[:250]}\nSee {log_path}")
        if time.monotonic() > deadline:
            raise FactorflowError(
                f"The {service} service is not ready after {STARTUP_TIMEOUT_SECONDS} s. "
                f"See {_get_log_path(service)}"
            )


def _find_unready_service(group: ServiceGroup, start_time: datetime) -> str | None:
    if "mlflow" in group.ports and not fetch_health(f"{group.mlflow_url}/health"):
        return "mlflow"
    if not (response := fetch_health(f"{group.airflow_url}/api/v2/monitor/health")):
        return "api-server"
    scheduler = response.json()["scheduler"]
    # Airflow reports a scheduler as healthy for some seconds after it has crashed.
    heartbeat = scheduler["status"] == "healthy" and scheduler["latest_scheduler_heartbeat"]
    return None if heartbeat and datetime.fromisoformat(heartbeat) > start_time else "scheduler"


def fetch_health(url: str) -> requests.Response | None:
    """Returns the response of the health endpoint at `url`, or None if the request fails."""
    try:
        return create_loopback_session().get(url, timeout=30)
    except requests.RequestException:
        return None


def run_dag(
    dag_id: str, settings: Settings | None = None, *, config_path: Path | None = None
) -> dict[str, Any]:
    """Runs a DAG once with `settings` as its conf, and returns the result that its last task published.

    The scheduler runs it if it is running with the same configuration; otherwise a subprocess does.
    `config_path` replaces the user's factorflow.toml.
    """
    conf = settings.model_dump(mode="json", exclude={"engine"}, exclude_unset=True) if settings else {}
    environment = INTERACTIVE_DEFAULTS | build_airflow_environment(config_path)
    with _lock_airflow_database(shared=True):
        group = ServiceGroup.load()
        if not (group and group.find_processes()):
            return _extract_result(*run_dag_in_subprocess(dag_id, conf, environment))
    if group.is_running() and group.config_digests == compute_config_digests(environment):
        client = AirflowClient(group.airflow_url)
        if (dag := client.fetch_json(f"dags/{dag_id}")) and not dag["is_paused"] and not dag["is_stale"]:
            return _run_dag_on_scheduler(group, client, dag_id, conf)
    # A separate database is needed: in the scheduler's, both processes would run every task.
    log.info(
        "The running Airflow has other settings or does not schedule this DAG, so it will omit this run."
    )
    environment.pop("AIRFLOW__DATABASE__SQL_ALCHEMY_CONN", None)
    environment["AIRFLOW_HOME"] = str(paths.get_home() / "airflow-apart")
    return _extract_result(*run_dag_in_subprocess(dag_id, conf, environment))


def _run_dag_on_scheduler(
    group: ServiceGroup, client: AirflowClient, dag_id: str, conf: dict[str, Any]
) -> dict[str, Any]:
    run_id = client.trigger_dag(dag_id, conf)
    run_url = f"{group.airflow_url}/dags/{dag_id}/runs/{run_id}"
    log.info("Airflow is running %s, and continues if you interrupt this command: %s", dag_id, run_url)
    while (outcome := client.fetch_run_outcome(dag_id, run_id)) is None:
        time.sleep(1)
        if stopped := group.list_stopped_services():
            raise FactorflowError(f"The {stopped[0]} service has stopped. To resume the run: factorflow up")
    return _extract_result(outcome, run_url)


def _extract_result(outcome: dict[str, Any], log_location: str) -> dict[str, Any]:
    if outcome["state"] != "success":
        subject = ", ".join(outcome.get("failed_task_ids", [])) or "The run"
        raise FactorflowError(outcome.get(ERROR_XCOM_KEY) or f"{subject} failed. See {log_location}")
    return outcome[RESULT_XCOM_KEY]
