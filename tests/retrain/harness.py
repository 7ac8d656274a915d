"""Drives a recommender's retraining in tests: delivers input files, runs retrains and reads the results."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

import factorflow
from factorflow.pipelines.retrain import run as retrain_run
from factorflow.tracking import registry
from factorflow.workspace.store import RecommenderDirectory

CORRUPTIONS = {
    "shuffled": lambda rows: rows.assign(rating=np.random.default_rng(0).permutation(rows.rating)),
    "doubled": lambda rows: rows.assign(rating=rows.rating * 2),
    "swapped": lambda rows: rows.assign(user=rows["item"], item=rows.user),
    "constant": lambda rows: rows.assign(rating=4),
}
STEP_FUNCTIONS = {
    "decompose": "fit_models",
    "evaluate": "evaluate_model",
    "compare": "compare_models",
    "decide": "decide_promotion",
}
"""The function that `run_retrain` calls for each task id."""


@dataclass
class RetrainHarness:
    """The recommender `name`, whose source is `input_directory`. `settings` apply to every retrain."""

    name: str
    input_directory: Path
    settings: dict = field(default_factory=dict)

    @property
    def recommender_directory(self):
        return RecommenderDirectory.from_name(self.name)

    @property
    def champion(self):
        return registry.get_champion_version(self.name)

    @property
    def versions(self):
        return [int(version.version) for version in registry.list_versions(self.name)]

    def deliver_file(self, file_name, rows):
        """Writes `rows` as CSV to the input directory, and returns the file's path."""
        self.input_directory.mkdir(exist_ok=True)
        rows.to_csv(self.input_directory / file_name, index=False)
        return self.input_directory / file_name

    def resolve_settings(self, **overrides):
        """Returns the training settings and the config entry that a retrain with `overrides` would use."""
        identity = {"source": str(self.input_directory), "name": self.name}
        return retrain_run.resolve_retrain_settings(identity | self.settings | overrides)

    def retrain(self, **overrides):
        return retrain_run.run_retrain(*self.resolve_settings(**overrides))

    def load_model(self, version=None):
        """Loads `version`, by default the champion."""
        return factorflow.load(f"models:/{self.name}" + (f"/{version}" if version else "@champion"))

    def build_config_entry(self, **values):
        """Returns an entry for factorflow.toml. Each of `values` is TOML text."""
        values = {"name": f'"{self.name}"', "source": f'"{self.input_directory}"'} | values
        return "[[recommender]]\n" + "".join(f"{key} = {value}\n" for key, value in values.items())


def run_before_step(monkeypatch, task_id, action):
    """Calls `action` once, just before the next retrain runs the step `task_id`."""
    function_name = STEP_FUNCTIONS[task_id]
    step = getattr(retrain_run, function_name)

    def run_action_then_step(run):
        monkeypatch.setattr(retrain_run, function_name, step)
        action()
        return step(run)

    monkeypatch.setattr(retrain_run, function_name, run_action_then_step)


def compute_recommendation_set(recommender):
    """Returns the (user, rank, item) triples that `recommender` gives for all of its users."""
    return _to_triples(recommender.recommend(recommender.users.text))


def read_recommendation_set(output_directory):
    """Returns the (user, rank, item) triples that are published in `output_directory`."""
    return _to_triples(pd.read_parquet(output_directory))


def _to_triples(recommendations):
    return set(zip(recommendations.user, recommendations["rank"], recommendations["item"], strict=True))
