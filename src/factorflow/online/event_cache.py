"""A server's copy of the events after a watermark, by user, in bounded memory.

While all of those events fit, no request reads the database. Past the limit, the least recently updated users
are evicted, and read again on demand.
"""

import marshal
import sys
from collections import OrderedDict, defaultdict

from factorflow.online.stream import EventRow, Stream, StreamPosition, get_last_sequence, is_storable_text

MAX_CACHE_BYTES = 128 * 2**20
MAX_EVENTS_PER_USER = 1_000
PAGE_ROW_COUNT = 1_000
USER_OVERHEAD_BYTES = 420
"""The size of a user's entry without the id and the rows. It includes the dict's spare slots."""

type _Entry = tuple[bytes, bool]
"""A user's marshalled rows in sequence order, and whether those are all of them.

As objects, the rows would take four times the memory, and evicting them would fragment the heap.
"""
_ABSENT: _Entry = (marshal.dumps(()), False)


class EventCache:
    """Only one thread may call the methods that read the database. Any thread may call `get_rows`."""

    def __init__(self, stream: Stream, watermark: int, position: StreamPosition) -> None:
        """Starts empty at `position`. `backfill_page` then adds the events between `watermark` and there."""
        self.watermark, self.position, self.size_bytes = watermark, position, 0
        self._stream = stream
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._backfill_until = position.last_event_sequence
        self._has_evicted = False

    @property
    def needs_backfill(self) -> bool:
        return self._backfill_until > self.watermark and not self._has_evicted

    @property
    def is_complete(self) -> bool:
        """Whether it holds every user's events."""
        return self._backfill_until <= self.watermark and not self._has_evicted

    def get_rows(self, user: str) -> tuple[tuple[EventRow, ...], bool]:
        """Returns the cached events of `user`, and False if `load_user` may find more."""
        was_complete = self.is_complete  # another thread can change it in either direction during the lookup
        encoded_rows, is_user_complete = self._entries.get(user, _ABSENT)
        rows = tuple(map(EventRow._make, marshal.loads(encoded_rows)))
        return rows, is_user_complete or (was_complete and self.is_complete)

    def can_advance(self, watermark: int, position: StreamPosition) -> bool:
        """Returns False after a deletion, a restore or a change of watermark, which need a new cache."""
        return (
            watermark == self.watermark
            and position.last_deletion_sequence == self.position.last_deletion_sequence
            and position.last_event_sequence >= self.position.last_event_sequence
        )

    def advance(self, position: StreamPosition) -> None:
        """Appends the events up to `position`."""
        after = max(self.watermark, self.position.last_event_sequence)
        for page in self._stream.iterate_events(after, position.last_event_sequence, PAGE_ROW_COUNT):
            for user, new_rows in _group_by_user(page).items():
                rows, is_user_complete = self.get_rows(user)
                self._store_rows(user, (*rows, *new_rows), is_user_complete)
            # Recorded after each page, so that a retry after an error appends no event twice.
            self.position = self.position._replace(last_event_sequence=get_last_sequence(page))
        self.position = position

    def backfill_page(self) -> None:
        """Prepends the newest events that precede the cached ones."""
        page = self._stream.read_events(
            self.watermark, self._backfill_until, PAGE_ROW_COUNT, newest_first=True
        )
        for user, earlier_rows in _group_by_user(page[::-1]).items():
            rows, is_user_complete = self.get_rows(user)
            if not (is_user_complete or self._has_evicted):
                self._store_rows(user, (*earlier_rows, *rows), False)
        self._backfill_until = get_last_sequence(page) - 1 if len(page) == PAGE_ROW_COUNT else self.watermark

    def load_user(self, user: str) -> tuple[EventRow, ...]:
        """Returns the events of `user`, which are read from the database unless all are cached."""
        rows, is_user_complete = self.get_rows(user)
        if not is_user_complete and is_storable_text(user):
            until = self.position.last_event_sequence
            page = self._stream.read_events(
                self.watermark, until, MAX_EVENTS_PER_USER, newest_first=True, user=user
            )
            self._store_rows(user, rows := tuple(row for _, row in reversed(page)), True)
        return rows

    def _store_rows(self, user: str, rows: tuple[EventRow, ...], is_user_complete: bool) -> None:
        entry = marshal.dumps(list(map(tuple, rows[-MAX_EVENTS_PER_USER:]))), is_user_complete
        if previous := self._entries.get(user):
            self.size_bytes -= _measure_entry(user, previous)
        self._entries[user] = entry
        self._entries.move_to_end(user)
        self.size_bytes += _measure_entry(user, entry)
        while self.size_bytes > MAX_CACHE_BYTES:
            self._has_evicted = True
            self.size_bytes -= _measure_entry(*self._entries.popitem(last=False))


def _measure_entry(user: str, entry: _Entry) -> int:
    return USER_OVERHEAD_BYTES + sys.getsizeof(user) + len(entry[0])


def _group_by_user(page: list[tuple[str, EventRow]]) -> dict[str, list[EventRow]]:
    groups = defaultdict(list)
    for user, row in page:
        groups[user].append(row)
    return groups
