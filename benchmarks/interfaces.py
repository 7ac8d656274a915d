"""Times a shop's features through each interface, on a small and a large generated event log.

It has no time targets. It shows which operations grow with the data, and which interface adds the most.
"""

import itertools
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import factorflow
from benchmarks import harness
from benchmarks.live import start_server

SIZES = ("70k", "3m")
WHERE, MAX_PER = {"in_stock": True, "price": {"$lte": 60}}, {"category": 2}
REQUEST_COUNT = 30


class Shop:
    """A generated log, whose last two days are held back as new data, and its product table."""

    def __init__(self, size, directory):
        self.log_directory, self.items_path = directory / "events", directory / "products.csv"
        self.directory = directory
        log = factorflow.read_ratings(f"synthetic:{size}:events").to_pandas()
        ages = (log["timestamp"].max() - log["timestamp"]).dt.days
        self.new_days = [log[ages == 1], log[ages == 0]]
        self.log_directory.mkdir()
        (history := log[ages > 1]).to_csv(self.log_directory / "history.csv", index=False)
        self.users = history["user"].drop_duplicates().sample(1000, random_state=0).tolist()
        self.items = history["item"].drop_duplicates().tolist()
        numbers, rng = np.array(self.items, int), np.random.default_rng(0)
        pd.DataFrame(
            {
                "item": numbers,
                "title": [f"Product {number}" for number in numbers],
                "category": [f"aisle-{number // 40}" for number in numbers],
                "price": rng.uniform(1, 100, len(numbers)).round(2),
                "in_stock": rng.random(len(numbers)) < 0.9,
            }
        ).to_csv(self.items_path, index=False)

    def deliver_day(self, index):
        self.new_days[index].to_csv(self.log_directory / f"day-{index}.csv", index=False)


def measure_call(label, function, repeats=1, warm_up=0):
    """Prints the median time of `function`, and returns its result."""
    timing = harness.time_calls(function, repeats, warm_up)
    print(f"       {label}: {timing.seconds:.3g} s", flush=True)
    return timing.result


def run_command(label, *arguments):
    process = harness.run_process(harness.FACTORFLOW, *arguments, "--json")
    print(f"       {label}: {process.seconds:.3g} s, {process.peak_gib:.2f} GiB", flush=True)
    return json.loads(process.stdout)


def measure_library(shop):
    ratings = measure_call("read_ratings", lambda: factorflow.read_ratings(shop.log_directory))
    train, test = measure_call("split by time", lambda: ratings.split(0.8, by="time"))
    model = measure_call("fit", lambda: factorflow.fit(train, items=shop.items_path, repeats=True))
    measure_call("evaluate", lambda: factorflow.evaluate(model, test))
    user, item = model.users.get_ids([len(model.users) - 1])[0], shop.items[0]
    for label, function in {
        "recommend, one user": lambda: model.recommend(user),
        "recommend, 1,000 users": lambda: model.recommend(shop.users),
        "recommend, 1,000 users, filtered": lambda: model.recommend(shop.users, where=WHERE, max_per=MAX_PER),
        "fold_in, 100 events": lambda: model.fold_in(shop.new_days[0][:100]),
        "update_items, a new item": lambda: model.update_items([{"item": "new", "price": 5}]),
        "similar_items, 100 items": lambda: model.similar_items(shop.items[:100]),
        "explain": lambda: model.explain(user, item),
        "recommend_users": lambda: model.recommend_users(item),
    }.items():
        measure_call(label, function, repeats=3, warm_up=1)


def measure_retrains(shop):
    settings = shop.log_directory, "--name", "shop"
    run_command("inspect", "inspect", shop.log_directory, "--items", shop.items_path)
    run_command("train", "train", *settings, "--items", shop.items_path, "--set", "repeats=true")
    for index, (label, options) in enumerate([("retrain", ()), ("retrain --airflow", ("--airflow",))]):
        shop.deliver_day(index)
        verdict = run_command(f"{label}, with a new day", "retrain", *settings, *options)["verdict"]
        harness.check_target(f"{label} passes the gate", verdict == "promoted", verdict)
    verdict = run_command("retrain, with no new file", "retrain", *settings)["verdict"]
    harness.check_target("a retrain with no new file is skipped", verdict == "skipped", verdict)


def measure_commands(shop):
    batch = "recommend", "--all", "--out", shop.directory / "lists"
    run_command("recommend, one user", "recommend", shop.users[0])
    run_command("recommend --all", *batch)
    run_command(
        "recommend --all, filtered", *batch, "--where", json.dumps(WHERE), "--max-per", json.dumps(MAX_PER)
    )
    run_command("models", "models")


def measure_requests(shop, server):
    users, new_ids = itertools.cycle(shop.users), (f"new-{number}" for number in itertools.count())
    visit = [{"item": item, "event": "view"} for item in shop.items[:5]]

    def post_and_recommend():
        server.post_events([{"user": (user := next(users)), **visit[0]}])
        server.get_items(user=user)

    def patch_and_recommend(item):
        server.send_request("PATCH", "/items", items=[{"item": item, "price": 5, "category": "aisle-1"}])
        server.get_items(user=next(users), where=WHERE)

    for label, function in {
        "a list": lambda: server.get_items(user=next(users)),
        "a filtered list": lambda: server.get_items(user=next(users), where=WHERE, max_per=MAX_PER),
        "a list for a visit": lambda: server.get_items(events=visit),
        "an event, then a list": post_and_recommend,
        "a changed item, then a filtered list": lambda: patch_and_recommend(shop.items[0]),
        "a new item, then a filtered list": lambda: patch_and_recommend(next(new_ids)),
        "similar items": lambda: server.send_request("GET", f"/similar?item={shop.items[0]}"),
    }.items():
        measure_call(f"HTTP, {label}", function, REQUEST_COUNT, warm_up=1)


def measure_ab_test(shop):
    run_command("ab-test start", "ab-test", "start", 1, "--traffic", 0.5)
    with start_server("--name=shop") as server:
        users = itertools.cycle(shop.users)
        measure_call(
            "HTTP, a list in an A/B test", lambda: server.get_items(user=next(users)), len(shop.users)
        )
    run_command("recommend --all, in an A/B test", "recommend", "--all", "--out", shop.directory / "lists")
    run_command("ab-test status", "ab-test", "status")
    run_command("ab-test stop", "ab-test", "stop")


def measure_size(size, directory):
    print(f"synthetic:{size}:events", flush=True)
    os.environ["FACTORFLOW_HOME"] = str(directory / "home")
    shop = Shop(size, directory)
    measure_library(shop)
    measure_retrains(shop)
    measure_commands(shop)
    with start_server("--name=shop") as server:
        measure_requests(shop, server)
    measure_ab_test(shop)


def main():
    factorflow.fit("synthetic:20k:events").recommend("1")  # compiles the kernels
    for size in SIZES:
        with tempfile.TemporaryDirectory(prefix="factorflow-") as directory:
            measure_size(size, Path(directory))
