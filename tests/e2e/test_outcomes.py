"""End-to-end tests: exit codes, states and notifications match the actual outcome."""

import json
import signal
import sys
import time

import pytest
from e2e.scripted_api import build_tool_call, use_scripted_api

from support.sandbox import TASK

HOOK_ACTIONS = {
    "exit status": "echo no >&2; exit 2",
    "decision": """echo '{"decision": "block", "reason": "no"}'""",
    "stop": """echo '{"continue": false, "stopReason": "no"}'""",
    "slow stop": """sleep 3; echo '{"continue": false, "stopReason": "no"}'""",
}
LONG_MESSAGE = " ".join(f"word{index:04}" for index in range(130))
DRAFT = "my own words"


def add_blocking_hook(sandbox, action=HOOK_ACTIONS["decision"]):
    """Add a UserPromptSubmit hook that runs `action` while the returned path exists."""
    command = f'if [ -e "$HOME/block" ]; then {action}; fi'
    sandbox.write_claude_settings(hooks={"UserPromptSubmit": [{"hooks": [{"type": "command", "command": command}]}]})
    return sandbox.home / "block"


def start_idle_session(sandbox, **options):
    terminal = sandbox.start_claude(**options)
    terminal.submit_prompt("hello")
    terminal.wait_for_text("All done")
    return terminal


@pytest.mark.parametrize(
    ("line", "action"),
    [
        ("claude-restarter run task", "exit status"),
        ("claude-restarter run task -- --no-session-persistence", "decision"),
        ("claude -p task --output-format json", "stop"),
        ("claude -p task --output-format stream-json --verbose", "decision"),
    ],
)
def test_blocked_resume_fails_headless_task(installed_sandbox, line, action):
    block_path = add_blocking_hook(installed_sandbox, HOOK_ACTIONS[action])
    list_notifications = installed_sandbox.record_notifications()
    installed_sandbox.api.set_usage_limit(7200)
    process = installed_sandbox.start_shell(line)
    installed_sandbox.wait_for_state("waiting")
    block_path.touch()
    installed_sandbox.lift_limit()
    stdout, stderr = process.communicate(timeout=60)
    assert (process.returncode, "UserPromptSubmit hook" in stderr) == (1, True)
    assert "json" not in line or json.loads(stdout.splitlines()[-1])["is_error"]
    installed_sandbox.wait_for_state("ended", "UserPromptSubmit hook")
    assert not {"resumed", "finished"} & {notification["event"] for notification in list_notifications()}


def test_blocked_first_prompt_fails_run_but_keeps_print_exit_code(installed_sandbox):
    add_blocking_hook(installed_sandbox).touch()
    assert "UserPromptSubmit hook" in installed_sandbox.run_cli("run", TASK, expected_exit_code=1).stderr
    assert installed_sandbox.run_shell("claude -p task").returncode == 0


@pytest.mark.parametrize("action", ["exit status", "stop"])
def test_blocked_message_in_pane_reports_hook_and_is_resent_by_now(installed_sandbox, action):
    block_path = add_blocking_hook(installed_sandbox, HOOK_ACTIONS[action])
    installed_sandbox.start_limited_claude()
    installed_sandbox.api.rejection = None
    for expected_count, command in [(1, ["now"]), (2, ["then", "open a PR"])]:
        block_path.touch()
        installed_sandbox.run_cli(*command)
        installed_sandbox.wait_for_state("needs-user", "UserPromptSubmit hook")
        block_path.unlink()
        installed_sandbox.run_cli("now")
        installed_sandbox.wait_until(
            lambda count=expected_count: installed_sandbox.read_log().count("finished") == count
        )
    assert [text.rpartition("\n")[2][:9] for text in installed_sandbox.get_accepted_prompts()] == [
        "Continue ",
        "open a PR",
    ]


def test_blocked_follow_up_leaves_draft_unchanged(installed_sandbox):
    block_path = add_blocking_hook(installed_sandbox, HOOK_ACTIONS["exit status"])
    terminal = start_idle_session(installed_sandbox)
    terminal.send_keys(DRAFT)
    block_path.touch()
    installed_sandbox.run_cli("then", "open a PR")
    installed_sandbox.wait_for_state("needs-user", "UserPromptSubmit hook")
    time.sleep(8)
    block_path.unlink()
    terminal.send_keys(" go on")
    terminal.send_keys("\r")
    installed_sandbox.wait_until(lambda: len(installed_sandbox.get_accepted_prompts()) == 3)
    assert [text.strip() for text in installed_sandbox.get_accepted_prompts()[1:]] == [f"{DRAFT} go on", "open a PR"]


