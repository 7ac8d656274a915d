"""The MLflow client: its connection, login, pagination and error translation.

Every use of MLflow's private API is in this module, with the reason.
"""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import LoggedModel
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.telemetry import set_telemetry_client
from mlflow.tracking.request_auth.registry import _request_auth_provider_registry
from requests import PreparedRequest
from requests.auth import HTTPBasicAuth
from sqlalchemy.exc import DBAPIError, OperationalError

from factorflow import paths
from factorflow.errors import FactorflowError, InvalidInputError, ServiceUnavailableError
from factorflow.readers.uri import redact_uri
from factorflow.storage.locking import hold_lock
from factorflow.tracking.config import (
    AUTH_PROVIDER_NAME,
    SERVER_HOST,
    configure_mlflow,
    find_login,
    get_tracking_uri,
    relocate_artifacts,
)

CLIENT_PACKAGES = {"mlflow", "requests", "urllib3", "sqlalchemy", "botocore", "boto3"}
# MLflow reduces the errors of retries and of parallel downloads to text, so only text can classify them.
HTTP_STATUS_PATTERN = re.compile(
    r"(?:too many |failed with error code |An error occurred \()(\d{3})\b|\b(\d{3}) (?:Client|Server) Error"
)
STATUS_BY_ERROR_CODE = {
    "UNAUTHENTICATED": 401,
    "CUSTOMER_UNAUTHORIZED": 401,
    "PERMISSION_DENIED": 403,
    "REQUEST_LIMIT_EXCEEDED": 429,
    "RESOURCE_EXHAUSTED": 429,
    "TEMPORARILY_UNAVAILABLE": 503,
}
DISK_FULL_PATTERN = re.compile(r"database or disk is full|No space left on device|Disk quota exceeded")
TRUNCATED_RESPONSE_PATTERN = re.compile(
    r"IncompleteRead|Connection broken|ended prematurely|not in a valid JSON format|JSONDecodeError"
)
STORE_UNAVAILABLE_PATTERN = re.compile(r"An error occurred \((SlowDown|ServiceUnavailable|InternalError)\)")
NO_RESPONSE_PATTERN = re.compile(
    r"API request to |ConnectionError|Connection aborted|Connection was closed|timed out|"
    r"Could not connect to the endpoint|timeout on endpoint"
)


@contextmanager
def open_client() -> Iterator[MlflowClient]:
    """Yields the client of the tracking URI, and translates the errors that the block raises.

    Raises:
        ServiceUnavailableError: The failure is transient, so the caller can retry.
        InvalidInputError: MLflow rejected the login, or its database is corrupt.
    """
    uri = get_tracking_uri()
    configure_mlflow(uri)
    try:
        yield _create_client(uri)
    except Exception as error:
        if translated_error := _translate_error(error, redact_uri(uri)):
            raise translated_error from error
        raise


@cache
def _create_client(uri: str) -> MlflowClient:
    _initialise_mlflow()
    with ExitStack() as stack:
        # Two processes that open a new database concurrently corrupt its schema migration.
        with suppress(OSError):  # a read-only or full home can still be read
            stack.enter_context(hold_lock(paths.create_home() / "mlflow.lock"))
        client = MlflowClient(uri, uri)
        client.search_registered_models(max_results=1)
        relocate_artifacts(uri)
    return client


@cache
def _initialise_mlflow() -> None:
    set_telemetry_client()  # discards a telemetry client that MLflow created before `configure_mlflow`
    # This logger reports each database error with a traceback and the statement's parameters.
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
    # Private API. The public way is an entry point, with which MLflow would import the installed factorflow
    # before the code that a model version bundles.
    _request_auth_provider_registry.register(LoginProvider)


class LoginProvider:
    """An MLflow request authentication provider. Unlike MLFLOW_TRACKING_PASSWORD, it checks each URL."""

    def get_name(self) -> str:
        return AUTH_PROVIDER_NAME

    def get_auth(self) -> LoginProvider:
        return self

    def __call__(self, request: PreparedRequest) -> PreparedRequest:
        if not (request.url and (login := find_login(request.url))):
            return request
        # `localhost` may resolve to ::1, where another program can listen on the same port.
        request.url = request.url.replace("http://localhost:", f"http://{SERVER_HOST}:", 1)
        return HTTPBasicAuth(*login)(request)


