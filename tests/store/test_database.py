import math
import os
import sqlite3
import stat
import time
from contextlib import closing
from copy import replace
from functools import partial

import pytest
from store.fixtures import PENDING_RESUME, SAMPLE_DIRECTORY, block_writes, build_record, load_records, load_texts
from store.samples import CONVERSATION_ID, HEADLESS_TARGET, PANE_TARGET, PLUGIN_TARGET, QUEUE, RECORD_4

from claude_restarter import paths
from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.state import Cancelled, Dependency, InputCheckpoint, QueuedMessage, Ready, Status
from claude_restarter.policy.timeline import Activity, Mark
from claude_restarter.store import archive, database, messages, sessions
from claude_restarter.store.database import StoreError
from claude_restarter.store.records import Task
from claude_restarter.store.sessions import Lifecycle
from claude_restarter.system.files import Lock

pytestmark = pytest.mark.usefixtures("state_directory")

CORRUPTIONS = {
    "overwritten": lambda content: b"x" * len(content),
    "truncated": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
}


def corrupt_database(corruption):
    """Store a session with a queue, apply `corruption` to the database file, and return the file's new content."""
    sessions.save_record(build_record(conversation_id="a"))
    messages.add_messages("a", messages.create_messages(["run the tests"]))
    path = paths.get_database_file()
    path.write_bytes(content := CORRUPTIONS[corruption](path.read_bytes()))
    return content


def test_schema_1_sample_has_task_check_hold_and_exited_session(monkeypatch):
    with closing(sqlite3.connect(paths.get_database_file())) as connection:
        for name in ("database-1.sql", "database-1-task.sql"):
            connection.executescript((SAMPLE_DIRECTORY / name).read_text())
    record = sessions.load_sessions(sessions.build_id_query("0004"))[0][0].record
    after = Dependency("0001", "other", "Billing")
    message = QueuedMessage("task", "", 1798788770.5, 1798800000.0, check="pytest -q", after=after)
    assert record.task == Task(message, True, "review this", "the diff")
    assert record.queue_failure.status == Status(SessionState.NEEDS_USER, Reason.CHECK_FAILED, subject="3")
    assert [(each.text, each.check) for each in messages.load_queue("scheduled")] == [("/compact", "true")]
    assert messages.load_holds() == {("scheduled", messages.PAUSE_HOLD)} and sessions.has_dependency_finished("0004")
    monkeypatch.setattr(archive, "RETENTION_SECONDS", math.inf)
    (exited,) = (each.record for each in archive.load_sessions(0))
    assert (exited.conversation_ids, exited.timeline[1]) == (["first", "second"], Mark(1798793400, Activity.RESUMED))


def test_schema_1_sample_opens_whole():
    with closing(sqlite3.connect(paths.get_database_file())) as connection:
        connection.executescript((SAMPLE_DIRECTORY / "database-1.sql").read_text())
    record = replace(RECORD_4, host_id="0123456789abcdef")
    expected_records = {
        "0001": replace(
            record,
            id="0001",
            target=PANE_TARGET,
            pending_resume=replace(PENDING_RESUME, stage=Ready(1798793460.0)),
            input_checkpoint=InputCheckpoint("Continue where", "limit.", 8, "5d41402a"),
        ),
        "0002": replace(
            record,
            id="0002",
            target=PLUGIN_TARGET,
            conversation_id="cancelled",
            status=Status(SessionState.CANCELLED, Reason.CANCELLED),
            pending_resume=replace(record.pending_resume, stage=Cancelled(Reason.CANCELLED)),
        ),
        "0003": replace(
            record,
            id="0003",
            target=HEADLESS_TARGET,
            conversation_id="ended",
            pid=None,
            status=Status(SessionState.ENDED, Reason.RUN_FINISHED),
            pending_resume=None,
        ),
    }
    assert load_records() == expected_records
    stored_sessions, _ = sessions.load_sessions(sessions.ALL_SESSIONS)
    assert {each.record.id: (each.lifecycle, each.updated_at, each.queued_count) for each in stored_sessions} == {
        "0001": (Lifecycle.OPEN, 1798793461, 2),
        "0002": (Lifecycle.INTERRUPTED, 1798793462, 0),
        "0003": (Lifecycle.ENDED, 1798793463, 0),
    }
    assert messages.load_queue(CONVERSATION_ID) == QUEUE
    assert sessions.claim_resume_slot(1798793460) == 1798793463
    sessions.save_record(build_record("0004"))
    assert load_records() == expected_records | {"0004": build_record("0004")}


def test_missing_database_reads_as_empty_and_is_not_created():
    assert (load_records(), load_texts("a"), paths.get_database_file().exists()) == ({}, [], False)


def test_database_and_journal_have_mode_0600(state_directory):
    previous_umask = os.umask(0)
    try:
        with database.open_transaction(write=True) as connection:
            connection.execute("INSERT INTO resume_slots (starts_at) VALUES (5)")
            modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in state_directory.glob("state.db*")}
    finally:
        os.umask(previous_umask)
    assert modes == {"state.db": 0o600, "state.db-journal": 0o600}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_database_is_moved_aside_unchanged(corruption):
    content = corrupt_database(corruption)
    with pytest.raises(StoreError, match="damaged"):
        sessions.save_record(build_record())
    sessions.save_record(build_record())
    assert [path.read_bytes() for path in database.list_damaged_files()] == [content]
    assert load_records() == {"3f2a": build_record()}


@pytest.mark.parametrize(
    ("corruption", "first_index"),
    [("overwritten", 0), ("truncated", 1), ("empty", 2)],
    ids=["status", "then", "doctor"],
)
def test_corruption_is_reported_until_damaged_file_is_deleted(sandbox, corruption, first_index):
    commands = [("status",), ("then", "--list"), ("doctor",)]

    def read_outputs():
        results = [
            sandbox.run_command("claude-restarter", *each) for each in commands[first_index:] + commands[:first_index]
        ]
        return [result.stdout + result.stderr for result in results]

    corrupt_database(corruption)
    outputs = read_outputs()
    (damaged_path,) = database.list_damaged_files()
    for output in outputs:
        assert damaged_path.name in output and "Nothing is queued" not in output and "Traceback" not in output
    damaged_path.unlink()
    assert not any("damaged" in output for output in read_outputs())


def test_maintenance_keeps_newly_damaged_file_with_old_modification_time(sandbox):
    corrupt_database("truncated")
    os.utime(paths.get_database_file(), (0, time.time() - 31 * 86400))
    sandbox.run_cli("enable")
    assert len(database.list_damaged_files()) == 1


def test_busy_database_times_out_and_is_not_moved_aside():
    sessions.save_record(build_record())
    with block_writes():
        with pytest.raises(StoreError, match="locked"):
            sessions.save_record(build_record("bbbb"))
        assert not database.is_writable() and list(load_records()) == ["3f2a"]
    assert database.is_writable() and database.list_damaged_files() == []


@pytest.mark.parametrize("is_corrupt", [False, True], ids=["create", "move aside"])
def test_file_lock_timeout_is_store_error(monkeypatch, is_corrupt):
    if is_corrupt:
        corrupt_database("overwritten")
    monkeypatch.setattr(database, "Lock", partial(Lock, timeout_seconds=0))
    with Lock(paths.get_database_file().with_suffix(".lock")), pytest.raises(StoreError):
        sessions.save_record(build_record())
