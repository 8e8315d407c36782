"""The database that holds studies: a SQLite file, or a PostgreSQL server."""

import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import optuna
from optuna.exceptions import OptunaError
from optuna.storages import RDBStorage
from sqlalchemy import URL, create_engine, inspect, make_url
from sqlalchemy.exc import ArgumentError, IntegrityError, ProgrammingError, SQLAlchemyError

from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.files import user_path
from pinfer_tune.system.interrupts import holding_interrupts
from pinfer_tune.system.passwords import without_passwords

FILE_NAME = "study.db"

_CONNECT_S, _BUSY_S, _TRIES = 10, 30, 5
_OPTUNA_TABLES = {"studies", "study_directions", "trials"}  # a few of them
_FORMS = "postgresql://USER@HOST/DATABASE or sqlite:///FILE"


class DatabaseError(RunError):
    """The database failed after it had opened."""


@dataclass(frozen=True)
class Database:
    _url: URL = field(repr=False)
    _named: bool = True  # by the user, who thereby lets us add our tables to it

    @classmethod
    def of(cls, url: str | None, folder: Path) -> "Database":
        """Without a URL, it is the file in `folder`."""
        if url is None:
            return cls(URL.create("sqlite", database=str(folder.absolute() / FILE_NAME)), False)
        try:
            parsed = make_url(url.strip())
        except (ArgumentError, ValueError):
            raise InputError(f"--storage is not a URL; write {_FORMS}") from None
        kind = parsed.get_backend_name().lower()
        if kind == "sqlite" and parsed.database and not parsed.host:
            return cls(URL.create("sqlite", database=str(user_path(parsed.database).absolute())))
        if kind not in ("postgres", "postgresql"):
            raise InputError(f"--storage must be {_FORMS}")
        split = parsed.password and url.split(":", 2)[-1].count("@") > 1
        if split or "@" in f"{parsed.host}{parsed.database}":  # a piece of it would be looked up
            raise InputError("--storage has an @ inside a name or a password; write it as %40")
        return cls(parsed.set(drivername="postgresql+psycopg"))

    @property
    def file(self) -> Path | None:
        return Path(str(self._url.database)) if self._url.drivername == "sqlite" else None

    def __str__(self) -> str:
        url = self._url
        public = URL.create("postgresql", url.username, None, url.host, url.port, url.database)
        return str(self.file or public)

    @contextmanager
    def errors(self, kind: type[InputError | RunError] = DatabaseError) -> Iterator[None]:
        """Turns the database's failures into ours, which never hold the password."""
        try:
            yield
        except (SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
            cause = error.__cause__ if isinstance(error, OptunaError) else error
            text = str(getattr(cause, "orig", None) or cause).partition("\n")[0]
            for secret in filter(None, (self._url.password, self._url.query.get("password"))):
                text = re.sub(rf"(?<!\w){re.escape(str(secret))}(?!\w)", "***", text)
            if "not a database" in text or "malformed" in text:
                text += "; move it away to start afresh"
            raise kind(without_passwords(f"cannot use the study in {self}: {text}")) from None

    def _connect(self, url: URL) -> RDBStorage:
        limit = {"timeout": _BUSY_S} if self.file else {"connect_timeout": _CONNECT_S}
        options = {"connect_args": limit, "pool_pre_ping": True}
        return RDBStorage(url.render_as_string(hide_password=False), options)

    def _create_file(self, path: Path) -> None:
        """Writes it atomically, since Optuna cannot open tables that were left half made."""
        empty = RDBStorage("sqlite://")
        with empty.engine.connect() as connection, atomic_file(path) as file:
            file.write(
                cast(sqlite3.Connection, connection.connection.driver_connection).serialize()
            )
        empty.engine.dispose()

    def _check_is_a_study(self) -> None:
        """Optuna would add its tables to any database."""
        engine = create_engine(self._url, connect_args={"timeout": _BUSY_S})
        try:
            tables = set(inspect(engine).get_table_names())
        finally:
            engine.dispose()
        if tables and not tables >= _OPTUNA_TABLES:
            raise InputError(f"{self} is a database that Optuna did not make; move it away")

    def _ready(self) -> RDBStorage:
        if self.file and not self.file.exists():
            self._create_file(self.file)
        elif not self._named:
            self._check_is_a_study()
        for _ in range(_TRIES - 1):
            with suppress(IntegrityError, ProgrammingError):  # another worker is making the tables
                return self._connect(self._url)
            time.sleep(0.3)
        return self._connect(self._url)

    def check(self) -> None:
        """Fails if the database is there and cannot be used. It creates no file."""
        if not self.file or self.file.exists():
            with self.open():
                pass

    @contextmanager
    def open(self) -> Iterator[RDBStorage]:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            with self.errors(InputError), holding_interrupts():
                storage = self._ready()
        except ImportError:
            raise InputError("PostgreSQL needs pinfer-tune's postgres extra") from None
        except RuntimeError as error:  # the tables are another Optuna's
            raise InputError(f"cannot use the study in {self}: {error}") from None
        try:
            with self.errors():
                yield storage
        finally:
            with holding_interrupts():
                storage.remove_session()
                storage.engine.dispose()
