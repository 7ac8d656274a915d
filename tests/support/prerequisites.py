import os

import pytest


def skip_or_fail(reason):
    """Skips the test because a prerequisite is missing, or fails it if CI is set."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
