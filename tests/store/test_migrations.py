"""The import of the JSON files that earlier releases stored."""

import fcntl
import json
import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from copy import replace

import pytest
from store.fixtures import (
    STOPPED_AT,
    block_writes,
    clear_path_caches,
    find_files_containing,
    load_records,
    read_sample,
    write_legacy_file,
)
from store.samples import (
    CONVERSATION_ID,
    HEADLESS_TARGET,
    PANE_TARGET,
    PLUGIN_TARGET,
    QUEUE,
    RECORD_1,
    RECORD_2,
    RECORD_3,
    RECORD_4,
)

from claude_restarter import paths
from claude_restarter.monitor import discovery, texts, views
from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.state import Cancelled, Ready, Sent, Standby
from claude_restarter.store import messages, migrations, sessions
from claude_restarter.store.sessions import Lifecycle
from claude_restarter.system import files

FORMAT_1, FORMAT_2 = read_sample("record-format-1"), read_sample("record-format-2")
RECORD_FILE, QUEUE_FILE = "sessions/3f2a.json", f"queues/{CONVERSATION_ID}.json"


def write_samples(directory=None):
    """Write a record of format 1 and the queue of its conversation, and return both paths."""
    return (
        write_legacy_file(RECORD_FILE, FORMAT_1, directory),
        write_legacy_file(QUEUE_FILE, read_sample("queue-format-1"), directory),
    )


