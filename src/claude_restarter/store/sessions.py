"""Session records in the database, with their history, their cancel requests and the resume slots."""

import json
import os
import sqlite3
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from copy import replace
from enum import StrEnum
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from claude_restarter import paths
from claude_restarter.policy.reasons import PENDING_STATES, Reason, SessionState
from claude_restarter.policy.state import Cancelled, PendingResume, QueuedMessage, Ready, Sent, Status, Typing
from claude_restarter.store import messages
from claude_restarter.store.database import StoreError, encode_json, open_transaction
from claude_restarter.store.records import SessionRecord
from claude_restarter.system.files import list_names

RECENT_COUNT = 50
SLOT_INTERVAL_SECONDS = 3  # Sessions that resume in the same second get throttled.
MAX_SLOT_DELAY_SECONDS = 900
TOMBSTONE_SUFFIX = ".deleted"
_OWN_ROW = "FROM sessions WHERE id = :id AND json_valid(data)"
_DELETE_STATEMENTS = (
    f"UPDATE dependencies SET has_finished = (SELECT json_extract(data, '$.is_complete') {_OWN_ROW})"
    " WHERE session_id = :id",
    "DELETE FROM dependencies WHERE task_id = :id",
    # A `run -- --resume` shares its queue with the conversation's other sessions.
    f"DELETE FROM messages WHERE conversation_id = (SELECT conversation_id {_OWN_ROW}"
    " AND json_extract(data, '$.task.has_new_conversation'))",
    f"DELETE FROM queue_holds WHERE conversation_id = (SELECT conversation_id {_OWN_ROW})"
    " AND conversation_id NOT IN (SELECT conversation_id FROM messages)",
    "DELETE FROM history WHERE session_id = :id",
    "DELETE FROM cancel_requests WHERE session_id = :id",
    "DELETE FROM sessions WHERE id = :id",
)


class Lifecycle(StrEnum):
    """How a record's last monitor left it."""

    OPEN = "open"  # The monitor runs, or was killed.
    INTERRUPTED = "interrupted"
    ENDED = "ended"


class StoredSession(Struct, frozen=True):
    """A record, and what the store knows of it."""

    record: SessionRecord
    lifecycle: Lifecycle
    updated_at: float
    queued_count: int = 0
    has_outdated_monitor: bool = False  # A monitor of an earlier release holds it, so it is not in the database yet.


class SessionQuery(Struct, frozen=True):
    """An SQL condition on the `sessions` table."""

    condition: str
    parameters: tuple[object, ...] = ()


ALL_SESSIONS = SessionQuery("TRUE")
# However many runs have ended since, they do not hide a session that was interrupted.
RECENT_SESSIONS = SessionQuery(
    f"""rowid IN (SELECT rowid FROM sessions WHERE lifecycle = 'open'
    UNION ALL SELECT * FROM (SELECT rowid FROM sessions WHERE lifecycle = 'interrupted'
        ORDER BY updated_at DESC LIMIT {RECENT_COUNT})
    UNION ALL SELECT * FROM (SELECT rowid FROM sessions WHERE lifecycle = 'ended'
        ORDER BY updated_at DESC LIMIT {RECENT_COUNT}))"""
)
STOPPED_SESSIONS = SessionQuery(
    f"{RECENT_SESSIONS.condition} AND json_valid(data) AND json_type(data, '$.pending_resume') = 'object'"
)


def build_id_query(session_id: str) -> SessionQuery:
    """Return the query for the session `session_id`."""
    return SessionQuery("id = ?", (session_id,))


def build_conversation_query(conversation_id: str) -> SessionQuery:
    """Return the query for the sessions that have or had `conversation_id`."""
    return SessionQuery("conversation_id = ?", (conversation_id,))


def build_members_query(members: Collection[tuple[str, str | None]]) -> SessionQuery:
    """Return the query for the sessions that have the session ID or the conversation ID of one of `members`."""
    condition = " OR ".join(["FALSE", *["id = ? OR conversation_id = ?"] * len(members)])
    return SessionQuery(condition, tuple(each for member in members for each in member))


def build_selector_query(selector: str) -> SessionQuery:
    """Return the query for the recent sessions, and all whose ID, name or directory `selector` may denote."""
    name_key = _build_key(selector.rstrip(f"/{os.sep}"))
    directory_key = _build_key(os.path.basename(os.path.realpath(os.path.expanduser(selector))))
    prefix = selector.encode("ascii", "replace").decode()
    condition = "(id >= ? AND id < ?) OR name_key IN (?, ?) OR directory_key IN (?, ?)"
    parameters = prefix, f"{prefix}~", _build_key(selector), name_key, name_key, directory_key
    return SessionQuery(f"{RECENT_SESSIONS.condition} OR {condition}", parameters)


