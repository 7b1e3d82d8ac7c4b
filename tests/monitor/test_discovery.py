"""Which stored sessions are listed, selected and pruned, and whether their processes count as running."""

import json
import os
import time
from copy import replace

import pytest
from store.fixtures import build_record, execute_sql, load_records, load_texts, save_history
from store.samples import PANE_TARGET

from claude_restarter.monitor import claude_processes, control, discovery, peers, supervisor, texts
from claude_restarter.policy.reasons import LogEvent, Reason, SessionState
from claude_restarter.policy.state import QueuedMessage, Status
from claude_restarter.store import database, messages, sessions
from claude_restarter.store.records import PluginTarget
from claude_restarter.store.sessions import Lifecycle
from claude_restarter.system import processes

pytestmark = pytest.mark.usefixtures("state_directory")


def queue_expired_message(conversation_id, due_at=None):
    with database.open_transaction(write=True) as connection:
        messages.insert_messages(connection, conversation_id, [QueuedMessage("a", "go on", 5, due_at)])


def test_reused_pid_does_not_count_as_running_and_cwd_is_escaped(sandbox):
    pid = sandbox.start_process("sleep", "60").pid
    sessions.save_record(build_record(pid=pid, target=replace(PANE_TARGET, server_pid=pid), cwd="/a\x1b[2J\n$(b)"))
    assert [session["state"] for session in sandbox.list_sessions()] == ["interrupted"]
    assert "/a\\x1b[2J\\n$(b)  interrupted" in sandbox.run_cli("status").stdout


@pytest.mark.parametrize("is_running", [False, True])
def test_pid_of_another_host_is_not_checked(sandbox, monkeypatch, is_running):
    monkeypatch.setattr(processes, "get_host_id", lambda: "local")
    process = sandbox.start_process("sleep", "60")
    if not is_running:
        process.kill()
        process.wait()
    for host_id in ("local", "remote"):
        sessions.save_record(
            build_record(host_id, host_id=host_id, pid=process.pid, started_at=time.time(), target=PluginTarget())
        )
    local_view, remote_view = discovery.list_sessions().sessions
    assert local_view.status.reason is (Reason.MONITOR_DEAD if is_running else Reason.ENDED_WAITING)
    assert remote_view.status == Status(SessionState.UNWATCHED, Reason.OTHER_HOST)
    supervisor.delete_interrupted_sessions(remote_view.conversation_id)
    assert not remote_view.needs_monitor and "remote" in load_records()


def test_ps_failure_does_not_hide_running_claude_code(sandbox, monkeypatch):
    running, exited = sandbox.start_process("sleep", "60"), sandbox.start_process("true")
    exited.wait()
    for process in (running, exited):
        content = {"sessionId": "shared", "startedAt": time.time() * 1000}
        sandbox.write_file(f".claude/sessions/{process.pid}.json", json.dumps(content))
    monkeypatch.setattr(processes, "read_command_output", lambda _: "")
    assert [each.pid for each in claude_processes.list_open_processes(sandbox.home / ".claude")] == [running.pid]


def test_conversation_lock_is_exclusive_until_released():
    lock = peers.try_lock_conversation("abc")
    assert peers.try_lock_conversation("abc") is None
    lock.release()
    peers.try_lock_conversation("abc").release()


def test_status_lists_only_recent_sessions_and_older_ones_can_be_removed(sandbox):
    save_history(120)
    content = json.loads(sandbox.run_cli("status", "--json").stdout)
    assert {each["id"] for each in content["sessions"]} == {f"{index:04x}" for index in range(70, 120)}
    assert content["older"] == 70
    assert "70 older sessions are left out" in sandbox.run_cli("status").stdout
    assert "Removed 0003 from the list" in sandbox.run_cli("cancel", "0003").stdout
    supervisor.delete_interrupted_sessions("conversation-0004")
    execute_sql("UPDATE sessions SET updated_at = 0 WHERE id = '0005'")
    supervisor.run_maintenance()
    assert len(json.loads(sandbox.run_cli("status", "--all", "--json").stdout)["sessions"]) == 117
    assert load_records().keys().isdisjoint({"0003", "0004", "0005"})


@pytest.mark.parametrize("selector", ["Task 3", "task 3", "project3", "0003"])
def test_then_selects_session_outside_recent_ones(sandbox, selector):
    save_history(500)
    sandbox.run_cli("then", "-s", selector, "run the tests")
    assert (messages.load_queue_lengths(), load_texts("conversation-0003")) == (
        {"conversation-0003": 1},
        ["run the tests"],
    )


def test_expired_queue_is_pruned_unless_it_has_session_or_future_due_time():
    save_history(120)
    execute_sql("UPDATE sessions SET data = '{}' WHERE id = '0001'")
    kept_ids = {"conversation-0000", "conversation-0001", "conversation-0077"}
    for conversation_id in (*kept_ids, "abandoned"):
        queue_expired_message(conversation_id)
    queue_expired_message("scheduled", due_at=time.time() - 11 * 86400)
    messages.add_messages("recent", messages.create_messages(["go on"]))
    supervisor.run_maintenance()
    assert messages.load_queue_lengths().keys() == kept_ids | {"scheduled", "recent"}


def test_maintenance_limits_killed_sessions_in_recent_list():
    save_history(160, Lifecycle.OPEN)
    for index in range(160):
        os.mkfifo(control.get_pipe_path(f"{index:04x}"))
    supervisor.run_maintenance()
    assert {each.id for each in discovery.list_sessions().sessions} == {f"{index:04x}" for index in range(60, 160)}
    assert len(discovery.list_sessions(sessions.ALL_SESSIONS).sessions) == 160


def test_session_being_reopened_gets_no_second_monitor(sandbox):
    sessions.save_record(build_record(pid=sandbox.start_process("sleep", "60").pid, started_at=time.time()))
    assert [each["state"] for each in sandbox.list_sessions()] == ["unwatched"]
    assert sandbox.run_cli("enable").stdout == "Enabled.\n"


def test_every_reason_and_log_event_has_template():
    assert (set(texts.REASON_TEMPLATES), set(texts.LOG_TEMPLATES)) == ({None, *Reason}, set(LogEvent))
