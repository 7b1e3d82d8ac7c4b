"""Usage readings, the warnings that were sent for them, and the order in which sessions take turns."""

import json
import sqlite3
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from claude_restarter import paths
from claude_restarter.claude.usage import Account, Reading, WindowKind
from claude_restarter.formatting import DAY_SECONDS
from claude_restarter.store.database import StoreError, encode_json, open_transaction

RETENTION_SECONDS = 8 * DAY_SECONDS  # The longest window has reset by then.


class OrderEntry(Struct, frozen=True):
    """A session in the order. Its ID outlasts /clear, and its conversation outlasts an exit."""

    session_id: str
    conversation_id: str | None
    label: str

    def matches(self, session_id: str, conversation_id: str | None) -> bool:
        """Return whether this entry stands for the session with these IDs."""
        return session_id == self.session_id or (
            conversation_id is not None and conversation_id == self.conversation_id
        )


def save_readings(batches: Iterable[tuple[Account, list[Reading]]], now: float) -> None:
    """Store the readings of `batches` that are new, and delete what has expired by `now`."""
    rows = [
        (reading.conversation_id, reading.at, encode_json(account), bool(reading.windows), encode_json(reading))
        for account, readings in batches
        for reading in readings
    ]
    with open_transaction(write=True) as connection:
        connection.executemany(
            "INSERT OR IGNORE INTO readings (conversation_id, at, account, has_windows, data) VALUES (?, ?, ?, ?, ?)",
            rows,
        )
        connection.execute("DELETE FROM readings WHERE at < ?", [now - RETENTION_SECONDS])
        connection.execute("DELETE FROM usage_warnings WHERE resets_at < ?", [now - RETENTION_SECONDS])


def prune_readings(now: float) -> None:
    """Delete what has expired by `now`, even if no new reading comes. Write only if there is such a reading."""
    with open_transaction() as connection:
        has_expired = connection.execute("SELECT 1 FROM readings WHERE at < ?", [now - RETENTION_SECONDS]).fetchone()
    if has_expired:
        save_readings((), now)


def list_accounts(now: float) -> list[Account]:
    """Return the accounts that have a reading, the most recently used one first."""
    select = "SELECT account FROM readings WHERE at > ? GROUP BY account ORDER BY max(at) DESC"
    with open_transaction() as connection:
        return _decode_rows(connection.execute(select, [now - RETENTION_SECONDS]), Account)


def load_readings(account: Account, since: float, min_count: int) -> list[Reading]:
    """Return the readings of `account` that have windows, oldest first: those after `since`, or the last `min_count`.

    If none has windows, return its last reading.
    """
    select = "SELECT data FROM readings WHERE account = ? AND has_windows = ? AND at > ? ORDER BY at DESC LIMIT ?"
    key = encode_json(account)
    with open_transaction() as connection:
        rows = connection.execute(select, (key, True, since, -1)).fetchall()
        if len(rows) < min_count:
            rows = connection.execute(select, (key, True, 0, min_count)).fetchall()
        return _decode_rows(reversed(rows or connection.execute(select, (key, False, 0, 1)).fetchall()), Reading)


def find_last_reading(conversation_id: str) -> tuple[Account, Reading] | None:
    """Return the latest reading of `conversation_id`, with its account."""
    select = "SELECT '[' || account || ',' || data || ']' FROM readings WHERE conversation_id = ? ORDER BY at DESC"
    with open_transaction() as connection:
        rows = _decode_rows(connection.execute(f"{select} LIMIT 1", [conversation_id]), tuple[Account, Reading])
    return rows[0] if rows else None


def claim_warning(account: Account, kind: WindowKind, resets_at: float) -> bool:
    """Return True for the first call for a window. Windows of one kind end at least an hour apart."""
    row = encode_json(account), kind, resets_at
    select = "SELECT 1 FROM usage_warnings WHERE account = ? AND kind = ? AND abs(resets_at - ?) < 1800"
    with open_transaction(write=True) as connection:
        if connection.execute(select, row).fetchone():
            return False
        connection.execute("INSERT INTO usage_warnings (account, kind, resets_at) VALUES (?, ?, ?)", row)
    return True


def load_order() -> list[OrderEntry]:
    """Return the order, which is empty unless the user has set one."""
    with open_transaction() as connection:
        return _decode_rows(connection.execute("SELECT data FROM resume_order ORDER BY rowid"), OrderEntry)


def save_order(entries: list[OrderEntry]) -> None:
    """Replace the order with `entries`."""
    with open_transaction(write=True) as connection:
        connection.execute("DELETE FROM resume_order")
        connection.executemany("INSERT INTO resume_order (data) VALUES (?)", [[encode_json(each)] for each in entries])


def find_rank(order: list[OrderEntry], session_id: str, conversation_id: str | None) -> int:
    """Return the index of a session in `order`, or `len(order)` for one that is not named in it."""
    return next((index for index, entry in enumerate(order) if entry.matches(session_id, conversation_id)), len(order))


def _decode_rows[Value](rows: Iterable[sqlite3.Row | tuple[str]], value_type: type[Value]) -> list[Value]:
    try:
        values = json.loads(f"[{','.join(row[0] for row in rows)}]")
        return msgspec.convert(values, list[value_type])  # type: ignore[valid-type]
    except (ValueError, TypeError) as error:
        raise StoreError(f"could not read the usage or the order in {paths.get_database_file()}: {error}") from error
