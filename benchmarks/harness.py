"""Measures time and peak memory, and reports whether each target is met."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

DATA = Path(os.environ.get("FACTORFLOW_TEST_DATA", Path(__file__).parents[2] / "shared" / "data")).absolute()
MOVIELENS_1M = DATA / "ml-1m" / "ratings.dat.gz"
FACTORFLOW = str(Path(sys.executable).with_name("factorflow"))
missed_targets: list[str] = []


class Timing(NamedTuple):
    seconds: float
    result: Any


class ProcessResult(NamedTuple):
    seconds: float
    peak_gib: float
    """Resident memory of the process and all its descendants, sampled every 50 ms."""
    stdout: str


def time_calls(function: Callable[[], Any], repeats: int = 3, warm_up: int = 1) -> Timing:
    """Returns the median time of `repeats` calls after `warm_up` calls, and the last result."""
    durations = []
    for _ in range(warm_up + repeats):
        started = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - started)
    return Timing(statistics.median(durations[warm_up:]), result)


def run_process(*command: Any, **environment: Any) -> ProcessResult:
    """Runs `command` with the extra variables `environment`, and measures its time and peak memory."""
    started, peak = time.perf_counter(), 0
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    process = psutil.Popen(
        [str(part) for part in command], env=environment, stdout=subprocess.PIPE, text=True
    )
    while True:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
        with suppress(subprocess.TimeoutExpired):
            stdout = process.communicate(timeout=0.05)[0]
            break
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return ProcessResult(time.perf_counter() - started, peak / 2**30, stdout)


def check_target(label: str, is_met: bool, summary: str) -> None:
    """Prints whether the target `label` is met, and records it in `missed_targets` if it is not."""
    print(f"{'ok    ' if is_met else 'MISSED'} {label}: {summary}", flush=True)
    if not is_met:
        missed_targets.append(label)


def check_speedup(
    label: str, seconds: float, peer_seconds: float, target: float, is_accurate: bool = True, note: str = ""
) -> None:
    """Checks that `peer_seconds / seconds` is at least `target`, and that `is_accurate` is true."""
    summary = f"{seconds:.3f} s against {peer_seconds:.3f} s, {peer_seconds / seconds:.1f}×"
    summary += f" (target {target:g}×). {note}"
    check_target(label, is_accurate and peer_seconds / seconds >= target, summary.rstrip())
