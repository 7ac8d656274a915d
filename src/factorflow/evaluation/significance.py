"""Paired significance tests between two models that were evaluated on the same users."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class ConfidenceInterval(NamedTuple):
    """A point estimate with the bounds of its confidence interval. The field names are JSON keys."""

    estimate: float
    low: float
    high: float


def estimate_paired_difference(
    first: np.ndarray, second: np.ndarray, counts: np.ndarray | None = None, level: float = 0.95
) -> ConfidenceInterval:
    """Estimates the mean of `first` − `second`, with a Student t confidence interval.

    The sampling unit is the user, because one user's ratings are not independent.

    Args:
        first: For each user, a sum over their `counts` ratings, or their score if `counts` is None.
        second: The same for the other model.
        counts: The number of ratings of each user. Users with a count of 0 are ignored.
        level: The confidence level.

    Returns:
        The mean difference and its interval, which is unbounded for fewer than two users.
    """
    weights = np.ones(len(first)) if counts is None else counts
    differences, user_count = (first - second)[weights > 0], int(np.count_nonzero(weights))
    estimate = float(differences.sum() / max(weights.sum(), 1))
    if user_count < 2:
        return ConfidenceInterval(estimate, -np.inf, np.inf)
    sum_of_squares = (
        np.sum((differences - estimate * weights[weights > 0]) ** 2) * user_count / (user_count - 1)
    )
    margin = float(stdtrit(user_count - 1, (1 + level) / 2) * np.sqrt(sum_of_squares) / weights.sum())
    return ConfidenceInterval(estimate, estimate - margin, estimate + margin)
