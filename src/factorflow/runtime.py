"""How a long-running process behaves: its garbage collection and its progress bars."""

import atexit
import gc
from collections.abc import Iterable

from tqdm import tqdm


def tune_garbage_collector() -> None:
    """Makes collections rare, and skips them at exit. Only entry points call it, never the library.

    Importing Airflow or MLflow creates millions of long-lived objects. By default Python spends a quarter of
    the import time, and seconds more at exit, scanning them.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def track_progress[T](steps: Iterable[T], label: str) -> Iterable[T]:
    """Iterates over `steps`. On a terminal, shows a progress bar named `label` after 0.2 seconds."""
    return tqdm(steps, desc=label, disable=None, leave=False, delay=0.2)
