"""The credentials and the REST client for the Airflow that `factorflow up` starts."""

import json
import os
import secrets
from pathlib import Path
from typing import Any
from urllib.parse import quote

import requests

from factorflow import paths
from factorflow.errors import InvalidInputError, ServiceUnavailableError
from factorflow.orchestration import ERROR_XCOM_KEY, RESULT_XCOM_KEY

USER = "admin"


def get_passwords_path() -> Path:
    return paths.get_home() / "airflow" / "passwords.json"


def get_or_create_password() -> str:
    """Returns the password of `USER`. Airflow would write a password that it generated to its log."""
    if not (path := get_passwords_path()).exists():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with open(path, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            json.dump({USER: secrets.token_hex(12)}, file)
    return json.loads(path.read_text())[USER]


def create_loopback_session() -> requests.Session:
    session = requests.Session()
    session.trust_env = False  # a proxy cannot reach the loopback interface, and must not see the password
    return session


class AirflowClient:
    """A session with the REST API at `base_url`, authenticated as `USER`."""

    def __init__(self, base_url: str) -> None:
        self._base_url, self._session = base_url, create_loopback_session()
        credentials = {"username": USER, "password": get_or_create_password()}
        token = self.send_request("POST", "/auth/token", credentials).json()["access_token"]
        self._session.headers["Authorization"] = f"Bearer {token}"

    def send_request(self, method: str, path: str, body: Any = None) -> requests.Response:
        try:
            return self._session.request(method, self._base_url + path, json=body, timeout=120)
        except requests.RequestException:
            raise ServiceUnavailableError(
                f"Airflow does not respond at {self._base_url}. Run: factorflow up"
            ) from None

    def fetch_json(self, path: str) -> Any:
        """Returns the resource at `path` under /api/v2, or None for status 404."""
        response = self.send_request("GET", f"/api/v2/{path}")
        if response.status_code == 404:
            return None
        response.raise_for_status()
        return response.json()

    def trigger_dag(self, dag_id: str, conf: dict[str, Any]) -> str:
        """Starts a DAG run with `conf`, and returns its URL-encoded run id."""
        body = {"logical_date": None, "conf": conf}
        if not (response := self.send_request("POST", f"/api/v2/dags/{dag_id}/dagRuns", body)).ok:
            raise InvalidInputError(f"Airflow rejected the request to start {dag_id}: {response.text[:300]}")
        return quote(response.json()["dag_run_id"], safe="")

    def fetch_run_outcome(self, dag_id: str, run_id: str) -> dict[str, Any] | None:
        """Returns the run's "state", its "failed_task_ids" and its error and result XComs, or None while it
        is unfinished. A deleted run counts as failed."""
        run_path = f"dags/{dag_id}/dagRuns/{run_id}"
        if (run := self.fetch_json(run_path)) is None:
            return {"state": "failed"}
        if run["state"] not in ("success", "failed"):
            return None
        tasks_path = f"{run_path}/taskInstances"
        failed_tasks = self.fetch_json(f"{tasks_path}?state=failed")["task_instances"]
        outcome = {"state": run["state"], "failed_task_ids": [task["task_id"] for task in failed_tasks]}
        for key in (ERROR_XCOM_KEY, RESULT_XCOM_KEY):
            for entry in self.fetch_json(f"{tasks_path}/~/xcomEntries?xcom_key={key}")["xcom_entries"]:
                path = f"{tasks_path}/{entry['task_id']}/xcomEntries/{key}?map_index={entry['map_index']}"
                outcome[key] = self.fetch_json(path)["value"]
        return outcome
