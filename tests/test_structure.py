"""Rules about the source tree that import-linter's contracts do not express."""

import graphlib

import grimp


def test_imports_have_no_cycle():
    """The graph includes function-level and TYPE_CHECKING imports."""
    graph = grimp.build_graph("factorflow", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "factorflow.errors" in imports["factorflow.settings"]
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, which names the cycle
