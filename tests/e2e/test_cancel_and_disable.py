"""End-to-end tests: `cancel`, `disable` and `uninstall` prevent every resume, and API error text is not stored."""

import os
import resource
import shutil
import signal
import time

import pytest

from support.sandbox import TASK


def simulate_full_disk(sandbox):
    """Set each monitor's file size limit to 0, and return `Popen` options that do the same for a command."""
    for monitor in sandbox.find_monitors():
        monitor.rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))}


def assert_not_resumed(sandbox, limit):
    """Assert that no resume was sent by 6 seconds after `limit.reset_time`."""
    sandbox.wait_until(lambda: limit.reset_time and time.time() > limit.reset_time + 6)
    assert sandbox.get_resume_messages() == []


@pytest.mark.parametrize("command", ["cancel", "disable"])
def test_cancel_and_disable_work_on_disk_that_was_full_before_limit(installed_sandbox, command):
    terminal = installed_sandbox.start_claude()
    installed_sandbox.wait_for_state("watching")
    full_disk_options, limit = simulate_full_disk(installed_sandbox), installed_sandbox.api.set_usage_limit(15)
    terminal.submit_prompt(TASK)
    terminal.wait_for_text("· resumes")
    is_cancel = command == "cancel"  # Its request needs the database, unlike the marker of `disable`.
    result = installed_sandbox.run_cli(command, expected_exit_code=int(is_cancel), **full_disk_options)
    assert ("could not be stored" in result.stderr) is is_cancel
    assert_not_resumed(installed_sandbox, limit)


def test_record_is_written_once_disk_has_free_space(installed_sandbox):
    terminal = installed_sandbox.start_claude()
    installed_sandbox.wait_for_state("watching")
    simulate_full_disk(installed_sandbox)
    installed_sandbox.api.set_usage_limit(7200)
    terminal.submit_prompt(TASK)
    terminal.wait_for_text("· resumes")
    time.sleep(20)  # Wait until the monitor is idle, so that only a write retry can update the record.
    installed_sandbox.find_monitors()[0].rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.run_cli("cancel")
    installed_sandbox.wait_for_state("cancelled")


def test_disable_stops_running_monitors_when_marker_cannot_be_created(installed_sandbox):
    installed_sandbox.start_limited_claude(limit_seconds=15)
    shutil.rmtree(installed_sandbox.home / ".claude-restarter")
    installed_sandbox.write_file(".claude-restarter", "not a directory")
    assert "running sessions are disabled" in installed_sandbox.run_cli("disable", expected_exit_code=1).stderr
    assert_not_resumed(installed_sandbox, installed_sandbox.api.rejection)


@pytest.mark.parametrize("command", ["cancel", "disable", "uninstall"])
def test_resume_can_be_prevented_after_state_directory_is_deleted(installed_sandbox, command):
    installed_sandbox.write_config(pollIntervalSeconds=5)
    installed_sandbox.start_limited_claude(limit_seconds=25)
    shutil.rmtree(installed_sandbox.get_state_directory())
    installed_sandbox.run_cli(command)
    assert_not_resumed(installed_sandbox, installed_sandbox.api.rejection)


def test_session_keeps_running_unmonitored_after_uninstall(installed_sandbox):
    terminal = installed_sandbox.start_limited_claude(limit_seconds=15)
    installed_sandbox.run_cli("uninstall")
    terminal.wait_for_text_absent("· resumes")
    assert_not_resumed(installed_sandbox, installed_sandbox.api.rejection)
    terminal.close()
    session_id = installed_sandbox.wait_for_state("unwatched", "uninstalled")["id"]
    installed_sandbox.wait_until(
        lambda: f"claude-restarter attach {session_id}" in installed_sandbox.run_cli("uninstall").stdout
    )
    terminal = installed_sandbox.open_terminal()
    terminal.send_line("claude-restarter attach")
    terminal.wait_for_text(TASK)
    terminal.submit_prompt("/exit")
    installed_sandbox.wait_until(
        lambda: not installed_sandbox.find_monitors() and not list(installed_sandbox.root.glob("claude-restarter-*"))
    )


def test_deleting_state_after_uninstall_does_not_reenable_monitor(installed_sandbox):
    terminal = installed_sandbox.start_limited_claude(limit_seconds=15)
    installed_sandbox.run_cli("uninstall")
    terminal.wait_for_text_absent("· resumes")
    installed_sandbox.wait_for_state("unwatched")
    state_directory = installed_sandbox.get_state_directory()
    for directory in (state_directory, installed_sandbox.home / ".claude-restarter"):
        shutil.rmtree(directory)
    assert_not_resumed(installed_sandbox, installed_sandbox.api.rejection)
    assert not state_directory.exists()


