"""Measures live serving with two-stage on rees46: accuracy, latency, writes, memory and propagation.

FACTORFLOW_BENCH_EVENTS sets the number of events that the memory check sends.
"""

import http.client
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import numpy as np
import pandas as pd
import psutil

import factorflow
from benchmarks import harness, serving
from factorflow.online.event_cache import MAX_CACHE_BYTES
from infra.local_servers import run_postgresql

QUERY_COUNT = 5_000
BATCH_SIZE = 100
MEMORY_EVENT_COUNT = int(os.environ.get("FACTORFLOW_BENCH_EVENTS", 5_000_000))
COLUMNS = {"user_id": "user", "product_id": "item", "event_type": "event"}


class Server:
    """A running `factorflow serve`, and one connection to it."""

    def __init__(self, process: psutil.Popen) -> None:
        self.process, self.url = process, serving.wait_for_url(process)
        self._token = Path(os.environ["FACTORFLOW_HOME"], "serve-token").read_text().strip()
        self._connection, self._last_use = http.client.HTTPConnection(self.url.removeprefix("http://")), 0.0

    def send_request(self, method: str, path: str, **body: Any) -> dict[str, Any]:
        if time.monotonic() - self._last_use > 2:  # the server closes an idle connection
            self._connection.close()
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        self._connection.request(method, path, json.dumps(body).encode(), headers)
        response = self._connection.getresponse()
        content, self._last_use = response.read(), time.monotonic()
        if response.status >= 300:
            raise RuntimeError(f"{method} {path} returned {response.status}: {content!r}")
        return json.loads(content)

    def post_events(self, events: list[dict[str, Any]]) -> None:
        for start in range(0, len(events), BATCH_SIZE):
            self.send_request("POST", "/events", events=events[start : start + BATCH_SIZE])

    def get_items(self, **body: Any) -> list[str]:
        return [row["item"] for row in self.send_request("POST", "/recommend", **body)["items"]]


@contextmanager
def start_server(model_argument: Path | str, database_url: str = "") -> Iterator[Server]:
    command = [harness.FACTORFLOW, "serve", model_argument, "--port", "0"]
    environment = os.environ | {"FACTORFLOW_SERVE_TOKEN": "", "FACTORFLOW_DATABASE_URL": database_url}
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()


def main() -> None:
    table = pd.read_csv(harness.DATA / "rees46" / "events.csv.zip", dtype=str).rename(columns=COLUMNS)
    table["timestamp"] = pd.to_datetime(table["event_time"].str[:19]).dt.as_unit("s").astype("int64")
    table = table.sort_values("timestamp", kind="stable", ignore_index=True)
    log = table[["user", "item", "event", "timestamp"]]
    cutoff_index = int(log["timestamp"].searchsorted(log["timestamp"].quantile(0.9)))
    items = table[:cutoff_index].drop_duplicates("item")[["item", "category_id", "brand", "price"]]
    model = factorflow.fit(log[:cutoff_index], items=items, ranker="two-stage")
    live_events = log[cutoff_index:].to_dict("records")
    with tempfile.TemporaryDirectory(prefix="factorflow-") as temporary_name:
        directory = Path(temporary_name)
        os.environ["FACTORFLOW_HOME"] = str(directory / "home")
        model.save(model_directory := directory / "shop")
        with start_server(model_directory) as server:
            check_replay(server, model, log, cutoff_index)
            user_groups = {"trained": log["user"][:cutoff_index], "live": log["user"][cutoff_index:]}
            for label, users in user_groups.items():
                check_latency(server, f"{label} users", users, directory)
            check_writes(server, "SQLite", live_events)
            check_memory(server, live_events)
            check_latency(
                server, "live users after eviction", user_groups["live"], directory, is_target=False
            )
        (directory / "postgresql").mkdir()
        with (
            run_postgresql(directory / "postgresql") as url,
            start_server(model_directory, f"{url}/postgres") as first,
            start_server(model_directory, f"{url}/postgres") as second,
        ):
            check_propagation(first, second, items["item"].iloc[0])
            check_writes(first, "PostgreSQL without fsync", live_events)


