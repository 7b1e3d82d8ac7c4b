"""End-to-end tests: a waiting monitor detects changes to its config, its session and the installation."""

import json
import os
import shutil
import signal
import time
from pathlib import Path


def test_config_and_marker_changes_reach_waiting_monitor(installed_sandbox):
    installed_sandbox.start_limited_claude()
    original_session = installed_sandbox.wait_for_state("waiting")
    installed_sandbox.write_config(marginSeconds=600)
    installed_sandbox.wait_until(
        lambda: installed_sandbox.list_sessions()[0]["resumes_at"] > original_session["resumes_at"]
    )
    (installed_sandbox.home / ".claude-restarter/disabled").touch()
    installed_sandbox.wait_for_state("disabled")
    installed_sandbox.run_cli("enable")
    installed_sandbox.wait_for_state("waiting")


def test_user_prompt_clears_pending_resume(installed_sandbox):
    terminal = installed_sandbox.start_limited_claude()
    installed_sandbox.api.rejection = None
    terminal.submit_prompt("go on")
    installed_sandbox.wait_for_log("you continued it yourself")


def test_time_zone_missing_from_system_database_is_resolved(installed_sandbox):
    installed_sandbox.env |= {"TZ": "Asia/Calcutta", "PYTHONTZPATH": ""}
    installed_sandbox.start_limited_claude(limit_seconds=3 * 3600)
    installed_sandbox.write_config(marginSeconds=600, notifyCommand=["sh", "-c", 'cat >>"$HOME/events"'])
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()
    assert "+05:30" in (installed_sandbox.home / "events").read_text()


def test_resume_survives_removal_of_package(sandbox):
    package_directory = sandbox.install_package_copy()
    sandbox.start_limited_claude()
    shutil.rmtree(package_directory)
    sandbox.write_config(retryMessage="go on", customPatterns=["allowance gone"])
    time.sleep(3)
    sandbox.lift_limit()
    assert sandbox.wait_for_single_resume().text == "go on"


def test_replacement_monitor_exits_with_claude_code(installed_sandbox):
    terminal = installed_sandbox.start_limited_claude()
    installed_sandbox.kill_monitor_and_watchdog()
    terminal.wait_for_text("not watched: its monitor has exited")
    installed_sandbox.run_cli("enable")
    installed_sandbox.wait_for_state("waiting")
    os.kill(installed_sandbox.read_records()[0]["pid"], signal.SIGKILL)
    installed_sandbox.wait_until(lambda: not installed_sandbox.find_monitors())
    installed_sandbox.wait_for_state("interrupted")


def test_countdown_is_redrawn_and_cancel_releases_sleep_inhibitor(installed_sandbox):
    installed_sandbox.write_executable("caffeinate", '#!/bin/sh\nshift; exec "$@"\n')
    installed_sandbox.write_config(keepAwake=True)
    terminal = installed_sandbox.start_limited_claude(limit_seconds=7200 - 300 + 30)
    terminal.wait_for_text("(in 2h 0m)")
    terminal.wait_for_text("(in 1h 50m)")
    (monitor,) = installed_sandbox.find_monitors()
    (inhibitor,) = installed_sandbox.find_processes(
        lambda process: process.ppid() == monitor.pid and process.name() == "cat"
    )
    installed_sandbox.run_cli("cancel")
    installed_sandbox.wait_until(lambda: not inhibitor.is_running())


def test_install_replaces_outdated_monitor_and_keeps_pending_resume_and_queue(installed_sandbox):
    installed_sandbox.start_limited_claude()
    installed_sandbox.run_cli("then", "open a PR")
    original_session = installed_sandbox.wait_for_state("waiting")
    assert "Replaced" not in installed_sandbox.run_cli("install").stdout
    (monitor,) = installed_sandbox.find_monitors()
    monitor.suspend()
    (record,) = installed_sandbox.read_records()
    pane, resume = record["target"], record["pending_resume"]
    old_record = json.loads((Path(__file__).parents[1] / "store/record-format-2.json").read_text())
    old_record |= {key: record[key] for key in ("id", "cwd", "pid", "started_at", "config_dir", "name")}
    old_record |= {"conversation": record["conversation_id"], "hook": None, "run": None, "flags": [], "history": []}
    old_record["pane"] = {"tmux": pane["tmux_path"], "socket": pane["socket_path"], "server": pane["server_pid"]}
    old_record["pane"] |= {"id": pane["pane_id"], "tty": pane["tty"], "private": True}
    old_record["wait"]["stop"] = resume["stop"] | {"recorded": True}
    installed_sandbox.replace_with_legacy_record(old_record)
    assert f"Replaced the monitor of {original_session['id']}" in installed_sandbox.run_cli("install").stdout
    installed_sandbox.wait_until(
        lambda: installed_sandbox.list_sessions()[0]["resumes_at"] == original_session["resumes_at"]
    )
    assert monitor not in installed_sandbox.find_monitors()
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_log("finished")
    assert [message.text[:9] for message in installed_sandbox.get_resume_messages()] == ["Continue ", "open a PR"]
