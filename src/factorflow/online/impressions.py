"""Stores served lists, and enrols their users in the A/B test that served them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from factorflow.online.daily_metrics import DAY_MS, increment_daily_counts
from factorflow.online.database import insert_new_rows
from factorflow.online.stream import Stream
from factorflow.online.tables import impressions, participants
from factorflow.tracking.ab_test import AbTest

ITEM_SEPARATOR = "\x1f"
_IMPRESSION_COLUMNS = "name, request_id, timestamp_ms, model_name, version, user_id, test_id, item_ids"
_PARTICIPANT_COLUMNS = "name, user_id, test_id, timestamp_ms, version, goal"


class Impression(NamedTuple):
    """One served list."""

    request_id: str
    timestamp_ms: int
    model_name: str
    version: str
    user_id: str | None
    test: AbTest | None
    """The test that chose `version` for `user_id`."""
    item_ids: str
    """The result of `encode_items`."""


def encode_items(items: Iterable[str]) -> str:
    """Joins `items` with a separator on both sides of each, so that SQL can test membership by substring."""
    return f"{ITEM_SEPARATOR}{ITEM_SEPARATOR.join(items)}{ITEM_SEPARATOR}".replace("\0", "")


def write_impressions(stream: Stream, batch: Sequence[Impression]) -> None:
    """Commits `batch`, except for suppressed users. Repeating the call with that batch changes nothing."""
    with stream.lock() as (connection, position):
        if suppressed := stream.get_suppression_list(connection, position):
            batch = [row for row in batch if row.user_id is None or row.user_id not in suppressed]
        if not batch or _is_stored(stream, connection, batch[0]):
            return
        impression_rows = [
            (stream.name, request_id, timestamp_ms, model_name, version, user, test and test.id, item_ids)
            for request_id, timestamp_ms, model_name, version, user, test, item_ids in batch
        ]
        insert_new_rows(connection, impressions, _IMPRESSION_COLUMNS, impression_rows)
        participant_rows = [
            (stream.name, row.user_id, row.test.id, row.timestamp_ms, row.version, row.test.goal)
            for row in batch
            if row.test
        ]
        insert_new_rows(connection, participants, _PARTICIPANT_COLUMNS, participant_rows)
        list_counts = Counter((row.model_name, row.version, row.timestamp_ms // DAY_MS) for row in batch)
        increment_daily_counts(stream, connection, "list_count", list_counts)


def _is_stored(stream: Stream, connection: sa.Connection, impression: Impression) -> bool:
    """A commit can succeed although the connection fails before it is acknowledged."""
    query = sa.select(impressions.c.request_id).filter_by(name=stream.name, request_id=impression.request_id)
    return connection.execute(query).first() is not None
