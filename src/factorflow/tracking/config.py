"""The MLflow installation of a home: its URIs, client settings, server login and artifact locations.

This module does not import MLflow, so `up` and `down` can use it, and an entry point can call
`configure_mlflow` before MLflow is imported.
"""

import logging
import os
import secrets
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import psutil

from factorflow import paths
from factorflow.errors import InvalidInputError, ServiceUnavailableError
from factorflow.storage.commits import FORMAT, read_document
from factorflow.storage.path import StoragePath

QUIET_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    # MLflow's default of seven retries would hide an outage for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
}

SERVER_HOST = "127.0.0.1"
AUTH_PROVIDER_NAME = "factorflow"
MIN_PASSWORD_LENGTH = 12  # enforced by MLflow's basic-auth application
# Without the cache, the server hashes the password for each file of a model.
SERVER_CONFIG_TEMPLATE = """\
[mlflow]
default_permission = NO_PERMISSIONS
database_uri = sqlite:///{database}
auth_cache_ttl_seconds = 60
"""

BUSY_TIMEOUT_SECONDS = 20
ARTIFACT_LOCATION_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def get_home_database_uri() -> str:
    return f"sqlite:///{paths.get_home() / 'mlflow.db'}"


def get_tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or get_home_database_uri()


def get_artifact_root() -> str | None:
    """Returns the home's artifact URI, which replaces MLflow's default of ./mlruns.

    Returns None for a tracking server, which assigns artifact locations itself.
    """
    if get_tracking_uri().startswith(("http", "databricks")):
        return None
    return (paths.get_home() / "artifacts").as_uri()


def configure_mlflow(tracking_uri: str | None = None) -> None:
    """Disables MLflow's telemetry and console output, and limits its retries. The user's settings win.

    MLflow reads these settings only from environment variables, so this is the one function in `tracking`
    that writes to `os.environ`. `open_client` calls it. An entry point also calls it before it imports
    MLflow, because that import otherwise writes a telemetry id file and logs at level INFO.

    Args:
        tracking_uri: If this is the URL of the home's server, the client is also set to use the home's login.
    """
    if "MLFLOW_LOGGING_LEVEL" not in os.environ:  # MLflow reads the variable only during its import
        for logger_name in ("mlflow", "alembic"):
            logging.getLogger(logger_name).setLevel(QUIET_ENVIRONMENT["MLFLOW_LOGGING_LEVEL"])
    for name, value in QUIET_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if tracking_uri and not os.environ.get("MLFLOW_TRACKING_USERNAME") and find_login(tracking_uri):
        os.environ.setdefault("MLFLOW_TRACKING_AUTH", AUTH_PROVIDER_NAME)
        # An HTTP proxy would see the password, and MLflow's client has no proxy parameter.
        hosts = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")).split(",")
        if hosts != ["*"]:
            os.environ["no_proxy"] = ",".join(filter(None, dict.fromkeys([*hosts, SERVER_HOST, "localhost"])))


def prepare_server_login(user: str, password: str) -> dict[str, str]:
    """Writes the settings of `mlflow server --app-name basic-auth`, and returns its environment variables."""
    if len(password) < MIN_PASSWORD_LENGTH:
        raise InvalidInputError(
            f"MLflow needs a password of at least {MIN_PASSWORD_LENGTH} characters. "
            f"Delete airflow/passwords.json in {paths.get_home()} to generate one."
        )
    (directory := _get_auth_directory()).mkdir(mode=0o700, exist_ok=True)
    directory.chmod(0o700)
    database, config_file = directory / "users.db", directory / "server.ini"
    if _read_login().get("password") != password:
        database.unlink(missing_ok=True)  # MLflow sets the password only when it creates the user
    database.touch(mode=0o600)
    config_file.write_text(SERVER_CONFIG_TEMPLATE.format(database=str(database).replace("%", "%%")))
    return {
        "MLFLOW_AUTH_CONFIG_PATH": str(config_file),
        "MLFLOW_AUTH_ADMIN_USERNAME": user,
        "MLFLOW_AUTH_ADMIN_PASSWORD": password,
        "MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex(32),
    }


def record_server_login(user: str, password: str, port: int, pid: int) -> None:
    """Records, for this home's clients, the login that the server with process id `pid` accepts on `port`."""
    login = {"format": FORMAT, "user": user, "password": password, "port": port, "pid": pid}
    StoragePath.parse(_get_auth_directory() / "login.json").write_json(login)


