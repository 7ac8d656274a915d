"""Calibration: the distribution of a rating model's errors on ratings that it was not fitted on."""

from dataclasses import dataclass

import numpy as np

from factorflow.data.block import Block
from factorflow.data.dataset import Dataset
from factorflow.data.splits import HashRangeFilter, build_validation_filter
from factorflow.models.base import Model, Predictor
from factorflow.serialization import Serializable, stored_as

USER_GROUPS = {"unknown": 0, "1_to_4": 1, "5_to_19": 5, "20_to_99": 20, "100_plus": 100}
"""The minimum number of ratings of a user in each group."""
QUANTILE_LEVELS = np.linspace(0, 1, 201)
MIN_GROUP_ERROR_COUNT = 200
"""A group with fewer validation errors gets the quantiles of all groups' errors."""
MAX_VALIDATION_RATINGS = 500_000


@dataclass(frozen=True)
class Calibration(Serializable, kind="calibration"):
    """Empirical prediction intervals, and a curve from predicted rating to probability of relevance."""

    quantiles: np.ndarray = stored_as("quantiles")
    """(USER_GROUPS, QUANTILE_LEVELS) quantiles of the absolute error."""
    predictions: np.ndarray = stored_as("predictions")
    """The mean predicted rating of each bin, ascending."""
    relevance_rates: np.ndarray = stored_as("like_rates")
    """The fraction of each bin's true ratings that were relevant."""

    @classmethod
    def fit(cls, model: Model, data: Dataset, seed: int) -> Calibration:
        """Fits `model` on `data` without a validation set, and measures its errors on that set."""
        validation_filter, scale = build_validation_filter(seed), data.summary.scale
        sample_filter = HashRangeFilter(0, 10 * MAX_VALIDATION_RATINGS / len(data), seed, salt="calibration")
        train, validation = data.filter(~validation_filter), data.filter(validation_filter & sample_filter)
        if not len(train) or not len(validation):  # with so few ratings, an interval spans the scale
            widths = np.full((len(USER_GROUPS), len(QUANTILE_LEVELS)), scale.max_rating - scale.min_rating)
            return cls(widths, np.array([scale.min_rating, scale.max_rating]), np.array([0.0, 1.0]))
        if getattr(model, "k", 0) > min(train.shape):
            model = model.model_copy(update={"k": min(train.shape)})
        scorer = model.fit(train, np.random.default_rng(seed))
        users, items = train.users.find_indices(validation.users), train.items.find_indices(validation.items)
        predicted = scale.clip(
            np.concatenate(validation.by_user.collect(predict_block, scorer, users, items))
        )
        ratings = validation.matrix().data
        user_groups = get_user_groups(np.where(users < 0, 0, train.summary.user_counts[users]))
        errors, groups = np.abs(predicted - ratings), np.repeat(user_groups, validation.summary.user_counts)
        samples = (errors[groups == group] for group in range(len(USER_GROUPS)))
        quantiles = [
            np.quantile(sample if len(sample) >= MIN_GROUP_ERROR_COUNT else errors, QUANTILE_LEVELS)
            for sample in samples
        ]
        return cls(np.array(quantiles), *_fit_relevance_curve(predicted, ratings > scale.relevance_threshold))

    def compute_half_widths(self, rating_counts: np.ndarray, level: float) -> np.ndarray:
        """Returns the half-width of the interval with coverage `level`, for users with `rating_counts`."""
        widths = np.array([np.interp(level, QUANTILE_LEVELS, row) for row in self.quantiles])
        return widths[get_user_groups(rating_counts)]

    def predict_relevance(self, predicted: np.ndarray) -> np.ndarray:
        """Returns the probability that the true rating is relevant, for each `predicted` rating."""
        return np.interp(predicted, self.predictions, self.relevance_rates)


def _fit_relevance_curve(predicted: np.ndarray, is_relevant: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean prediction and the smoothed, monotonic relevance rate of equal-sized bins."""
    bins = np.array_split(np.argsort(predicted), min(int(np.sqrt(len(predicted)) / 3) + 1, 50))
    rates = np.sort([(is_relevant[indices].sum() + 0.5) / (len(indices) + 1) for indices in bins])
    return np.array([predicted[indices].mean() for indices in bins]), rates


def get_user_groups(rating_counts: np.ndarray) -> np.ndarray:
    """Returns the index in USER_GROUPS for each of the users' `rating_counts`."""
    return np.digitize(rating_counts, list(USER_GROUPS.values())) - 1


def predict_block(block: Block, scorer: Predictor, users: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Predicts each entry of `block`. `users` and `items` map its dataset's indices to those of `scorer`."""
    return scorer.predict(
        np.repeat(users[block.rows], block.counts), items[block.matrix.indices], block.times
    )
