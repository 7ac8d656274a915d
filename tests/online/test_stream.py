"""The events and item updates of one recommender, on both databases."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from factorflow.data.interactions import COLUMN_TYPES, Ratings
from factorflow.online import event_cache, export
from factorflow.online.database import Database, parse_database_url
from factorflow.online.event_cache import EventCache
from factorflow.online.stream import Event, Stream, list_stream_names
from factorflow.workspace.suppression_list import SuppressionList
from tests.support.online import list_events

pytestmark = pytest.mark.usefixtures("database_url")
NOW_MS = 1_700_000_000_000


def export_frame(stream, after=0, **options):
    until = stream.read_position().last_event_sequence
    batches = list(export.export_events(stream, after, until, **{"event_weights": {}} | options))
    assert all(field.type == COLUMN_TYPES[field.name] for batch in batches for field in batch.schema)
    assert len({batch.schema for batch in batches}) == 1
    return Ratings(batches).to_pandas()


def test_append_events_stores_an_event_id_once_for_each_name():
    events = [
        Event("ann", item, NOW_MS, event_id=id_) for item, id_ in ["a1", "b1", ("c", None), ("d", None)]
    ]
    assert [Stream(name).append_events(events) for name in ("shop", "shop", "other")] == [3, 2, 3]
    assert [item for _, item in list_events(Stream("shop"))] == list("acdcd")
    assert list_stream_names() == ["other", "shop"]


def test_reader_that_follows_concurrent_writers_misses_no_event():
    stream, seen_items, watermark = Stream("shop"), [], 0

    def write_events(writer):
        for index in range(20):
            Stream("shop").append_events(
                [Event("ann", f"{writer}-{index}", NOW_MS, event_id=f"{writer % 3}-{index}")]
            )

    with ThreadPoolExecutor(4) as pool:
        futures, is_done = [pool.submit(write_events, writer) for writer in range(4)], False
        while not is_done:
            is_done = all(future.done() for future in futures)
            until = stream.read_position().last_event_sequence
            seen_items += [
                row.item_id for page in stream.iterate_events(watermark, until, 7) for _, row in page
            ]
            watermark = until
            time.sleep(0.005)
    assert [future.result() for future in futures] == [None] * 4
    assert len(seen_items) == len(set(seen_items)) == 60


def test_writer_cannot_commit_before_a_writer_with_lower_sequences(monkeypatch):
    slow, has_inserted, may_commit = Stream("shop"), threading.Event(), threading.Event()
    advance = slow._advance

    def advance_later(*arguments, **options):
        has_inserted.set()
        may_commit.wait()
        advance(*arguments, **options)

    monkeypatch.setattr(slow, "_advance", advance_later)
    with ThreadPoolExecutor(2) as pool:
        pool.submit(slow.append_events, [Event("ann", "first", NOW_MS)])
        has_inserted.wait()
        second = pool.submit(Stream("shop").append_events, [Event("bob", "second", NOW_MS)])
        try:
            with pytest.raises(TimeoutError):
                second.result(0.3)
            assert Stream("shop").read_position().last_event_sequence == 0
        finally:
            may_commit.set()
    assert list_events(slow) == [("ann", "first"), ("bob", "second")]


def test_sequences_of_a_new_database_exceed_an_old_watermark(tmp_path):
    old = Stream("shop")
    old.append_events([Event("ann", "a", NOW_MS)] * 50)
    new = Stream("shop", Database(parse_database_url(f"sqlite:///{tmp_path}/new.db")))
    new.append_events([Event("ann", "b", NOW_MS)])
    assert list_events(new, after=old.read_position().last_event_sequence) == [("ann", "b")]
    new.database.close()


def test_export_events_returns_the_readers_schema_after_a_watermark(monkeypatch):
    monkeypatch.setattr(export, "BATCH_ROW_COUNT", 2)
    (stream := Stream("shop")).append_events([Event("ann", "trained", NOW_MS)])
    watermark = stream.read_position().last_event_sequence
    types = ["view", None, "impression", "unheard-of", "tap", "refund"]
    stream.append_events([Event("007", f"i{n}", NOW_MS + n, name) for n, name in enumerate(types)])
    stream.append_events(
        [Event("bob", "i6", NOW_MS, "purchase", quantity=3), Event("bob", "i7", NOW_MS, rating=4)]
    )

    frame = export_frame(stream, watermark, has_ratings=False, event_weights={"tap": 2})
    assert list(frame["item"]) == ["i0", "i1", "i4", "i5", "i6"]
    assert list(frame["event"]) == ["view", export.UNTYPED_EVENT, "tap", "refund", "purchase"]
    assert (list(frame["count"]), frame["user"][0]) == ([1, 1, 1, 1, 3], "007")
    assert export_frame(stream, has_ratings=True)[["item", "rating"]].to_numpy().tolist() == [["i7", 4]]


def test_update_items_merges_columns_and_reports_changes_after_a_sequence():
    (stream := Stream("shop")).update_items({"a": {"price": 1.5, "stock": 3}, "b": {"tags": ["x"]}})
    sequence = stream.read_position().last_item_sequence
    stream.update_items({"a": {"stock": None}})
    assert stream.read_item_updates(sequence) == {"a": {"price": 1.5, "stock": None}}
    assert list(stream.read_item_updates()) == ["b", "a"]
    assert Stream("other").read_item_updates() == {}


def test_delete_users_erases_events_and_drops_later_ones(tmp_path):
    server_stream, other = Stream("shop"), Stream("other")
    events = [Event(user, "a", NOW_MS) for user in ("ann", "deleted-person")] * 300
    server_stream.append_events(events)
    other.append_events([Event("bob", "a", NOW_MS)])
    users = ["deleted-person", "bob", "not\0storable"]
    assert Stream("shop").delete_users(users, SuppressionList().with_users(*users)) == 300
    assert server_stream.append_events(events[:2]) == 1
    assert set(list_events(server_stream)) == {("ann", "a")}
    assert list_events(other) == [("bob", "a")]
    assert not [file for file in tmp_path.glob("online.db*") if b"deleted-person" in file.read_bytes()]


def test_suppress_users_keeps_the_users_of_a_newer_list():
    older = SuppressionList().with_users("ann")
    (stream := Stream("shop")).suppress_users(older.with_users("bob"))
    stream.suppress_users(older)
    assert stream.append_events([Event(user, "a", NOW_MS) for user in ("ann", "bob", "cy")]) == 1


def test_delete_before_uses_the_timestamp_of_each_event():
    (stream := Stream("shop")).append_events([Event("ann", "new", NOW_MS), Event("ann", "old", NOW_MS - 1)])
    assert stream.delete_before(NOW_MS / 1000) == 1
    assert list_events(stream) == [("ann", "new")]


@pytest.mark.parametrize("limit_bytes", [2_000, 10**9], ids=["evicting", "complete"])
def test_event_cache_returns_each_users_events_within_its_limit(monkeypatch, limit_bytes):
    for name, value in {
        "MAX_CACHE_BYTES": limit_bytes,
        "PAGE_ROW_COUNT": 7,
        "MAX_EVENTS_PER_USER": 6,
    }.items():
        monkeypatch.setattr(event_cache, name, value)
    stream, users = Stream("shop"), [f"u{index}" for index in range(9)]
    events = (Event(users[index**2 % 17 % 9], f"i{index}", NOW_MS) for index in range(10**6))

    def append_events(count):
        stream.append_events([next(events) for _ in range(count)])
        return stream.read_position()

    watermark = append_events(10).last_event_sequence
    cache = EventCache(stream, watermark, append_events(21))
    for user in users:
        expected = [item for owner, item in list_events(stream, watermark) if owner == user][-6:]
        assert [row.item_id for row in cache.load_user(user)] == expected
        if cache.needs_backfill:
            cache.backfill_page()
        cache.advance(append_events(5))
        assert cache.size_bytes <= limit_bytes
    assert cache.is_complete == (limit_bytes == 10**9)
    for user in users:
        expected = [item for owner, item in list_events(stream, watermark) if owner == user][-6:]
        assert [row.item_id for row in cache.load_user(user)] == expected
    assert cache.load_user("not\0storable") == ()