def find_login(url: str) -> tuple[str, str] | None:
    """Returns the generated user and password, only if `url` is on this home's server and that is running."""
    url_parts = urlsplit(url)
    if url_parts.scheme != "http" or url_parts.hostname not in (SERVER_HOST, "localhost"):
        return None
    # Once the server has stopped, another program can have its port or its process id.
    with suppress(psutil.Error, PermissionError):
        if (login := _read_login()) and login["port"] == url_parts.port:
            config_file = psutil.Process(login["pid"]).environ().get("MLFLOW_AUTH_CONFIG_PATH", "")
            if is_same_file(Path(config_file), _get_auth_directory() / "server.ini"):
                return login["user"], login["password"]
    return None


def _get_auth_directory() -> Path:
    return paths.get_home() / "mlflow-auth"


def _read_login() -> dict[str, Any]:
    file = _get_auth_directory() / "login.json"
    return read_document(StoragePath.parse(file)) if file.exists() else {}


def is_same_file(first: Path, second: Path) -> bool:
    """Returns whether both paths exist and name the same file or directory."""
    try:
        return first.samefile(second)
    except OSError:
        return False


def relocate_artifacts(tracking_uri: str) -> None:
    """Points the SQLite database of a copied or moved home at that home's own artifacts.

    MLflow records absolute locations and has no API to change them, so this updates its tables, in one
    transaction. It writes nothing if no location is stale.
    """
    from sqlalchemy import make_url  # imported here, because entry points import this module at startup

    if not tracking_uri.startswith("sqlite"):
        return
    if not (database := Path(make_url(tracking_uri).database or "")).is_file():
        return
    is_home_database = is_same_file(database, paths.get_home() / "mlflow.db")
    home = paths.get_home() if is_home_database else database.resolve().parent
    try:
        with closing(sqlite3.connect(database, timeout=BUSY_TIMEOUT_SECONDS)) as connection, connection:
            for old_uri, new_directory in _find_moved_experiments(connection, home).items():
                _replace_uri_prefix(connection, old_uri, new_directory.as_uri())
    except sqlite3.Error as error:
        raise ServiceUnavailableError(
            f"Could not update the artifact locations in MLflow's database {database}: {error}."
        ) from error


def _find_moved_experiments(connection: sqlite3.Connection, home: Path) -> dict[str, Path]:
    """Maps each recorded `OTHER_HOME/artifacts/NAME` URI to the directory in `home` that replaces it."""
    tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
    if not tables.issuperset(table for table, _ in ARTIFACT_LOCATION_COLUMNS):
        return {}
    new_directories = {}
    query = (
        "SELECT experiment_id, artifact_location FROM experiments WHERE artifact_location LIKE 'file:///%'"
    )
    for experiment_id, uri in connection.execute(query).fetchall():
        old = Path(url2pathname(uri, require_scheme=True))
        new = home / "artifacts" / old.name
        if old.parent.name != "artifacts" or old == new or is_same_file(old.parent, new.parent):
            continue
        if _has_experiment_moved(connection, experiment_id, old, new):
            new_directories[uri] = new
    return new_directories


def _has_experiment_moved(connection: sqlite3.Connection, experiment_id: int, old: Path, new: Path) -> bool:
    """Returns whether the experiment moved from `old` to `new`, rather than storing files outside a home."""
    query = "SELECT run_uuid FROM runs WHERE experiment_id = ?"
    run_directories = [name for (name,) in connection.execute(query, [experiment_id])]
    query = "SELECT 'models/' || model_id FROM logged_models WHERE experiment_id = ?"
    model_directories = [name for (name,) in connection.execute(query, [experiment_id])]
    if any((new / name).exists() for name in run_directories + model_directories):
        return True
    # An experiment that has no files yet must not write its first ones into the other home.
    old_home = old.parents[1]
    return (
        new.parents[1] == paths.get_home()
        and not model_directories
        and (not old_home.exists() or (old_home / "mlflow.db").exists())
        and not any((old / name).exists() for name in run_directories)
    )


def _replace_uri_prefix(connection: sqlite3.Connection, old_prefix: str, new_prefix: str) -> None:
    for table, column in ARTIFACT_LOCATION_COLUMNS:
        connection.execute(
            f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
            f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
            {"old": old_prefix, "new": new_prefix},
        )