def get_logged_model(client: MlflowClient, model_id: str) -> LoggedModel:
    """Returns the logged model `model_id`, even if it is marked as deleted."""
    # Private API: only the store has the parameter `allow_deleted`.
    return client._tracking_client.store.get_logged_model(model_id, allow_deleted=True)


def open_artifact_repository(uri: str) -> Any:
    """Returns MLflow's artifact repository for `uri`."""
    # Private API: `mlflow.artifacts` can neither delete files nor upload to an arbitrary URI.
    return get_artifact_repository(uri, get_tracking_uri(), get_tracking_uri())


def fetch_all_pages(search: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
    """Calls the paginated client method `search` until the last page, and returns all results."""
    page = search(*args, **kwargs)
    results = list(page)
    while page.token:
        results += (page := search(*args, **kwargs, page_token=page.token))
    return results


def get_if_exists[T](get: Callable[..., T], *args: Any) -> T | None:
    """Returns `get(*args)`, or None if MLflow reports that the resource does not exist."""
    try:
        return get(*args)
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise


def create_if_absent[T](create: Callable[..., T], *args: Any) -> T | None:
    """Returns `create(*args)`, or None if MLflow reports that the resource already exists."""
    try:
        return create(*args)
    except MlflowException as error:
        if error.error_code == "RESOURCE_ALREADY_EXISTS":
            return None
        raise


def _translate_error(error: Exception, uri: str) -> FactorflowError | None:
    """Returns None if `error` is not from MLflow's client, or concerns the request and not the service."""
    if type(error).__module__.partition(".")[0] not in CLIENT_PACKAGES:
        return None
    for cause in (error, error.__cause__):
        if isinstance(cause, DBAPIError):
            return _translate_database_error(cause, uri)
    text = f"{type(error).__name__}: {error}"
    if match := HTTP_STATUS_PATTERN.search(text):
        status = int(match[1] or match[2])
    else:
        status = STATUS_BY_ERROR_CODE.get(getattr(error, "error_code", ""), 0)
    if match := DISK_FULL_PATTERN.search(text):
        return ServiceUnavailableError(
            f"A disk is full ({match[0]}) while using MLflow at {uri}. Free some space."
        )
    if status == 401:
        return InvalidInputError(
            f"MLflow at {uri} requires a valid login (HTTP 401). Set MLFLOW_TRACKING_USERNAME and "
            "MLFLOW_TRACKING_PASSWORD, or set FACTORFLOW_HOME to the home whose `up` started it."
        )
    if status == 403:
        reason = " ".join(re.split(r"Response (?:body|text): |PERMISSION_DENIED: ", text)[-1].split())
        return InvalidInputError(
            f"MLflow at {uri} denied access (HTTP 403): {reason[:120]}. "
            "Check the permissions of MLFLOW_TRACKING_USERNAME, and the server's allowed hosts."
        )
    if status in (408, 429) or status >= 500:
        return ServiceUnavailableError(
            f"MLflow at {uri} is unavailable (HTTP {status}). Try again, or see its log."
        )
    if match := STORE_UNAVAILABLE_PATTERN.search(text):
        return ServiceUnavailableError(
            f"The artifact store of MLflow at {uri} is unavailable ({match[1]}). Try again."
        )
    if TRUNCATED_RESPONSE_PATTERN.search(text):
        return ServiceUnavailableError(f"MLflow at {uri} sent a truncated or malformed response. Try again.")
    if NO_RESPONSE_PATTERN.search(text):
        return ServiceUnavailableError(
            f"MLflow does not answer at {uri}. Start it, or correct MLFLOW_TRACKING_URI."
        )
    return None


def _translate_database_error(error: DBAPIError, uri: str) -> FactorflowError | None:
    cause = str(error.orig).partition("\n")[0]  # without the statement, whose parameters may hold user ids
    if DISK_FULL_PATTERN.search(cause):
        return ServiceUnavailableError(f"The disk of MLflow's database {uri} is full. Free some space.")
    if "is locked" in cause:
        return ServiceUnavailableError(
            f"MLflow's database {uri} is locked by another process. Stop it, or try again."
        )
    if isinstance(error, OperationalError):
        return ServiceUnavailableError(
            f"MLflow does not answer at {uri}: {cause[:200]}. Check MLFLOW_TRACKING_URI."
        )
    if "file is not a database" in cause or "malformed" in cause:
        return InvalidInputError(f"MLflow's database {uri} is corrupt: {cause}. Restore it from a backup.")
    return None
