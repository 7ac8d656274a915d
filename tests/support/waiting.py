"""Polling for a state that another process or thread reaches."""

import time
from contextlib import suppress

import requests


def wait_until(condition, timeout_seconds=300, interval_seconds=0.1):
    """Calls `condition` until it returns a true value, and returns that value.

    A refused HTTP connection counts as false, since the server may still be starting.
    """
    deadline = time.monotonic() + timeout_seconds
    while True:
        with suppress(requests.ConnectionError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, f"The condition was still false after {timeout_seconds} s."
        time.sleep(interval_seconds)