@contextmanager
def hold_legacy_lock(record_path):
    """Lock the session as a monitor of an earlier release does."""
    with record_path.with_suffix(".lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def fail_deletion(monkeypatch, error_type):
    def raise_error(path):
        if path.suffix == ".json":
            raise error_type

    monkeypatch.setattr(files, "remove_file", raise_error)


def generate_mistyped_records(content):
    """Yield each key, with a copy of `content` in which that key's value has a type that no field has."""
    for key, value in content.items():
        yield key, content | {key: [[]]}
        if isinstance(value, dict) and key not in ("overrides", "report"):
            for inner_key, inner_content in generate_mistyped_records(value):
                yield f"{key}.{inner_key}", content | {key: inner_content}


def test_record_format_1_is_imported_whole_without_banner(state_directory):
    path = write_legacy_file(RECORD_FILE, FORMAT_1)
    assert migrations.import_legacy_files() == migrations.LegacyFiles()
    assert (load_records(), path.exists()) == ({"3f2a": RECORD_1}, False)
    assert texts.format_reason(views.build_view(RECORD_1, 0)) == FORMAT_1["reason"]
    assert find_files_containing("hit your") == []


@pytest.mark.parametrize(("format_number", "expected_record"), [(2, RECORD_2), (3, RECORD_3), (4, RECORD_4)], ids="234")
@pytest.mark.parametrize(
    ("changes", "expected_target"),
    [
        ({}, HEADLESS_TARGET),
        ({"run": None}, PLUGIN_TARGET),
        ({"run": None, "hook": None}, PANE_TARGET),
        ({"run": None, "hook": None, "pane": None}, None),
    ],
    ids=["headless", "plugin", "pane", "no target"],
)
def test_record_formats_2_to_4_are_imported_whole(
    state_directory, format_number, expected_record, changes, expected_target
):
    path = write_legacy_file(RECORD_FILE, read_sample(f"record-format-{format_number}") | changes)
    assert migrations.import_legacy_files() == migrations.LegacyFiles()
    assert (load_records(), path.exists()) == ({"3f2a": replace(expected_record, target=expected_target)}, False)


def test_queue_format_1_is_imported_whole(state_directory):
    path = write_legacy_file(QUEUE_FILE, read_sample("queue-format-1"))
    assert migrations.import_legacy_files() == migrations.LegacyFiles()
    assert (messages.load_queue(CONVERSATION_ID), path.exists()) == (QUEUE, False)


@pytest.mark.parametrize(
    ("content", "changes", "expected_stage"),
    [
        (FORMAT_1, {"cancelled": "cancelled by you"}, Cancelled(Reason.CANCELLED)),
        (FORMAT_1, {"cancelled": "you cancelled Claude Code's own wait"}, Cancelled(Reason.AUTO_CONTINUE_CANCELLED)),
        (FORMAT_1, {"cancelled": "it stopped before this session was opened"}, Cancelled(Reason.INHERITED_STOP)),
        (FORMAT_1, {"cancelled": "you interrupted the resume"}, Cancelled(Reason.RESUME_INTERRUPTED)),
        (FORMAT_1, {"forced": True}, Ready(STOPPED_AT)),
        (FORMAT_1, {"slot": 7}, Ready(7)),
        (FORMAT_1, {"slot": 7, "sent_at": 9}, Sent(9)),
        (FORMAT_2, {"stage": "ready", "at": 5}, Ready(5)),
        (FORMAT_2, {"stage": "sent", "at": 5}, Sent(5)),
        (FORMAT_2, {"stage": "aside", "why": "taken_over"}, Standby(Reason.SUPERSEDED)),
        (FORMAT_2, {"stage": "declined", "why": "cancelled"}, Cancelled(Reason.CANCELLED)),
    ],
)
def test_stage_is_converted(content, changes, expected_stage):
    record = migrations.convert_record(content | {"wait": content["wait"] | changes})
    assert record.pending_resume.stage == expected_stage


def test_field_of_wrong_type_is_reported(state_directory):
    plugin_content = FORMAT_2 | {"run": None, "pane": None}
    pane_content = FORMAT_2 | {"run": None, "hook": None}
    for content in (FORMAT_2 | {"hook": None, "pane": None}, plugin_content, pane_content):
        for key, mistyped_content in generate_mistyped_records(content):
            if content.get(key, True) is not None:  # A target of lower precedence is not read.
                path = write_legacy_file(RECORD_FILE, mistyped_content)
                assert "damaged" in migrations.import_legacy_files().problems.get(path, ""), key


@pytest.mark.parametrize("timestamp", [math.nan, 1e30, -1, "soon"])
def test_invalid_due_time_is_reported(state_directory, timestamp):
    path = write_legacy_file(RECORD_FILE, FORMAT_2 | {"due": timestamp})
    assert "due" in migrations.import_legacy_files().problems[path]


@pytest.mark.parametrize(("key", "timestamp"), [("at", math.nan), ("resets_at", 1e30)])
def test_invalid_stop_time_is_reported(state_directory, key, timestamp):
    resume = FORMAT_2["wait"] | {"stop": FORMAT_2["wait"]["stop"] | {key: timestamp}}
    path = write_legacy_file(RECORD_FILE, FORMAT_2 | {"wait": resume})
    assert path in migrations.import_legacy_files().problems


@pytest.mark.parametrize(("stopped_at", "is_cancelled"), [(STOPPED_AT, True), (STOPPED_AT - 60, False)])
def test_cancel_marker_cancels_only_its_stop(state_directory, stopped_at, is_cancelled):
    write_legacy_file(RECORD_FILE, FORMAT_1)
    marker = write_legacy_file(f"sessions/3f2a.{stopped_at:.0f}.cancel", "")
    migrations.import_legacy_files()
    record = load_records()["3f2a"]
    assert (record.pending_resume.stage == Cancelled(Reason.CANCELLED)) is is_cancelled
    assert (record.status.state is SessionState.CANCELLED) is is_cancelled
    assert not marker.exists()


def test_left_marker_is_deleted_and_lifecycle_and_update_time_are_derived(state_directory):
    for session_id, state in [("left", "waiting"), ("killed", "waiting"), ("ended", "ended")]:
        os.utime(write_legacy_file(f"sessions/{session_id}.json", FORMAT_2 | {"phase": state}), (5, 5))
    marker = write_legacy_file("sessions/left.left", "")
    os.mkfifo(state_directory / "sessions/killed.pipe")
    migrations.import_legacy_files()
    stored_sessions, _ = sessions.load_sessions(sessions.ALL_SESSIONS)
    assert {each.record.id: (each.lifecycle, each.updated_at) for each in stored_sessions} == {
        "left": (Lifecycle.INTERRUPTED, 5),
        "killed": (Lifecycle.OPEN, 5),
        "ended": (Lifecycle.ENDED, 5),
    }
    assert not marker.exists()


def test_locked_session_and_its_queue_are_shown_but_not_imported(sandbox, state_directory):
    record_path, queue_path = write_samples()
    write_legacy_file("queues/other.json", read_sample("queue-format-1"))
    with hold_legacy_lock(record_path):
        migrations.import_legacy_files()
        assert [(each["id"], each["state"], each["queued"]) for each in sandbox.list_sessions()] == [
            ("3f2a", "waiting", 2)
        ]
        assert "1. run the tests" in sandbox.run_cli("then", "--list", "-s", "3f2a").stdout
        assert (load_records(), messages.load_queue_lengths()) == ({}, {"other": 2})
        assert record_path.exists() and queue_path.exists() and record_path.with_suffix(".lock").exists()
    migrations.import_legacy_files()
    assert (load_records(), messages.load_queue(CONVERSATION_ID)) == ({"3f2a": RECORD_1}, QUEUE)


def test_parallel_imports_store_each_message_once(state_directory):
    write_samples()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: migrations.import_legacy_files(), range(4)))
    assert (load_records(), messages.load_queue(CONVERSATION_ID)) == ({"3f2a": RECORD_1}, QUEUE)


