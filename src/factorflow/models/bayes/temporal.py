"""Temporal effects (Koren, 2009): drift of user and item biases, and per-day and per-session user biases.

Each of the four is a term `effects[slot] × loading`. `TimeBins` maps each rating to its slot and loading.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from factorflow.data.block import Block
from factorflow.data.dataset import Dataset
from factorflow.data.splits import NO_TIME
from factorflow.serialization import Serializable, stored_as

SECONDS_PER_YEAR = 365 * 86_400
DRIFT_POWER = 0.4
PERIODS = (86_400, 900)  # seconds in a day, and in a session
MAX_PERIODS_PER_USER = 16
USER_DRIFT, ITEM_DRIFT, DAY_BIAS, SESSION_BIAS = range(4)
PERIOD_BIASES = (DAY_BIAS, SESSION_BIAS)
_PERIOD_BITS = 32


class Term(NamedTuple):
    """One temporal term, evaluated for some ratings."""

    slots: np.ndarray
    """For each rating, an index into the term's effects, or −1 if it has none."""
    loadings: np.ndarray
    """The multiplier of each rating's effect, 0 where there is no effect."""


@dataclass(frozen=True)
class TimeBins(Serializable, kind="calendar"):
    """Maps a (user, item, time) triple to a slot and a loading in each temporal term."""

    user_spans: np.ndarray = stored_as("user_spans")
    """(users, 3): the first, mean and last time of each user's ratings, in years."""
    item_spans: np.ndarray = stored_as("item_spans")
    period_keys: tuple[np.ndarray, ...] = stored_as("mood_keys")
    """For each of PERIODS, the sorted keys of the (user, period) pairs that have a bias."""

    @classmethod
    def from_dataset(cls, data: Dataset) -> Self | None:
        """Builds the bins from the timestamps of `data`. Returns None if no rating has a timestamp."""
        spans, *keys = map(
            np.concatenate, zip(*data.by_user.collect(_compute_spans_and_periods), strict=True)
        )
        if not len(keys[0]):
            return None
        return cls(spans, np.concatenate(data.by_item.collect(_compute_spans)), tuple(keys))

    @property
    def slot_counts(self) -> list[int]:
        """The number of slots in each term."""
        return [len(self.user_spans), len(self.item_spans), *map(len, self.period_keys)]

    def compute_terms(self, users: np.ndarray, items: np.ndarray, times: np.ndarray | None) -> list[Term]:
        """Returns the four terms for each (user, item, time) triple.

        A missing time means now: each drift has its final value, and no period bias applies.
        """
        years = np.inf if times is None else np.where(times == NO_TIME, np.inf, times / SECONDS_PER_YEAR)
        period_terms = [
            _compute_period_term(*keys_and_period, users, times)
            for keys_and_period in zip(self.period_keys, PERIODS, strict=True)
        ]
        return [
            _compute_drift_term(self.user_spans, users, years),
            _compute_drift_term(self.item_spans, items, years),
            *period_terms,
        ]


@dataclass(frozen=True)
class TemporalEffects(Serializable, kind="timeline"):
    """The fitted temporal effects. Users and items that `time_bins` does not cover have none."""

    time_bins: TimeBins = stored_as("calendar")
    effects: tuple[np.ndarray, ...] = stored_as("effects")
    """For each term, a value for each slot, followed by a zero for slot −1."""
    variances: np.ndarray = stored_as("variances")
    """The prior variance of each term."""

    def compute_adjustments(
        self, users: np.ndarray, items: np.ndarray, times: np.ndarray | None
    ) -> tuple[np.ndarray, ...]:
        """Returns the shift of each latent score's mean, and the variance that unknown period biases add."""
        terms = self.time_bins.compute_terms(users, items, times)
        shifts = [
            effects[term.slots] * term.loadings for effects, term in zip(self.effects, terms, strict=True)
        ]
        variances = [
            self.variances[term_index] * (1 - terms[term_index].loadings) for term_index in PERIOD_BIASES
        ]
        return np.sum(shifts, axis=0), np.sum(variances, axis=0)

    def drop_users(self, start: int, stop: int) -> TemporalEffects:
        """Returns a copy without the users in [start, stop). The indices of later users decrease to match."""
        time_bins, effects, period_keys = self.time_bins, list(self.effects), []
        users = slice(start, min(stop, len(time_bins.user_spans)))
        effects[USER_DRIFT] = np.delete(effects[USER_DRIFT], users)
        for term_index, keys in zip(PERIOD_BIASES, time_bins.period_keys, strict=True):
            first, last = np.searchsorted(keys, np.array([start, stop], np.int64) << _PERIOD_BITS)
            period_keys.append(np.append(keys[:first], keys[last:] - (int(stop - start) << _PERIOD_BITS)))
            effects[term_index] = np.delete(effects[term_index], slice(first, last))
        spans = np.delete(time_bins.user_spans, users, axis=0)
        return TemporalEffects(
            TimeBins(spans, time_bins.item_spans, tuple(period_keys)), tuple(effects), self.variances
        )


