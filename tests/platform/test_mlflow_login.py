"""The MLflow server as `up` starts it, without Airflow."""

import os
import shutil
import socket
import sys
import uuid
from contextlib import contextmanager

import pytest
import requests

from factorflow import paths
from factorflow.local_services import airflow_client, supervisor
from factorflow.local_services.supervisor import INSTANCE_ID_VARIABLE, ServiceGroup
from factorflow.tracking.client import LoginProvider
from infra.ports import reserve_port
from tests.compatibility.conftest import extract_archive
from tests.support.command import run_cli, run_cli_expect_error, run_cli_json
from tests.support.waiting import wait_until

API_PREFIX = "api/2.0/mlflow"


@contextmanager
def run_server():
    port = reserve_port()
    group = ServiceGroup(uuid.uuid4().hex, {"mlflow": port}, f"http://127.0.0.1:{port}", {})
    try:
        supervisor.launch_mlflow(group, os.environ | {INSTANCE_ID_VARIABLE: group.instance_id})
        wait_until(
            lambda: group.list_stopped_services() or supervisor.fetch_health(f"{group.mlflow_url}/health")
        )
        assert not group.list_stopped_services(), (paths.get_home() / "logs" / "mlflow.log").read_text()
        yield group
    finally:
        group.stop()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A running server on the compatibility archive's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "FACTORFLOW_HOME", str(extract_archive(tmp_path_factory.mktemp("login")) / ".factorflow")
        )
        with run_server() as group:
            yield group


def get_status(server, login):
    return requests.get(
        f"{server.mlflow_url}/{API_PREFIX}/registered-models/search", auth=login, timeout=120
    ).status_code


def has_login(url):
    return "Authorization" in requests.Request("GET", url, auth=LoginProvider()).prepare().headers


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", f"{API_PREFIX}/registered-models/search"),
        ("GET", "api/2.0/mlflow-artifacts/artifacts?path=films"),
        ("PUT", "api/2.0/mlflow-artifacts/artifacts/films/file.txt"),
        ("POST", f"{API_PREFIX}/users/create"),
        ("POST", "graphql"),
        ("GET", "signup"),
    ],
)
def test_server_rejects_a_request_without_the_login(server, method, path):
    assert requests.request(method, f"{server.mlflow_url}/{path}", json={}, timeout=120).status_code == 401


def test_login_is_not_readable_by_other_users(server):
    password = airflow_client.get_or_create_password()
    for name in (".", "users.db", "login.json"):
        assert (paths.get_home() / "mlflow-auth" / name).stat().st_mode & 0o077 == 0
    assert password not in (paths.get_home() / "logs" / "mlflow.log").read_text()
    assert password not in str([process.cmdline() for process in server.find_processes()])


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_command_logs_in_automatically_and_bypasses_a_proxy(server, host):
    with socket.socket() as closed_proxy:
        closed_proxy.bind(("127.0.0.1", 0))
        environment = {
            "MLFLOW_TRACKING_URI": f"http://{host}:{server.ports['mlflow']}",
            "http_proxy": f"http://127.0.0.1:{closed_proxy.getsockname()[1]}",
            "no_proxy": "",
            "NO_PROXY": "",
        }
        assert "films" in str(run_cli_json("models", **environment))


def test_log_files_uploads_through_the_server_with_the_login(server):
    script = (
        "from factorflow.tracking import runs;"
        "runs.log_files(runs.open_run('proxied', 'key', 'title'), {'uploaded.txt': b'text'})"
    )
    result = run_cli("-c", script, program=sys.executable, MLFLOW_TRACKING_URI=server.mlflow_url)
    assert result.returncode == 0, result.stderr
    assert [file.read_text() for file in paths.get_home().rglob("uploaded.txt")] == ["text"]


def test_server_rejects_a_command_from_a_copy_of_the_home(server, tmp_path):
    copy = shutil.copytree(paths.get_home(), tmp_path / "copy")
    message = run_cli_expect_error("models", MLFLOW_TRACKING_URI=server.mlflow_url, FACTORFLOW_HOME=copy)
    assert "HTTP 401" in message
    assert "MLFLOW_TRACKING_PASSWORD" in message


def test_login_provider_authenticates_only_to_the_homes_server(server):
    assert has_login(f"{server.mlflow_url}/{API_PREFIX}")
    assert not has_login(f"http://127.0.0.1:{reserve_port()}/{API_PREFIX}")
    assert not has_login(f"http://mlflow.invalid:{server.ports['mlflow']}/{API_PREFIX}")


def test_server_password_changes_after_the_passwords_file_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("FACTORFLOW_HOME", str(extract_archive(tmp_path) / ".factorflow"))
    with run_server() as server:
        old_login = (airflow_client.USER, airflow_client.get_or_create_password())
        assert get_status(server, old_login) == 200
    assert not has_login(server.mlflow_url)  # another program may have the port now
    airflow_client.get_passwords_path().unlink()
    with run_server() as server:
        assert get_status(server, old_login) == 401
        assert get_status(server, (airflow_client.USER, airflow_client.get_or_create_password())) == 200
