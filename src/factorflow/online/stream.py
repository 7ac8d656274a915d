"""One recommender's events and item updates in the database, ordered by sequence numbers.

A write locks the recommender's row in `streams`, takes its numbers from that row, and holds the lock until it
commits. Numbers therefore become visible in ascending order, and a reader that has seen everything up to some
number can never miss a lower one. A database's own sequences lack this property.
"""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import batched
from typing import TYPE_CHECKING, Any, NamedTuple

import sqlalchemy as sa

from factorflow.online.database import TIMEOUT_SECONDS, Database, get_database, insert_new_rows
from factorflow.online.tables import USER_TABLES, events, item_updates, streams, suppression_lists
from factorflow.workspace.suppression_list import SuppressionList

if TYPE_CHECKING:
    from factorflow.recommender.recommender import Recommender

MAX_IDS_PER_STATEMENT = 5_000

type ItemUpdates = dict[str, dict[str, Any]]
"""Maps an item id to the new value of each updated column."""


class Event(NamedTuple):
    """The fields are named as the table's columns."""

    user_id: str
    item_id: str
    timestamp_ms: int
    event_type: str | None = None
    rating: float | None = None
    quantity: float | None = None
    event_id: str | None = None
    request_id: str | None = None


class EventRow(NamedTuple):
    """What ranking and training need of a stored event, apart from its user."""

    sequence: int
    item_id: str
    timestamp_ms: int
    event_type: str | None = None
    rating: float | None = None
    quantity: float | None = None
    event_id: str | None = None


_INSERTED_COLUMNS = ", ".join(("name", "sequence", *Event._fields))
_ROW_COLUMNS = events.c[EventRow._fields]


