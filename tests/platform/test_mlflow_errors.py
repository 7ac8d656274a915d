"""MLflow's failures are reported with their cause, and the transient ones can be retried."""

import errno
import json
import sqlite3
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pytest
from sqlalchemy import Engine, event

from factorflow.cli import main
from factorflow.errors import InvalidInputError, ServiceUnavailableError
from factorflow.tracking import registry
from factorflow.tracking.model_io import load_model
from infra.ports import reserve_port
from tests.compatibility.conftest import extract_archive
from tests.support.command import run_cli_expect_error

TRUNCATED_STATUS = 200  # the mock server sends this status with an incomplete body
# The response to each request of `load_model`, by a substring of its path, in request order.
RESPONSES = {
    "registered-models/search": {},
    "get-download-uri": {"artifact_uri": "mlflow-artifacts:/model"},
    "artifacts?path=": {"files": [{"path": "MLmodel", "is_dir": False, "file_size": 100}]},
    "model/MLmodel": {},
}


@pytest.fixture
def start_server(monkeypatch):
    """Starts a mock MLflow server that fails the requests whose path contains `failing_path`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            should_fail = server.failing_path in self.path
            response = next((response for path, response in RESPONSES.items() if path in self.path), {})
            if self.path.endswith("MLmodel") and "?" in self.path:
                response = {}  # a file has no children
            body = b"Rejected by the gateway" if should_fail else json.dumps(response).encode()
            self.send_response(server.status if should_fail else 200)
            missing_byte_count = 100 if should_fail and server.status == TRUNCATED_STATUS else 0
            self.send_header("Content-Length", str(len(body) + missing_byte_count))
            self.end_headers()
            self.wfile.write(body)

    def configure_failure(failing_path, status):
        server.failing_path, server.status = failing_path, status
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://user:secret@127.0.0.1:{server.server_port}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")

    with ThreadingHTTPServer(("127.0.0.1", reserve_port()), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield configure_failure
        server.shutdown()


@pytest.mark.parametrize("failing_path", RESPONSES)
@pytest.mark.parametrize(
    ("status", "error_type", "cause"),
    [
        (401, InvalidInputError, "HTTP 401.*MLFLOW_TRACKING_PASSWORD"),
        (403, InvalidInputError, "HTTP 403.*Rejected by the gateway"),
        (429, ServiceUnavailableError, "HTTP 429"),
        (503, ServiceUnavailableError, "HTTP 503"),
        (TRUNCATED_STATUS, ServiceUnavailableError, "truncated"),
    ],
)
def test_load_model_reports_the_cause_of_a_failed_request(
    start_server, failing_path, status, error_type, cause
):
    start_server(failing_path, status)
    with pytest.raises(error_type, match=cause) as raised:
        load_model("models:/films/1")
    assert "secret" not in str(raised.value)


def test_command_reports_a_403_without_a_traceback(start_server):
    start_server("registered-models/search", 403)
    assert "denied access (HTTP 403)" in run_cli_expect_error("models")


@pytest.fixture
def database(tmp_path, monkeypatch):
    home = extract_archive(tmp_path) / ".factorflow"
    monkeypatch.setenv("FACTORFLOW_HOME", str(home))
    assert registry.list_names() == ["films"]
    return home / "mlflow.db"


@contextmanager
def apply_pragma(pragma):
    """Runs `pragma` before each statement, since MLflow sets its own at the start of a session."""

    def execute_pragma(connection, cursor, *arguments):
        cursor.execute(f"PRAGMA {pragma}")

    event.listen(Engine, "before_cursor_execute", execute_pragma)
    try:
        yield
    finally:
        event.remove(Engine, "before_cursor_execute", execute_pragma)


def test_load_model_reports_a_locked_database_without_logging_a_traceback(database, capfd):
    with closing(sqlite3.connect(database)) as other_connection, apply_pragma("busy_timeout = 0"):
        other_connection.execute("BEGIN EXCLUSIVE")
        with pytest.raises(ServiceUnavailableError, match="locked by another process"):
            load_model("models:/films/1")
    assert "Traceback" not in capfd.readouterr().err


def test_command_reports_a_locked_database(database):
    with closing(sqlite3.connect(database)) as other_connection:
        other_connection.execute("BEGIN EXCLUSIVE")
        assert "locked by another process" in run_cli_expect_error(
            "models", MLFLOW_TRACKING_URI=f"sqlite:///{database}?timeout=0"
        )


def test_tag_version_reports_a_full_database(database):
    tags = {f"tag{index}": "x" * 5000 for index in range(200)}
    with (
        apply_pragma("max_page_count = 1"),
        pytest.raises(ServiceUnavailableError, match=r"disk of MLflow's .* is full"),
    ):
        registry.tag_version("films", 1, tags)


def test_command_reports_a_full_disk(monkeypatch):
    def write_to_full_disk():
        raise OSError(errno.ENOSPC, "No space left on device", "ratings.parquet")

    monkeypatch.setattr(main, "factorflow", write_to_full_disk)
    monkeypatch.setattr(main, "tune_garbage_collector", lambda: None)
    monkeypatch.setattr(main, "logging", Mock())
    with pytest.raises(SystemExit, match=r"The disk is full while writing ratings\.parquet"):
        main.main()
