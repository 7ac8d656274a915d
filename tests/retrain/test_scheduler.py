import pytest

from factorflow.local_services.airflow_client import AirflowClient
from factorflow.tracking.client import open_client
from infra.ports import reserve_port
from tests.dags.model_plugin import build_python_path
from tests.retrain.harness import (
    CORRUPTIONS,
    RetrainHarness,
    compute_recommendation_set,
    read_recommendation_set,
)
from tests.support.command import run_cli, run_cli_json
from tests.support.waiting import wait_until

NOTIFIER = """from airflow.sdk import BaseNotifier

class FileNotifier(BaseNotifier):
    template_fields = ("text",)

    def __init__(self, file, text):
        super().__init__()
        self.file, self.text = file, text

    def notify(self, context):
        with open(self.file, "a") as file:
            print(self.text, file=file)
"""


@pytest.fixture
def start_airflow(tmp_path):
    def start_services():
        ports = ("--airflow-port", reserve_port(), "--mlflow-port", reserve_port())
        return AirflowClient(
            run_cli_json("up", *ports, PYTHONPATH=build_python_path(tmp_path), FACTORFLOW_RETRY_SECONDS=1)[
                "airflow"
            ]
        )

    yield start_services
    run_cli("down")


def test_scheduler_starts_retrains_by_cron_and_by_asset(
    name, small_ratings, config_path, tmp_path, start_airflow
):
    """The scheduled run skips training and announces its champion. That event triggers the other two."""
    scheduled, downstream, failing = (
        RetrainHarness(f"{name}-{suffix}", tmp_path / suffix) for suffix in ("a", "b", "c")
    )
    for harness in (scheduled, downstream):
        harness.deliver_file("01.csv", small_ratings[:20_000])
        harness.retrain()
    scheduled.deliver_file("02.csv", CORRUPTIONS["doubled"](small_ratings[20_000:]))
    downstream.deliver_file("02.csv", small_ratings[20_000:])
    failing.deliver_file("rated.csv", small_ratings[:100])
    failing.deliver_file("unrated.csv", small_ratings[100:200].drop(columns="rating"))
    (tmp_path / "file_notifier.py").write_text(NOTIFIER)
    (notifications_path := tmp_path / "notifications").touch()
    text = "{{ dag.dag_id }} {{ ti.task_id }} {{ exception }}"
    notifier = f'{{ class = "file_notifier.FileNotifier", file = "{notifications_path}", text = "{text}" }}'
    assets = f'[{{ name = "factorflow_{scheduled.name}", uri = "factorflow://{scheduled.name}/champion" }}]'
    config_path.write_text(
        scheduled.build_config_entry(schedule='"* * * * *"', notifier=notifier)
        + RetrainHarness(f"{name}-typo", tmp_path / "d").build_config_entry(
            schedule='"not cron"', assets=assets
        )
        + downstream.build_config_entry(
            schedule='"0 0 29 2 *"', assets=assets, lists='"lists"', notifier=notifier
        )
        + failing.build_config_entry(assets=assets, notifier=notifier)
    )
    client = start_airflow()

    def wait_for_first_run(harness):
        runs = f"dags/factorflow_retrain_{harness.name}/dagRuns"
        finished_runs = f"{runs}?order_by=run_after&state=success&state=failed"
        (dag_run, *_) = wait_until(lambda: (client.fetch_json(finished_runs) or {}).get("dag_runs"), 900, 2)
        tasks = client.fetch_json(f"{runs}/~/taskInstances?order_by=-run_after&limit=100")["task_instances"]
        states = {
            task["task_id"]: task["state"] for task in tasks if task["dag_run_id"] == dag_run["dag_run_id"]
        }
        return dag_run["run_type"], dag_run["state"], states

    run_type, state, tasks = wait_for_first_run(scheduled)
    client.send_request("PATCH", f"/api/v2/dags/factorflow_retrain_{scheduled.name}", {"is_paused": True})
    assert (run_type, state) == ("scheduled", "success")
    assert (tasks["decompose"], tasks["decide"], tasks["alert"]) == ("skipped", "success", "failed")

    run_type, state, tasks = wait_for_first_run(downstream)
    assert (run_type, state, set(tasks.values())) == ("asset_triggered", "success", {"success"})
    assert (downstream.versions, downstream.champion, scheduled.versions) == ([1, 2], 2, [1])
    assert read_recommendation_set(tmp_path / "lists") == compute_recommendation_set(downstream.load_model())
    (event,) = client.fetch_json(f"assets/events?source_dag_id=factorflow_retrain_{downstream.name}")[
        "asset_events"
    ]
    assert (event["extra"]["version"], event["extra"]["lists"]) == (2, str(tmp_path / "lists"))

    run_type, state, tasks = wait_for_first_run(failing)
    assert (state, tasks["impute_and_normalise"], tasks["announce"]) == (
        "failed",
        "failed",
        "upstream_failed",
    )
    with open_client() as mlflow_client:
        (failed,) = mlflow_client.search_runs(
            [mlflow_client.get_experiment_by_name(failing.name).experiment_id]
        )
    assert failed.info.status == "FAILED"

    first, second = sorted(notifications_path.read_text().splitlines())
    assert first.startswith(
        f"factorflow_retrain_{scheduled.name} alert {scheduled.input_directory}/02.csv was set aside."
    )
    assert second.startswith(f"factorflow_retrain_{failing.name} impute_and_normalise")
    assert (
        "not a cron expression" in client.fetch_json(f"dags/factorflow_retrain_{name}-typo/details")["doc_md"]
    )


def test_retrain_command_runs_the_dag_without_a_config_entry(deployed_harness, small_ratings):
    file = deployed_harness.deliver_file("02.csv", CORRUPTIONS["constant"](small_ratings[20_000:]))
    result = run_cli_json("retrain", "--name", deployed_harness.name, "--airflow")
    assert (result["verdict"], result["champion"], result["set_aside"]) == ("skipped", 1, [str(file)])
