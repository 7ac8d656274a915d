"""The interface between an algorithm and an engine.

Functions passed here must be pure and picklable: on Spark they run on executors, perhaps twice.
Pass large values as `*shared`, not in a closure, so that each executor receives them once.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Literal

EngineName = Literal["local", "spark"]


class PartitionedCollection[T](ABC):
    """An ordered list of partitions that an engine holds, in memory or spilled to disk."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def map[U](self, function: Callable[..., U], *shared: Any) -> PartitionedCollection[U]:
        """Returns `function(partition, *shared)` of each partition, cached while the result is referenced."""

    @abstractmethod
    def collect[U](self, function: Callable[..., U], *shared: Any) -> list[U]:
        """Returns `function(partition, *shared)` of each partition to the caller, in order."""

    @abstractmethod
    def reduce[U](self, combine: Callable[[U, U], U], function: Callable[..., U], *shared: Any) -> U:
        """Merges the results of `function` with `combine`, in a fixed order and a few at a time."""

    @abstractmethod
    def shuffle[U, V](
        self,
        split: Callable[..., Iterable[U]],
        merge: Callable[..., V],
        count: int,
        *shared: Any,
    ) -> PartitionedCollection[V]:
        """Redistributes the data into `count` partitions.

        `split(partition, *shared)` yields `count` chunks. The new partition j is
        `merge(j, [the j-th chunk of each old partition, in order], *shared)`.
        """

    @abstractmethod
    def shuffle_into[U, V, W](
        self,
        targets: PartitionedCollection[V],
        split: Callable[[T], Iterable[U]],
        merge: Callable[..., W],
        *shared: Any,
    ) -> PartitionedCollection[W]:
        """Sends a chunk of each partition to each partition of `targets`, which do not move.

        `split(partition)` yields `len(targets)` chunks. The new partition j is
        `merge(the j-th target, [the j-th chunk of each partition, in order], *shared)`.
        """

    def aggregate[U, V](
        self, combine: Callable[[U, U], U], finish: Callable[[U], V], function: Callable[..., U], *shared: Any
    ) -> V:
        """Returns `finish` of the result of `reduce`. Both run on the engine, so a large sum stays there."""
        return finish(self.reduce(combine, function, *shared))

    def sum[U](self, function: Callable[..., U], *shared: Any) -> U:
        """Returns the sum of the results of `function`, which are numbers, arrays, or tuples of them."""
        return self.reduce(add_results, function, *shared)


class Engine(ABC):
    """Creates partitioned collections, and runs functions over them."""

    shares_memory: ClassVar[bool]
    """Whether a task gets its arguments by reference. Otherwise they are copied to other processes."""

    @property
    @abstractmethod
    def parallelism(self) -> int:
        """The number of partitions that are processed concurrently."""

    @abstractmethod
    def distribute[T](self, values: Sequence[T]) -> PartitionedCollection[T]:
        """Returns a collection with one partition for each of `values`."""

    @abstractmethod
    def run[U](self, function: Callable[..., U], *arguments: Any) -> U:
        """Returns `function(*arguments)`, which is computed in one task."""


def add_results(left: Any, right: Any) -> Any:
    """Adds two numbers, arrays, or tuples of them."""
    if isinstance(left, tuple):
        return tuple(map(add_results, left, right, strict=True))
    return left + right
