"""Runs Python code with a filesystem mounted in a namespace of its own."""

import shutil
import subprocess
import sys
import textwrap

from tests.support.prerequisites import skip_or_fail

UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]


def run_with_mount(mount_arguments, code, cwd):
    """Runs `code` after `mount MOUNT_ARGUMENTS`, and asserts that it succeeds."""
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        skip_or_fail("This machine does not allow mount namespaces.")
    script = f'mount {mount_arguments} && exec "$@"'
    command = [*UNSHARE, "sh", "-c", script, "sh", sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
