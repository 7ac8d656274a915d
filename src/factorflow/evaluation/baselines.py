"""Baseline predictors without latent factors, against which a model's errors are compared."""

from dataclasses import dataclass

import numpy as np

from factorflow.data.dataset import Dataset
from factorflow.evaluation.rating_metrics import RatingErrors, compute_rating_errors
from factorflow.models.base import Predictor
from factorflow.models.rating.bias import Bias


@dataclass(frozen=True)
class _ItemMeanPredictor:
    """Predicts one rating for each item, whatever the user, and `default` for an unknown item."""

    means: np.ndarray
    default: float

    def predict(self, users: np.ndarray, items: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
        return np.where(items < 0, self.default, self.means[items])


def compute_baseline_errors(train: Dataset, test: Dataset) -> dict[str, RatingErrors]:
    """Fits each baseline on `train`, and returns its errors on `test` by baseline name."""
    summary = train.summary
    baselines: dict[str, Predictor] = {
        "global_mean": _ItemMeanPredictor(np.full(len(train.items), summary.mean), summary.mean),
        "item_mean": _ItemMeanPredictor(summary.item_means, summary.mean),
        "biases": Bias().fit(train, np.random.default_rng(0)),
    }
    return {name: compute_rating_errors(baseline, train, test) for name, baseline in baselines.items()}
