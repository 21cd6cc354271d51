"""How to reach the database, and what to say when that fails."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import URL, Connection, Table, create_engine, inspect, make_url, select, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DatabaseError, InterfaceError, OperationalError, ProgrammingError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from sluiceway.contracts.errors import ConfigurationError, RowRejected, Unavailable
from sluiceway.contracts.settings import Settings
from sluiceway.db.columns import dump_json, load_json
from sluiceway.db.tables import SCHEMA_REVISION, VERSION_TABLE, deployment

CONNECT_ARGUMENTS = {
    "postgresql": {"connect_timeout": 5, "client_encoding": "utf8"},
    "sqlite": {"timeout": 30},
}


class Database:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._url = _url(settings)
        self.is_sqlite = self._url.get_backend_name() == "sqlite"
        self._engine = create_engine(
            self._url,
            connect_args=CONNECT_ARGUMENTS[self._url.get_backend_name()],
            pool_pre_ping=True,
            hide_parameters=True,
            json_serializer=dump_json,
            json_deserializer=load_json,
        )
        self._schema_is_checked = False

    def close(self) -> None:
        self._engine.dispose()

    def insert(self, table: Table) -> postgresql.Insert | sqlite.Insert:
        """An INSERT that can say what to do on a conflict."""
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        if not self._schema_is_checked:
            self._check_schema()
        with self.unchecked_transaction() as connection:
            yield connection

    @contextmanager
    def unchecked_transaction(self) -> Iterator[Connection]:
        """For migrations, which must work whatever the schema."""
        try:
            with _interruptible(), self._engine.begin() as connection:
                yield connection
        except (OperationalError, InterfaceError, PoolTimeout) as error:
            raise Unavailable(f"Cannot use the database {self._url.set(query={})!r} ({_cause(error)})") from None
        except ProgrammingError as error:
            raise ConfigurationError(f"Check the database's URL, role and schema: {_cause(error)}") from None
        except DatabaseError as error:
            raise RowRejected(f"The database refused: {_cause(error)}") from None

    def deployment_id(self) -> str:
        with self.transaction() as connection:
            return str(connection.scalar(select(deployment.c.id)))

    def _check_schema(self) -> None:
        self._settings.require_database()
        with self.unchecked_transaction() as connection:
            has_schema = inspect(connection).has_table(VERSION_TABLE)
            found = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}")) if has_schema else None
        if found is None or found < SCHEMA_REVISION:
            raise ConfigurationError("The database's schema is missing or out of date. Run `sluiceway db upgrade`.")
        if found > SCHEMA_REVISION:
            raise ConfigurationError(f"The database's schema ({found}) is from a later release. Upgrade Sluiceway.")
        self._schema_is_checked = True


@contextmanager
def _interruptible() -> Iterator[None]:
    """Ctrl-C in the middle of a command can make the driver's own clean-up fail, and that error would hide it."""
    handled_by_caller = sys.exception()
    try:
        yield
    except Exception as error:
        earlier = error.__context__
        while earlier and earlier is not handled_by_caller:
            if isinstance(earlier, KeyboardInterrupt):
                raise earlier from None
            earlier = earlier.__context__
        raise


def _cause(error: Exception) -> str:
    """Only the first line, since the details may quote a prompt."""
    return str(getattr(error, "orig", error)).partition("\n")[0]


def _url(settings: Settings) -> URL:
    if settings.is_local:
        return URL.create("sqlite", database=str(settings.local_database))
    settings.require_database()
    complaint = ConfigurationError("Bad setting database_url: it should look like postgresql://user@host/name")
    try:
        url = make_url(settings.database_url or "")
    except (ArgumentError, ValueError):
        raise complaint from None
    if "@" in (url.host or ""):  # part of a password, which errors would then show
        raise ConfigurationError("Bad setting database_url: write an @ in the password as %40")
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername != "sqlite":
        raise complaint
    return url
