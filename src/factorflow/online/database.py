"""Connects to the online database, SQLite or PostgreSQL, and migrates its schema on first use."""

import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import batched, chain
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from factorflow import paths
from factorflow.errors import FactorflowError, InvalidInputError, ServiceUnavailableError
from factorflow.storage.locking import hold_lock

URL_VARIABLE = "FACTORFLOW_DATABASE_URL"
SQLITE_FILE = "online.db"
TIMEOUT_SECONDS = 10
MAX_ROWS_PER_STATEMENT = 500
MIGRATION_LOCK_KEY = int.from_bytes(b"factorfl")
# Without these, libpq waits for minutes on a host that has gone. The URL's own parameters override them.
POSTGRESQL_PARAMETERS = {
    "connect_timeout": str(TIMEOUT_SECONDS),
    "tcp_user_timeout": str(TIMEOUT_SECONDS * 1000),
    "keepalives_idle": str(TIMEOUT_SECONDS),
    "keepalives_interval": "1",
}

_migration_lock = threading.Lock()  # Alembic keeps its context in a global


class Database:
    """A connection pool. Creating it does not access the database."""

    def __init__(self, url: sa.URL) -> None:
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self._url, self._is_migrated = url, False
        # `hide_parameters` keeps user ids out of error messages.
        if self.is_sqlite:
            self._engine = sa.create_engine(
                url, hide_parameters=True, connect_args={"timeout": TIMEOUT_SECONDS}
            )
            sa.event.listen(self._engine, "connect", _configure_sqlite)
        else:
            url = url.set(query=POSTGRESQL_PARAMETERS | dict(url.query))
            self._engine = sa.create_engine(
                url, hide_parameters=True, pool_pre_ping=True, isolation_level="READ COMMITTED"
            )

    def __str__(self) -> str:
        return self._url.set(query={}).render_as_string(hide_password=True)  # the query can hold a password

    def exists(self) -> bool:
        """Returns False for an SQLite file that has not been created, and so holds nothing."""
        return not self.is_sqlite or Path(str(self._url.database)).exists()

    @contextmanager
    def begin(self) -> Iterator[sa.Connection]:
        """Yields a connection, and commits on exit. Any database error becomes a ServiceUnavailableError."""
        try:
            if not (self._is_migrated and self.exists()):
                self._migrate_schema()
            with self._engine.begin() as connection:
                yield connection
        except (sa.exc.DBAPIError, sa.exc.TimeoutError, OSError) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]  # later lines can quote a row
            raise ServiceUnavailableError(f"The database {self} is unavailable: {cause}") from error

    def build_insert(self, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
        """Returns an INSERT that supports ON CONFLICT."""
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)

    def erase_deleted_rows(self) -> None:
        """Rewrites an SQLite file and empties its write-ahead log, which both retain deleted rows."""
        if not self.is_sqlite:
            return
        with self.begin() as connection:
            connection.exec_driver_sql("VACUUM")
            is_blocked = connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
        if is_blocked:
            raise ServiceUnavailableError(
                f"Another program has a transaction open on {self}, so its log still holds deleted rows. "
                "Run the command again."
            )

    def close(self) -> None:
        """Closes the idle connections. A later use opens new ones."""
        self._engine.dispose()

    def _migrate_schema(self) -> None:
        """Upgrades the schema in one transaction, under a lock, since several servers can start at once."""
        from alembic import command, config, util  # slow to import

        path = Path(str(self._url.database))
        if not self.exists():
            self.close()  # a pooled connection would write to a file that has been deleted
            if path.parent == paths.get_home():
                paths.create_home()
            path.touch(mode=0o600)  # SQLite gives its log files the same mode
        # SQLite fails at once, without its timeout, if two processes switch a new file to WAL together.
        file_lock = hold_lock(path.with_suffix(".lock")) if self.is_sqlite else nullcontext()
        with _migration_lock, file_lock, self._engine.begin() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(MIGRATION_LOCK_KEY)))
            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", "factorflow.online:migrations")
            try:
                command.upgrade(settings, "head")
            except util.CommandError as error:
                raise FactorflowError(
                    f"The database {self} was migrated by a later factorflow ({error}). Upgrade."
                ) from error
        self._is_migrated = True


def insert_new_rows(
    connection: sa.Connection,
    table: sa.Table,
    columns: str,
    rows: Sequence[tuple[Any, ...]],
    returning: str = "",
) -> list[sa.Row[Any]]:
    """Inserts the `rows` that repeat no unique key, and returns their columns `returning`, if any are named.

    It uses multi-row statements. `executemany` would reacquire the GIL from the server's event loop for every
    row, and SQLAlchemy's own multi-row insert is compiled anew on every call.
    """
    placeholder, inserted = "?" if connection.dialect.paramstyle == "qmark" else "%s", list[sa.Row[Any]]()
    for chunk in batched(rows, MAX_ROWS_PER_STATEMENT, strict=False):
        values = ",".join([f"({','.join([placeholder] * len(chunk[0]))})"] * len(chunk))
        statement = f"INSERT INTO {table.name} ({columns}) VALUES {values} ON CONFLICT DO NOTHING"
        result = connection.exec_driver_sql(
            f"{statement} RETURNING {returning}" if returning else statement,
            tuple(chain.from_iterable(chunk)),
        )
        inserted += result.all() if returning else ()
    return inserted


def get_database() -> Database:
    """Returns this process's pool for FACTORFLOW_DATABASE_URL, or else for the SQLite file in the home."""
    if not (text := os.environ.get(URL_VARIABLE, "").strip()):
        return _open_database(sa.URL.create("sqlite", database=str(paths.get_home() / SQLITE_FILE)))
    return _open_database(parse_database_url(text))


def parse_database_url(text: str) -> sa.URL:
    """Validates the value of FACTORFLOW_DATABASE_URL. The error does not quote it, as it holds a password."""
    try:
        url = sa.make_url(text)
    except sa.exc.ArgumentError, ValueError:
        pass
    else:
        if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
            return url.set(drivername="postgresql+psycopg")
        if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
            return url.set(database=str(Path(str(url.database)).absolute()))
    raise InvalidInputError(
        f"{URL_VARIABLE} must be postgresql://USER:PASSWORD@HOST:PORT/DATABASE or sqlite:///FILE."
    )


@cache
def _open_database(url: sa.URL) -> Database:
    try:
        return Database(url)
    except ModuleNotFoundError:
        raise InvalidInputError(
            f"{URL_VARIABLE} names PostgreSQL, which needs a driver: pip install 'factorflow[postgres]'"
        ) from None


def _configure_sqlite(connection: sqlite3.Connection, _: Any) -> None:
    connection.execute("PRAGMA journal_mode=WAL")  # readers and the writer do not block each other
    connection.execute("PRAGMA synchronous=FULL")  # a commit survives a power failure
