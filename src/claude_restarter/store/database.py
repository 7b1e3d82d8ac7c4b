"""The SQLite database through which monitors and commands share state.

It uses a rollback journal: in WAL mode a full disk blocks even reads, and a home directory on NFS cannot work. Monitors
of earlier releases run for days, so a schema change may only add to `_SCHEMA`.
"""

import json
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec

from claude_restarter import paths
from claude_restarter.errors import RestarterError
from claude_restarter.system import files
from claude_restarter.system.files import Lock

BUSY_TIMEOUT_SECONDS = 5
SCHEMA_VERSION = 1
# Each `data` column is JSON. `name_key` and `directory_key` are case-folded bytes, as SQLite text must be Unicode.
_SCHEMA = f"""
CREATE TABLE sessions (
    id TEXT PRIMARY KEY, lifecycle TEXT NOT NULL, updated_at REAL NOT NULL, conversation_id TEXT, name_key BLOB,
    directory_key BLOB NOT NULL, data TEXT NOT NULL
);
CREATE INDEX sessions_by_lifecycle ON sessions (lifecycle, updated_at);
CREATE INDEX sessions_by_conversation ON sessions (conversation_id);
CREATE INDEX sessions_by_name ON sessions (name_key);
CREATE INDEX sessions_by_directory ON sessions (directory_key);
CREATE TABLE history (session_id TEXT NOT NULL, event TEXT NOT NULL, at REAL NOT NULL, cause TEXT);
CREATE INDEX history_by_session ON history (session_id);
CREATE TABLE cancel_requests (session_id TEXT NOT NULL, stopped_at INTEGER NOT NULL, UNIQUE (session_id, stopped_at));
CREATE TABLE messages (
    conversation_id TEXT NOT NULL, id TEXT NOT NULL, position INTEGER NOT NULL, claimed_at REAL, data TEXT NOT NULL,
    UNIQUE (conversation_id, id)
);
CREATE TABLE queue_holds (conversation_id TEXT NOT NULL, name TEXT NOT NULL, UNIQUE (conversation_id, name));
CREATE TABLE dependencies (task_id TEXT PRIMARY KEY, session_id TEXT NOT NULL, has_finished INTEGER);
CREATE TABLE resume_slots (starts_at REAL NOT NULL);
CREATE TABLE resume_order (data TEXT NOT NULL);
CREATE TABLE readings (
    conversation_id TEXT NOT NULL, at REAL NOT NULL, account TEXT NOT NULL, has_windows INTEGER NOT NULL,
    data TEXT NOT NULL, UNIQUE (conversation_id, at)
);
CREATE INDEX readings_by_account ON readings (account, has_windows, at);
CREATE INDEX readings_by_time ON readings (at);
CREATE TABLE usage_warnings (account TEXT NOT NULL, kind TEXT NOT NULL, resets_at REAL NOT NULL);
CREATE TABLE archive (ended_at REAL NOT NULL, data TEXT NOT NULL);
CREATE INDEX archive_by_time ON archive (ended_at);
CREATE TABLE imported_files (identity TEXT PRIMARY KEY);
PRAGMA user_version = {SCHEMA_VERSION};
"""
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_DAMAGED_PREFIX = "damaged-"


class StoreError(RestarterError):
    """The database, or a row or file in the store, could not be read or written."""


@contextmanager
def open_transaction(*, write: bool = False) -> Iterator[sqlite3.Connection]:
    """Yield a new connection inside a transaction, and commit unless the body raises.

    A missing database reads as empty, and the first write creates it. A corrupt one is moved aside. Every failure is a
    `StoreError`. The body must not sleep or call tmux.
    """
    path = paths.get_database_file()
    prefix = f"could not {'write to' if write else 'read'} {path}"
    try:
        inode = _find_database(path, create=write)
        with closing(_connect_to_empty_database() if inode is None else _connect_to_file(path)) as connection:
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            if connection.execute("PRAGMA user_version").fetchone() == (0,):  # SQLite accepts a file of 0 bytes.
                raise _TruncatedError
            yield connection
            connection.execute("COMMIT")
    except OSError as error:
        raise StoreError(f"{prefix}: {error.strerror}") from error
    except sqlite3.Error as error:
        if isinstance(error, _TruncatedError) or getattr(error, "sqlite_errorcode", 0) & 0xFF in _CORRUPTION_CODES:
            raise StoreError(_move_aside(path, inode)) from error
        raise StoreError(f"{prefix}: {error}") from error


def is_writable() -> bool:
    """Return whether a write can be committed now."""
    with suppress(StoreError):
        with open_transaction(write=True) as connection:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            connection.execute(f"PRAGMA user_version = {version:d}")
        return True
    return False


def list_damaged_files() -> list[Path]:
    """Return the corrupt databases that were moved aside, and that the user has not deleted."""
    directory = paths.get_state_directory()
    names = sorted(files.list_names(directory))
    return [directory / name for name in names if name.startswith(_DAMAGED_PREFIX) and name.endswith(".db")]


def describe_damaged_file(path: Path) -> str:
    """Return the report for one of `list_damaged_files`."""
    return (
        f"the database was damaged, and was moved to {path}: queued messages and earlier sessions may be missing;"
        " queue the messages again, and delete that file to dismiss this"
    )


def encode_json(value: object) -> str:
    """Return `value` as ASCII JSON. msgspec's own codec rejects the lone surrogates of a path that is not UTF-8."""
    return json.dumps(msgspec.to_builtins(value))


class _TruncatedError(sqlite3.DatabaseError):
    """The file has no schema, although `_create_database` never leaves it so."""


def _find_database(path: Path, create: bool) -> int | None:
    """Return the inode of `path`. If it is missing, create it, or without `create` return None."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return path.stat().st_ino
    if not create:
        return None
    _create_database(path)
    return path.stat().st_ino


def _connect_to_file(path: Path) -> sqlite3.Connection:
    escaped_path = re.sub("[%?#]", lambda match: f"%{ord(match[0]):x}", path.as_posix())
    uri = f"file:{escaped_path}?mode=rw"  # By default SQLite would create an empty file.
    connection = sqlite3.connect(uri, timeout=BUSY_TIMEOUT_SECONDS, uri=True, autocommit=True)
    connection.execute("PRAGMA secure_delete = ON")  # A sent message must not remain in a free page.
    return connection


def _connect_to_empty_database() -> sqlite3.Connection:
    connection = sqlite3.connect(":memory:", autocommit=True)
    connection.executescript(_SCHEMA)
    return connection


def _create_database(path: Path) -> None:
    """Create `path` atomically, with mode 0600 and the whole schema."""
    paths.make_private_directory(path.parent)
    with Lock(path.with_suffix(".lock")), closing(_connect_to_empty_database()) as connection:
        if not path.exists():
            files.remove_file(Path(f"{path}-journal"))  # It belongs to a database that was deleted.
            files.write_atomically(path, connection.serialize())


def _move_aside(path: Path, inode: int | None) -> str:
    """Rename the corrupt file `path`, unless another process has replaced that `inode`. Return the report."""
    destination = path.with_name(f"{_DAMAGED_PREFIX}{time.time_ns()}.db")
    try:
        with Lock(path.with_suffix(".lock")):
            if _find_database(path, create=False) == inode:
                path.rename(destination)
    except OSError as error:
        return f"could not read {path}: it is damaged, and could not be moved aside: {error.strerror}"
    return describe_damaged_file(max(list_damaged_files(), default=destination))