class StreamPosition(NamedTuple):
    """The latest sequence number of any kind and of each kind of write. Each is 0 before the first."""

    last_sequence: int = 0
    last_event_sequence: int = 0
    last_item_sequence: int = 0
    last_deletion_sequence: int = 0
    latest_timestamp_ms: int = 0
    """The greatest timestamp of any event."""

    def allocate_sequences(self, count: int) -> range:
        """Returns the next `count` sequence numbers.

        They start at the clock's microseconds or later, so that a model's watermark stays below new events
        after the database has been replaced or restored from a backup.
        """
        start = max(self.last_sequence + 1, time.time_ns() // 1000)
        return range(start, start + count)


_POSITION_COLUMNS = streams.c[StreamPosition._fields]
_SELECT_POSITION = sa.select(*_POSITION_COLUMNS).where(streams.c.name == sa.bindparam("name"))


class Stream:
    """Reads and writes the rows of the recommender `name`. Creating it does not access the database."""

    def __init__(self, name: str, database: Database | None = None) -> None:
        self.name, self.database = name, database or get_database()
        self._suppression_cache = (0, SuppressionList())
        self._lock_statement = (
            self.database.build_insert(streams)
            .values(name=name)
            .on_conflict_do_update(index_elements=["name"], set_={"name": name})
            .returning(*_POSITION_COLUMNS)
        )

    def read_position(self) -> StreamPosition:
        if not self.database.exists():
            return StreamPosition()
        with self.database.begin() as connection:
            return StreamPosition(*connection.execute(_SELECT_POSITION, {"name": self.name}).first() or ())

    def append_events(self, new_events: Sequence[Event]) -> int:
        """Commits `new_events`, except repeated event ids and suppressed users. Returns the number stored."""
        with self.lock() as (connection, position):
            if suppressed := self.get_suppression_list(connection, position):
                new_events = [event for event in new_events if event.user_id not in suppressed]
            sequences = position.allocate_sequences(len(new_events))
            rows = [
                (self.name, sequence, *event) for sequence, event in zip(sequences, new_events, strict=True)
            ]
            # The unique index drops repeated ids. To query them first, PostgreSQL would scan a new table.
            if stored := insert_new_rows(
                connection, events, _INSERTED_COLUMNS, rows, "sequence, timestamp_ms"
            ):
                last_sequence, latest_ms = map(max, zip(*stored, strict=True))
                self._advance(
                    connection,
                    range(sequences.start, last_sequence + 1),
                    "last_event_sequence",
                    latest_timestamp_ms=max(position.latest_timestamp_ms, latest_ms),
                )
        return len(stored)

    def read_events(
        self, after: int, until: int, limit: int, *, newest_first: bool = False, user: str | None = None
    ) -> list[tuple[str, EventRow]]:
        """Returns the user and the row of at most `limit` events with `after` < sequence <= `until`."""
        order = events.c.sequence.desc() if newest_first else events.c.sequence
        condition = self.match_events(after, until)
        if user is not None:
            # SQLite uses the index by user only where it covers the query, and would scan the whole range.
            sequences = sa.select(events.c.sequence).where(condition, events.c.user_id == user)
            sequences = sequences.order_by(order).limit(limit).correlate(None)
            condition = sa.and_(events.c.name == self.name, events.c.sequence.in_(sequences))
        query = sa.select(events.c.user_id, *_ROW_COLUMNS).where(condition).order_by(order).limit(limit)
        with self.database.begin() as connection:
            return [(user_id, EventRow(*row)) for user_id, *row in connection.execute(query).all()]

    def iterate_events(self, after: int, until: int, page_size: int) -> Iterator[list[tuple[str, EventRow]]]:
        """Yields all events with `after` < sequence <= `until`, in pages, without a long transaction."""
        while after < until and (page := self.read_events(after, until, page_size)):
            yield page
            after = get_last_sequence(page)

    def match_events(self, after: int, until: int) -> sa.ColumnElement[bool]:
        return sa.and_(events.c.name == self.name, events.c.sequence > after, events.c.sequence <= until)

    def update_items(self, updates: ItemUpdates) -> None:
        """Commits `updates`. A column that an item's update does not name keeps its earlier update."""
        with self.lock() as (connection, position):
            stored: ItemUpdates = {}
            for ids in batched(updates, MAX_IDS_PER_STATEMENT, strict=False):
                stored |= self._select_items(connection, item_updates.c.item_id.in_(ids))
            sequences = position.allocate_sequences(len(updates))
            rows = [
                {"item_id": item, "sequence": sequence, "attributes": stored.get(item, {}) | values}
                for (item, values), sequence in zip(updates.items(), sequences, strict=True)
            ]
            self._upsert_rows(connection, item_updates, rows)
            self._advance(connection, sequences, "last_item_sequence")

    def read_item_updates(self, after: int = 0) -> ItemUpdates:
        """Returns every updated column of the items whose last update has a sequence above `after`."""
        if not self.database.exists():
            return {}
        with self.database.begin() as connection:
            return self._select_items(connection, item_updates.c.sequence > after)

    def delete_users(self, users: Collection[str], suppressed: SuppressionList) -> int:
        """Erases the rows of `users`, and returns their number. Later writes drop those in `suppressed`."""
        if not self.database.exists():
            return 0
        storable_users = filter(is_storable_text, users)
        with self.lock() as (connection, position):
            self._merge_suppression_list(connection, suppressed)
            row_count = sum(
                self._delete_rows(connection, table, table.c.user_id.in_(ids))
                for ids in batched(storable_users, MAX_IDS_PER_STATEMENT, strict=False)
                for table in USER_TABLES
            )
            self._advance(connection, position.allocate_sequences(1), "last_deletion_sequence")
        self.database.erase_deleted_rows()
        return row_count

    def delete_before(self, timestamp_seconds: float) -> int:
        """Deletes the users' rows with a timestamp before `timestamp_seconds`, and returns their number."""
        if not self.database.exists():
            return 0
        with self.lock() as (connection, position):
            row_count = sum(
                self._delete_rows(connection, table, table.c.timestamp_ms < int(timestamp_seconds * 1000))
                for table in USER_TABLES
            )
            if row_count:
                self._advance(connection, position.allocate_sequences(1), "last_deletion_sequence")
        return row_count

    def suppress_users(self, suppressed: SuppressionList) -> None:
        """Makes later writes drop the users in `suppressed`, whose deletion may predate this database."""
        with self.lock() as (connection, position):
            if self._merge_suppression_list(connection, suppressed):
                self._advance(connection, position.allocate_sequences(1), "last_deletion_sequence")

    @contextmanager
    def lock(self) -> Iterator[tuple[sa.Connection, StreamPosition]]:
        """Starts a transaction that excludes this recommender's other writers until it commits."""
        with self.database.begin() as connection:
            if not self.database.is_sqlite:  # a frozen server must not keep the lock from the other ones
                connection.exec_driver_sql(
                    f"SET LOCAL idle_in_transaction_session_timeout = '{TIMEOUT_SECONDS}s'"
                )
            yield connection, StreamPosition(*connection.execute(self._lock_statement).one())

    def get_suppression_list(self, connection: sa.Connection, position: StreamPosition) -> SuppressionList:
        """Returns the users whose rows must not be stored. The arguments are those that `lock` yields."""
        sequence, suppressed = self._suppression_cache
        if sequence != position.last_deletion_sequence:
            suppressed = self._read_suppression_list(connection)
            self._suppression_cache = (position.last_deletion_sequence, suppressed)
        return suppressed

    def _read_suppression_list(self, connection: sa.Connection) -> SuppressionList:
        row = connection.execute(suppression_lists.select().filter_by(name=self.name)).first()
        return SuppressionList(row.digest_key, frozenset(row.digests)) if row else SuppressionList()

    def _merge_suppression_list(self, connection: sa.Connection, suppressed: SuppressionList) -> bool:
        """Returns whether the stored list changed. A list with another key replaces it."""
        stored = self._read_suppression_list(connection)
        known_digests = stored.digests if stored.key == suppressed.key else frozenset()
        if suppressed.digests <= known_digests:
            return False
        row = {"digest_key": suppressed.key, "digests": sorted(known_digests | suppressed.digests)}
        self._upsert_rows(connection, suppression_lists, [row])
        return True

    def _select_items(self, connection: sa.Connection, condition: sa.ColumnElement[bool]) -> ItemUpdates:
        query = item_updates.select().where(item_updates.c.name == self.name, condition)
        # With ORDER BY, SQLite would scan the index by sequence to find a few ids.
        rows = sorted(connection.execute(query).all(), key=lambda row: row.sequence)
        return {row.item_id: row.attributes for row in rows}

    def _upsert_rows(
        self, connection: sa.Connection, table: sa.Table, rows: Iterable[Mapping[str, Any]]
    ) -> None:
        insert = self.database.build_insert(table)
        values = {column.name: insert.excluded[column.name] for column in table.c if not column.primary_key}
        upsert = insert.on_conflict_do_update(index_elements=table.primary_key, set_=values)
        connection.execute(upsert, [{"name": self.name, **row} for row in rows])

    def _delete_rows(
        self, connection: sa.Connection, table: sa.Table, condition: sa.ColumnElement[bool]
    ) -> int:
        return connection.execute(table.delete().where(table.c.name == self.name, condition)).rowcount

    def _advance(self, connection: sa.Connection, sequences: range, column: str, **values: int) -> None:
        """Records the last of `sequences` in the columns `last_sequence` and `column`."""
        values |= dict.fromkeys(("last_sequence", column), sequences[-1])
        connection.execute(streams.update().where(streams.c.name == self.name).values(values))


def get_last_sequence(page: list[tuple[str, EventRow]]) -> int:
    _, row = page[-1]
    return row.sequence


def apply_item_updates(model: Recommender, updates: ItemUpdates) -> Recommender:
    """Returns `model` with `updates`. A value is skipped if its column now has another type."""
    if not updates:
        return model
    return model.update_items(
        [{"item": item, **values} for item, values in updates.items()], skip_invalid=True
    )


def list_stream_names() -> list[str]:
    """Returns the names that have rows in the database. Some may be those of served directories."""
    if not (database := get_database()).exists():
        return []
    with database.begin() as connection:
        return sorted(connection.scalars(sa.select(streams.c.name)))


def is_storable_text(text: str) -> bool:
    """Returns False if `text` has a NUL, which PostgreSQL rejects, or a surrogate, which is not UTF-8."""
    return "\0" not in text and (text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text))
