"""Ports for the servers that tests and benchmarks start."""

import socket
from contextlib import ExitStack, suppress

# Below the range that Linux and macOS assign as ephemeral ports. Any program could get one of those
# in the seconds before a server binds it.
PORTS = range(20_000, 32_768)
_reservations = ExitStack()


def reserve_port() -> int:
    """Returns a loopback TCP port that no other caller gets, in any process, until this process exits."""
    for port in PORTS:
        with suppress(OSError), ExitStack() as attempt:
            # The UDP port of the same number is the lock. It is bound first, so that the TCP probe
            # never blocks another caller's server.
            attempt.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
            _reservations.push(attempt.pop_all())
            return port
    raise RuntimeError(f"No port from {PORTS.start} to {PORTS.stop - 1} is free.")
