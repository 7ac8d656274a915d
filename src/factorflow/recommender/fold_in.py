"""Fold-in: adds users, items and ratings to a fitted model without retraining it (Sarwar et al., 2002).

Folded-in users are kept in segments of geometrically decreasing size. A call fits its own users and merges
the segments that are not much larger, so a chain of calls with n events in total costs O(n log n).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from factorflow.data.block import build_csr, filter_entries
from factorflow.data.dataset import Dataset
from factorflow.data.events import EventEntries, Events
from factorflow.data.splits import NO_TIME
from factorflow.data.vocabulary import SegmentedVocabulary, Vocabulary
from factorflow.models.base import Scorer
from factorflow.models.matrices import mask_indices, truncate_columns
from factorflow.serialization import Serializable, stored_as

MIN_SEGMENT_EVENTS, SEGMENT_SIZE_RATIO = 20_000, 8


@dataclass(frozen=True)
class CompositeScorer(Serializable, kind="all-scorers"):
    """Dispatches each (user, item) pair to the scorer of the trained users or of the folded-in users."""

    trained: Scorer = stored_as("trained")
    user_count: int = stored_as("users_reached")
    """The number of users that `trained` covers. It gets a larger index as UNKNOWN."""
    item_count: int = stored_as("items_reached")
    """The number of items that both scorers cover. They get a larger index as UNKNOWN."""
    first_folded_user: int = stored_as("first_folded")
    """The recommender's index of user 0 of `folded`."""
    folded: Scorer | CompositeScorer | None = stored_as("folded", default=None)
    """It is composite where `CompositeHistory.folded` is, with the same segments."""

    def predict(self, users: np.ndarray, items: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
        """Returns `Scorer.predict` of each pair."""
        return self._dispatch("predict", users, items, times)

    def predict_variance(
        self, users: np.ndarray, items: np.ndarray, times: np.ndarray | None = None
    ) -> np.ndarray | None:
        """Returns `Scorer.predict_variance` of each pair."""
        return self._dispatch("predict_variance", users, items, times)

    def explain(self, user: int, history: csr_array, item: int) -> np.ndarray:
        """Returns `Scorer.explain`, with a contribution of 0 from each item that is not covered."""
        contributions, is_covered = np.zeros(history.nnz), history.indices < self.item_count
        if item < self.item_count and is_covered.any():
            scorer: Scorer | CompositeScorer = self.trained
            if self.folded is not None and user >= self.first_folded_user:
                scorer, user = self.folded, user - self.first_folded_user
            contributions[is_covered] = scorer.explain(user, truncate_columns(history, self.item_count), item)
        return contributions

    def with_folded_users(self, rows: csr_array, kept_sizes: Sequence[int] = ()) -> CompositeScorer:
        """Returns a copy in which the users of `rows` replace the folded-in users.

        The first segments stay. `kept_sizes` has the number of users in each of them.
        """
        folded: Scorer | CompositeScorer = self.trained.fold_in(truncate_columns(rows, self.item_count))
        for segment, size in reversed(list(zip(self._iterate_segments(), kept_sizes, strict=False))):
            folded = CompositeScorer(segment, size, self.item_count, size, folded)
        return replace(self, folded=folded)

    def with_items(self, rows: csr_array, trained_users: np.ndarray) -> CompositeScorer:
        """Returns a copy that covers every column of `rows`, or self if the model cannot fold in items.

        Args:
            rows: The complete histories of the users who rated the new items.
            trained_users: The index of each row's user among the trained users, or UNKNOWN.
        """
        columns = transpose_columns(rows, self.item_count)
        # Only trained users have parameters against which a new item can be fitted.
        users = trained_users[columns.indices]
        columns = filter_entries((users >= 0) & (users < self.user_count), columns, users, self.user_count)
        extended = self.trained.with_items(columns)
        return replace(self, trained=extended, item_count=rows.shape[1]) if extended else self

    def without_user(self, user: int) -> CompositeScorer:
        """Returns a copy without `user`, and without `folded`, which may share the arrays of `trained`."""
        is_covered = user < self.user_count
        return replace(
            self,
            trained=self.trained.without_user(user) if is_covered else self.trained,
            user_count=self.user_count - is_covered,
            first_folded_user=self.first_folded_user - (user < self.first_folded_user),
            folded=None,
        )

    def _iterate_segments(self) -> Iterator[Scorer]:
        if isinstance(self.folded, CompositeScorer):
            yield self.folded.trained
            yield from self.folded._iterate_segments()
        elif self.folded is not None:
            yield self.folded

    def _dispatch(
        self, method: str, users: np.ndarray, items: np.ndarray, times: np.ndarray | None
    ) -> np.ndarray:
        items = mask_indices(items, self.item_count)
        values = getattr(self.trained, method)(mask_indices(users, self.user_count), items, times)
        if self.folded is None or values is None:
            return values
        if (is_folded := users >= self.first_folded_user).any():
            values[is_folded] = getattr(self.folded, method)(
                users[is_folded] - self.first_folded_user,
                items[is_folded],
                None if times is None else times[is_folded],
            )
        return values


def count_kept_segments(segment_event_counts: Sequence[int], new_event_count: int) -> int:
    """Returns how many of the oldest segments stay apart from the one that gets the new events."""
    kept_count = len(segment_event_counts)
    for event_count in reversed(segment_event_counts):
        if event_count >= max(MIN_SEGMENT_EVENTS, SEGMENT_SIZE_RATIO * new_event_count):
            break
        kept_count, new_event_count = kept_count - 1, new_event_count + event_count
    return kept_count


def list_entries(
    data: Dataset, users: Vocabulary, items: SegmentedVocabulary, default_time: int | None
) -> list[EventEntries]:
    """Returns the events of `data`, indexed by `users` and `items`. See `set_default_time`."""
    rows, item_indices = users.find_indices(data.users), items.find_indices(data.items)
    return [
        set_default_time(block.get_events().map_items(item_indices), default_time).to_entries(
            rows[block.rows]
        )
        for block in data.by_user.collect(lambda block: block)
    ]


def set_default_time(events: Events, default_time: int | None) -> Events:
    """Gives `default_time` to each event without a time. If that is None, only the events' order is kept."""
    if default_time is None:
        return replace(events, times=None)
    is_missing = (times := events.get_times()) == NO_TIME
    if events.times is not None and not is_missing.any():
        return events
    return replace(events, times=np.where(is_missing, default_time, times))


def transpose_columns(rows: csr_array, first_column: int) -> csr_array:
    """Returns the transpose of the columns of `rows` from `first_column` on."""
    columns = rows[:, first_column:].T.tocsr()
    return build_csr(columns.indptr, columns.indices, columns.data, rows.shape[0])
