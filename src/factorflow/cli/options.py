"""The options and the output functions that several commands share."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import click

from factorflow.settings import Settings


def add_settings_options[F: Callable[..., Any]](
    settings_class: type[Settings], *names: str
) -> Callable[[F], F]:
    """Returns a decorator that adds an option for each of the fields `names` of `settings_class`.

    The values stay strings, which `settings_class` validates.
    """

    def decorate(command: F) -> F:
        for name in reversed(names):
            field = settings_class.model_fields[name]
            default = "" if field.default is None else f"  [default: {field.default}]"
            command = click.option(f"--{name.replace('_', '-')}", help=f"{field.description}{default}")(
                command
            )
        return command

    return decorate


def _parse_assignments(
    context: click.Context, option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str]:
    if invalid := [pair for pair in pairs if "=" not in pair]:
        raise click.BadParameter(f"{invalid[0]} is not of the form name=value.")
    return {
        name.strip().replace("-", "_"): value for name, _, value in (pair.partition("=") for pair in pairs)
    }


set_option = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parse_assignments,
    help="Any other setting.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
airflow_option = click.option("--airflow", is_flag=True, help="Run the DAG once in Airflow, on Spark.")
name_option = click.option("--name", help="The recommender's name. Optional if there is only one.")


def merge_settings(options: dict[str, Any], assignments: dict[str, str]) -> dict[str, Any]:
    """Returns the `options` that are not None, overridden by the `assignments` from --set."""
    return {name: value for name, value in options.items() if value is not None} | assignments


@contextmanager
def redirect_output_to_stderr() -> Iterator[None]:
    """Sends what libraries print to stderr, so that stdout contains only the command's result."""
    with redirect_stdout(sys.stderr):
        yield


def print_result(result: Any, as_json: bool, format_text: Callable[[Any], str]) -> None:
    """Prints `result` as JSON if `as_json` is set, and otherwise as `format_text(result)`."""
    click.echo(json.dumps(result) if as_json else format_text(result))
