"""Stops a process from committing a change after it has lost a lease that protects the change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar

_lease_checks: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("lease_checks", default=())


@contextmanager
def require_lease(check: Callable[[], None]) -> Iterator[None]:
    """Within the context, `verify_leases` calls `check`, which raises if the lease is lost."""
    token = _lease_checks.set((*_lease_checks.get(), check))
    try:
        yield
    finally:
        _lease_checks.reset(token)


def verify_leases() -> None:
    """Raises `ServiceUnavailableError` if the caller has lost a lease. Call it just before each commit."""
    for check in _lease_checks.get():
        Context().run(check)  # an empty context, because a check may itself write