@pytest.mark.parametrize("flags", [[], ["--output-format", "json"], ["--no-session-persistence"]])
def test_run_reports_denied_tools(sandbox, flags):
    list_notifications = sandbox.record_notifications()
    use_scripted_api(
        sandbox,
        build_tool_call("Write", file_path=str(sandbox.project / "a"), content="secret"),
        build_tool_call("Bash", command="touch b"),
    )
    result = sandbox.run_cli("run", TASK, "--", "--permission-mode", "manual", *flags)
    expected = "tool calls were denied: Write, Bash"
    assert (result.stderr.count(expected), "All done." in result.stdout) == (1, True)
    assert expected in sandbox.run_cli("status").stdout.splitlines()[1]
    assert expected in sandbox.wait_until(list_notifications)[-1]["message"]
    assert "secret" not in f"{sandbox.read_records()}{sandbox.read_log()}"


def test_scheduled_run_keeps_its_id(sandbox):
    process = sandbox.start_process("claude-restarter", "run", "--at", "+1h", TASK)
    session_id = sandbox.wait_for_state("waiting")["id"]
    sandbox.run_cli("now")
    assert (process.wait(60), [session["id"] for session in sandbox.list_sessions()]) == (0, [session_id])


def test_print_shows_api_error_once_on_terminal(installed_sandbox):
    installed_sandbox.api.set_error(7200, 400, "invalid_request_error", "marker-error")
    terminal = installed_sandbox.open_terminal()
    terminal.send_line("claude -p hello; claude -p --no-such-flag; echo status=$?")
    terminal.wait_for_text("status=1")
    assert (terminal.capture_screen().count("marker-error"), terminal.has_text("unknown option")) == (1, True)


def test_permission_prompt_needs_user_and_notifies_once_when_detached(installed_sandbox):
    list_notifications = installed_sandbox.record_notifications()
    installed_sandbox.api.tool_call = "Bash", {"command": "touch approved"}
    terminal = installed_sandbox.start_claude("--permission-mode", "manual")
    terminal.submit_prompt(TASK)
    installed_sandbox.wait_for_state("needs-user", "permission prompt")
    assert list_notifications() == []
    terminal.close()
    installed_sandbox.wait_until(list_notifications)
    installed_sandbox.kill_monitor_and_watchdog()
    installed_sandbox.wait_for_state("unwatched")
    installed_sandbox.run_cli("enable")
    installed_sandbox.wait_for_state("needs-user")
    time.sleep(2)
    assert [notification["event"] for notification in list_notifications()] == ["needs-user"]


def test_working_session_does_not_show_earlier_finish(installed_sandbox):
    terminal = start_idle_session(installed_sandbox)
    installed_sandbox.run_cli("then", "first step")
    installed_sandbox.wait_until(lambda: "finished" in installed_sandbox.run_cli("status").stdout.splitlines()[1])
    installed_sandbox.api.response_delay_seconds = 100
    terminal.submit_prompt("more")
    installed_sandbox.wait_for_state("working")
    assert "finished" not in installed_sandbox.run_cli("status").stdout.splitlines()[1]


@pytest.mark.parametrize("renderer", ["fullscreen", "default"])
def test_edit_in_hidden_rows_of_long_message_is_not_submitted(installed_sandbox, renderer):
    installed_sandbox.write_claude_settings(tui=renderer)
    terminal = start_idle_session(installed_sandbox, columns=60, in_tmux=True)
    terminal.run_tmux("resize-window", "-x", "60", "-y", "18")
    installed_sandbox.run_cli("then", LONG_MESSAGE)
    installed_sandbox.wait_until(lambda: len(installed_sandbox.get_accepted_prompts()) == 2)
    installed_sandbox.run_cli("then", LONG_MESSAGE.upper())
    terminal.wait_for_text("WORD0100")
    (monitor,) = installed_sandbox.find_monitors()
    monitor.suspend()
    terminal.send_keys("\x01")
    terminal.send_keys(DRAFT)
    terminal.send_keys("\x05")
    monitor.resume()
    installed_sandbox.wait_for_state("held", "draft")
    assert installed_sandbox.get_accepted_prompts() == ["hello", LONG_MESSAGE]


