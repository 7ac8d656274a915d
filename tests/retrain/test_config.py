"""Parsing factorflow.toml, and resolving a retrain's settings from it."""

import sys

import pytest

from factorflow.errors import InvalidInputError
from factorflow.pipelines.retrain.config import ConfigError, RetrainConfig, read_config
from factorflow.pipelines.retrain.run import resolve_retrain_settings
from tests.support.command import run_cli


def build_valid_entry(name):
    settings_table = '[recommender.settings]\nk = 5\nitems = "items.csv"\n'
    return f'[[recommender]]\nname = "{name}"\nsource = "input"\n{settings_table}'


@pytest.mark.parametrize(
    ("invalid_entry", "expected_message"),
    [
        ('name = "b"\nsource = "input', "line 9"),
        ('name = "b"', "the key source is missing"),
        ('name = "B b"\nsource = "x"', "name cannot be 'B b'"),
        ('name = "b"\nsource = "x"\nk = 5', "k is not one of an entry's keys"),
        ('name = "b"\nsource = "x"\nlist_length = 0', "list_length cannot be 0"),
        ('name = "b"\nsource = "x"\nlists = "x/lists"', "overlap"),
        ('name = "b"\nsource = "x"\n[[recommender]]\nname = "b"\nsource = "y"', "several recommenders"),
        ('name = "b"\nsource = "x"\nsettings = { name = "c" }', "name is not allowed in the settings"),
    ],
)
def test_read_config_isolates_an_invalid_entry(config_path, invalid_entry, expected_message):
    first, last = build_valid_entry("a"), build_valid_entry("c")
    config_path.write_text(f"{first}[[recommender]]\n{invalid_entry}\n{last}")
    entries = read_config()
    assert [entry.name for entry in entries if isinstance(entry, RetrainConfig)] == ["a", "c"]
    (error,) = (entry for entry in entries if isinstance(entry, ConfigError))
    assert expected_message in error.message
    assert str(config_path) in error.message


def test_read_config_imports_no_heavy_library(config_path):
    config_path.write_text(build_valid_entry("a"))
    code = "import sys; from factorflow.pipelines.retrain.config import *; read_config(); print(*sys.modules)"
    modules = set(run_cli("-c", code, program=sys.executable).stdout.split())
    assert "tomllib" in modules
    assert not modules & {"mlflow", "numba", "pandas", "pyspark"}


def test_resolve_retrain_settings_resolves_paths_against_the_config_directory(config_path):
    config_path.write_text(build_valid_entry("a"))
    settings, _ = resolve_retrain_settings({"seed": "3"})
    assert (settings.name, settings.k, settings.seed) == ("a", 5, 3)
    assert settings.source == str(config_path.parent / "input")
    assert settings.items == str(config_path.parent / "items.csv")


def test_resolve_retrain_settings_prefers_overrides_to_the_entry(config_path):
    config_path.write_text(build_valid_entry("a"))
    settings, _ = resolve_retrain_settings({"source": str(config_path.parent / "input"), "k": 9})
    assert (settings.name, settings.k) == ("a", 9)


def test_resolve_retrain_settings_names_the_file_of_an_unknown_setting(config_path):
    config_path.write_text(build_valid_entry("a") + "colour = 1\n")
    expected_message = r"factorflow\.toml, the settings of a: There is no setting colour"
    with pytest.raises(InvalidInputError, match=expected_message):
        resolve_retrain_settings({"name": "a"})


def test_resolve_retrain_settings_requires_a_name_with_several_entries(config_path):
    config_path.write_text(build_valid_entry("a") + build_valid_entry("b"))
    with pytest.raises(InvalidInputError, match="--name: a, b"):
        resolve_retrain_settings({})
