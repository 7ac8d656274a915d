"""The engine for a cluster: each collection is a cached RDD, and shared arguments are broadcast.

A task returns an expected error as a value, so the driver raises it with its type and message. Results that
would not fit the driver's Java heap together are fetched in chunks.
"""

import io
import os
import pickle
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from operator import call, itemgetter
from queue import SimpleQueue
from typing import Any

import pyarrow as pa

from factorflow.engine import compat
from factorflow.engine.base import Engine, PartitionedCollection
from factorflow.engine.spark_config import DEFAULT_SETTINGS, LOOPBACK_SETTINGS, build_spark_environment
from factorflow.errors import FactorflowError, InvalidInputError

try:
    from py4j.protocol import Py4JError, Py4JJavaError
    from pyspark import RDD, Broadcast, CPickleSerializer, SparkConf, SparkContext, StorageLevel, TaskContext
except ImportError as error:
    raise FactorflowError('The Spark engine needs the "spark" extra of factorflow.') from error

DEFAULT_SUBMIT_ARGUMENTS = "--conf spark.ui.showConsoleProgress=false pyspark-shell"
FAN_IN = 16  # the most partial results that one process combines
MAX_INLINE_BYTES = 512 << 10  # a task must fit spark.rpc.message.maxSize, which is at least 1 MB
CHUNK_BYTES = 1 << 20
MAX_FETCH_BYTES = 64 << 20
# PySpark's default level has Java serialise the pickle once more, and copy it back out on every pass.
STORAGE_LEVEL = StorageLevel.MEMORY_AND_DISK_DESER


@dataclass(frozen=True)
class _ClusterLimits:
    heap_bytes: int  # the driver's Java heap
    max_task_attempts: int


@dataclass(frozen=True)
class _TaskFailure:
    """Replaces a task's result in every later stage, until the driver raises `error`.

    Spark itself would deliver only the text of a traceback.
    """

    error: Exception


class SparkEngine(Engine):
    """Uses the running Spark context, or starts one. `master` overrides the configured spark.master."""

    shares_memory = False

    def __init__(self, master: str | None = None) -> None:
        self.context = compat.get_active_context() or _start_context(master)
        self._limits = _ClusterLimits(
            compat.get_driver_heap_bytes(self.context), compat.get_max_task_attempts(self.context)
        )

    @property
    def parallelism(self) -> int:
        return self.context.defaultParallelism

    def distribute[T](self, values: Sequence[T]) -> PartitionedCollection[T]:
        payloads = list(map(_split_buffers, values))
        if max(sum(memoryview(part).nbytes for part in parts) for parts in payloads) <= MAX_INLINE_BYTES:
            rdd = self.context.parallelize(payloads, len(payloads))
        else:
            rdd = self.context.union([self._broadcast_partition(payload) for payload in payloads])
        return SparkCollection(rdd.map(_join_buffers), len(payloads), self._limits)

    def run[U](self, function: Callable[..., U], *arguments: Any) -> U:
        return self.distribute([function]).collect(call, *arguments)[0]

    def _broadcast_partition(self, payload: list[Any]) -> RDD:
        """Returns one partition that holds `payload`. `parallelize` would embed it in the task's message."""
        broadcast = _create_broadcast(self.context, payload)
        return self.context.parallelize([None], 1).map(lambda _: broadcast.value)

    def start_workers(self) -> None:
        """Runs an empty task on each core, so that the Python workers are running before the first pass."""
        self.distribute(range(self.parallelism)).collect(str)


def _start_context(master: str | None) -> SparkContext:
    variables = {}
    if "PYSPARK_GATEWAY_PORT" not in os.environ:  # otherwise spark-submit has started the JVM already
        arguments = os.environ.get("PYSPARK_SUBMIT_ARGS", DEFAULT_SUBMIT_ARGUMENTS)
        variables = build_spark_environment() | {"PYSPARK_SUBMIT_ARGS": arguments}
    with _override_environment(variables):
        compat.launch_jvm()
        conf = SparkConf().setIfMissing("spark.app.name", "factorflow")
        conf.setMaster(master or conf.get("spark.master") or "local[*]")
        is_local = str(conf.get("spark.master")).startswith("local")
        for name, value in (DEFAULT_SETTINGS | LOOPBACK_SETTINGS if is_local else DEFAULT_SETTINGS).items():
            conf.setIfMissing(name, value)
        context = SparkContext(conf=conf, serializer=CPickleSerializer(), batchSize=1)
    context.setLogLevel("WARN")
    return context


