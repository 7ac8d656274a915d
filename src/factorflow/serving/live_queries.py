"""Validates events against a model, and turns a user's live events into the history of a ranking query."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from factorflow.data.events import EventEntries, Events
from factorflow.errors import InvalidInputError
from factorflow.online.stream import Event, EventRow
from factorflow.recommender.query import Queries
from factorflow.recommender.recommender import Recommender

MAX_TYPES_PER_HISTORY = 50
"""Each spelling of a type takes one of the 255 codes that a batch of histories shares."""


def validate_events(model: Recommender, events: Sequence[Event]) -> None:
    """Raises InvalidInputError for the first of `events` that `model` could not be trained on."""
    valid_types: set[str | None] = {None}
    for index, event in enumerate(events):
        try:
            if model.has_ratings:
                _validate_rating_event(event)
            elif event.rating is not None:
                raise InvalidInputError("This recommender learned from purchases. Send no rating.")
            elif event.event_type not in valid_types:
                model.get_event_weight(str(event.event_type))
                valid_types.add(event.event_type)
        except InvalidInputError as error:
            raise InvalidInputError(f"body.events[{index}]: {error}") from None
    if model.has_ratings:
        model.scale.validate_ratings(np.array([event.rating for event in events if event.rating is not None]))


def _validate_rating_event(event: Event) -> None:
    # A typed event without a rating, such as a click, is stored for the online metrics.
    if event.rating is None and event.event_type is None:
        raise InvalidInputError(f"The item {event.item_id!r} needs a rating.")
    if event.quantity is not None:
        raise InvalidInputError("This recommender learned from ratings. Send no count.")


def append_request_events(rows: Sequence[EventRow], events: Sequence[Event]) -> list[EventRow]:
    """Returns `rows` followed by those of a request's `events` whose event_id has not occurred."""
    merged, seen_ids = list(rows), {row.event_id for row in rows}
    for _, item, timestamp_ms, event_type, rating, quantity, event_id, _ in events:
        if event_id is None or event_id not in seen_ids:
            merged.append(EventRow(0, item, timestamp_ms, event_type, rating, quantity, event_id))
            seen_ids.add(event_id)
    return merged


def encode_history(model: Recommender, user: str | None, rows: Sequence[EventRow]) -> Events | None:
    """Returns `rows` as one row of events, or None if none of them adds to the stored history of `user`.

    It drops what `model` cannot use, since the version that accepted an event may have been another one.
    """
    rows = [row for row in rows if (row.rating is not None) == model.has_ratings]
    if not (
        rows := _drop_invalid_ratings(model, rows) if model.has_ratings else _drop_invalid_types(model, rows)
    ):
        return None
    rows.sort(key=lambda row: row.timestamp_ms)  # the model orders by whole seconds
    _, items, timestamps_ms, types, ratings, quantities, _ = map(list, zip(*rows, strict=True))
    events = model.encode_events(
        items,
        ratings if model.has_ratings else None,
        [quantity or 1 for quantity in quantities] if any(quantities) else None,
        [timestamp_ms // 1000 for timestamp_ms in timestamps_ms],
        types if any(types) else None,
    )
    if user is not None and model.latest_time is not None and timestamps_ms[0] // 1000 <= model.latest_time:
        events = _drop_trained_events(events, model.histories.get_events(model.users.find_indices(user)))
    return events if len(events.items) else None


def _drop_invalid_ratings(model: Recommender, rows: list[EventRow]) -> list[EventRow]:
    valid_ratings = set()
    for rating in {row.rating for row in rows}:
        with suppress(InvalidInputError):
            model.scale.validate_ratings(np.array([rating], np.float32))
            valid_ratings.add(rating)
    return [row for row in rows if row.rating in valid_ratings]


def _drop_invalid_types(model: Recommender, rows: list[EventRow]) -> list[EventRow]:
    valid_types = set()
    for name in list(dict.fromkeys(row.event_type for row in reversed(rows)))[:MAX_TYPES_PER_HISTORY]:
        with suppress(InvalidInputError):
            if name is None or model.get_event_weight(name):
                valid_types.add(name)
    return [row for row in rows if row.event_type in valid_types]


def _drop_trained_events(events: Events, trained: Events) -> Events:
    """Drops the `events` that also reached the model in a file: those with the same item, time and value."""
    if not len(trained.items):
        return events
    trained_keys = set(_list_event_keys(trained))
    return events.filter(np.array([key not in trained_keys for key in _list_event_keys(events)], bool))


def _list_event_keys(events: Events) -> list[tuple[int, int, float]]:
    return list(zip(events.items.tolist(), events.get_times().tolist(), events.values.tolist(), strict=True))


def build_queries(
    model: Recommender, users: list[str] | None, histories: Sequence[Events], latest_time: int
) -> Queries:
    """Builds a query for each of `users`, or of `histories` if `users` is None.

    Args:
        model: The recommender.
        users: The user ids.
        histories: A result of `encode_history` for each user, or none at all.
        latest_time: The time of the latest event that the server has seen, in seconds since 1970.
    """
    if not histories:
        queries = model.build_anonymous_query([]) if users is None else model.build_queries(users)
    elif len(histories) == 1:
        queries = model.build_event_queries(histories[0], users)
    else:
        chunks = [events.to_entries(np.array([row])) for row, events in enumerate(histories)]
        queries = model.build_event_queries(
            Events.from_entries(EventEntries.concatenate(chunks), len(histories)), users
        )
    return queries.with_latest_time(latest_time)
