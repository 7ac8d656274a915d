"""Trains, evaluates, registers and serves recommenders. docs/api.md is the reference of the library."""

from typing import TYPE_CHECKING, Any

from factorflow.errors import FactorflowError, InvalidInputError, ServiceUnavailableError

if TYPE_CHECKING:
    from factorflow.api import evaluate, fit, load, read_ratings

__all__ = [
    "FactorflowError",
    "InvalidInputError",
    "ServiceUnavailableError",
    "evaluate",
    "fit",
    "load",
    "read_ratings",
]


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` and DAG parsing do not import NumPy and Numba.
    if name not in __all__:
        raise AttributeError(f"module 'factorflow' has no attribute {name!r}")
    from factorflow import api

    return getattr(api, name)
