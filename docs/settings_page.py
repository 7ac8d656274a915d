"""Writes settings.md from the settings classes: make docs"""

from pathlib import Path

from factorflow.models import registry
from factorflow.workspace.settings import TrainSettings

INTRODUCTION = """# Settings

The same names work everywhere: as keywords of `factorflow.fit`, as `--set name=value`, in a DAG's trigger
form and in `factorflow.toml`. In a form, a model's own settings go under `options`. `make docs` writes this
page from the classes that check them."""


def render_table(settings, prefix=""):
    rows = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for name, field in settings.model_fields.items():
        default = "" if field.default in (None, {}, (), []) else f"`{field.default}`"
        meaning = " ".join((field.description or "").split()).replace("|", "\\|")
        rows.append(f"| `{prefix}{name}` | {default} | {meaning} |")
    return "\n".join(rows) if settings.model_fields else "It has no settings."


def render_page():
    parts = [INTRODUCTION, "## A run", render_table(TrainSettings), "## Rating models"]
    for name in registry.list_model_names():
        parts += [f"### `{name}`", render_table(registry.load_model_class(name))]
    parts.append("## Rankers")
    for name in registry.list_ranker_names():
        parts += [f"### `{name}`", render_table(registry.load_ranker_class(name), "ranker_")]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(render_page())
