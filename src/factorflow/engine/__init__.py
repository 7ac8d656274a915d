"""Runs a function over the partitions of a data set, on threads or on Spark."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from factorflow.engine.base import Engine, EngineName


def create_engine(name: EngineName) -> Engine:
    """Returns a new engine of the type `name`. Only that engine's dependencies are imported."""
    if name == "spark":
        from factorflow.engine.spark import SparkEngine

        return SparkEngine()
    from factorflow.engine.local import LocalEngine

    return LocalEngine()
