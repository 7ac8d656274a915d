"""The plug-in example in docs/models.md."""

import re
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.command import run_cli

MANUAL_PATH = Path(__file__).parents[2] / "docs" / "models.md"
FIT_SCRIPT = """
import factorflow, pandas
ratings = pandas.DataFrame({"user": [1, 2, 1], "item": ["a", "a", "b"], "rating": [5, 3, 1]})
factorflow.fit(ratings, "damped-mean", damping=1, ranker="none").save("model")
"""
LOAD_SCRIPT = "import factorflow; print(*factorflow.load('model').predict(1, ['a', 'b', '?']))"


def test_plugin_example_fits_saves_and_loads(tmp_path):
    code_blocks = dict(
        re.findall(r"```(\w+)\n(.*?)```", MANUAL_PATH.read_text().partition("## Add your own")[2], re.DOTALL)
    )
    (tmp_path / "damped_mean.py").write_text(code_blocks["python"])
    ((group, entry_points),) = tomllib.loads(code_blocks["toml"])["project"]["entry-points"].items()
    # The distribution metadata that installing the package would create.
    (dist_info := tmp_path / "damped_mean-1.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: damped-mean\nVersion: 1\n")
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in entry_points.items())]
    (dist_info / "entry_points.txt").write_text("\n".join(lines))

    for script in (FIT_SCRIPT, LOAD_SCRIPT):
        process = run_cli("-c", script, program=sys.executable, cwd=tmp_path, PYTHONPATH=tmp_path)
        assert process.returncode == 0, process.stderr

    assert [float(word) for word in process.stdout.split()] == pytest.approx([(8 + 3) / 3, (1 + 3) / 2, 3])