@contextmanager
def _override_environment(variables: dict[str, str]) -> Iterator[None]:
    """Sets `variables` for the context only. PySpark's launcher takes them from `os.environ` alone."""
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - previous.keys():
            os.environ.pop(name, None)
        os.environ.update(previous)


class _BroadcastHandle:
    """Keeps a broadcast on the executors while a collection that is computed from it is referenced.

    A reused Python worker remembers a broadcast's file, and fails if that has been unpersisted meanwhile.
    """

    def __init__(self, context: SparkContext, broadcast: Broadcast) -> None:
        _unpersist_with(self, context, broadcast)


class SparkCollection[T](PartitionedCollection[T]):
    def __init__(
        self, rdd: RDD, count: int, limits: _ClusterLimits, lineage: tuple[_BroadcastHandle, ...] = ()
    ) -> None:
        self._lineage = lineage
        self._rdd = rdd
        self._count = count
        self._limits = limits
        self._large_result_bytes: dict[str, int] = {}  # by function name, so that iterations measure once

    def __len__(self) -> int:
        return self._count

    def _bind_task(self, function: Callable[..., Any], shared: Broadcast | None = None) -> Callable[..., Any]:
        return partial(_run_task, function, shared, self._limits.max_task_attempts)

    def _cache_collection(
        self, rdd: RDD, count: int, shared: Broadcast, other_lineage: tuple[_BroadcastHandle, ...] = ()
    ) -> PartitionedCollection[Any]:
        # Lazy: the first pass over the new partitions fills the cache. They may be computed again from
        # the broadcasts of every earlier step, even after those steps' collections have been freed.
        lineage = (*dict.fromkeys(self._lineage + other_lineage), _BroadcastHandle(rdd.context, shared))
        collection: SparkCollection[Any] = SparkCollection(
            rdd.persist(STORAGE_LEVEL), count, self._limits, lineage
        )
        _unpersist_with(collection, rdd.context, rdd)
        return collection

    @contextmanager
    def _open_pass(self, function: Callable[..., Any], shared: tuple[Any, ...]) -> Iterator[RDD]:
        broadcast = _create_broadcast(self._rdd.context, shared)
        try:
            with _translate_heap_errors():
                yield self._rdd.map(self._bind_task(function, broadcast))
        finally:
            broadcast.destroy()

    def map[U](self, function: Callable[..., U], *shared: Any) -> PartitionedCollection[U]:
        broadcast = _create_broadcast(self._rdd.context, shared)
        return self._cache_collection(
            self._rdd.map(self._bind_task(function, broadcast)), self._count, broadcast
        )

    def collect[U](self, function: Callable[..., U], *shared: Any) -> list[U]:
        with self._open_pass(function, shared) as results:
            return self._fetch_results(results, self._count, function)

    def reduce[U](self, combine: Callable[[U, U], U], function: Callable[..., U], *shared: Any) -> U:
        with self._open_pass(function, shared) as results:
            results, count = _combine_in_tree(results, self._count, combine, FAN_IN)
            return reduce(combine, self._fetch_results(results, count, function))

    def aggregate[U, V](
        self, combine: Callable[[U, U], U], finish: Callable[[U], V], function: Callable[..., U], *shared: Any
    ) -> V:
        with self._open_pass(function, shared) as results:
            total, _ = _combine_in_tree(results, self._count, combine, 1)
            return self._fetch_results(total.map(self._bind_task(finish)), 1, function)[0]

    def _fetch_results(self, results: RDD, count: int, function: Callable[..., Any]) -> list[Any]:
        """Returns the `count` partitions of `results`, which `function` computes.

        Spark's `collect` holds all results in the driver's Java heap at once. So a task whose result exceeds
        its fraction of that heap returns only the size, and the pass is repeated in chunks.
        """
        name, heap_bytes = getattr(function, "__qualname__", ""), self._limits.heap_bytes
        budget_bytes = heap_bytes // 6  # the heap also holds cached blocks, and copies of a result in transit
        if name not in self._large_result_bytes:
            payloads: list[Any] = results.map(partial(_serialize_or_measure, budget_bytes // count)).collect()
            if all(isinstance(payload, bytes) for payload in payloads):
                return self._deserialize_results(payloads)
            sizes = (payload if isinstance(payload, int) else len(payload) for payload in payloads)
            self._large_result_bytes[name] = sum(sizes)
        group_count = -(-self._large_result_bytes[name] // min(heap_bytes // 32, MAX_FETCH_BYTES))
        return self._deserialize_results(_fetch_in_groups(results, group_count))

    def _deserialize_results(self, payloads: Iterable[bytes]) -> list[Any]:
        values = [pickle.loads(payload) for payload in payloads]
        if failure := _find_failure(values):
            if self._rdd.is_cached and not isinstance(failure.error, InvalidInputError):
                self._rdd.unpersist(blocking=True).persist(STORAGE_LEVEL)  # it may hold the failure
            raise failure.error
        return values

    def shuffle[U, V](
        self, split: Callable[..., Iterable[U]], merge: Callable[..., V], count: int, *shared: Any
    ) -> PartitionedCollection[V]:
        broadcast = _create_broadcast(self._rdd.context, shared)
        records = self._split_partitions(self._bind_task(split, broadcast), count)
        merged = _merge_records(records.partitionBy(count, int), self._bind_task(merge, broadcast))
        return self._cache_collection(merged, count, broadcast)

    def shuffle_into[U, V, W](
        self,
        targets: PartitionedCollection[V],
        split: Callable[[T], Iterable[U]],
        merge: Callable[..., W],
        *shared: Any,
    ) -> PartitionedCollection[W]:
        assert isinstance(targets, SparkCollection)
        broadcast, count = _create_broadcast(self._rdd.context, shared), len(targets)
        run_merge = self._bind_task(merge, broadcast)
        records = self._split_partitions(self._bind_task(split), count).partitionBy(count, int)
        # Spark unites two RDDs that have the same partitioner partition by partition, without a shuffle.
        merged = _merge_records(
            targets._keyed_partitions.union(records), lambda _, chunks: run_merge(chunks[0], chunks[1:])
        )
        return self._cache_collection(merged, count, broadcast, targets._lineage)

    @cached_property
    def _keyed_partitions(self) -> RDD:
        """Each partition as a shuffled record, whose source precedes those of `_split_partitions`."""
        records = self._rdd.mapPartitionsWithIndex(
            lambda index, partitions: ((index, (-1, partition)) for partition in partitions)
        )
        keyed = records.partitionBy(self._count, int).persist(STORAGE_LEVEL)
        _unpersist_with(self, keyed.context, keyed)
        return keyed

    def _split_partitions[U](self, run_split: Callable[[T], Iterable[U] | _TaskFailure], count: int) -> RDD:
        """Returns a (target, (source, chunk)) record for each of the `count` chunks of each partition."""
        max_attempts = self._limits.max_task_attempts

        def split_partition(partition: T) -> Iterator[tuple[int, U | _TaskFailure]]:
            try:
                chunks = run_split(partition)
                if not isinstance(chunks, _TaskFailure):
                    yield from enumerate(chunks)
                    return
            except (FactorflowError, OSError) as error:  # `split` may be a generator
                chunks = _wrap_or_retry(error, max_attempts)
            yield from enumerate([chunks] * count)

        def key_by_target(
            source: int, partitions: Iterable[T]
        ) -> Iterator[tuple[int, tuple[int, U | _TaskFailure]]]:
            return (
                (target, (source, chunk))
                for partition in partitions
                for target, chunk in split_partition(partition)
            )

        return self._rdd.mapPartitionsWithIndex(key_by_target)


def _reduce_batch(batch: pa.RecordBatch) -> tuple[Any, ...]:
    """Pickles a small slice in Arrow's IPC format, since its default pickle holds its parent's buffers."""
    if batch.get_total_buffer_size() <= 2 * batch.nbytes:
        return batch.__reduce__()  # which copies nothing
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return _read_batch, (sink.getvalue(),)


def _read_batch(buffer: pa.Buffer) -> pa.RecordBatch:
    return pa.ipc.open_stream(buffer).read_next_batch()


_Pickler = compat.create_pickler_class({pa.RecordBatch: _reduce_batch})


def _serialize_value(value: object, buffer_callback: Callable[[Any], None] | None = None) -> bytes:
    _Pickler(output := io.BytesIO(), pickle.HIGHEST_PROTOCOL, buffer_callback=buffer_callback).dump(value)
    return output.getvalue()


def _split_buffers(value: object) -> list[Any]:
    """Returns the pickle of `value` without its arrays' buffers, followed by those buffers, uncopied."""
    buffers: list[pickle.PickleBuffer] = []
    return [_serialize_value(value, buffers.append), *buffers]


def _join_buffers(parts: list[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def _serialize_or_measure(max_bytes: int, value: object) -> bytes | int:
    payload = _serialize_value(value)
    return payload if len(payload) <= max_bytes else len(payload)


def _fetch_in_groups(results: RDD, group_count: int) -> Iterator[bytes]:
    """Yields each partition's serialized result. Its chunks are shuffled into groups, fetched one by one."""

    def split_payloads(source: int, values: Iterable[Any]) -> Iterator[tuple[int, tuple[int, int, bytes]]]:
        for payload in map(_serialize_value, values):
            for index, offset in enumerate(range(0, len(payload), CHUNK_BYTES)):
                yield (source + index) % group_count, (source, index, payload[offset : offset + CHUNK_BYTES])

    groups = results.mapPartitionsWithIndex(split_payloads).partitionBy(group_count, int)
    chunks: dict[int, dict[int, bytes]] = defaultdict(dict)
    for _, (source, index, chunk) in groups.toLocalIterator():
        chunks[source][index] = chunk
    for source in sorted(chunks):
        yield b"".join(chunk for _, chunk in sorted(chunks.pop(source).items()))


def _create_broadcast(context: SparkContext, value: Any) -> Broadcast:
    with _translate_heap_errors():
        return context.broadcast(value)


@contextmanager
def _translate_heap_errors() -> Iterator[None]:
    try:
        yield
    except Py4JJavaError as error:
        if error.java_exception.getClass().getName() != "java.lang.OutOfMemoryError":
            raise
        raise FactorflowError(
            "The Java heap of Spark's driver is too small for this model. Raise SPARK_DRIVER_MEMORY (2g by "
            "default), or spark.driver.memory if that is set, or choose a smaller k."
        ) from None


def _key_by_parent[U](source: int, results: Iterable[U]) -> Iterator[tuple[int, tuple[int, U]]]:
    return ((source // FAN_IN, (source, result)) for result in results)


def _combine_in_tree(
    results: RDD, count: int, combine: Callable[[Any, Any], Any], max_count: int
) -> tuple[RDD, int]:
    """Combines the `count` partitions of `results` into at most `max_count`. Also returns their count."""
    while count > max_count:
        count = -(-count // FAN_IN)
        records = results.mapPartitionsWithIndex(_key_by_parent).partitionBy(count, int)
        results = _merge_records(records, lambda _, partials: reduce(combine, partials))
    return results, count


def _merge_records(records: RDD, merge: Callable[[int, list[Any]], Any]) -> RDD:
    """Merges each target's chunks in source order. `records` are shuffled (target, (source, chunk)) pairs."""

    def merge_received(target: int, received: Iterable[Any]) -> list[Any]:
        chunks = [chunk for _, chunk in sorted(map(itemgetter(1), received), key=itemgetter(0))]
        return [_find_failure(chunks) or merge(target, chunks)]

    return records.mapPartitionsWithIndex(merge_received)


def _find_failure(values: Iterable[Any]) -> _TaskFailure | None:
    return next((value for value in values if isinstance(value, _TaskFailure)), None)


def _wrap_or_retry(error: Exception, max_attempts: int) -> _TaskFailure:
    """Wraps `error`, or raises it if it may be transient and Spark will retry the task."""
    task = TaskContext.get()
    if not isinstance(error, InvalidInputError) and task and task.attemptNumber() + 1 < max_attempts:
        raise error
    return _TaskFailure(error)


def _run_task[U](
    function: Callable[..., U], shared: Broadcast | None, max_attempts: int, *arguments: Any
) -> U | _TaskFailure:
    if failure := _find_failure(arguments):
        return failure
    try:
        result = function(*arguments, *(shared.value if shared else ()))
    except (FactorflowError, OSError) as error:
        return _wrap_or_retry(error, max_attempts)
    compat.skip_worker_cleanup()
    return result


def _unpersist_with(owner: object, context: SparkContext, value: RDD | Broadcast) -> None:
    """Unpersists `value` once `owner` has been freed.

    Another thread does it, since the garbage collector may free `owner` during a call to the JVM, and a
    second call from that thread would corrupt its connection.
    """
    weakref.finalize(owner, _start_unpersist_thread().put, (context, value)).atexit = False


@cache
def _start_unpersist_thread() -> SimpleQueue[tuple[SparkContext, RDD | Broadcast]]:
    queue: SimpleQueue[tuple[SparkContext, RDD | Broadcast]] = SimpleQueue()

    def unpersist_values() -> None:
        while True:
            _unpersist_value(*queue.get())

    threading.Thread(target=unpersist_values, name="factorflow-unpersist", daemon=True).start()
    return queue


def _unpersist_value(context: SparkContext, value: RDD | Broadcast) -> None:
    if not compat.is_stopped(context):
        with suppress(Py4JError, OSError):  # the context may stop meanwhile
            value.unpersist()
