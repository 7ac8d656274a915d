"""Parses a DAG file and writes a JSON description of the result: python describe_dags.py DAG_FILE OUTPUT"""

import json
import sys
from pathlib import Path

from airflow.dag_processing.dagbag import DagBag

CONNECTION_EVENTS = ("socket.connect", "socket.getaddrinfo", "sqlite3.connect", "subprocess.Popen")


def collect_strings(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [text for item in value for text in collect_strings(item)]
    return [value] if isinstance(value, str) else []


def describe_task(task):
    arguments = getattr(task, "partial_kwargs", None) or vars(task)
    return {
        "owner": task.owner,
        "retries": task.retries,
        "timeout": task.execution_timeout.total_seconds(),
        "teardown": task.is_teardown,
        "spark": "application" in task.template_fields,
        "links": {link.name: link.xcom_key for link in task.operator_extra_links},
        "templates": collect_strings([arguments.get(field) for field in task.template_fields]),
    }


def describe_dag(dag):
    params = {name: dag.params.get_param(name) for name in dag.params}
    return {
        "file": dag.fileloc,
        "doc": dag.doc_md,
        "tags": sorted(dag.tags),
        "catchup": dag.catchup,
        "fields": {name: param.schema | {"description": param.description} for name, param in params.items()},
        "default_source": dag.params.validate().get("source"),
        "tasks": {task.task_id: describe_task(task) for task in dag.tasks},
    }


if __name__ == "__main__":
    connections = []
    sys.addaudithook(
        lambda event, details: event in CONNECTION_EVENTS and connections.append(f"{event} {details}")
    )
    dag_bag = DagBag(sys.argv[1])
    report = {
        "connections": list(connections),
        "modules": sorted({name.partition(".")[0] for name in sys.modules}),
        "errors": dag_bag.import_errors,
        "dags": {dag_id: describe_dag(dag) for dag_id, dag in dag_bag.dags.items()},
    }
    Path(sys.argv[2]).write_text(json.dumps(report))