def test_cancel_erases_long_message_from_small_pane(installed_sandbox):
    installed_sandbox.write_config(retryMessage=LONG_MESSAGE)
    terminal = installed_sandbox.start_limited_claude(columns=60, in_tmux=True)
    terminal.run_tmux("resize-window", "-x", "60", "-y", "18")
    installed_sandbox.lift_limit()
    terminal.wait_for_text("word0040")
    assert "will not be resumed" in installed_sandbox.run_cli("cancel").stdout
    terminal.wait_for_text_absent("word0")
    assert installed_sandbox.get_resume_messages() == []


def kill_monitor_during_request(sandbox, command):
    """Start the CLI `command`, kill the monitor before it reads the request, and return the CLI process."""
    sandbox.start_limited_claude()
    (monitor,) = sandbox.find_monitors()
    monitor.send_signal(signal.SIGSTOP)
    process = sandbox.start_process("claude-restarter", command)
    sandbox.wait_until(sandbox.count_pending_requests)
    sandbox.kill_monitor_and_watchdog()
    return process


def test_unacknowledged_cancel_is_stored_for_next_monitor(installed_sandbox):
    cancel_process = kill_monitor_during_request(installed_sandbox, "cancel")
    assert ("stored for the next" in cancel_process.communicate(timeout=60)[0], cancel_process.returncode) == (True, 0)
    installed_sandbox.run_cli("enable")
    installed_sandbox.wait_for_state("cancelled")
    installed_sandbox.kill_monitor_and_watchdog()
    installed_sandbox.wait_for_state("unwatched")
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()
    assert installed_sandbox.count_stored_cancels() == installed_sandbox.count_pending_requests() == 0


def test_cancel_fails_after_message_was_sent(installed_sandbox):
    installed_sandbox.start_limited_claude()
    installed_sandbox.api.response_delay_seconds = 100
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_state("resuming", "no answer yet")
    assert "too late" in installed_sandbox.run_cli("cancel", expected_exit_code=1).stderr


def test_now_fails_without_acknowledgement(installed_sandbox):
    now_process = kill_monitor_during_request(installed_sandbox, "now")
    assert ("did not acknowledge" in now_process.communicate(timeout=60)[1], now_process.returncode) == (True, 1)


def test_unacknowledged_now_is_not_executed_later(installed_sandbox):
    installed_sandbox.start_limited_claude()
    (monitor,) = installed_sandbox.find_monitors()
    monitor.send_signal(signal.SIGSTOP)
    now_process = installed_sandbox.start_process("claude-restarter", "now")
    assert ("did not acknowledge" in now_process.communicate(timeout=60)[1], now_process.returncode) == (True, 1)
    monitor.send_signal(signal.SIGCONT)
    assert "will not be resumed" in installed_sandbox.run_cli("cancel").stdout
    assert "resuming" not in installed_sandbox.read_log()


def test_failed_tmux_call_is_retried(installed_sandbox):
    tmux_path = (installed_sandbox.bin_directory / "tmux").resolve()
    fail_once_command = 'case "$*" in *"paste-buffer -d"*) rm "$HOME/fail" 2>/dev/null && exit 1;; esac'
    installed_sandbox.write_executable("tmux", f'#!/bin/sh\n{fail_once_command}\nexec {tmux_path} "$@"\n')
    installed_sandbox.start_limited_claude()
    installed_sandbox.write_file("fail", "")
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()
    assert "not delivered" in installed_sandbox.read_log()


def test_third_party_desktop_app_is_resumed(installed_sandbox):
    installed_sandbox.api.set_usage_limit(7200)
    installed_sandbox.start_panel(entrypoint="claude-desktop-3p").submit_prompt(TASK)
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()


if sys.platform == "linux":

    def test_session_in_pid_namespace_is_listed_once(installed_sandbox):
        list_notifications = installed_sandbox.record_notifications()
        installed_sandbox.api.set_usage_limit(7200)
        launcher = "unshare --user --map-current-user --pid --fork --mount-proc"
        installed_sandbox.open_terminal().send_line(f"claude-restarter exec -- {launcher} claude '{TASK}'")
        installed_sandbox.wait_for_state("waiting")
        installed_sandbox.wait_until(lambda: installed_sandbox.read_records()[0]["conversation_id"])
        time.sleep(5)
        assert len(installed_sandbox.list_sessions()) == 1
        installed_sandbox.lift_limit()
        installed_sandbox.wait_for_single_resume()
        assert "needs-user" not in [notification["event"] for notification in list_notifications()]