def test_reinstall_restarts_monitor(installed_sandbox):
    installed_sandbox.start_limited_claude()
    installed_sandbox.run_cli("uninstall")
    installed_sandbox.wait_for_state("unwatched")
    assert "Started a new monitor" in installed_sandbox.run_cli("install").stdout
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()


@pytest.mark.parametrize("launch_mode", ["private pane", "user's tmux", "background"])
def test_cancel_survives_uninstall_and_reinstall(installed_sandbox, launch_mode):
    if launch_mode == "background":
        installed_sandbox.api.set_usage_limit(30)
        installed_sandbox.run_command("claude", "--bg", TASK)
    else:
        installed_sandbox.start_limited_claude(limit_seconds=30, in_tmux=launch_mode == "user's tmux")
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.run_cli("cancel")
    installed_sandbox.wait_for_state("cancelled")
    installed_sandbox.run_cli("uninstall")
    installed_sandbox.wait_for_state("unwatched", "uninstalled")
    assert "until you run `claude-restarter install`" in installed_sandbox.run_cli("enable").stdout
    installed_sandbox.run_cli("install")
    installed_sandbox.wait_for_state("cancelled")
    assert_not_resumed(installed_sandbox, installed_sandbox.api.rejection)


@pytest.mark.parametrize("http_status", [400, 429, 503])
def test_api_error_text_is_not_stored_or_displayed(installed_sandbox, http_status):
    installed_sandbox.write_config(
        notifyCommand=["sh", "-c", 'cat >>"$HOME/events"; echo "in ${TMUX-no tmux}" >>"$HOME/events"']
    )
    terminal = installed_sandbox.start_claude()
    installed_sandbox.api.set_error(600, http_status, "api_error", "Received key sk-made-up-SECRET")
    terminal.submit_prompt(TASK)
    events_path = installed_sandbox.home / "events"
    installed_sandbox.wait_until(lambda: events_path.exists() and "in no tmux" in events_path.read_text())
    outputs = [
        installed_sandbox.run_cli(*arguments).stdout for arguments in (["status"], ["status", "--json"], ["explain"])
    ]
    assert (
        "SECRET"
        not in f"{outputs}{installed_sandbox.read_records()}{installed_sandbox.read_log()}{events_path.read_text()}"
    )


def test_terminated_background_shell_job_is_not_resumed(installed_sandbox):
    limit = installed_sandbox.api.set_usage_limit(10)
    shell = installed_sandbox.start_shell("claude -p work & echo $!; wait")
    job_pid = int(shell.stdout.readline())
    installed_sandbox.wait_for_state("waiting")
    os.kill(job_pid, signal.SIGTERM)
    installed_sandbox.wait_until(lambda: not installed_sandbox.find_processes())
    assert_not_resumed(installed_sandbox, limit)


def test_wait_notice_is_written_once_to_terminal_when_stderr_is_discarded(installed_sandbox):
    installed_sandbox.api.set_usage_limit(7200)
    terminal = installed_sandbox.open_terminal()
    terminal.send_line("answer=$(claude -p work 2>/dev/null); echo $answer")
    terminal.wait_for_text("waiting: 5-hour limit · resumes")
    terminal.wait_for_text(f"to stop: claude-restarter cancel {installed_sandbox.wait_for_state('waiting')['id']}")
    installed_sandbox.run_cli("now")
    installed_sandbox.wait_for_log("still stopped")
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.lift_limit()
    terminal.wait_for_text("All done")
    assert terminal.capture_screen().count("waiting:") == 1


@pytest.mark.parametrize("failure", ["API unreachable", "reset in 29 days"])
def test_print_fails_like_unwrapped_claude_on_errors_that_run_retries(installed_sandbox, failure):
    installed_sandbox.api.set_usage_limit(29 * 86400, "seven_day")
    if failure == "API unreachable":
        installed_sandbox.env["ANTHROPIC_BASE_URL"] = "http://127.0.0.1:9"
    unwrapped = installed_sandbox.run_command("claude", "-p", "work")
    wrapped = installed_sandbox.run_shell("claude -p work")
    assert (wrapped.returncode, wrapped.stdout, wrapped.stderr) == (1, unwrapped.stdout, unwrapped.stderr)
    installed_sandbox.start_process("claude-restarter", "run", "work")
    installed_sandbox.wait_for_state("waiting")
