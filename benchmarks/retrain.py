"""The duration of a retrain, and how often valid data is quarantined or rejected."""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import factorflow
from benchmarks import harness

BATCHES_PER_SCENARIO = 25
MAX_FALSE_ALARMS = 2


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["FACTORFLOW_HOME"] = f"{temporary_directory}/home"
        time_retrains(Path(temporary_directory, "input"))
        count_false_alarms(Path(temporary_directory))


def time_retrains(input_directory: Path) -> None:
    """Times the command on MovieLens 1M: a first run, a run with a new file, and a skipped run."""
    ratings = factorflow.read_ratings(harness.MOVIELENS_1M).to_pandas().sample(frac=1, random_state=0)
    input_directory.mkdir()

    def check_retrain(expected_verdict: str, label: str, max_seconds: float) -> None:
        process = harness.run_process(harness.FACTORFLOW, "retrain", input_directory, "--json")
        verdict = json.loads(process.stdout)["verdict"]
        details = f"{verdict} in {process.seconds:.1f} s, {process.peak_gib:.2f} GiB"
        harness.check_target(label, verdict == expected_verdict and process.seconds < max_seconds, details)

    ratings[:-3000].to_csv(input_directory / "history.csv", index=False)
    check_retrain("promoted", "MovieLens 1M, the first retrain in a new home", 120)
    ratings[-3000:].to_csv(input_directory / "new.csv", index=False)
    check_retrain("promoted", "a retrain with 3,000 new ratings", 60)
    check_retrain("skipped", "a retrain with no new file", 10)


def iterate_scenarios(ratings: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame, int]]:
    """Yields a name, the time-ordered `ratings` in that scenario's order of arrival, and a batch size."""
    users = np.random.default_rng(0).permutation(ratings.user.unique())
    arrival_order = pd.Series(range(len(users)), users)
    yield "random", ratings.sample(frac=1, random_state=0), 2000
    yield "time-order", ratings, 3000
    yield "small-time-order", ratings, 300
    yield "new-users", ratings.sort_values("user", key=lambda ids: ids.map(arrival_order)), 2000


def count_false_alarms(parent_directory: Path) -> None:
    """Delivers the last rows of MovieLens 100K in batches, and counts the retrains that do not promote."""
    from factorflow.pipelines.retrain.run import run_retrain
    from factorflow.workspace.settings import TrainSettings

    alarm_count = batch_count = 0
    movielens = factorflow.read_ratings(harness.DATA / "ml-100k" / "u.data").to_pandas()
    for name, ratings, batch_size in iterate_scenarios(movielens.sort_values("timestamp", kind="stable")):
        (input_directory := parent_directory / name).mkdir()
        settings = TrainSettings.from_values(source=str(input_directory))
        history_size = len(ratings) - BATCHES_PER_SCENARIO * batch_size
        ratings[:history_size].to_csv(input_directory / "0.csv", index=False)
        alarm_count += run_retrain(settings)["verdict"] != "promoted"
        for offset in range(history_size, len(ratings), batch_size):
            ratings[offset : offset + batch_size].to_csv(input_directory / f"{offset}.csv", index=False)
            result = run_retrain(settings)
            batch_count += 1
            if result["verdict"] != "promoted":
                alarm_count += 1
                print(f"       {name}, row {offset}: {result['set_aside_reasons'] or result['reason']}")
    details = f"{alarm_count} of {batch_count} (at most {MAX_FALSE_ALARMS})"
    harness.check_target("valid batches quarantined or rejected", alarm_count <= MAX_FALSE_ALARMS, details)
