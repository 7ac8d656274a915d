"""Generates api.md from the docstrings of the public functions and classes. Run it with: make docs"""

import inspect
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import factorflow
from factorflow.data.interactions import Ratings
from factorflow.recommender.recommender import Recommender

FUNCTIONS = {
    f"factorflow.{name}": function
    for name in factorflow.__all__
    if inspect.isfunction(function := getattr(factorflow, name))
}
CLASSES = (Recommender, Ratings)
INTRODUCTION = """# API reference

The library's functions, and the classes that they return. [The library](recommending.md) is the tutorial, and
[Settings](settings.md) lists the keywords. Invalid input raises `factorflow.InvalidInputError`, and an
unreachable service raises `factorflow.ServiceUnavailableError`. Both are a `factorflow.FactorflowError`.
`make docs` generates this page from the docstrings."""


def list_methods(cls: type) -> dict[str, Callable[..., Any]]:
    """Returns the public methods that `cls` defines, by qualified name, in source order."""
    members = {name: getattr(cls, name) for name in vars(cls) if not name.startswith("_")}
    return {f"{cls.__name__}.{name}": member for name, member in members.items() if inspect.isroutine(member)}


def list_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Returns the parameters of `function` other than self, without annotations."""
    parameters = inspect.signature(function).parameters.values()
    return [
        parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"
    ]


def parse_docstring(function: Callable[..., Any]) -> dict[str, str]:
    """Returns the sections of a Google-style docstring by heading. The opening text is under "Summary"."""
    summary, *parts = re.split(
        r"^(Args|Returns|Raises|Example):\n", inspect.getdoc(function) or "", flags=re.M
    )
    sections = zip(["Summary", *parts[::2]], [summary, *parts[1::2]], strict=True)
    return {heading: textwrap.dedent(text).strip() for heading, text in sections}


def parse_arguments(section: str) -> dict[str, str]:
    """Returns the description of each parameter in the "Args" `section`."""
    return dict(re.findall(r"^([*\w]+): (.+)", re.sub(r"\n +", " ", section), flags=re.M))


def render_function(name: str, function: Callable[..., Any]) -> str:
    sections = parse_docstring(function)
    signature = inspect.Signature(list_parameters(function))
    parts = [f"### `{name}`", f"`{name.partition('.')[2]}{signature}`", sections["Summary"]]
    if arguments := parse_arguments(sections.get("Args", "")):
        rows = (f"| `{parameter}` | {description} |" for parameter, description in arguments.items())
        parts.append("\n".join(["| Parameter | Meaning |", "|---|---|", *rows]))
    parts += [
        f"**{heading}:** {sections[heading]}" for heading in ("Returns", "Raises") if heading in sections
    ]
    return "\n\n".join([*parts, f"```pycon\n{sections['Example']}\n```"])


def render_class(cls: type) -> str:
    properties = [
        f"| `{name}` | {inspect.getdoc(member)} |"
        for name, member in vars(cls).items()
        if isinstance(member, property) and not name.startswith("_")
    ]
    table = "\n".join(["| Property | Meaning |", "|---|---|", *properties])
    methods = (render_function(name, method) for name, method in list_methods(cls).items())
    return "\n\n".join([f"## `{cls.__name__}`", inspect.getdoc(cls) or "", table, *methods])


def render_page() -> str:
    functions = (render_function(name, function) for name, function in FUNCTIONS.items())
    return "\n\n".join([INTRODUCTION, "## Functions", *functions, *map(render_class, CLASSES)]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render_page(), encoding="utf-8")
