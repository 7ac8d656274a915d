import subprocess
import sys

import pytest

from factorflow.local_services.environment import build_airflow_environment

REWRITE_SCRIPT = """import sys
from factorflow.orchestration.params import rewrite_cli_advice
print(rewrite_cli_advice(sys.argv[1], has_form=sys.argv[2] == "True"))"""


@pytest.mark.parametrize(
    ("message", "has_form", "expected"),
    [
        ("a--name.csv: choose one with --name.", True, 'a--name.csv: choose one with the field "name".'),
        ("It needs a ranker. Add --ranker ease.", True, "It needs a ranker. Set the field ranker=ease."),
        ("If so, say --set not_rated=none.", False, "If so, set the setting not_rated=none."),
    ],
)
def test_rewrite_cli_advice_names_the_field(message, has_form, expected):
    # In a subprocess, because importing Airflow reconfigures logging and creates AIRFLOW_HOME.
    command = [sys.executable, "-c", REWRITE_SCRIPT, message, str(has_form)]
    output = subprocess.check_output(command, env=build_airflow_environment(), text=True, timeout=300)
    assert output.splitlines()[-1] == expected
