"""Fixtures and builders for the tests that use the store in their own process."""

import json
import os
import sqlite3
import time
from contextlib import closing, contextmanager
from copy import replace
from pathlib import Path

import pytest

from claude_restarter import paths
from claude_restarter.claude.stops import Stop, StopCause
from claude_restarter.policy.reasons import SessionState
from claude_restarter.policy.state import PendingResume, Scheduled, Status
from claude_restarter.store import database, messages, sessions
from claude_restarter.store.records import InstanceInfo, SessionRecord
from claude_restarter.store.sessions import Lifecycle, StoredSession

SAMPLE_DIRECTORY = Path(__file__).parent
STOPPED_AT = 1798788800.0
PENDING_RESUME = PendingResume(
    Stop(StopCause.FIVE_HOUR_LIMIT, STOPPED_AT, 1798793280.0, is_recorded=True), Scheduled(), STOPPED_AT, STOPPED_AT
)


@pytest.fixture
def state_directory(sandbox, monkeypatch):
    """Give this process the environment of `sandbox`, and return the state directory."""
    monkeypatch.setattr(os, "environ", sandbox.env)
    clear_path_caches()
    yield paths.make_private_directory(paths.get_sessions_directory()).parent
    clear_path_caches()


def clear_path_caches():
    paths.get_state_directory.cache_clear()
    paths.get_log_directory.cache_clear()


def read_sample(name):
    return json.loads((SAMPLE_DIRECTORY / f"{name}.json").read_text())


def write_legacy_file(relative_path, content, directory=None):
    """Write `content` (text, or else JSON) under `directory`, by default the state directory. Return the path."""
    path = (directory or paths.get_state_directory()) / relative_path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def build_record(session_id="3f2a", **changes):
    """Return the record of a session whose process has exited during a wait."""
    record = SessionRecord(
        id=session_id,
        cwd="/home/user/billing",
        pid=None,
        started_at=1798788770.5,
        target=None,
        conversation_id=f"conversation-{session_id}",
        instance=InstanceInfo(None, is_visible=True, used_at=STOPPED_AT, accepts_messages=True),
        status=Status(SessionState.WAITING, None, 1798793400.0),
        pending_resume=PENDING_RESUME,
    )
    return replace(record, **changes)


def save_history(session_count, lifecycle=Lifecycle.INTERRUPTED):
    """Store `session_count` sessions, oldest first, whose IDs are their indices in hexadecimal."""
    with database.open_transaction(write=True) as connection:
        for index in range(session_count):
            record = build_record(f"{index:04x}", name=f"Task {index}", cwd=f"/work/project{index}", started_at=index)
            sessions.write_session(connection, StoredSession(record, lifecycle, time.time() - 1000 + index))


def load_records():
    """Return the records in the database by ID. All must be readable."""
    stored_sessions, problems = sessions.load_sessions(sessions.ALL_SESSIONS)
    assert problems == {}
    return {each.record.id: each.record for each in stored_sessions}


def load_texts(conversation_id):
    return [message.text for message in messages.load_queue(conversation_id)]


def execute_sql(statement, *parameters):
    with database.open_transaction(write=True) as connection:
        connection.execute(statement, parameters)


def find_files_containing(text):
    """Return the names of the files in the state and log directories that contain `text`."""
    candidates = {*paths.get_state_directory().rglob("*"), *paths.get_log_directory().rglob("*")}
    return sorted(path.name for path in candidates if path.is_file() and text.encode() in path.read_bytes())


@contextmanager
def block_writes():
    """Make every write to the existing database fail at once, while reads succeed."""
    with pytest.MonkeyPatch.context() as patch, closing(sqlite3.connect(paths.get_database_file())) as connection:
        patch.setattr(database, "BUSY_TIMEOUT_SECONDS", 0)
        connection.execute("BEGIN IMMEDIATE")
        yield