def test_files_are_read_in_place_if_commit_fails(state_directory):
    sample_paths = write_samples()
    sessions.claim_resume_slot(0)  # This creates the database.
    with block_writes():
        assert discovery.load_queue(CONVERSATION_ID) == QUEUE
        assert discovery.load_stored_session("3f2a").record == RECORD_1
    assert all(path.exists() for path in sample_paths)


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, PermissionError], ids=["interrupted", "undeletable"])
def test_repeated_import_restores_no_sent_message_or_deleted_record(state_directory, error_type):
    sample_paths = write_samples()
    with pytest.MonkeyPatch.context() as patch:
        fail_deletion(patch, error_type)
        for _ in range(2):
            with suppress(KeyboardInterrupt):
                migrations.import_legacy_files()
            assert (load_records(), messages.load_queue(CONVERSATION_ID)) == ({"3f2a": RECORD_1}, QUEUE)
    messages.remove_messages(CONVERSATION_ID, [QUEUE[0].id])
    sessions.delete_records(["3f2a"])
    migrations.import_legacy_files()
    assert (load_records(), messages.load_queue(CONVERSATION_ID)) == ({}, QUEUE[1:])
    assert not any(path.exists() for path in sample_paths)


def test_imported_file_that_cannot_be_deleted_is_not_listed_again(state_directory, monkeypatch):
    write_samples()
    fail_deletion(monkeypatch, PermissionError)
    assert discovery.load_queue(CONVERSATION_ID) == QUEUE
    messages.clear_queue(CONVERSATION_ID)
    sessions.delete_records(["3f2a"])
    assert (discovery.load_queues(), discovery.load_stored_session("3f2a")) == ({}, None)


@pytest.mark.parametrize("relative_path", [RECORD_FILE, QUEUE_FILE], ids=["record", "queue"])
@pytest.mark.parametrize(
    ("text", "expected_problem"),
    [
        ('{"format": 5}', "a newer claude-restarter"),
        ('{"format": 1, "cw', "line 1"),
        ('{"format": 1, "messages": [1]}', "damaged"),
        ("", "damaged"),
    ],
)
def test_unreadable_file_is_reported_and_kept(sandbox, state_directory, relative_path, text, expected_problem):
    path = write_legacy_file(relative_path, text)
    os.utime(path, (0, 0))
    write_legacy_file("sessions/bbbb.json", FORMAT_1 | {"conversation": "other"})
    sandbox.run_cli("enable")
    (problem,) = json.loads(sandbox.run_cli("status", "--json").stdout)["problems"]
    assert path.name in problem and expected_problem in problem
    assert (path.read_text(), list(load_records())) == (text, ["bbbb"])


def test_unreadable_queue_file_is_reported_by_list_until_cleared(sandbox, state_directory):
    write_legacy_file(RECORD_FILE, FORMAT_1)
    path = write_legacy_file(QUEUE_FILE, "[]")
    result = sandbox.run_cli("then", "--list", expected_exit_code=1)
    assert path.name in result.stderr and "Nothing is queued" not in result.stdout
    sandbox.run_cli("then", "--clear", "-s", "3f2a")
    assert not path.exists()


@pytest.mark.parametrize("has_variable", [False, True], ids=["default", "XDG_STATE_HOME"])
def test_xdg_state_directory_of_release_1_0_is_imported_on_macos(sandbox, state_directory, monkeypatch, has_variable):
    monkeypatch.setattr(sys, "platform", "darwin")
    clear_path_caches()
    base_directory = sandbox.home / ("state" if has_variable else ".local/state")
    if has_variable:
        sandbox.env["XDG_STATE_HOME"] = str(base_directory)
    record_path, _ = write_samples(base_directory / "claude-restarter")
    write_legacy_file("log/3f2a.log", "line\n", base_directory / "claude-restarter")
    with hold_legacy_lock(record_path):
        assert discovery.load_stored_session("3f2a").has_outdated_monitor and load_records() == {}
    migrations.import_legacy_files()
    assert paths.get_database_file().is_relative_to(sandbox.home / "Library")
    assert (load_records(), messages.load_queue(CONVERSATION_ID)) == ({"3f2a": RECORD_1}, QUEUE)
    assert (paths.get_log_directory() / "3f2a.log").read_text() == "line\n"
