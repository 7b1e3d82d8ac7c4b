"""End-to-end tests: recovery from failures of the machine, tmux, the monitor and the file system."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from support.sandbox import TASK


def resume_in_new_terminal(sandbox):
    terminal = sandbox.open_terminal()
    terminal.send_line("cd / && claude-restarter resume --yes")
    terminal.wait_for_text("────\n❯")
    return terminal


def test_resume_command_restores_pending_resume_after_reboot(installed_sandbox):
    installed_sandbox.start_limited_claude("--model", "haiku")
    original_session = installed_sandbox.wait_for_state("waiting")
    installed_sandbox.kill_processes()
    installed_sandbox.wait_for_state("interrupted")
    resume_in_new_terminal(installed_sandbox)
    installed_sandbox.wait_until(lambda: installed_sandbox.list_sessions() == [original_session])
    installed_sandbox.lift_limit()
    assert "haiku" in installed_sandbox.wait_for_single_resume().model


def test_resume_command_continues_turn_after_tmux_server_is_killed(installed_sandbox):
    installed_sandbox.api.response_delay_seconds = 100
    installed_sandbox.start_claude().submit_prompt(TASK)
    installed_sandbox.wait_for_state("working")
    installed_sandbox.wait_until(lambda: installed_sandbox.api.messages)
    os.kill(installed_sandbox.read_records()[0]["target"]["server_pid"], signal.SIGKILL)
    installed_sandbox.wait_for_state("interrupted")
    installed_sandbox.wait_until(lambda: not list(installed_sandbox.root.glob("claude-restarter-*")))
    installed_sandbox.api.response_delay_seconds = 0
    resume_in_new_terminal(installed_sandbox).wait_for_text("All done")
    assert [message.text for message in installed_sandbox.api.messages][1:] == [
        "Continue where you left off. The previous turn was interrupted before it finished."
    ]


@pytest.mark.parametrize("in_tmux", [False, True])
def test_session_exited_by_user_is_not_resumable(installed_sandbox, in_tmux):
    installed_sandbox.start_limited_claude(in_tmux=in_tmux).submit_prompt("/exit")
    installed_sandbox.wait_until(lambda: not installed_sandbox.find_monitors())
    assert "no session was interrupted" in installed_sandbox.run_cli("resume", expected_exit_code=1).stderr


def test_killed_monitor_is_reported_and_replacement_keeps_schedule(installed_sandbox):
    terminal = installed_sandbox.start_limited_claude()
    original_session = installed_sandbox.wait_for_state("waiting")
    for restart_monitor in (
        lambda: installed_sandbox.run_cli("enable"),
        lambda: installed_sandbox.run_shell("claude -p --no-such"),
    ):
        terminal.wait_for_text("· resumes")
        installed_sandbox.kill_monitor_and_watchdog()
        terminal.wait_for_text("not watched: its monitor has exited")
        assert "its monitor has exited" in installed_sandbox.wait_for_state("unwatched")["reason"]
        restart_monitor()
        installed_sandbox.wait_until(
            lambda: installed_sandbox.list_sessions() == [original_session] and installed_sandbox.find_monitors()
        )
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()


def test_resume_survives_tmux_hang_and_pane_move(installed_sandbox):
    terminal = installed_sandbox.start_limited_claude(in_tmux=True)
    terminal.run_tmux("new-window", "-d", "cat >received", ";", "join-pane", "-h", "-s", "%0", "-t", "%1")
    server_pid = installed_sandbox.read_records()[0]["target"]["server_pid"]
    os.kill(server_pid, signal.SIGSTOP)
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_state("held", "tmux does not answer")
    os.kill(server_pid, signal.SIGCONT)
    installed_sandbox.wait_for_single_resume()
    assert (installed_sandbox.project / "received").read_text() == ""


def test_respawned_pane_receives_no_input(installed_sandbox):
    terminal = installed_sandbox.start_limited_claude(in_tmux=True, limit_seconds=15)
    terminal.run_tmux("respawn-pane", "-k", "-t", "%0", "cat >received")
    installed_sandbox.wait_until(lambda: not installed_sandbox.find_monitors())
    assert (installed_sandbox.project / "received").read_text() == ""
    assert installed_sandbox.get_resume_messages() == []


def test_resume_survives_corrupt_files_unwritable_store_and_package_removal(sandbox):
    package_directory = sandbox.install_package_copy()
    sandbox.env["LC_ALL"] = "C"
    sandbox.write_config(retryMessage="続けて")
    terminal = sandbox.start_limited_claude(limit_seconds=15)
    shutil.rmtree(package_directory)
    sandbox.write_file(".claude-restarter.json", '{"retryMessage": "broken",}')
    next(sandbox.home.glob(".claude/projects/*/*.jsonl")).write_text('{"type": "assistant", "format": 99}\n{"cut sho')
    sandbox.make_store_unwritable()
    assert sandbox.wait_for_single_resume().text == "続けて"
    assert "trailing comma" in sandbox.read_log()
    assert "could not write to" in sandbox.read_log()
    terminal.submit_prompt("/exit")
    terminal.wait_for_text("claude --resume")


def test_sleep_inhibitor_is_released_when_monitor_is_killed(installed_sandbox):
    installed_sandbox.write_executable("caffeinate", '#!/bin/sh\nshift; touch "$HOME/awake"; "$@"; rm "$HOME/awake"\n')
    installed_sandbox.write_config(keepAwake=True)
    installed_sandbox.start_limited_claude()
    installed_sandbox.wait_until((installed_sandbox.home / "awake").exists)
    time.sleep(1)
    installed_sandbox.kill_monitor_and_watchdog()
    installed_sandbox.wait_until(lambda: not (installed_sandbox.home / "awake").exists())


@pytest.mark.parametrize("in_tmux", [False, True])
def test_resume_survives_deleted_tmux_socket(installed_sandbox, in_tmux):
    installed_sandbox.start_limited_claude(in_tmux=in_tmux)
    socket_path = Path(installed_sandbox.read_records()[0]["target"]["socket_path"])
    socket_path.unlink() if in_tmux else shutil.rmtree(socket_path.parent)
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()


@pytest.mark.parametrize(("in_tmux", "renderer"), [(False, "fullscreen"), (True, "fullscreen"), (False, "default")])
def test_resume_works_in_eight_row_pane(installed_sandbox, in_tmux, renderer):
    installed_sandbox.write_claude_settings(tui=renderer)
    terminal = installed_sandbox.start_claude(in_tmux=in_tmux, columns=60)
    terminal.resize_rows(8)
    installed_sandbox.api.set_usage_limit(7200)
    terminal.submit_prompt(TASK)
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()


def test_interrupted_session_is_listed_despite_many_newer_ended_runs(installed_sandbox):
    installed_sandbox.start_limited_claude()
    (record,) = installed_sandbox.read_records()
    os.kill(record["pid"], signal.SIGKILL)
    installed_sandbox.wait_until(lambda: not installed_sandbox.find_monitors())
    ended_record = record | {
        "status": {"state": "ended", "reason": "run_finished"},
        "pending_resume": None,
        "target": None,
    }
    installed_sandbox.write_records(
        [ended_record | {"id": f"r{index}", "cwd": f"/{index}"} for index in range(55)], "ended"
    )
    assert installed_sandbox.wait_for_state("interrupted")["id"] == record["id"]
    installed_sandbox.run_cli("cancel", record["id"])
    assert not installed_sandbox.has_session_data(record["id"])
