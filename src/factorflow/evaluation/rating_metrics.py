"""Rating metrics on a test set: prediction errors, and the coverage of prediction intervals."""

from dataclasses import dataclass

import numpy as np

from factorflow.data.block import Block
from factorflow.data.dataset import Dataset
from factorflow.data.statistics import RatingScale
from factorflow.models.base import Predictor
from factorflow.recommender.calibration import predict_block
from factorflow.recommender.fold_in import CompositeScorer
from factorflow.recommender.recommender import Recommender

HISTOGRAM_BINS = 41

INTERVAL_LEVELS = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95])


@dataclass(frozen=True)
class RatingErrors:
    """Sums of prediction errors. The first three fields have an element for each test user, for paired
    tests."""

    counts: np.ndarray
    absolute: np.ndarray
    squared: np.ndarray
    unknown_items: np.ndarray
    """The number of ratings of unknown items, and the sum of their absolute errors."""
    histogram: np.ndarray
    """Counts of prediction − rating, in the bins of `compute_histogram_edges`."""

    @property
    def mae(self) -> float:
        return float(self.absolute.sum() / self.counts.sum())

    @property
    def rmse(self) -> float:
        return float(np.sqrt(self.squared.sum() / self.counts.sum()))

    def merge(self, other: RatingErrors) -> RatingErrors:
        """Combines these errors with `other`, those of the next block of users."""
        return RatingErrors(
            np.concatenate([self.counts, other.counts]),
            np.concatenate([self.absolute, other.absolute]),
            np.concatenate([self.squared, other.squared]),
            self.unknown_items + other.unknown_items,
            self.histogram + other.histogram,
        )


def compute_rating_errors(scorer: Predictor, train: Dataset, test: Dataset) -> RatingErrors:
    """Returns the errors on `test` of a `scorer` that was fitted on `train`."""
    users, items = train.users.find_indices(test.users), train.items.find_indices(test.items)
    return compute_indexed_errors(scorer, train.summary.scale, users, items, test)


def compute_indexed_errors(
    scorer: Predictor, scale: RatingScale, users: np.ndarray, items: np.ndarray, test: Dataset
) -> RatingErrors:
    """Returns the errors of `scorer` on `test`, with predictions clipped to `scale`.

    `users` and `items` map the indices of `test` to those of `scorer`, with −1 for an unknown id.
    """
    return test.by_user.reduce(RatingErrors.merge, _compute_block_errors, scorer, scale, users, items)


def compute_histogram_edges(scale: RatingScale) -> np.ndarray:
    """Returns bin edges that span plus and minus the width of `scale`."""
    return np.linspace(-1, 1, HISTOGRAM_BINS + 1) * (scale.max_rating - scale.min_rating or 1)


def _compute_block_errors(
    block: Block, scorer: Predictor, scale: RatingScale, users: np.ndarray, items: np.ndarray
) -> RatingErrors:
    columns = items[block.matrix.indices]
    signed = scale.clip(predict_block(block, scorer, users, items)) - block.matrix.data.astype(np.float64)
    absolute, edges = np.abs(signed), compute_histogram_edges(scale)
    return RatingErrors(
        block.counts,
        block.sum_rows(absolute),
        block.sum_rows(signed**2),
        np.array([np.sum(columns < 0), absolute[columns < 0].sum()]),
        np.histogram(signed, HISTOGRAM_BINS, (edges[0], edges[-1]))[0],
    )


def compute_interval_coverage(recommender: Recommender, test: Dataset) -> np.ndarray | None:
    """Returns the fraction of `test` ratings inside the prediction interval at each of INTERVAL_LEVELS.

    Returns None if the model has neither a predictive variance nor a calibration.
    """
    users, items = recommender.users.find_indices(test.users), recommender.items.find_indices(test.items)
    scorer, calibration = recommender.rating_scorer, recommender.calibration
    if scorer.predict_variance(users[:1], items[:1]) is not None:
        half_widths = None
    elif calibration is not None:
        counts = recommender.histories.get_counts(users)
        half_widths = np.array(
            [calibration.compute_half_widths(counts, level) for level in INTERVAL_LEVELS], np.float32
        )
    else:
        return None
    return test.by_user.sum(_count_covered, scorer, recommender.scale, users, items, half_widths) / len(test)


def _count_covered(
    block: Block,
    scorer: CompositeScorer,
    scale: RatingScale,
    users: np.ndarray,
    items: np.ndarray,
    half_widths: np.ndarray | None,
) -> np.ndarray:
    """Counts the ratings of `block` inside the interval at each of INTERVAL_LEVELS.

    `half_widths` is (levels, test users), or None to derive the intervals from the predictive variance.
    """
    errors = np.abs(scale.clip(predict_block(block, scorer, users, items)) - block.matrix.data)
    if half_widths is not None:
        return np.array([np.sum(errors <= np.repeat(row[block.rows], block.counts)) for row in half_widths])
    pairs = np.repeat(users[block.rows], block.counts), items[block.matrix.indices]
    errors /= np.sqrt(np.asarray(scorer.predict_variance(*pairs, block.times)))
    return np.array(
        [np.sum(errors <= z_score) for z_score in scorer.trained.compute_interval_z_scores(INTERVAL_LEVELS)]
    )
