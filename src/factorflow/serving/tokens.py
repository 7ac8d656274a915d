"""The bearer tokens: FACTORFLOW_SERVE_TOKEN for all requests, or else a generated one for writes."""

import ipaddress
import logging
import os
import re
import secrets
import tempfile
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from factorflow import paths
from factorflow.errors import InvalidInputError

TOKEN_VARIABLE = "FACTORFLOW_SERVE_TOKEN"
TOKEN_FILE = "serve-token"
TOKEN_BYTES = 32

log = logging.getLogger(__name__)


def read_token(host: str) -> str | None:
    """Returns the token from the environment. It may be absent only if `host` is a loopback address."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token and not is_loopback(host):
        raise InvalidInputError(
            f"Other machines can reach {host or 'every address'}, so the server needs a token. "
            f"Set {TOKEN_VARIABLE} to a long random string, or omit --host."
        )
    if not re.fullmatch(r"[!-~]*", token):
        raise InvalidInputError(f"{TOKEN_VARIABLE} is sent in a header, so it must be ASCII with no spaces.")
    return token or None


def ensure_write_token() -> str | None:
    """Returns the token in the home's file, which is generated once. None if the home is not writable."""
    try:
        path = paths.create_home() / TOKEN_FILE
        # A hard link publishes the complete owner-only file, and fails if another server has done so.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as file, suppress(FileExistsError):
            print(secrets.token_hex(TOKEN_BYTES), file=file, flush=True)
            os.link(file.name, path)
        path.chmod(0o600)
        return path.read_text().strip() or None
    except OSError as error:
        log.warning(
            "Writes are rejected: %s is not set, and no token can be saved. %s", TOKEN_VARIABLE, error
        )
        return None


def get_write_token_path() -> Path:
    return paths.get_home() / TOKEN_FILE


@lru_cache(maxsize=64)  # every request asks
def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