def build_recent_query(since: float) -> SessionQuery:
    """Return the query for the recent sessions, and all that were written after the Unix time `since`."""
    subquery = "SELECT rowid FROM sessions WHERE lifecycle IN ('interrupted', 'ended') AND updated_at > ?"
    return SessionQuery(f"{RECENT_SESSIONS.condition} OR rowid IN ({subquery})", (since,))


def build_expiry_query(expired_at: float) -> SessionQuery:
    """Return the query for the recent sessions, and up to `RECENT_COUNT` that were last written before `expired_at`."""
    condition = "lifecycle IN ('interrupted', 'ended') AND updated_at < ?"
    subquery = f"SELECT rowid FROM sessions WHERE {condition} LIMIT {RECENT_COUNT}"
    return SessionQuery(f"{RECENT_SESSIONS.condition} OR rowid IN ({subquery})", (expired_at,))


def load_sessions(query: SessionQuery) -> tuple[list[StoredSession], dict[str, str]]:
    """Return the sessions that match `query`, and an error message for the ID of each that cannot be decoded."""
    with open_transaction() as connection:
        select = f"SELECT id, lifecycle, updated_at, conversation_id, data FROM sessions WHERE {query.condition}"
        rows = connection.execute(select, query.parameters).fetchall()
        histories: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        select = f"SELECT * FROM history WHERE session_id IN (SELECT id FROM sessions WHERE {query.condition})"
        for session_id, event, at, cause, *_ in connection.execute(f"{select} ORDER BY rowid", query.parameters):
            histories[session_id].append({"event": event, "at": at, "cause": cause})
        cancel_requests = set(connection.execute("SELECT session_id, stopped_at FROM cancel_requests"))
        queued_counts = messages.count_messages(connection)
    sessions, problems = [], {}
    for session_id, lifecycle, updated_at, conversation_id, data in rows:
        try:
            record = msgspec.convert(json.loads(data) | {"history": histories.get(session_id, ())}, SessionRecord)
            record = apply_cancel_requests(record, cancel_requests)
            sessions.append(
                StoredSession(record, Lifecycle(lifecycle), updated_at, queued_counts.get(conversation_id, 0))
            )
        except (ValueError, TypeError) as error:
            cause = f"it is damaged, or a newer claude-restarter wrote it ({error})"
            problems[session_id] = f"could not read session {session_id} in {paths.get_database_file()}: {cause}"
    return sessions, problems


def has_record(session_id: str) -> bool:
    """Return whether the database is readable, and has a row for `session_id`."""
    with suppress(StoreError), open_transaction() as connection:
        return connection.execute("SELECT 1 FROM sessions WHERE id = ?", [session_id]).fetchone() is not None
    return False


def list_session_ids(updated_after: float = -1) -> set[str]:
    """Return the IDs of the records, except those that were closed by the Unix time `updated_after`."""
    # Both parts read only an index, and one JSON array is much quicker to fetch than a row for each ID.
    expired = "SELECT rowid FROM sessions WHERE lifecycle IN ('interrupted', 'ended') AND updated_at <= ?"
    with open_transaction() as connection:
        select = f"SELECT json_group_array(id) FROM sessions WHERE rowid NOT IN ({expired})"
        return set(json.loads(connection.execute(select, [updated_after]).fetchone()[0]))


def save_record(
    record: SessionRecord,
    lifecycle: Lifecycle = Lifecycle.OPEN,
    delivered_ids: Collection[str] = (),
    claim: messages.Claim | None = None,
) -> None:
    """Store `record`. In the same transaction, remove the messages `delivered_ids` and commit `claim`."""
    with open_transaction(write=True) as connection:
        write_session(connection, StoredSession(record, lifecycle, time.time()))
        if record.conversation_id:
            messages.delete_messages(connection, record.conversation_id, delivered_ids)
        if claim:
            messages.write_claim(connection, claim)


def save_task(record: SessionRecord, queue: list[QueuedMessage]) -> None:
    """Store the new task `record`, with its dependency and the `queue` of its conversation."""
    assert record.task and record.conversation_id
    with open_transaction(write=True) as connection:
        write_session(connection, StoredSession(record, Lifecycle.OPEN, time.time()))
        messages.insert_messages(connection, record.conversation_id, queue)
        if after := record.task.message.after:
            connection.execute("REPLACE INTO dependencies VALUES (?, ?, NULL)", (record.id, after.session_id))


def has_dependency_finished(task_id: str) -> bool:
    """Return whether the session that `task_id` comes after was complete when its record was deleted."""
    with open_transaction() as connection:
        select = "SELECT 1 FROM dependencies WHERE task_id = ? AND has_finished"
        return connection.execute(select, [task_id]).fetchone() is not None


