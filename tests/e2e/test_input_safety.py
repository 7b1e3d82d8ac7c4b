"""End-to-end tests: the monitor sends no input when that would be unsafe or the user has opted out."""

import time

import pytest

from support.sandbox import SHELL_PROMPT, TASK

CONVERSATION_ID = "11111111-1111-4111-8111-111111111111"


def test_quoted_limit_banner_is_not_detected_as_limit(installed_sandbox):
    banner = "You've hit your session limit · resets in 1s"
    installed_sandbox.api.tool_call = ("Bash", {"command": f'echo "{banner}"'})
    installed_sandbox.api.response_text = f"{banner}\n\n⎿  {banner}"
    installed_sandbox.write_claude_settings(tui="default")
    terminal = installed_sandbox.start_claude("--allowedTools", "Bash", "--permission-mode", "manual")
    terminal.submit_prompt(TASK)
    terminal.wait_for_text(f"● {banner}")
    time.sleep(6)
    assert installed_sandbox.wait_for_state("watching")
    assert installed_sandbox.read_log() == ""


@pytest.mark.parametrize("prompt", ["I bought credits", "/clear"])
def test_manual_input_clears_pending_resume(installed_sandbox, prompt):
    terminal = installed_sandbox.start_limited_claude()
    installed_sandbox.api.rejection = None
    terminal.submit_prompt(prompt)
    installed_sandbox.wait_for_state("watching")
    assert "no session is waiting" in installed_sandbox.run_cli("now", expected_exit_code=1).stderr


@pytest.mark.parametrize(
    ("keys", "expected_text", "expected_reason", "undo_key"),
    [
        ("!", "for shell mode", "shell mode", "\x7f"),
        ("/model|\r", "Fastest", "not recognised", "\x1b"),
        ("\x0f", "detailed transcript", "not recognised", "\x0f"),
        ("one|\x13|two", "draft stashed", "another is stashed", "\x15"),
    ],
    ids=["shell mode", "picker", "transcript view", "second draft"],
)
def test_resume_is_held_until_input_box_is_available(installed_sandbox, keys, expected_text, expected_reason, undo_key):
    terminal = installed_sandbox.start_limited_claude()
    for chunk in keys.split("|"):
        terminal.send_keys(chunk)
    terminal.wait_for_text(expected_text)
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_state("held", expected_reason)
    time.sleep(2)
    assert installed_sandbox.get_resume_messages() == []
    terminal.send_keys(undo_key)
    installed_sandbox.wait_for_single_resume()


def test_interrupting_resumed_turn_cancels_session(installed_sandbox):
    terminal = installed_sandbox.start_limited_claude()
    installed_sandbox.api.response_delay_seconds = 100
    installed_sandbox.lift_limit()
    installed_sandbox.wait_until(installed_sandbox.get_resume_messages)
    terminal.wait_for_text("esc to interrupt")
    terminal.send_keys("\x1b")
    installed_sandbox.wait_for_state("cancelled", "you interrupted")


def test_resume_is_held_while_another_process_is_in_foreground(installed_sandbox):
    terminal = installed_sandbox.start_limited_claude(in_tmux=True)
    terminal.send_keys("\x1a")
    terminal.wait_for_text("Stopped")
    terminal.send_line("cat >received")
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_state("held", "in the foreground")
    terminal.send_keys("\x04")
    terminal.send_line("fg")
    installed_sandbox.wait_for_single_resume()
    assert (installed_sandbox.project / "received").read_text() == ""


def test_permission_prompt_after_resume_is_not_answered(installed_sandbox):
    installed_sandbox.write_config(notifyCommand=["sh", "-c", 'cat >>"$HOME/events"'])
    installed_sandbox.start_limited_claude("--permission-mode", "manual")
    installed_sandbox.api.tool_call = ("Bash", {"command": "touch approved"})
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_state("needs-user", "permission prompt")
    time.sleep(4)
    assert not (installed_sandbox.project / "approved").exists()
    assert (installed_sandbox.home / "events").read_text().count('"event": "needs-user"') == 1


def test_authentication_error_is_not_retried(installed_sandbox):
    terminal = installed_sandbox.start_claude()
    installed_sandbox.api.set_error(600, 401, "authentication_error", "OAuth token has expired")
    terminal.submit_prompt(TASK)
    assert installed_sandbox.wait_for_state("needs-user", "logged out")["resumes_at"] is None


def test_auto_continue_has_priority_and_cancelling_it_cancels_resume(installed_sandbox):
    installed_sandbox.write_claude_settings(autoContinueAtUsageLimit=True)
    terminal = installed_sandbox.start_claude()
    limit = installed_sandbox.api.set_usage_limit(7200)
    terminal.submit_prompt(TASK)
    installed_sandbox.wait_until(
        lambda: any(
            record["status"]["due_at"] == (limit.reset_time or 0) + 180 for record in installed_sandbox.read_records()
        )
    )
    terminal.send_keys("\x1b")
    installed_sandbox.wait_for_state("cancelled", "Claude Code's auto-continue")


def test_disabled_monitor_sends_no_input(installed_sandbox):
    terminal = installed_sandbox.start_claude()
    installed_sandbox.run_cli("disable")
    limit = installed_sandbox.api.set_usage_limit(6)  # Claude Code opens no menu for a limit that has reset.
    terminal.submit_prompt(TASK)
    installed_sandbox.wait_until(lambda: limit.reset_time and time.time() > limit.reset_time + 6)
    assert installed_sandbox.wait_for_state("disabled")
    assert terminal.has_text("What do you want to do?")
    installed_sandbox.run_cli("enable")
    installed_sandbox.wait_for_single_resume()


def test_expired_limit_in_reopened_conversation_is_not_resumed(installed_sandbox):
    limit = installed_sandbox.api.set_usage_limit(1)
    result = installed_sandbox.run_command("claude", "-p", TASK, "--session-id", CONVERSATION_ID)
    assert result.returncode == 1
    installed_sandbox.wait_until(lambda: time.time() > limit.reset_time)
    terminal = installed_sandbox.start_claude("--resume", CONVERSATION_ID)
    installed_sandbox.wait_for_state("cancelled", "before this session was opened")
    terminal.submit_prompt("/exit")
    terminal.wait_for_text(f"{CONVERSATION_ID} {SHELL_PROMPT}")
    assert installed_sandbox.get_resume_messages() == []
