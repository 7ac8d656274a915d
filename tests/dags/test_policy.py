"""Policies for every DAG. The DAGs are parsed once, in a subprocess, as in an existing Airflow."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from factorflow.local_services.environment import build_airflow_environment

TRAINING_TASK_IDS = {"ingest", "impute_and_normalise", "decompose", "evaluate"}
TASK_IDS = {
    "factorflow_retrain_shop": TRAINING_TASK_IDS
    | {"compare", "decide", "publish_lists", "announce", "alert"},
    "factorflow_sweep": TRAINING_TASK_IDS | {"plan", "measure", "report", "if_registering", "register"},
    "factorflow_train": TRAINING_TASK_IDS | {"register"},
}
DAG_IDS = list(TASK_IDS)
LINK_XCOM_KEYS = {"MLflow run": "_link_RunLink", "Model version": "_link_VersionLink"}
# The file that docs/cluster.md tells the owner of an Airflow to add.
DAG_FILE = """# Airflow DAGs
from factorflow.orchestration.shipped import register_dags

register_dags()
"""


@pytest.fixture(scope="module")
def parse_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("existing-airflow")
    (directory / "factorflow.toml").write_text(
        '[[recommender]]\nname = "shop"\nsource = "hdfs:///shop"\nschedule = "0 3 * * *"'
    )
    (directory / "recommenders.py").write_text(DAG_FILE)
    overrides = {"AIRFLOW_HOME": directory / "airflow", "FACTORFLOW_CONFIG": directory / "factorflow.toml"}
    environment = build_airflow_environment() | {name: str(value) for name, value in overrides.items()}
    script = Path(__file__).with_name("describe_dags.py")
    command = [sys.executable, script, directory / "recommenders.py", directory / "dags.json"]
    subprocess.run(command, env=environment, check=True, timeout=300)
    return json.loads((directory / "dags.json").read_text())


@pytest.fixture(params=DAG_IDS)
def dag(request, parse_report):
    return parse_report["dags"][request.param]


def test_register_dags_adds_every_dag_to_the_calling_file(parse_report):
    assert parse_report["errors"] == {}
    assert {dag_id: Path(dag["file"]).name for dag_id, dag in parse_report["dags"].items()} == dict.fromkeys(
        DAG_IDS, "recommenders.py"
    )


def test_parsing_imports_no_mlflow_spark_or_numba_and_opens_no_connection(parse_report):
    assert {"airflow", "factorflow"} <= set(parse_report["modules"])
    assert not {"mlflow", "pyspark", "py4j", "numba"} & set(parse_report["modules"])
    assert parse_report["connections"] == []


def test_task_ids_are_the_documented_ones(parse_report):
    assert {dag_id: set(dag["tasks"]) for dag_id, dag in parse_report["dags"].items()} == TASK_IDS


def test_dag_is_tagged_and_does_not_catch_up(dag):
    assert (dag["tags"], dag["catchup"]) == (["factorflow"], False)


def test_dag_doc_has_triage_advice_for_each_task(dag):
    assert "If this fails" in dag["doc"]
    for name, task in dag["tasks"].items():
        if name not in ("plan", "if_registering", "announce"):  # these only forward another step's output
            assert f"`{name}`" in dag["doc"] or (task["spark"] and "Spark task" in dag["doc"]), name


def test_tasks_have_an_owner_retries_and_a_timeout(dag):
    for name, task in dag["tasks"].items():
        assert task["owner"] == "factorflow", name
        assert task["retries"] >= 1, name
        assert task["timeout"] > 0, name


def test_tasks_link_to_mlflow(dag):
    for name, task in dag["tasks"].items():
        assert task["teardown"] or task["links"] == LINK_XCOM_KEYS, name


def test_templated_fields_contain_no_jinja(dag):
    for name, task in dag["tasks"].items():
        assert not [text for text in task["templates"] if "{{" in text or "{%" in text], name


@pytest.mark.parametrize("dag_id", ["factorflow_sweep", "factorflow_train"])
def test_form_fields_are_described_and_defaults_are_valid(parse_report, dag_id):
    fields = parse_report["dags"][dag_id]["fields"]
    assert {"source", "k", "model"} <= fields.keys()
    assert [name for name, field in fields.items() if not field["description"]] == []
    assert parse_report["dags"][dag_id]["default_source"] == "sample"


def test_train_form_has_choices_and_no_bounds_to_clamp_to(parse_report):
    fields = parse_report["dags"]["factorflow_train"]["fields"]
    assert {"svd", "em-svd"} <= set(fields["model"]["enum"])
    assert [name for name, field in fields.items() if field.keys() & {"minimum", "maximum", "pattern"}] == []