def write_session(connection: sqlite3.Connection, session: StoredSession) -> None:
    """Insert or replace the rows of `session`, without any text of the conversation."""
    record = session.record
    data = encode_json(replace(record, pending_resume=redact_resume(record.pending_resume), history=()))
    keys = record.name and _build_key(record.name), _build_key(os.path.basename(record.cwd))
    connection.execute(
        "REPLACE INTO sessions (id, lifecycle, updated_at, conversation_id, name_key, directory_key, data)"
        " VALUES (?, ?, ?, ?, ?, ?, ?)",
        (record.id, session.lifecycle, session.updated_at, record.conversation_id, *keys, data),
    )
    connection.execute("DELETE FROM history WHERE session_id = ?", [record.id])
    connection.executemany(
        "INSERT INTO history (session_id, event, at, cause) VALUES (?, ?, ?, ?)",
        [(record.id, entry.event, entry.at, entry.cause) for entry in record.history],
    )


def delete_records(session_ids: Collection[str]) -> None:
    """Remove the sessions `session_ids`, with their history, their requests, and the queues of unstarted tasks."""
    with open_transaction(write=True) as connection:
        for statement in _DELETE_STATEMENTS:
            connection.executemany(statement, [{"id": each} for each in session_ids])


def get_tombstone_path(session_id: str) -> Path:
    """Return the empty file that stands for the deletion of a record, because on a full disk even that fails."""
    return paths.get_sessions_directory() / f"{session_id}{TOMBSTONE_SUFFIX}"


def list_tombstone_ids() -> set[str]:
    """Return the IDs of the sessions that have a file at `get_tombstone_path`."""
    names = list_names(paths.get_sessions_directory())
    return {name.removesuffix(TOMBSTONE_SUFFIX) for name in names if name.endswith(TOMBSTONE_SUFFIX)}


def mark_interrupted(session_ids: Collection[str]) -> None:
    """Record that the monitors of `session_ids` are gone, so that `RECENT_SESSIONS` need not include them."""
    with open_transaction(write=True) as connection:
        rows = [(Lifecycle.INTERRUPTED, session_id) for session_id in session_ids]
        connection.executemany(
            f"UPDATE sessions SET lifecycle = ?, {messages.ERASE_CHECKPOINT_TEXT} WHERE id = ?", rows
        )


def save_cancel_request(session_id: str, resume: PendingResume) -> None:
    """Cancel `resume` for any monitor that loads the session later. The time of its stop identifies it."""
    with open_transaction(write=True) as connection:
        row = session_id, int(resume.stop.at)
        connection.execute("INSERT OR IGNORE INTO cancel_requests (session_id, stopped_at) VALUES (?, ?)", row)


def delete_cancel_requests(session_id: str) -> None:
    """Undo `save_cancel_request`."""
    with open_transaction(write=True) as connection:
        connection.execute("DELETE FROM cancel_requests WHERE session_id = ?", [session_id])


def apply_cancel_requests(record: SessionRecord, requests: Collection[tuple[str, int]]) -> SessionRecord:
    """Return `record` with its resume cancelled if `requests` holds its ID and the time of its stop."""
    resume = record.pending_resume
    if resume is None or (record.id, int(resume.stop.at)) not in requests:
        return record
    status = (
        Status(SessionState.CANCELLED, Reason.CANCELLED) if record.status.state in PENDING_STATES else record.status
    )
    return replace(record, pending_resume=replace(resume, stage=Cancelled(Reason.CANCELLED)), status=status)


def claim_resume_slot(now: float) -> float:
    """Return a start time at least `SLOT_INTERVAL_SECONDS` after any other session's. If the store fails, use `now`."""
    starts_at = now
    with suppress(StoreError), open_transaction(write=True) as connection:
        for (last_start,) in connection.execute("SELECT starts_at FROM resume_slots").fetchall():
            if now - SLOT_INTERVAL_SECONDS < last_start < now + MAX_SLOT_DELAY_SECONDS:
                starts_at = last_start + SLOT_INTERVAL_SECONDS
        connection.execute("DELETE FROM resume_slots")
        connection.execute("INSERT INTO resume_slots (starts_at) VALUES (?)", [starts_at])
    return starts_at


def redact_resume(resume: PendingResume | None) -> PendingResume | None:
    """Drop the banner, which can hold a key, and the message's text. A successor types the message afresh."""
    if resume is None:
        return None
    stage = resume.stage
    stage = (
        Ready(resume.observed_at) if isinstance(stage, Typing) else Sent(stage.at) if isinstance(stage, Sent) else stage
    )
    return replace(resume, stop=replace(resume.stop, banner=""), stage=stage)


def _build_key(text: str) -> bytes:
    return text.casefold().encode(errors="surrogatepass")
