"""POST /events, and the `events` of a request, against the library's `fold_in`."""

import time
from dataclasses import replace

import pandas as pd
import pytest

import factorflow
from factorflow.online import event_cache
from factorflow.online.stream import Stream
from factorflow.workspace.suppression_list import SuppressionList
from tests.serving.server_fixtures import (
    build_reloader,
    get_list,
    get_write_headers,
    post_events,
    read_metrics,
    serve_in_process,
)
from tests.support.online import list_events
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("sqlite_database")


@pytest.fixture
def client(shop_directory):
    with serve_in_process(build_reloader(shop_directory)) as client:
        yield client


def make_events(model, user, *items, **fields):
    return [
        {"user": user, "item": item, "event": "view", "timestamp": model.latest_time + 60 * index} | fields
        for index, item in enumerate(items, start=1)
    ]


def get_library_list(model, events, user):
    frame = pd.DataFrame(events)
    result = model.fold_in(frame[frame["item"] != "unknown"]).recommend([user])
    return [
        (item, pytest.approx(score, abs=1e-4))
        for item, score in zip(result["item"], result["score"], strict=True)
    ]


@pytest.mark.parametrize("user", ["u3", "new/ user"])
def test_event_shapes_the_next_list_as_fold_in_does(client, shop_model, user):
    events = make_events(shop_model, user, "p20", "unknown", "p21", "p5")
    events[-1] |= {"event": "Purchase"}
    before = get_list(client, user=user)
    assert post_events(client, events[::-1]).json()["stored"] == 4
    assert before != get_list(client, user=user) == get_library_list(shop_model, events, user)
    assert client.get("/recommend", params={"user": user}).json()["known_user"]


def test_request_events_join_the_history_once_and_are_not_stored(client, shop_model):
    events = make_events(shop_model, "u3", "p20", "p21", "unknown", "p5")
    post_events(client, [events[0] | {"event_id": "first"}])
    visit = [{name: value for name, value in event.items() if name != "user"} for event in events]
    visit[0]["event_id"] = "first"
    assert get_list(client, body={"user": "u3", "events": visit}) == get_library_list(
        shop_model, events, "u3"
    )
    anonymous_events = [event | {"user": "visitor"} for event in events]
    assert get_list(client, body={"events": visit}) == get_library_list(
        shop_model, anonymous_events, "visitor"
    )
    assert client.post("/recommend", json={"events": visit}).json()["unknown_items"] == ["unknown"]
    assert list_events(Stream("shop")) == [("u3", "p20")]


def test_request_events_without_timestamps_keep_their_order(client):
    forward, backward = ([{"item": item} for item in items] for items in (["p3", "p20"], ["p20", "p3"]))
    assert get_list(client, body={"events": forward}) != get_list(client, body={"events": backward})
    assert get_list(client, body={"events": []}) == get_list(client, user="nobody")


def test_explain_names_a_live_event(client, shop_model):
    post_events(client, make_events(shop_model, "new", "p20"))
    top_item = next(item for item, _ in get_list(client, user="new") if item != "p20")
    reasons = client.get("/explain", params={"user": "new", "item": top_item}).json()["items"]
    assert "p20" in [reason["item"] for reason in reasons]


def test_rating_event_replaces_the_stored_rating(model, model_directory):
    ratings = [{"user": "u9", "item": f"i{index}", "rating": 5 - 4 * (index % 2)} for index in range(2, 30)]
    with serve_in_process(build_reloader(model_directory)) as client:
        click = {"user": "u8", "item": "i2", "event": "click"}
        unchanged = get_list(client, user="u8")
        assert post_events(client, [*ratings, click]).json()["stored"] == 29
        assert get_list(client, user="u9") == get_library_list(model, ratings, "u9")
        assert get_list(client, user="u8") == unchanged
        for fields, cause in [({}, "needs a rating"), ({"rating": 50}, "from 1 to 5")]:
            assert cause in post_events(client, [{"user": "u9", "item": "i2"} | fields], 422).json()["detail"]


def test_invalid_event_rejects_its_whole_request(client):
    valid = {"user": 7, "item": "p1", "timestamp": "2024-06-01T12:00:00+02:00"}
    for fields, cause in [
        ({"timestamp": time.time() + 3600}, "future"),
        ({"timestamp": 1_700_000_000_000}, "milliseconds"),
        ({"timestamp": "2099-01-01"}, "future"),
        ({"timestamp": "yesterday"}, "ISO 8601"),
        ({"event": "teleport"}, "'teleport' is unknown"),
        ({"rating": 5}, "no rating"),
        ({"count": 0}, "must not be 0"),
        ({"count": 1e30}, "less than or equal"),
        ({"user": " "}, "blank"),
        ({"item": "a\0b"}, "NUL"),
        ({"event_id": "é" * 2000}, "2,048 bytes"),
        ({"quantity": 2}, "quantity"),
    ]:
        detail = post_events(client, [valid, valid | fields], 422).json()["detail"]
        assert "events[1]" in detail
        assert cause in detail
    assert "at most 10000" in post_events(client, [{"user": 1, "item": 1}] * 10_001, 422).json()["detail"]
    assert list_events(Stream("shop")) == []
    post_events(client, [valid])
    [(user, row)] = Stream("shop").read_events(0, 2**62, 10)
    assert (user, row.timestamp_ms) == ("7", 1_717_236_000_000)


