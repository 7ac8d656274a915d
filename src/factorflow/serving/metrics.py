"""The Prometheus metrics of a server."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

import psutil
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector

from factorflow.serving.reloader import ModelReloader
from factorflow.serving.service import ResponseBody

MULTIPROCESS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
LATENCY_BUCKETS_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1)


class ServerMetrics:
    """If `is_worker`, counters are in the directory of MULTIPROCESS_VARIABLE, and are summed over workers."""

    def __init__(self, reloader: ModelReloader, *, is_worker: bool = False) -> None:
        self._reloader = reloader
        self._registry = CollectorRegistry()
        registry = None if is_worker else self._registry
        self._latency = Histogram(
            "factorflow_request_seconds",
            "The request latency.",
            ["route", "status"],
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self._get_latency = cache(self._latency.labels)  # `labels` validates its arguments on every call
        lists = Counter("factorflow_lists", "The lists served.", ["kind"], registry=registry)
        self._list_counters = {kind: lists.labels(kind) for kind in ("personalised", "fallback", "empty")}
        self._events = Counter("factorflow_events", "The events stored.", registry=registry)
        self._dropped_impressions = Counter(
            "factorflow_impressions_dropped",
            "The lists not logged because the queue was full.",
            registry=registry,
        )
        if is_worker:
            MultiProcessCollector(self._registry)
            self._registry.register(_WorkerProcessCollector())
        else:
            ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def record_request(self, route: str, status: int, seconds: float) -> None:
        self._get_latency(route, status).observe(seconds)

    def record_list(self, response: ResponseBody) -> None:
        kind = "personalised" if response["known_user"] else "fallback"
        self._list_counters[kind if response["items"] else "empty"].inc()

    def record_dropped_impression(self) -> None:
        self._dropped_impressions.inc()

    def record_events(self, event_count: int) -> None:
        self._events.inc(event_count)

    def collect(self) -> Iterator[Metric]:
        """Yields the state of the model and of the database. The registry calls this at each scrape."""
        reloader, service = self._reloader, self._reloader.service
        yield InfoMetricFamily(
            "factorflow_model",
            "The model in service.",
            {"name": service.name, "version": str(service.version)},
        )
        yield GaugeMetricFamily(
            "factorflow_model_stale",
            "1 while the champion cannot be looked up or loaded.",
            reloader.error_message is not None,
        )
        yield GaugeMetricFamily(
            "factorflow_model_confirmed_timestamp_seconds",
            "When the model in service was last confirmed to be the champion.",
            reloader.confirmed_timestamp,
        )
        yield GaugeMetricFamily(
            "factorflow_model_age_seconds",
            "The time since the model in service was registered or saved.",
            time.time() - service.created_timestamp,
        )
        if (latest_time := service.recommender.latest_time) is not None:
            yield GaugeMetricFamily(
                "factorflow_data_age_seconds",
                "The time since the latest event that the model was trained on.",
                time.time() - latest_time,
            )
        yield GaugeMetricFamily(
            "factorflow_database_available",
            "0 while events and item updates cannot be read.",
            reloader.live_state.error_message is None,
        )

    def render_text(self) -> bytes:
        return generate_latest(self._registry)


class _WorkerProcessCollector:
    """Reports every process that this worker's supervisor started, whichever worker gets the scrape."""

    def collect(self) -> Iterator[Metric]:
        cpu = CounterMetricFamily("process_cpu_seconds", "User and system CPU time.", labels=["pid"])
        memory = GaugeMetricFamily("process_resident_memory_bytes", "Resident memory.", labels=["pid"])
        for process in psutil.Process(os.getppid()).children():
            with suppress(psutil.NoSuchProcess):
                cpu.add_metric([str(process.pid)], sum(process.cpu_times()[:2]))
                memory.add_metric([str(process.pid)], process.memory_info().rss)
        yield from (cpu, memory)
