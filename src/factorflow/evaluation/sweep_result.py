"""The result of a sweep: its trials, and its candidates ranked by validation score."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from factorflow.evaluation.significance import ConfidenceInterval, estimate_paired_difference


class UserScores(NamedTuple):
    """For each user, the sum of a metric and the number of terms in that sum."""

    sums: np.ndarray
    counts: np.ndarray


class Criterion(NamedTuple):
    """The metric by which a sweep ranks its candidates."""

    metric: str
    title: str
    sign: int
    """1 where lower is better, and −1 where higher is."""

    def estimate_gap(self, scores: UserScores, winner: UserScores) -> ConfidenceInterval:
        """Returns how much worse `scores` is than `winner`, paired by user. Positive means worse."""
        return estimate_paired_difference(self.sign * scores.sums, self.sign * winner.sums, winner.counts)


CRITERIA = {"mae": Criterion("mae", "MAE", 1), "ndcg": Criterion("ndcg_at_10", "nDCG@10", -1)}


@dataclass(frozen=True)
class TrialResult:
    """One candidate, evaluated at one training ratio."""

    candidate: int
    """The candidate's index, shared by trials that differ only in `ratio`."""
    label: str
    settings: dict[str, Any]
    ratio: float | None
    metrics: dict[str, float]
    """The metrics on the test set."""
    run_id: str

    @property
    def algorithm(self) -> str:
        """The names of the rating model and the ranker, joined by " + "."""
        return " + ".join(
            self.settings[name] for name in ("model", "ranker") if self.settings[name] != "none"
        )

    def has_same_settings_except(self, name: str, other: TrialResult) -> bool:
        """Returns whether `other` has the same settings, ignoring the setting `name`."""
        return self.settings | {name: None} == other.settings | {name: None}


class RankedCandidate(NamedTuple):
    """A candidate with its result on the validation set."""

    trial: TrialResult
    """The candidate's trial at the largest training ratio."""
    validation_score: float
    gap: ConfidenceInterval
    """How much worse than the winner the candidate is on the validation set."""

    @property
    def is_tied(self) -> bool:
        """Whether the difference from the winner is not statistically significant."""
        return self.gap.low <= 0


class SkippedTrial(NamedTuple):
    """A trial that produced no metrics."""

    label: str
    failed: bool
    """True if the trial failed, and False if it was skipped because its settings do not suit the data."""
    reason: str


@dataclass(frozen=True)
class SweepResult:
    """All the trials of a sweep, and the ranking of its candidates."""

    name: str
    description: str
    criterion: Criterion
    trials: list[TrialResult]
    candidates: list[RankedCandidate]
    """Ordered by validation score, best first."""
    skipped_trials: list[SkippedTrial]

    @property
    def winner(self) -> RankedCandidate:
        return self.candidates[0]

    @property
    def runner_up(self) -> RankedCandidate | None:
        return self.candidates[1] if len(self.candidates) > 1 else None

    def find_smallest_tied_k(self) -> RankedCandidate | None:
        """Returns the tied candidate with the smallest k, among those that differ from the winner only in k.

        Returns None if the winner has no setting k.
        """
        winner = self.winner.trial
        if not winner.settings.get("k"):
            return None
        tied = [
            candidate
            for candidate in self.candidates
            if candidate.is_tied and candidate.trial.has_same_settings_except("k", winner)
        ]
        return min(tied, key=lambda candidate: candidate.trial.settings["k"])

    def select_best_per_model(self) -> list[RankedCandidate]:
        """Returns the best candidate of each combination of model and ranker, best first."""
        best: dict[str, RankedCandidate] = {}
        for candidate in self.candidates:
            best.setdefault(candidate.trial.algorithm, candidate)
        return list(best.values())

    def format_summary(self) -> list[str]:
        """Returns sentences that state the winner, its lead over the runner-up and the smallest tied k."""
        winner, (metric, title, _) = self.winner.trial, self.criterion
        std_text = f" ± {winner.metrics[f'{metric}_std']:.4f}" if f"{metric}_std" in winner.metrics else ""
        ratio_text = f" at ratio {winner.ratio:.4g}" if winner.ratio else ""
        lines = [
            f"The winner is {winner.label}, with {title} {self.winner.validation_score:.4f} on the "
            f"validation set and {winner.metrics[metric]:.4f}{std_text} on the test set{ratio_text}."
        ]
        if runner_up := self.runner_up:
            lead, low, high = runner_up.gap
            lines.append(
                f"It leads {runner_up.trial.label} by {lead:.4f} (95% interval {low:.4f} to {high:.4f}), "
                f"which {'is not' if runner_up.is_tied else 'is'} statistically significant."
            )
        has_other_k = (
            sum(candidate.trial.has_same_settings_except("k", winner) for candidate in self.candidates) > 1
        )
        if has_other_k and (tied := self.find_smallest_tied_k()):
            smallest = f"The smallest k that ties with it is {tied.trial.settings['k']}."
            lines.append("No smaller k in the grid ties with it." if tied is self.winner else smallest)
        return lines

    @cached_property
    def varied_settings(self) -> list[str]:
        """The names of the settings that take several values within one model."""
        values: dict[tuple[str, str], set[str]] = {}
        for trial in self.trials:
            for name, value in trial.settings.items():
                values.setdefault((trial.algorithm, name), set()).add(repr(value))
        return list(
            dict.fromkeys(name for (_, name), distinct_values in values.items() if len(distinct_values) > 1)
        )

    @cached_property
    def _validation_scores(self) -> dict[str, float]:
        return {candidate.trial.run_id: candidate.validation_score for candidate in self.candidates}

    def build_row(self, trial: TrialResult) -> dict[str, Any]:
        """Returns the settings, metrics and run id of `trial`, by column name of points.csv."""
        settings = trial.settings | {"train_ratio": trial.ratio}
        names = ("model", "k", "train_ratio", "imputation", "ranker", *self.varied_settings)
        return (
            {name: settings.get(name) for name in names}
            | {"mae": None, "rmse": None}
            | trial.metrics
            | {
                f"validation_{self.criterion.metric}": self._validation_scores.get(trial.run_id),
                "run_id": trial.run_id,
            }
        )

    def build_table(self) -> pd.DataFrame:
        """Returns a table with one row for each trial."""
        return pd.DataFrame(map(self.build_row, self.trials), dtype=object)
