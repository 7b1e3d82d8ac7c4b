"""End-to-end tests: limits and errors without the standard banner, and the screen reader layout."""

import json

import pytest

from support.api import RATE_LIMIT_HEADER_PREFIX
from support.sandbox import TASK

MANUAL_MODE_FLAGS = ("--permission-mode", "manual")
AGENT_INPUT = {"description": "job", "prompt": "subtask", "subagent_type": "general-purpose", "run_in_background": True}
WORKFLOW_INPUT = {
    "script": "export const meta = {name: 'move', description: 'move tables'}\nreturn await agent('subtask')"
}


@pytest.mark.parametrize("tool_call", [("Agent", AGENT_INPUT), ("Workflow", WORKFLOW_INPUT)], ids=["agent", "workflow"])
@pytest.mark.parametrize("headless", [False, True])
def test_limit_in_background_agent_is_resumed_once(installed_sandbox, tool_call, headless):
    installed_sandbox.api.tool_call = tool_call
    installed_sandbox.api.set_usage_limit(2 * 86400, "seven_day_sonnet", exempt_prefix=TASK)
    flags = (*MANUAL_MODE_FLAGS, "--allowedTools", tool_call[0])
    if headless:
        installed_sandbox.start_process("claude-restarter", "run", TASK, "--", *flags)
    else:
        installed_sandbox.start_claude(*flags).submit_prompt(TASK)
    assert installed_sandbox.wait_for_state("waiting")["reason"] == "sonnet limit"
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_log("resumed after")
    assert sum(message.text.startswith("Continue where") for message in installed_sandbox.api.messages) == 1


def test_retry_delay_in_error_message_sets_resume_time(installed_sandbox):
    terminal = installed_sandbox.start_claude()
    installed_sandbox.api.set_error(600, 429, "rate_limit_error", "Too many requests, retry in 400 seconds")
    terminal.submit_prompt(TASK)
    installed_sandbox.wait_for_state("waiting", "throttled")
    assert installed_sandbox.read_records()[0]["status"]["due_at"] == pytest.approx(
        installed_sandbox.api.messages[0].timestamp + 400, abs=3
    )


def test_usage_disabled_by_admin_needs_user(installed_sandbox):
    terminal = installed_sandbox.start_claude()
    limit_headers = {"overage-status": "rejected", "overage-disabled-reason": "member_level_disabled"}
    installed_sandbox.api.set_usage_limit(
        7200, "overage", headers={RATE_LIMIT_HEADER_PREFIX + name: value for name, value in limit_headers.items()}
    )
    terminal.submit_prompt(TASK)
    assert installed_sandbox.wait_for_state("needs-user", "ask your admin")["resumes_at"] is None


def test_unrecognised_error_notifies_once(installed_sandbox):
    installed_sandbox.write_config(notifyCommand=["sh", "-c", 'cat >>"$HOME/events"'])
    terminal = installed_sandbox.start_claude()
    installed_sandbox.api.set_error(600, 418, "new_kind_of_error", "Something new")
    terminal.submit_prompt(TASK)
    installed_sandbox.wait_for_state("needs-user", "read Claude Code's message")
    terminal.submit_prompt("/status")
    terminal.wait_for_text("Session ID")
    assert [json.loads(line)["event"] for line in (installed_sandbox.home / "events").read_text().splitlines()] == [
        "needs-user"
    ]


@pytest.mark.parametrize("draft", ["", "and then drop the old"])
def test_resume_works_in_screen_reader_mode(installed_sandbox, draft):
    terminal = installed_sandbox.open_terminal()
    terminal.send_line("claude --ax-screen-reader")
    terminal.wait_for_text("mode on")
    installed_sandbox.wait_for_state("watching")
    installed_sandbox.api.set_usage_limit(7200)
    terminal.send_keys(TASK)
    terminal.wait_for_text(TASK)
    terminal.send_keys("\r")
    installed_sandbox.wait_for_state("waiting")
    if draft:
        terminal.wait_for_text("Select with numbers")
        terminal.send_keys("\x1b")
        installed_sandbox.wait_until(lambda: "\n$\n" in terminal.capture_screen())
        terminal.send_keys(draft)
    installed_sandbox.lift_limit()
    assert installed_sandbox.wait_for_single_resume().text.startswith("Continue where")
    terminal.wait_for_text(f"$ {draft}")