def check_replay(server: Server, model: factorflow.Recommender, log: pd.DataFrame, cutoff_index: int) -> None:
    """Posts the events from `cutoff_index` on in order, and requests a list just before a sample of them."""
    is_first_of_second = ~log.duplicated(["user", "timestamp"])
    candidates = np.flatnonzero(is_first_of_second & log.duplicated("user") & (log.index >= cutoff_index))
    indices = np.sort(np.random.default_rng(0).choice(candidates, QUERY_COUNT, replace=False))
    queries, events = log.loc[indices], log[cutoff_index:].to_dict("records")
    served_lists, sent_count = [], 0
    for index, user in queries["user"].items():
        server.post_events(events[sent_count : index - cutoff_index])
        served_lists.append(server.get_items(user=user))
        sent_count = index - cutoff_index
    server.post_events(events[sent_count:])

    pairs = queries[["user"]].reset_index(names="query").merge(log.reset_index(names="row"))
    histories = pairs[(pairs["row"] < pairs["query"]) & (model.items.find_indices(pairs["item"]) >= 0)]
    histories = histories.sort_values("row").assign(user=lambda frame: "query-" + frame["query"].astype(str))
    users = [f"query-{index}" for index in indices]
    result = model.fold_in(histories[log.columns]).recommend(users, time=queries["timestamp"].to_numpy())
    library_lists = result.groupby("user")["item"].agg(list)[users]
    served, library = (compute_ndcg(lists, queries["item"]) for lists in (served_lists, library_lists))
    harness.check_target(
        "a replay over HTTP is within 2% of the library's nDCG@10",
        abs(served / library - 1) <= 0.02,
        f"{served:.4f} against {library:.4f}, on {len(queries):,} queries",
    )


def compute_ndcg(lists: Any, targets: pd.Series) -> float:
    pairs = zip(lists, targets, strict=True)
    return sum(1 / np.log2(items.index(target) + 2) for items, target in pairs if target in items) / len(
        targets
    )


def check_latency(
    server: Server, label: str, users: pd.Series, directory: Path, is_target: bool = True
) -> None:
    sample = users.drop_duplicates().sample(20_000, random_state=0)
    paths = [f"/recommend?{urlencode({'user': user})}" for user in sample]
    metrics = serving.run_wrk(server.url, paths, 1, directory)
    if is_target:
        harness.check_target(
            f"1,200 lists a second with a p99 under 5 ms on one connection, for {label}",
            metrics["rate"] >= 1200 and metrics["p99"] < 5 and not metrics["failed"],
            serving.format_metrics(metrics),
        )
    else:
        print(f"       For {label}: {serving.format_metrics(metrics)}")


def copy_events(events: list[dict[str, Any]], copy_name: str) -> list[dict[str, Any]]:
    """Returns `events` for new users, each with an event id."""
    return [
        event | {"user": f"{copy_name}-{event['user']}", "event_id": f"{copy_name}-{index}"}
        for index, event in enumerate(events)
    ]


def check_writes(server: Server, database_name: str, events: list[dict[str, Any]]) -> None:
    events = copy_events(events, "timed")
    rate = len(events) / harness.time_calls(lambda: server.post_events(events), repeats=1, warm_up=0).seconds
    label = f"5,000 events a second in batches of {BATCH_SIZE}, on {database_name}"
    harness.check_target(label, rate >= 5000, f"{rate:,.0f} a second")


def check_memory(server: Server, events: list[dict[str, Any]]) -> None:
    initial_bytes, samples = server.process.memory_info().rss, []
    for start in range(0, MEMORY_EVENT_COUNT, len(events)):
        copy = copy_events(events[: MEMORY_EVENT_COUNT - start], str(start))
        for index in range(0, len(copy), 2_000):
            server.send_request("POST", "/events", events=copy[index : index + 2_000])
        server.get_items(user=copy[-1]["user"])  # returns once the server has applied the events
        samples.append(server.process.memory_info().rss)
    harness.check_target(
        f"memory is bounded over {MEMORY_EVENT_COUNT:,} events",
        max(samples) - initial_bytes < 2 * MAX_CACHE_BYTES,
        f"{initial_bytes >> 20} MiB before, {samples[len(samples) // 2] >> 20} halfway, "
        f"{samples[-1] >> 20} after",
    )


def check_propagation(first: Server, second: Server, item: str) -> None:
    delays = []
    for index in range(10):
        first.post_events([{"user": (user := f"visitor-{index}"), "item": item}])
        delays.append(measure_delay(second, lambda response: response["known_user"], user=user))
        first.send_request("PATCH", "/items", items=[{"item": item, "price": -index - 1}])
        delays.append(
            measure_delay(
                second, lambda response: response["items"], user="nobody", where={"price": -index - 1}
            )
        )
    harness.check_target(
        "a write to one server shows on another within a second",
        max(delays) < 1,
        f"at most {max(delays):.2f} s in {len(delays)} writes",
    )


def measure_delay(server: Server, is_visible: Any, **body: Any) -> float:
    started = time.perf_counter()
    while (
        not is_visible(server.send_request("POST", "/recommend", **body))
        and time.perf_counter() < started + 10
    ):
        time.sleep(0.005)
    return time.perf_counter() - started
