"""The records of sessions that are gone, which only `report` shows. Each is kept for `RETENTION_SECONDS`."""

import json
import time
from collections.abc import Iterable
from copy import replace

import msgspec

from claude_restarter import paths
from claude_restarter.formatting import DAY_SECONDS
from claude_restarter.store.database import StoreError, encode_json, open_transaction
from claude_restarter.store.records import RestartOptions, SessionRecord
from claude_restarter.store.sessions import Lifecycle, StoredSession, redact_resume

RETENTION_SECONDS = 7 * DAY_SECONDS


def save_sessions(sessions: Iterable[StoredSession]) -> None:
    """Keep `sessions`, without what only a restart would need."""
    rows = [(each.updated_at, encode_json(_redact_record(each.record))) for each in sessions]
    if rows:
        with open_transaction(write=True) as connection:
            connection.executemany("INSERT INTO archive (ended_at, data) VALUES (?, ?)", rows)


def load_sessions(since: float) -> list[StoredSession]:
    """Return the sessions that ended after the Unix time `since`, oldest first."""
    with open_transaction() as connection:
        select = "SELECT ended_at, data FROM archive WHERE ended_at > ? ORDER BY ended_at"
        rows = connection.execute(select, [max(since, time.time() - RETENTION_SECONDS)]).fetchall()
    try:
        return [
            StoredSession(msgspec.convert(json.loads(data), SessionRecord), Lifecycle.ENDED, at) for at, data in rows
        ]
    except (ValueError, TypeError) as error:
        raise StoreError(f"could not read the exited sessions in {paths.get_database_file()}: {error}") from error


def prune_sessions() -> None:
    """Delete what has expired."""
    condition, parameters = "FROM archive WHERE ended_at < ?", [time.time() - RETENTION_SECONDS]
    with open_transaction() as connection:
        has_expired = connection.execute(f"SELECT 1 {condition}", parameters).fetchone()
    if has_expired:
        with open_transaction(write=True) as connection:
            connection.execute(f"DELETE {condition}", parameters)


def _redact_record(record: SessionRecord) -> SessionRecord:
    resume = redact_resume(record.pending_resume)
    return replace(record, pid=None, task=None, restart=RestartOptions(), input_checkpoint=None, pending_resume=resume)
