"""Opens a journal's database. All differences between SQLite and PostgreSQL are here."""

import os
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import (
    Connection,
    Engine,
    NullPool,
    Table,
    create_engine,
    func,
    inspect,
    make_url,
    select,
)
from sqlalchemy.dialects import sqlite
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError
lazy from sqlalchemy.dialects import postgresql

from ldai._concurrency.lifecycle import register_for_reset_after_fork, retain_after_fork
from ldai.errors import DataError, build_missing_extra_error
from ldai.journal import _schema
from ldai.journal._fork_guard import fork_guard

LOCK_TIMEOUT_SECONDS = 4
FORGET_TIMEOUT_SECONDS = 60

_PRIVATE_COLUMNS = tuple(
    column
    for table in _schema.metadata.tables.values()
    for column in table.columns
    if "is_private" in column.info
)


class IncompatibleJournalError(DataError):
    """The database is not a journal, or is from a later release. A retry would not help."""


class RejectedRowError(DataError):
    """The database works, but rejects these values."""


def open_database(path_or_url: str | os.PathLike[str]) -> Database:
    """Return the backend for `path_or_url`, without connecting to it."""
    location = os.fspath(path_or_url)
    # A URL that went through `Path` has lost a slash, and must not become a file name.
    if "://" in location or location.startswith(("postgres:", "postgresql:", "postgresql+")):
        return PostgreSQL(location)
    return SQLite(Path(location))


class Database(ABC):
    """A journal's database. Every error is raised as a `DataError` with no password or text."""

    name: str
    _is_prepared = False
    _secrets: Sequence[str | None] = ()

    @contextmanager
    def write(self, lock_timeout: int = LOCK_TIMEOUT_SECONDS) -> Iterator[Connection]:
        """Open a transaction, after creating or upgrading the tables if necessary."""
        with self._open_connection(lock_timeout, for_writing=True) as connection:
            if not self._is_prepared:
                self._prepare_tables(connection)
            self._begin_write(connection, lock_timeout)
            yield connection
            connection.commit()

    def read(self) -> AbstractContextManager[Connection]:
        """Open a connection that creates and upgrades nothing."""
        return self._open_connection(LOCK_TIMEOUT_SECONDS, for_writing=False)

    def get_version(self) -> int:
        """Return the journal's format version, or raise if the database holds no journal."""
        with self.read() as connection:
            if (version := self._read_version(connection)) is None:
                raise IncompatibleJournalError(f"{self.name} holds no journal")
        return version

    def prepare_tables(self) -> None:
        """Create or upgrade the tables, unless they are known to be current."""
        if not self._is_prepared:
            with self._open_connection(LOCK_TIMEOUT_SECONDS, for_writing=True) as connection:
                self._prepare_tables(connection)

    @abstractmethod
    def close(self) -> None:
        """Close the idle connections."""

    @abstractmethod
    def build_insert(self, table: Table) -> Any:
        """Return an INSERT statement that supports ON CONFLICT."""

    @abstractmethod
    def wait_for_writers(self, connection: Connection) -> None:
        """Wait for the transactions that have read the tombstones, and block new ones."""

    @abstractmethod
    def erase_deleted_rows(self) -> None:
        """Remove what deleted rows have left in the database's files."""

    @abstractmethod
    def _connect(
        self, lock_timeout: int, for_writing: bool
    ) -> AbstractContextManager[Connection]: ...

    @abstractmethod
    def _begin_write(self, connection: Connection, lock_timeout: int) -> None: ...

    @abstractmethod
    def _lock_and_upgrade(self, connection: Connection) -> None:
        """Take an exclusive lock, and call `_upgrade_tables`."""

    @contextmanager
    def _open_connection(self, lock_timeout: int, for_writing: bool) -> Iterator[Connection]:
        try:
            with self._connect(lock_timeout, for_writing) as connection:
                yield connection
            return
        except (SQLAlchemyError, OSError, UnicodeEncodeError) as error:
            self._is_prepared = False  # The tables may be what is missing.
            converted = self._convert_error(error)
        # Raised outside the handler, since the driver's error may quote rows or a password.
        raise converted

    def _convert_error(self, error: Exception) -> DataError:
        cause = error.orig if isinstance(error, DBAPIError) and error.orig else error
        type_name = type(error).__name__
        if type_name in ("DataError", "IntegrityError", "StatementError", "UnicodeEncodeError"):
            return RejectedRowError(f"the journal {self.name} rejected a row with {type_name}")
        if getattr(cause, "sqlite_errorname", None) == "SQLITE_NOTADB":
            return IncompatibleJournalError(f"{self.name} is not a journal")
        reason = getattr(cause, "strerror", None) or str(cause).partition("\n")[0]
        for secret in filter(None, self._secrets):
            reason = reason.replace(secret, "***")
        return DataError(f"cannot use the journal {self.name}: {reason}")

    def _prepare_tables(self, connection: Connection) -> None:
        if self._read_version(connection) != _schema.FORMAT_VERSION:
            self._lock_and_upgrade(connection)
        connection.commit()
        self._is_prepared = True

    def _upgrade_tables(self, connection: Connection) -> bool:
        """Upgrade the tables and return `True`, unless another process got the lock first."""
        if is_outdated := self._read_version(connection) != _schema.FORMAT_VERSION:
            _schema.upgrade_tables(connection)
        return is_outdated

    def _read_version(self, connection: Connection) -> int | None:
        if not inspect(connection).has_table(_schema.schema.name):
            return None
        version: int = connection.scalar(select(func.max(_schema.schema.c.version))) or 0
        if not 1 <= version <= _schema.FORMAT_VERSION:
            raise IncompatibleJournalError(
                f"the journal {self.name} has format version {version}; upgrade ldai to use it"
            )
        return version


