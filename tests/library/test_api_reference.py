import doctest
import inspect

import pytest

import factorflow
from docs import api_page
from tests.conftest import ROOT

PUBLIC_FUNCTIONS = api_page.FUNCTIONS | {
    name: method for cls in api_page.CLASSES for name, method in api_page.list_methods(cls).items()
}


def test_dir_lists_the_public_names():
    public_names = {name for name in dir(factorflow) if not name.startswith("_")}
    assert public_names == set(factorflow.__all__) >= {"read_ratings", "fit", "evaluate", "load"}


def test_api_page_is_current():
    assert (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == api_page.render_page(), "Run: make docs"


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_docstring_describes_each_parameter_and_the_return_value(name):
    sections = api_page.parse_docstring(function := PUBLIC_FUNCTIONS[name])
    documented = [parameter.lstrip("*") for parameter in api_page.parse_arguments(sections.get("Args", ""))]
    assert documented == [parameter.name for parameter in api_page.list_parameters(function)]
    assert ("Returns" in sections) == (inspect.signature(function).return_annotation not in (None, "None"))


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_docstring_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = api_page.parse_docstring(PUBLIC_FUNCTIONS[name])["Example"]
    assert f".{name.partition('.')[2]}(" in example
    results = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(example, {}, name, None, 0))
    assert results.attempted
    assert not results.failed
