"""A small home for the tests of `forget` and `prune`, which they capture in memory and restore."""

import logging
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from mlflow import MlflowClient

import factorflow
from factorflow.cli.main import factorflow as main_command
from factorflow.engine.local import LocalEngine
from factorflow.pipelines.retrain.publishing import configure_batch_output, refresh_publication
from factorflow.pipelines.train import run_training
from factorflow.tracking.config import get_tracking_uri
from factorflow.workspace.settings import TrainSettings
from factorflow.workspace.store import RecommenderDirectory
from tests.support.interruption import run_with_listener

NAME = "shop"
USER = "zq-leaving-7741@example.org"
USER_COUNT = 20
RATINGS_PER_USER = 15
DATA_DIRECTORIES = ("store", "artifacts", "lists")
TIMEOUT_SECONDS = 120


def write_ratings(file, seed=0):
    """Writes random ratings by `USER_COUNT` users, `USER` among them, and returns `file`."""
    generator = np.random.default_rng(seed)
    users = [USER, *(f"user-{index}" for index in range(USER_COUNT - 1))]
    pairs = [
        (user, f"item-{index}") for user in users for index in generator.permutation(30)[:RATINGS_PER_USER]
    ]
    frame = pd.DataFrame(pairs, columns=["user", "item"])
    frame.assign(rating=generator.integers(1, 6, len(frame))).to_csv(file, index=False)
    return file


def train_model(file, name=NAME):
    return run_training(TrainSettings.from_values(source=str(file), name=name, model="bias", ranker="none"))


def count_users(version, name=NAME):
    return len(factorflow.load(f"models:/{name}/{version}").users)


def get_client():
    return MlflowClient(get_tracking_uri(), get_tracking_uri())


def invoke_cli(*arguments):
    """Runs a command in this process, since a new one spends seconds on imports, and returns its output."""
    return CliRunner().invoke(main_command, list(map(str, arguments)), catch_exceptions=False).stdout


def find_files_containing(text, *directories):
    """Returns the files with `text` in their bytes or, for Parquet, in any value or dictionary."""

    def contains_text(file):
        if text.encode() in (content := file.read_bytes()) or not content.startswith(b"PAR1"):
            return text.encode() in content
        chunks = [chunk for column in pq.read_table(pa.BufferReader(content)) for chunk in column.chunks]
        return any(text in getattr(chunk, "dictionary", chunk).to_pylist() for chunk in chunks)

    paths = (path for directory in directories for path in directory.rglob("*"))
    return [path for path in paths if path.is_file() and contains_text(path)]


@dataclass(frozen=True)
class HomeState:
    """The content of a home at one instant."""

    home: Path
    entries: tuple[tuple[Path, bytes | None], ...]
    """Each file with its content, and each directory with None. Parents come first."""
    database: bytes

    @classmethod
    def capture(cls, home):
        entries = []
        for name in DATA_DIRECTORIES:
            for directory, _, file_names in (home / name).walk():
                entries.append((directory, None))
                entries += [(directory / each, (directory / each).read_bytes()) for each in file_names]
        with closing(sqlite3.connect(home / "mlflow.db")) as connection:
            return cls(home, tuple(entries), connection.serialize())

    def restore(self):
        for name in DATA_DIRECTORIES:
            shutil.rmtree(self.home / name, ignore_errors=True)
        for path, content in self.entries:
            path.mkdir() if content is None else path.write_bytes(content)
        # The database is restored in place, since MLflow keeps connections open.
        (backup_file := self.home.parent / "backup.db").write_bytes(self.database)
        with (
            closing(sqlite3.connect(backup_file)) as source,
            closing(sqlite3.connect(self.home / "mlflow.db")) as target,
        ):
            source.backup(target)


def create_small_home(directory):
    """Returns the state of a new home with versions 1 and 2. The champion, 1, has published its lists."""
    home = directory / "home"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FACTORFLOW_HOME", str(home))
        for seed in range(2):
            train_model(write_ratings(directory / f"{seed}.csv", seed))
        recommender = RecommenderDirectory.from_name(NAME)
        configure_batch_output(recommender, str(home / "lists"), 3)
        refresh_publication(recommender, LocalEngine(threads=1))
    # The bundled code is a few hundred files that `factorflow.load` does not read.
    for code in home.glob("artifacts/*/models/*/artifacts/code"):
        shutil.rmtree(code)
    return HomeState.capture(home)


def restore_each_crash_state(home, action):
    """Restores each state in which a kill during `action` can leave `home`, and yields the next mutation.

    A kill allows no cleanup, so it leaves the state just before a filesystem mutation. One call of `action`
    captures the state before every mutation, and equal states are restored only once.
    """
    states = {}
    run_with_listener(action, lambda operation: states.setdefault(HomeState.capture(home), operation))
    assert len(states) > 1, "The action did not change the home."
    for state, operation in states.items():
        state.restore()
        yield operation


class PausePoint:
    """Pauses one thread, to test that a command in another thread waits for it."""

    def __init__(self):
        self._is_reached, self._is_released = threading.Event(), threading.Event()

    def pause(self):
        self._is_reached.set()
        assert self._is_released.wait(TIMEOUT_SECONDS)

    def run_concurrently(self, background, command):
        """Calls `command` once `background` has reached `pause`, and returns the results of both.

        `background` resumes when `command` logs that it waits for a lock, or else when it returns.
        """

        def release_if_waiting(record):
            if record.getMessage().startswith("Waiting for"):
                self._is_released.set()
            return False

        logger, handler = logging.getLogger("factorflow"), logging.Handler()
        handler.addFilter(release_if_waiting)
        previous_level = logger.level
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(background)
            future.add_done_callback(lambda _: self._is_reached.set())
            assert self._is_reached.wait(TIMEOUT_SECONDS)
            assert not future.done(), future.result()
            logger.setLevel(logging.INFO)
            logger.addHandler(handler)
            try:
                command_result = command()
            finally:
                self._is_released.set()
                logger.removeHandler(handler)
                logger.setLevel(previous_level)
            return future.result(), command_result