class SQLite(Database):
    """A file that the processes of one machine share.

    A connection that crosses a fork corrupts SQLite's locks, so there is no connection pool.
    """

    def __init__(self, path: Path) -> None:
        if path.name in ("", ":memory:") or path.is_dir():
            raise IncompatibleJournalError(f"a journal must be a file, got {str(path)!r}")
        self.name = str(path)
        self._path = path.expanduser().absolute()
        self._engine = self._create_engine("mode=rw")
        self._snapshot_engine = self._create_engine("immutable=1")

    def _create_engine(self, parameters: str) -> Engine:
        uri = f"{self._path.as_uri()}?{parameters}"
        return create_engine(
            "sqlite://",
            creator=lambda: sqlite3.connect(
                uri, timeout=LOCK_TIMEOUT_SECONDS, isolation_level=None, uri=True
            ),
            poolclass=NullPool,
            hide_parameters=True,
        )

    def create_file(self) -> None:
        """Create the file if it is missing. SQLite gives its side files the same permissions."""
        # O_EXCL, because closing a descriptor of a file that SQLite has open releases its locks.
        with suppress(FileExistsError):
            os.close(os.open(self._path.resolve(), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            self._is_prepared = False

    def close(self) -> None:
        """Do nothing, since no connection is kept open."""

    def build_insert(self, table: Table) -> Any:
        return sqlite.insert(table)

    def wait_for_writers(self, connection: Connection) -> None:
        """Do nothing, since SQLite has one writer at a time."""

    def erase_deleted_rows(self) -> None:
        # `secure_delete` misses the copies that remain when rows move between pages.
        with self._open_connection(FORGET_TIMEOUT_SECONDS, for_writing=True) as connection:
            connection.exec_driver_sql("VACUUM")
            if connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar():
                raise DataError(
                    f"a reader of {self.name} kept deleted text from being erased; forget again"
                )

    @contextmanager
    def _connect(self, lock_timeout: int, for_writing: bool) -> Iterator[Connection]:
        if for_writing:
            self.create_file()
        path = self._path.resolve()
        # Even a reader creates a write-ahead log. Where it cannot, and there is none, the main
        # file holds every row and can be read without locks.
        is_snapshot = not (
            for_writing or os.access(path.parent, os.W_OK) or Path(f"{path}-wal").exists()
        )
        modified_time = is_snapshot and path.stat().st_mtime_ns
        engine = self._snapshot_engine if is_snapshot else self._engine
        with fork_guard.track_connection(), engine.connect() as connection:
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {lock_timeout * 1000}")
            yield connection
        if is_snapshot and path.stat().st_mtime_ns != modified_time:
            raise DataError(
                f"{self.name} changed while it was read, and its directory is read-only, so it "
                "cannot be locked; read a copy, or get write access to the directory"
            )

    def _begin_write(self, connection: Connection, lock_timeout: int) -> None:
        connection.exec_driver_sql("PRAGMA synchronous = NORMAL")
        connection.exec_driver_sql("PRAGMA secure_delete = ON")
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def _lock_and_upgrade(self, connection: Connection) -> None:
        table_names = inspect(connection).get_table_names()
        if _schema.schema.name not in table_names:
            if table_names:
                raise IncompatibleJournalError(
                    f"{self.name} is another program's database, not a journal"
                )
            self._path.chmod(0o600)  # It may be an empty file with wider permissions.
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        self._upgrade_tables(connection)


class PostgreSQL(Database):
    """A server that many machines share."""

    _UPGRADE_LOCK_ID = int.from_bytes(b"ldai")

    def __init__(self, location: str) -> None:
        url = None
        with suppress(ArgumentError, ValueError):
            url = make_url(location)
        if url is None or "@" in f"{url.host}{url.database}":
            raise IncompatibleJournalError(
                "the journal's URL must have the form postgresql://USER:PASSWORD@HOST/DATABASE; "
                "an @ in the password is written %40"
            )
        if (backend := url.get_backend_name()) not in ("postgres", "postgresql"):
            raise IncompatibleJournalError(
                f"a journal must be a file path or a postgresql:// URL, got a {backend}:// URL"
            )
        self.name = f"postgresql://{url.host or ''}{f':{url.port}' * bool(url.port)}/"
        self.name += url.database or ""
        self._secrets = [url.password, *url.normalized_query.get("password", ())]
        # An unreachable server must fail a call, and not hang it. The URL can override these.
        timeouts = {"connect_timeout": "4", "tcp_user_timeout": "10000", "keepalives_idle": "10"}
        url = url.set(drivername="postgresql+psycopg", query={**timeouts, **url.query})
        try:
            self._engine = create_engine(
                url,
                pool_pre_ping=True,
                pool_timeout=LOCK_TIMEOUT_SECONDS,
                hide_parameters=True,
                isolation_level="READ COMMITTED",
                # Prepared statements do not survive a pooler such as PgBouncer.
                connect_args={"prepare_threshold": None},
            )
        except ImportError as error:
            raise build_missing_extra_error("postgres", "A journal in PostgreSQL") from error
        register_for_reset_after_fork(self)

    def reset_after_fork(self) -> None:
        """Replace the connection pool, without closing the parent's connections."""
        retain_after_fork(self._engine.pool)
        self._engine.dispose(close=False)

    def close(self) -> None:
        # The pool stays, so that a second call closes the connections returned since.
        self._engine.pool.dispose()

    def build_insert(self, table: Table) -> Any:
        return postgresql.insert(table)

    def wait_for_writers(self, connection: Connection) -> None:
        connection.exec_driver_sql(f"LOCK TABLE {_schema.forgotten.name} IN ACCESS EXCLUSIVE MODE")

    def erase_deleted_rows(self) -> None:
        tables = ", ".join(sorted({column.table.name for column in _PRIVATE_COLUMNS}))
        warnings: list[str] = []
        with self._open_connection(FORGET_TIMEOUT_SECONDS, for_writing=True) as connection:
            connection.execution_options(isolation_level="AUTOCOMMIT")
            driver: Any = connection.connection.driver_connection
            connection.detach()  # Keeps the setting and the handler out of the pool.
            connection.exec_driver_sql("SET client_min_messages = warning")
            # For a role without the privilege, VACUUM skips a table with only a warning.
            driver.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
            connection.exec_driver_sql(f"VACUUM {tables}")
        if warnings:
            raise DataError(
                f"the rows were deleted from {self.name}, but VACUUM did not erase them "
                f"({warnings[0]}); forget again as the owner of the tables"
            )

    def _connect(self, lock_timeout: int, for_writing: bool) -> AbstractContextManager[Connection]:
        return self._engine.connect()

    def _begin_write(self, connection: Connection, lock_timeout: int) -> None:
        connection.exec_driver_sql(f"SET LOCAL lock_timeout = {lock_timeout * 1000}")

    def _lock_and_upgrade(self, connection: Connection) -> None:
        connection.commit()  # Releases the locks that were taken to read the version.
        self._begin_write(connection, FORGET_TIMEOUT_SECONDS)
        connection.execute(select(func.pg_advisory_xact_lock(self._UPGRADE_LOCK_ID)))
        if self._upgrade_tables(connection):
            # ANALYZE would copy sample values to `pg_stats`, where a DELETE does not reach them.
            # Setting a column's type, even to the same one, removes its existing statistics.
            for column in _PRIVATE_COLUMNS:
                alter = f"ALTER TABLE {column.table.name} ALTER {column.name}"
                connection.exec_driver_sql(
                    f"{alter} TYPE {column.type.compile(connection.dialect)}"
                )
                connection.exec_driver_sql(f"{alter} SET STATISTICS 0")
