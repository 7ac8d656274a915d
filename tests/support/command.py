"""Runs the `factorflow` command in a child process."""

import json
import os
import subprocess
import sys
from pathlib import Path

FACTORFLOW = Path(sys.executable).with_name("factorflow")


def run_cli(*arguments, program=FACTORFLOW, cwd=None, **environment):
    command = [str(part) for part in (program, *arguments)]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd, timeout=1200)


def run_cli_json(*arguments, **options):
    """Asserts that the command succeeds with --json, and returns the object that it prints."""
    process = run_cli(*arguments, "--json", **options)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def run_cli_expect_error(*arguments, **options):
    """Asserts that the command fails with a short message and no traceback, and returns the message."""
    process = run_cli(*arguments, **options)
    assert process.returncode != 0, process.stdout
    assert "Traceback" not in process.stderr, process.stderr
    message = process.stderr.partition("Error: ")[2].strip()
    assert 0 < len(message) < 500, process.stderr
    return message
