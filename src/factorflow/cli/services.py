"""The commands that start and stop the local Airflow and MLflow: up and down."""

from typing import Any

import click

from factorflow import paths
from factorflow.cli import options
from factorflow.local_services import supervisor
from factorflow.local_services.environment import DEFAULT_PORTS
from factorflow.tracking.config import find_login


def _build_port_option(service: str) -> Any:
    return click.option(
        f"--{service}-port",
        service,
        type=click.IntRange(1, 65535),
        envvar=f"FACTORFLOW_{service.upper()}_PORT",
        show_envvar=True,
        help=f"[default: {DEFAULT_PORTS[service]}]",
    )


@click.command("up")
@_build_port_option("airflow")
@_build_port_option("mlflow")
@options.json_option
def start_services(as_json: bool, **ports: int | None) -> None:
    """Start Airflow and MLflow on this machine, with the DAGs ready to trigger."""
    options.print_result(
        supervisor.start_services(options.merge_settings(ports, {})), as_json, _format_services
    )


def _format_services(services: dict[str, Any]) -> str:
    mlflow_login = "  (the same login)" if find_login(services["mlflow"]) else ""
    return (
        f"Airflow  {services['airflow']}  (user {services['user']}, password {services['password']})\n"
        f"MLflow   {services['mlflow']}{mlflow_login}\n"
        f"DAGs     {', '.join(services['dags'])}\n\n"
        "Stop both with: factorflow down"
    )


@click.command("down")
@options.json_option
def stop_services(as_json: bool) -> None:
    """Stop the services that `up` started. Runs, models and the login are kept."""
    stopped_count = supervisor.stop_services()
    text = (
        "Stopped Airflow and MLflow." if stopped_count else f"No services are running in {paths.get_home()}."
    )
    options.print_result({"stopped_processes": stopped_count}, as_json, lambda _: text)