def test_exactly_the_events_after_the_watermark_apply_across_reloads(shop_model, tmp_path):
    earlier, later = make_events(shop_model, "new", "p20", "p5")
    shop_model.save(directory := tmp_path / "shop")
    with serve_in_process(reloader := build_reloader(directory)) as client:
        post_events(client, [earlier])
        watermark = Stream("shop").read_position().last_event_sequence
        post_events(client, [later])
        for version_watermark, applied in [(watermark, [later]), (None, [earlier, later])]:
            replace(shop_model, event_watermark=version_watermark).save(directory)
            reloader.check_source()
            assert get_list(client, user="new") == get_library_list(shop_model, applied, "new")


def test_event_that_is_also_in_the_training_data_counts_once(client, shop_events):
    expected = get_list(client, user="u3")
    post_events(client, shop_events.query("user == 'u3'").to_dict("records"))
    assert get_list(client, user="u3") == expected


def test_event_of_a_type_that_a_new_version_lacks_is_ignored(shop_model, shop_events, tmp_path):
    tap_events = shop_events.replace({"event": {"purchase": "tap"}})
    factorflow.fit(tap_events, ranker="popular", event_weights="tap:2").save(tmp_path / "shop")
    view, tap = make_events(shop_model, "new", "p20", "p5")
    with serve_in_process(reloader := build_reloader(tmp_path / "shop")) as client:
        post_events(client, [view, tap | {"event": "tap", "timestamp": view["timestamp"]}])
        shop_model.save(tmp_path / "shop")
        reloader.check_source()
        assert get_list(client, user="new") == get_library_list(shop_model, [view], "new")


def test_lists_are_the_same_after_users_are_evicted(client, shop_model, monkeypatch):
    monkeypatch.setattr(event_cache, "MAX_CACHE_BYTES", 1_000)
    events = [
        event for index in range(9) for event in make_events(shop_model, f"n{index}", "p20", f"p{index}")
    ]
    for event in events:
        post_events(client, [event])
    for user in ("n0", "n8", "n1"):
        assert get_list(client, user=user) == get_library_list(shop_model, events, user)


def test_deleted_user_is_dropped_by_a_running_server(client, shop_model):
    post_events(client, events := make_events(shop_model, "new", "p20"))
    assert client.get("/recommend?user=new").json()["known_user"]
    Stream("shop").delete_users(["new"], SuppressionList().with_users("new"))
    assert post_events(client, events).json()["stored"] == 0
    wait_until(lambda: not client.get("/recommend?user=new").json()["known_user"])


def test_writes_need_the_generated_token_on_loopback(client, home):
    assert (home / "serve-token").stat().st_mode & 0o777 == 0o600
    bodies = {
        ("POST", "/events"): {"events": [{"user": 1, "item": 1}]},
        ("PATCH", "/items"): {"items": [{"item": 1}]},
    }
    for (method, path), body in bodies.items():
        for authorization in ("", "Bearer", "Bearer None"):
            response = client.request(method, path, json=body, headers={"Authorization": authorization})
            assert response.status_code == 401
        assert Stream("shop").read_position().last_item_sequence == 0
        assert client.request(method, path, json=body, headers=get_write_headers()).is_success


def test_configured_token_replaces_the_generated_one(client, shop_directory):
    with serve_in_process(build_reloader(shop_directory), token="s3cret") as protected:
        post_events(protected, events := [{"user": 1, "item": 1}], 401)
        headers = {"Authorization": "Bearer s3cret"}
        assert protected.post("/events", json={"events": events}, headers=headers).status_code == 202


def test_metrics_count_lists_by_kind_and_report_ages(client, shop_model, shop_directory):
    bodies = [{"user": "u3"}, {"user": "u4"}, {"user": "nobody"}, {"user": "u3", "among": []}]
    assert len({client.post("/recommend", json=body).json()["request_id"] for body in bodies}) == 4
    started, metrics = time.time(), read_metrics(client)
    kinds = ("personalised", "fallback", "empty")
    assert [metrics["factorflow_lists_total", kind] for kind in kinds] == [2, 1, 1]
    saved_time = (shop_directory / "factorflow.json").stat().st_mtime
    for name, origin in {"model": saved_time, "data": shop_model.latest_time}.items():
        assert started - 1 <= origin + metrics[f"factorflow_{name}_age_seconds",] <= time.time() + 1
