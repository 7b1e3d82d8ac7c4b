"""End-to-end tests: a session in a tmux pane resumes after a usage limit or a transient error."""

import json
import re
import shutil
import time
from datetime import datetime

import pytest

from support.api import RATE_LIMIT_HEADER_PREFIX
from support.sandbox import TASK

DRAFT = "and then drop the old"


@pytest.mark.parametrize(("renderer", "columns"), [("fullscreen", 100), ("default", 38)])
def test_session_resumes_after_reset_with_limit_menu_open(installed_sandbox, renderer, columns):
    installed_sandbox.write_claude_settings(tui=renderer)
    terminal = installed_sandbox.start_claude(columns=columns)
    limit = installed_sandbox.api.set_usage_limit(8)
    terminal.submit_prompt(TASK)
    message = installed_sandbox.wait_for_single_resume()
    assert message.text == "Continue where you left off. The previous turn hit the usage limit."
    assert message.timestamp >= limit.reset_time + 1
    assert len(installed_sandbox.api.messages) == 2
    assert "stopped: 5-hour limit" in installed_sandbox.run_cli("status").stdout


def test_session_resumes_without_access_to_transcript(installed_sandbox):
    # The wrapper sets a CLAUDE_CONFIG_DIR that the monitor does not know, so only the screen shows the limit.
    claude_path = (installed_sandbox.bin_directory / "claude").resolve()
    installed_sandbox.write_executable(
        "claude", f'#!/bin/sh\nCLAUDE_CONFIG_DIR="$HOME/elsewhere" exec {claude_path} "$@"\n'
    )
    shutil.copytree(installed_sandbox.home / ".claude", installed_sandbox.home / "elsewhere")
    shutil.copy(installed_sandbox.home / ".claude.json", installed_sandbox.home / "elsewhere")
    terminal = installed_sandbox.start_limited_claude()
    terminal.submit_prompt("/status")
    terminal.wait_for_text("Session ID")
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()
    assert installed_sandbox.read_records()[0]["conversation_id"] is None


def test_weekly_limit_is_scheduled_at_reset_plus_margin_and_displayed(installed_sandbox):
    terminal = installed_sandbox.start_claude()
    limit = installed_sandbox.api.set_usage_limit(4 * 86400 + 7200, "seven_day")
    terminal.submit_prompt(TASK)
    installed_sandbox.wait_until(
        lambda: any(
            record["status"]["due_at"] == (limit.reset_time or 0) + 1 for record in installed_sandbox.read_records()
        )
    )
    session = installed_sandbox.wait_for_state("waiting")
    assert datetime.fromisoformat(session["resumes_at"]).timestamp() == limit.reset_time + 1
    assert session["cwd"] == str(installed_sandbox.project)
    terminal.wait_for_text(f"(in 4d 2h) · claude-restarter cancel {session['id']}")
    assert json.loads(installed_sandbox.run_cli("explain", "--json").stdout)["stop"] == "limit"
    installed_sandbox.run_cli("cancel")
    terminal.wait_for_text_absent("claude-restarter cancel")
    assert installed_sandbox.wait_for_state("cancelled")["resumes_at"] is None


def test_resume_is_retried_when_limit_persists_after_reset(installed_sandbox):
    terminal = installed_sandbox.start_claude()
    installed_sandbox.api.set_usage_limit(4, overrun_seconds=20)
    terminal.submit_prompt(TASK)
    installed_sandbox.wait_for_single_resume()
    _, rejected, accepted = installed_sandbox.api.messages
    assert accepted.timestamp - rejected.timestamp >= 30


def test_retry_message_for_transient_error_does_not_mention_limit(installed_sandbox):
    terminal = installed_sandbox.start_claude()
    installed_sandbox.api.set_error(10, 529, "overloaded_error", "Overloaded")
    terminal.submit_prompt(TASK)
    assert "limit" not in installed_sandbox.wait_for_single_resume().text


def test_draft_is_restored_and_not_sent(installed_sandbox):
    terminal = installed_sandbox.start_limited_claude()
    terminal.send_keys(DRAFT)
    installed_sandbox.lift_limit()
    assert DRAFT not in "".join(installed_sandbox.wait_for_single_resume().prompts)
    installed_sandbox.wait_for_log("the draft is back")
    terminal.wait_for_text(f"❯ {DRAFT}")
    assert DRAFT not in installed_sandbox.read_log()


def test_resume_works_in_copy_mode_and_does_not_reach_synchronized_panes(installed_sandbox):
    terminal = installed_sandbox.start_limited_claude(in_tmux=True)
    terminal.run_tmux("split-window", "-d", "-l", "3", "cat >received")
    terminal.run_tmux("set-option", "-w", "synchronize-panes", "on", ";", "copy-mode", "-t", "%0")
    assert "5-hour limit · resumes" in terminal.run_tmux("show-options", "-pv", "-t", "%0", "@claude-restarter")
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()
    assert (installed_sandbox.project / "received").read_text() == ""
    assert terminal.run_tmux("list-buffers") == ""
    assert terminal.run_tmux("show-options", "-p", "-t", "%0") == ""


@pytest.mark.parametrize("renderer", ["fullscreen", "default"])
def test_long_message_is_sent_unchanged_in_vim_normal_mode(installed_sandbox, renderer):
    text = (
        "!do not run $(this);\n"
        + "".join(f"Zeile {index}: 続けて é 👩‍💻\n" for index in range(6))
        + "dd words " * 220
        + ":smi\\"
    )
    installed_sandbox.write_claude_settings(tui=renderer, editorMode="vim")
    terminal = installed_sandbox.start_limited_claude(columns=50)
    terminal.send_keys("\x1b")
    installed_sandbox.run_cli("message", text)
    installed_sandbox.lift_limit()
    assert installed_sandbox.wait_for_single_resume().text == text


