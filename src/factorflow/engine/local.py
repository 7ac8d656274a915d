"""The engine for one machine: threads over kernels that release the interpreter lock.

Partitions stay in memory up to a budget, and are spilled to temporary files beyond it.
"""

import os
import pickle
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, reduce
from pathlib import Path
from typing import Any

import psutil
import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that the controller below finds it)
from threadpoolctl import ThreadpoolController

from factorflow.engine.base import Engine, PartitionedCollection
from factorflow.errors import InvalidInputError

# The rest is for the model, and for the blocks that are being processed.
PARTITION_MEMORY_FRACTION = 0.25


class LocalEngine(Engine):
    """Processes partitions on a pool of `threads` threads, by default one for each core."""

    shares_memory = True

    def __init__(self, threads: int | None = None) -> None:
        self._thread_count = threads or os.process_cpu_count() or 1
        self._pool = ThreadPoolExecutor(self._thread_count, thread_name_prefix="factorflow")
        self.budget = MemoryBudget(int(get_memory_limit() * PARTITION_MEMORY_FRACTION))

    @property
    def parallelism(self) -> int:
        return self._thread_count

    def distribute[T](self, values: Sequence[T]) -> PartitionedCollection[T]:
        return LocalCollection(self, [SpillableValue(value) for value in values])

    def run[U](self, function: Callable[..., U], *arguments: Any) -> U:
        return function(*arguments)

    def map_in_order[T, U](self, function: Callable[[T], U], values: Iterable[T]) -> Iterator[U]:
        """Yields `function` of each of `values`, in order. Pending results are bounded, to limit memory."""
        pending: deque[Future[U]] = deque()
        with limit_blas_threads():
            try:
                for value in values:
                    pending.append(self._pool.submit(function, value))
                    if len(pending) > self._thread_count + 1:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
            finally:
                wait(pending)  # after a failure, nothing may still be writing while the caller cleans up


class LocalCollection[T](PartitionedCollection[T]):
    def __init__(self, engine: LocalEngine, partitions: list[SpillableValue[T]]) -> None:
        self._engine = engine
        self._partitions = partitions

    def __len__(self) -> int:
        return len(self._partitions)

    def _compute_results[U](self, function: Callable[..., U], *shared: Any) -> Iterator[U]:
        return self._engine.map_in_order(
            lambda partition: function(partition.load(), *shared), self._partitions
        )

    def _store_value[U](self, value: U) -> SpillableValue[U]:
        return SpillableValue(value, self._engine.budget)

    def map[U](self, function: Callable[..., U], *shared: Any) -> PartitionedCollection[U]:
        return LocalCollection(
            self._engine, self.collect(lambda partition: self._store_value(function(partition, *shared)))
        )

    def collect[U](self, function: Callable[..., U], *shared: Any) -> list[U]:
        return list(self._compute_results(function, *shared))

    def reduce[U](self, combine: Callable[[U, U], U], function: Callable[..., U], *shared: Any) -> U:
        return reduce(combine, self._compute_results(function, *shared))

    def shuffle[U, V](
        self, split: Callable[..., Iterable[U]], merge: Callable[..., V], count: int, *shared: Any
    ) -> PartitionedCollection[V]:
        return self._redistribute(
            lambda partition: split(partition, *shared),
            lambda index, chunks: merge(index, chunks, *shared),
            count,
        )

    def shuffle_into[U, V, W](
        self,
        targets: PartitionedCollection[V],
        split: Callable[[T], Iterable[U]],
        merge: Callable[..., W],
        *shared: Any,
    ) -> PartitionedCollection[W]:
        assert isinstance(targets, LocalCollection)
        return self._redistribute(
            split,
            lambda index, chunks: merge(targets._partitions[index].load(), chunks, *shared),
            len(targets),
        )

    def _redistribute[U, V](
        self, split: Callable[[T], Iterable[U]], merge: Callable[[int, list[U]], V], count: int
    ) -> PartitionedCollection[V]:
        chunks_by_source = self.collect(lambda partition: list(map(self._store_value, split(partition))))
        chunks_by_target = {
            target: [chunks[target] for chunks in chunks_by_source] for target in range(count)
        }
        del chunks_by_source  # so that each chunk is freed as soon as it is merged

        def merge_chunks(target: int) -> SpillableValue[V]:
            return self._store_value(merge(target, [chunk.load() for chunk in chunks_by_target.pop(target)]))

        return LocalCollection(self._engine, list(self._engine.map_in_order(merge_chunks, range(count))))


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def limit_blas_threads() -> Any:
    """Returns a context that limits BLAS to one thread. Its idle threads would spin on the engine's cores."""
    return _get_blas_controller().limit(limits=1)


def get_memory_limit() -> int:
    """Returns the limit in bytes: FACTORFLOW_MEMORY_MB, or else the machine's or container's memory."""
    if megabytes := os.environ.get("FACTORFLOW_MEMORY_MB"):
        if not megabytes.isdecimal():
            raise InvalidInputError(
                f"FACTORFLOW_MEMORY_MB is {megabytes!r}. It must be a whole number of megabytes."
            )
        return int(megabytes) << 20
    cgroup_file = Path("/sys/fs/cgroup/memory.max")
    limit = cgroup_file.read_text().strip() if cgroup_file.exists() else ""
    total = psutil.virtual_memory().total
    return min(int(limit), total) if limit.isdecimal() else total


class MemoryBudget:
    """Counts the bytes that partitions may still occupy in memory."""

    def __init__(self, byte_count: int) -> None:
        self._free_bytes = byte_count
        self._lock = threading.RLock()  # the garbage collector may call `release` during `reserve`

    def reserve(self, byte_count: int) -> bool:
        """Subtracts `byte_count` from the budget if it fits, and returns whether it did."""
        with self._lock:
            fits = byte_count <= self._free_bytes
            self._free_bytes -= byte_count * fits
            return fits

    def release(self, byte_count: int) -> None:
        with self._lock:
            self._free_bytes += byte_count


class SpillableValue[T]:
    """Keeps `value` in memory if `budget` is None or has room, and otherwise in a temporary file."""

    def __init__(self, value: T, budget: MemoryBudget | None = None) -> None:
        self._value = [value]
        if budget is None:
            return
        byte_count = _measure_bytes(value)
        if budget.reserve(byte_count):
            weakref.finalize(self, budget.release, byte_count)
            return
        with tempfile.NamedTemporaryFile(prefix="factorflow-spill-", delete=False) as file:
            self._path = Path(file.name)
            weakref.finalize(self, self._path.unlink, missing_ok=True)
            pickle.dump(self._value.pop(), file, protocol=5)

    def load(self) -> T:
        if self._value:
            return self._value[0]
        with self._path.open("rb") as file:
            return pickle.load(file)


def _measure_bytes(value: object) -> int:
    # Out-of-band pickling finds every array inside a value without copying any.
    arrays: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(value, protocol=5, buffer_callback=arrays.append)
    return len(pickled) + sum(memoryview(array).nbytes for array in arrays)