def _compute_drift_term(spans: np.ndarray, rows: np.ndarray, years: np.ndarray | float) -> Term:
    """Returns the drift term, sign(Δt) |Δt|^DRIFT_POWER. It is constant outside the row's observed span."""
    known = (rows >= 0) & (rows < len(spans))
    loadings = np.zeros(len(rows), np.float32)
    first, mean, last = spans[rows[known]].T
    elapsed = np.clip(np.broadcast_to(years, rows.shape)[known], first, last) - mean
    loadings[known] = np.sign(elapsed) * np.abs(elapsed) ** DRIFT_POWER
    return Term(np.where(known, rows, -1), loadings)


def _compute_period_term(
    known_keys: np.ndarray, period: int, users: np.ndarray, times: np.ndarray | None
) -> Term:
    """Returns the term of the biases whose keys are `known_keys`, for periods of `period` seconds."""
    if times is None or not len(known_keys):
        return Term(np.full(len(users), -1), np.zeros(len(users), np.float32))
    keys = _encode_period_keys(users, times, period)
    slots = np.minimum(np.searchsorted(known_keys, keys), len(known_keys) - 1)
    found = (known_keys[slots] == keys) & (times != NO_TIME)
    return Term(np.where(found, slots, -1), found.astype(np.float32))


def _encode_period_keys(users: np.ndarray, times: np.ndarray, period: int) -> np.ndarray:
    """Packs the user index and the period number into one int64."""
    periods = np.clip(times // period + 2 ** (_PERIOD_BITS - 1), 0, 2**_PERIOD_BITS - 1).astype(np.int64)
    return (users.astype(np.int64) << _PERIOD_BITS) + periods


def _select_timestamped(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Returns the row and the time of each rating that has a timestamp."""
    if block.times is None:
        return np.empty(0, np.int32), np.empty(0, np.int64)
    has_time = block.times != NO_TIME
    return block.compute_entry_rows()[has_time], block.times[has_time]


def _compute_spans(block: Block) -> np.ndarray:
    """Returns (rows, 3): the first, mean and last time of each row's ratings, in years."""
    rows, times = _select_timestamped(block)
    present, starts, counts = np.unique(rows - block.start, return_index=True, return_counts=True)
    first, total, last = (
        ufunc.reduceat(times / SECONDS_PER_YEAR, starts) for ufunc in (np.minimum, np.add, np.maximum)
    )
    spans = np.zeros((block.matrix.shape[0], 3))
    spans[present] = np.column_stack([first, np.clip(total / counts, first, last), last])
    return spans


def _compute_spans_and_periods(block: Block) -> list[np.ndarray]:
    keys = (_encode_period_keys(*_select_timestamped(block), period) for period in PERIODS)
    return [_compute_spans(block), *map(_select_most_frequent_periods, keys)]


def _select_most_frequent_periods(keys: np.ndarray) -> np.ndarray:
    """Returns the sorted keys of each user's MAX_PERIODS_PER_USER periods with the most ratings.

    The limit bounds the model's size. Ties go to the later period.
    """
    keys, counts = np.unique(keys, return_counts=True)
    users = keys >> _PERIOD_BITS
    order = np.lexsort((-keys, -counts, users))
    ranks = np.arange(len(keys)) - np.searchsorted(users, users)
    return np.sort(keys[order[ranks < MAX_PERIODS_PER_USER]])