def test_multiline_message_is_joined_in_short_pane(installed_sandbox):
    installed_sandbox.write_config(retryMessage="one\ntwo")
    installed_sandbox.start_limited_claude().resize_rows(10)
    installed_sandbox.lift_limit()
    assert installed_sandbox.wait_for_single_resume().text == "one two"


def test_resume_works_when_view_is_scrolled_up(installed_sandbox):
    installed_sandbox.write_claude_settings(tui="fullscreen")
    terminal = installed_sandbox.start_claude()
    installed_sandbox.api.response_text = "\n\n".join(f"Step {index} {'and so on ' * 19}" for index in range(60))
    terminal.submit_prompt(f"plan to {TASK}")
    terminal.wait_for_text("Step 59")
    installed_sandbox.api.set_usage_limit(7200)
    terminal.submit_prompt("go")
    terminal.close_menu()
    terminal.send_keys("\x1b[5~")
    terminal.wait_for_text("Jump to bottom")
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()


def test_limit_in_subagent_only_is_resumed_once(installed_sandbox):
    terminal = installed_sandbox.start_claude("--permission-mode", "manual")
    installed_sandbox.api.tool_call = (
        "Agent",
        {"description": "look", "prompt": "subtask", "subagent_type": "general-purpose"},
    )
    installed_sandbox.api.set_usage_limit(7200, only_prefix="subtask")
    terminal.submit_prompt(TASK)
    terminal.wait_for_text("Agent terminated early")
    assert installed_sandbox.wait_for_state("waiting")["reason"] == "5-hour limit"
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_log("resumed after")
    installed_sandbox.wait_for_state("watching")
    assert sum(message.text.startswith("Continue where") for message in installed_sandbox.api.messages) == 1


def test_turn_ended_by_wrap_up_is_resumed(installed_sandbox):
    claude_state = json.loads((installed_sandbox.home / ".claude.json").read_text())
    features = {"tengu_lantern_spool": True, "tengu_lantern_wick_mode": "wrap-up"}
    installed_sandbox.write_file(".claude.json", json.dumps(claude_state | {"cachedGrowthBookFeatures": features}))
    del installed_sandbox.env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"]  # It disables feature flags.
    # The mock API rejects CONNECT, so no request leaves the machine even without a network namespace.
    installed_sandbox.env["HTTPS_PROXY"] = installed_sandbox.api.url
    installed_sandbox.env["NO_PROXY"] = "127.0.0.1"
    reset_time = int(time.time() + 7200)
    limit_headers = {
        "status": "allowed_warning",
        "reset": reset_time,
        "representative-claim": "five_hour",
        "5h-reset": reset_time,
    }
    limit_headers |= {"5h-utilization": "1.0", "grace-5h-utilization": "0.2", "grace-status": "active"}
    installed_sandbox.api.headers = {RATE_LIMIT_HEADER_PREFIX + name: value for name, value in limit_headers.items()}
    installed_sandbox.api.tool_call = ("Bash", {"command": "true"})
    terminal = installed_sandbox.start_claude("--allowedTools", "Bash", "--permission-mode", "manual")
    terminal.submit_prompt(TASK)
    installed_sandbox.wait_for_state("waiting", "estimated")
    installed_sandbox.api.headers = {}
    installed_sandbox.run_cli("now")
    installed_sandbox.wait_for_log("resumed after")
    assert installed_sandbox.api.messages[-1].text.startswith("Continue where")


def test_sessions_with_same_reset_resume_at_different_times_and_notify(installed_sandbox):
    installed_sandbox.write_config(notifyCommand=["sh", "-c", 'cat >>"$HOME/events"; sleep 300'])
    terminals = [installed_sandbox.start_claude(), installed_sandbox.start_claude()]
    installed_sandbox.api.set_usage_limit(12)
    for index, terminal in enumerate(terminals):
        terminal.submit_prompt(f"task {index}")
    installed_sandbox.wait_until(lambda: installed_sandbox.read_log().count("resumed after") == 2)
    first_message, second_message = installed_sandbox.get_resume_messages()
    assert first_message.prompts[0] != second_message.prompts[0]
    send_times = sorted(
        map(datetime.fromisoformat, re.findall(r"(\S+) \w+ sent the message", installed_sandbox.read_log()))
    )
    assert send_times[0] < send_times[1]
    events_path = installed_sandbox.home / "events"
    installed_sandbox.wait_until(lambda: events_path.read_text().count("\n") == 6)
    event_names = sorted(json.loads(line)["event"] for line in events_path.read_text().splitlines())
    assert event_names == ["finished", "finished", "resumed", "resumed", "waiting", "waiting"]


def test_detached_session_resumes_and_can_be_attached(installed_sandbox):
    installed_sandbox.start_limited_claude().close()
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()
    terminal = installed_sandbox.open_terminal()
    terminal.send_line("claude-restarter attach; echo status=$?")
    terminal.wait_for_text("All done")
    terminal.send_keys("\x1c")
    terminal.wait_for_text("To return: claude-restarter attach")
    terminal.wait_for_text("status=0")
    assert installed_sandbox.wait_for_state("watching")
