"""Each user's history, stored in a few bytes per event."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from factorflow.data.block import Block, build_csr
from factorflow.data.dataset import Dataset
from factorflow.data.events import Events, EventWeights
from factorflow.data.splits import NO_TIME
from factorflow.data.statistics import MAX_LEVELS
from factorflow.data.vocabulary import UNKNOWN
from factorflow.linalg.segments import counts_to_indptr, expand_ranges
from factorflow.models.matrices import mask_indices
from factorflow.serialization import Serializable, stored_as


@dataclass(frozen=True)
class EventDetails(Serializable, kind="event-details", since=2):
    """The time and the type of each event of `Histories`."""

    has_ratings: bool = stored_as("has_ratings")
    times: np.ndarray | None = stored_as("times")
    """Seconds after `time_origin`, with 0 for NO_TIME. If `time_origin` is None, as in `Events`."""
    time_origin: int | None = stored_as("time_origin")
    types: np.ndarray | None = stored_as("types")
    event_weights: EventWeights = stored_as("event_weights")

    def take(self, indices: np.ndarray) -> EventDetails:
        times, types = (None if array is None else array[indices] for array in (self.times, self.types))
        return EventDetails(self.has_ratings, times, self.time_origin, types, self.event_weights)

    def decode_times(self) -> np.ndarray | None:
        if self.times is None or self.time_origin is None:
            return self.times
        return np.where(self.times, self.times.astype(np.int64) + self.time_origin, NO_TIME)


@dataclass(frozen=True)
class Histories(Serializable, kind="histories"):
    """A row for each user, whose arrays may have narrow integer types.

    With `details`, a row holds events in time order. Without, it holds one aggregated entry for each item.
    """

    indptr: np.ndarray = stored_as("starts")
    items: np.ndarray = stored_as("items")
    values: np.ndarray = stored_as("values")
    """Indices into `levels`, or the values themselves if `levels` is None."""
    levels: np.ndarray | None = stored_as("levels", default=None)
    """The distinct values in ascending order. None if there are too many to index with one byte."""
    details: EventDetails | None = stored_as("details", default=None, since=2)

    @classmethod
    def from_dataset(cls, data: Dataset, unrated_user_count: int = 0) -> Histories:
        """Builds a row for each user of `data`, followed by `unrated_user_count` empty rows."""
        summary = data.summary
        levels = None if summary.histogram is None else np.array(list(summary.histogram), np.float32)
        if data.has_events:
            levels = data.by_user.reduce(np.union1d, _find_levels)
            levels = levels if len(levels) <= MAX_LEVELS else None
        time_range = summary.time_range if data.has_events else None
        items, values, times, types = (
            None if chunks[0] is None else np.concatenate(chunks)
            for chunks in zip(*data.by_user.collect(_compress_block, levels, time_range), strict=True)
        )
        assert items is not None
        assert values is not None
        indptr = counts_to_indptr(np.pad(summary.user_event_counts, (0, unrated_user_count)))
        details = EventDetails(
            data.has_ratings, times, time_range and time_range[0] - 1, types, data.event_weights
        )
        return cls(indptr, items, values, levels, details if data.has_events else None)

    @classmethod
    def from_events(cls, events: Events, *, has_ratings: bool) -> Histories:
        details = EventDetails(has_ratings, events.times, None, events.types, events.event_weights)
        return cls(events.indptr, events.items, events.values, None, details)

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def get_counts(self, users: np.ndarray) -> np.ndarray:
        """Returns the length of the history of each of `users`, which is 0 for UNKNOWN."""
        return np.where(users < 0, 0, self.indptr[users + 1] - self.indptr[users])

    def get_events(self, users: np.ndarray) -> Events:
        """Returns a row for each of `users`. The row of UNKNOWN is empty."""
        indptr, indices = expand_ranges(self.indptr[users], self.get_counts(users))
        items = self.items[indices].astype(np.int32, copy=False)
        values = self.values[indices] if self.levels is None else self.levels[self.values[indices]]
        if self.details is None:
            return Events(indptr, items, values)
        details = self.details.take(indices)
        return Events(indptr, items, values, details.decode_times(), details.types, details.event_weights)

    def without_user(self, user: int) -> Histories:
        retained = np.delete(np.arange(len(self.items)), slice(*self.indptr[user : user + 2]))
        indptr = counts_to_indptr(np.delete(np.diff(self.indptr), user))
        details = self.details and self.details.take(retained)
        return Histories(indptr, self.items[retained], self.values[retained], self.levels, details)


def _find_levels(block: Block) -> np.ndarray:
    return np.unique(block.get_events().values)[: MAX_LEVELS + 1]


def _compress_block(
    block: Block, levels: np.ndarray | None, time_range: tuple[int, int] | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, np.ndarray | None]:
    """Returns the items, values, times and types of `block` in their narrowest types."""
    events, times = block.get_events(), None
    values = events.values if levels is None else np.searchsorted(levels, events.values).astype(np.uint8)
    if time_range is not None:
        origin = time_range[0] - 1
        times = (np.maximum(events.get_times(), origin) - origin).astype(
            np.min_scalar_type(time_range[1] - origin)
        )
    return events.items.astype(np.min_scalar_type(block.matrix.shape[1])), values, times, events.types


@dataclass(frozen=True)
class CompositeHistory(Serializable, kind="all-histories"):
    """The histories of the trained users, followed in index order by those of the folded-in users.

    After many fold-ins, `folded` is itself composite: its `trained` is the oldest segment of folded-in users.
    """

    trained: Histories = stored_as("trained")
    folded: Histories | CompositeHistory | None = stored_as("folded", default=None)

    @property
    def folded_segments(self) -> list[Histories]:
        """The segments of folded-in users, oldest first."""
        if isinstance(self.folded, CompositeHistory):
            return [self.folded.trained, *self.folded.folded_segments]
        return [] if self.folded is None else [self.folded]

    @property
    def has_details(self) -> bool:
        """Whether some histories hold events that are not aggregated."""
        return self._details is not None

    @property
    def event_weights(self) -> EventWeights:
        """The weight of each event type that the training data or its settings named."""
        return {} if self.trained.details is None else self.trained.details.event_weights

    def get_counts(self, users: np.ndarray) -> np.ndarray:
        """Returns the length of the history of each of `users`, which is 0 for UNKNOWN."""
        if self.folded is None:
            return self.trained.get_counts(users)
        trained, folded = self._split_indices(users)
        return self.trained.get_counts(trained) + self.folded.get_counts(folded)

    def get_events(self, users: np.ndarray) -> Events:
        """Returns a row for each of `users`. The row of UNKNOWN is empty."""
        if self.folded is None:
            return self.trained.get_events(users)
        trained, folded = self._split_indices(users)
        if (trained < 0).all():
            return self.folded.get_events(folded)
        if (folded < 0).all():
            return self.trained.get_events(trained)
        return self.trained.get_events(trained).merge(self.folded.get_events(folded))

    def get_rows(self, users: np.ndarray, item_count: int) -> csr_array:
        """Returns the (len(users), item_count) aggregated histories of `users`."""
        events = self.get_events(users)
        if details := self._details:
            events = events.aggregate(item_count, has_ratings=details.has_ratings)
        return build_csr(events.indptr, events.items, events.values, item_count)

    def with_folded_users(
        self, events: Events, item_count: int, kept_count: int = 0, *, has_ratings: bool
    ) -> CompositeHistory:
        """Returns a copy in which `events` replace all but the first `kept_count` folded-in segments."""
        if self.trained.details is not None:
            folded: Histories | CompositeHistory = Histories.from_events(events, has_ratings=has_ratings)
        else:
            pairs = events.aggregate(item_count, has_ratings=has_ratings)
            folded = Histories(pairs.indptr, pairs.items, pairs.values)
        for segment in reversed(self.folded_segments[:kept_count]):
            folded = CompositeHistory(segment, folded)
        return CompositeHistory(self.trained, folded)

    def without_user(self, user: int) -> CompositeHistory:
        if self.folded is None or user < len(self.trained):
            return replace(self, trained=self.trained.without_user(user))
        return replace(self, folded=self.folded.without_user(user - len(self.trained)))

    @property
    def _details(self) -> EventDetails | None:
        return self.trained.details or (self.folded.details if isinstance(self.folded, Histories) else None)

    def _split_indices(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of `users` in `trained` and in `folded`, with UNKNOWN where they are absent."""
        return mask_indices(users, len(self.trained)), np.maximum(users - len(self.trained), UNKNOWN)
