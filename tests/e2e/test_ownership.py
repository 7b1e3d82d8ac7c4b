"""End-to-end tests: a pending resume follows its conversation, and exactly one instance owns it."""

import json
import shutil
import time

import psutil
import pytest

from support.sandbox import SHELL_PROMPT, TASK

DRAFT = "and then drop the old"


def reopen_conversation(sandbox, command="claude"):
    """Run `command --continue` in a new terminal, and return the terminal."""
    terminal = sandbox.open_terminal()
    terminal.send_line(f"{command} --continue")
    terminal.wait_for_text(TASK)
    return terminal


def start_auto_continue(sandbox, limit_seconds=7200):
    """Return a terminal in which Claude Code has hit a usage limit and scheduled its auto-continue."""
    sandbox.write_claude_settings(autoContinueAtUsageLimit=True)
    terminal = sandbox.start_claude()
    sandbox.api.set_usage_limit(limit_seconds)
    terminal.submit_prompt(TASK)
    terminal.wait_for_text("automatically at")  # Displayed even if auto-continue is cancelled at once.
    return terminal


@pytest.mark.parametrize("auto_continue", [False, True])
def test_attached_instance_takes_ownership_and_detached_instance_exits(installed_sandbox, auto_continue):
    installed_sandbox.write_claude_settings(autoContinueAtUsageLimit=auto_continue)
    detached_terminal = installed_sandbox.start_claude()
    installed_sandbox.api.set_usage_limit(7200)
    detached_terminal.submit_prompt(TASK)
    first_id = installed_sandbox.wait_for_state("waiting")["id"]
    detached_terminal.close()
    terminal = reopen_conversation(installed_sandbox)
    installed_sandbox.wait_until(
        lambda: "reopened elsewhere" in installed_sandbox.read_log() and len(installed_sandbox.read_records()) == 1
    )
    assert installed_sandbox.wait_for_state("waiting")["id"] != first_id
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()
    terminal.wait_for_text("All done")


def test_detached_instance_with_draft_keeps_running_with_auto_continue_cancelled(installed_sandbox):
    detached_terminal = start_auto_continue(installed_sandbox)
    detached_terminal.send_keys(DRAFT)
    first_id = installed_sandbox.wait_for_state("waiting")["id"]
    detached_terminal.close()
    terminal = reopen_conversation(installed_sandbox)
    installed_sandbox.wait_for_log("the draft is back")
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()
    terminal.submit_prompt("/exit")
    terminal.wait_for_text("claude --resume")
    installed_sandbox.wait_until(lambda: terminal.capture_screen().rstrip().endswith(SHELL_PROMPT))
    terminal.send_line(f"claude-restarter attach {first_id}")
    terminal.wait_for_text(f"❯ {DRAFT}")
    assert terminal.has_text("Automatic continue cancelled")


@pytest.mark.parametrize(("stash", "draft"), [("", "/hel"), ("first", "look at @"), ("first", DRAFT)])
def test_detached_auto_continue_is_cancelled_despite_completion_list_or_full_stash(installed_sandbox, stash, draft):
    (installed_sandbox.project / "notes.txt").touch()
    detached_terminal = start_auto_continue(installed_sandbox)
    for keys in (stash, "\x13", draft) if stash else (draft,):
        detached_terminal.send_keys(keys)
    first_id = installed_sandbox.wait_for_state("waiting")["id"]
    detached_terminal.close()
    terminal = reopen_conversation(installed_sandbox)
    installed_sandbox.wait_for_log("stopping Claude Code's" if stash else "the draft is back")
    terminal = installed_sandbox.open_terminal()
    terminal.send_line(f"claude-restarter attach {first_id}")
    terminal.wait_for_text(f"─❯ {draft}─")
    terminal.send_keys("\x15")
    terminal.wait_for_text("Automatic continue cancelled")
    terminal.send_keys("\x13")
    terminal.wait_for_text(f"─❯ {stash}")


def test_auto_continue_cancelled_by_monitor_is_not_user_cancel_in_later_instance(installed_sandbox):
    detached_terminal = start_auto_continue(installed_sandbox)
    installed_sandbox.wait_for_state("waiting")
    detached_terminal.close()
    terminal = reopen_conversation(installed_sandbox)
    installed_sandbox.wait_until(
        lambda: "reopened elsewhere" in installed_sandbox.read_log() and len(installed_sandbox.read_records()) == 1
    )
    terminal.submit_prompt("/exit")
    installed_sandbox.wait_until(lambda: not installed_sandbox.read_records())
    reopen_conversation(installed_sandbox)
    installed_sandbox.wait_for_state("waiting")
    time.sleep(3)
    assert [session["state"] for session in installed_sandbox.list_sessions()] == ["waiting"]


def test_prompt_in_unmonitored_instance_clears_pending_resume(installed_sandbox):
    installed_sandbox.start_limited_claude().close()
    terminal = reopen_conversation(installed_sandbox, "CLAUDE_RESTARTER=off claude")
    installed_sandbox.wait_for_state("held", "open in another Claude Code")
    installed_sandbox.api.rejection = None
    terminal.submit_prompt("by hand")
    installed_sandbox.wait_until(
        lambda: "continued in another" in installed_sandbox.read_log() and not installed_sandbox.read_records()
    )
    assert [message.text for message in installed_sandbox.get_resume_messages()] == ["by hand"]


def test_api_error_retry_transfers_to_reopened_instance(installed_sandbox):
    first_terminal = installed_sandbox.start_claude()
    installed_sandbox.api.set_error(20, 529, "overloaded_error", "Overloaded")
    first_terminal.submit_prompt(TASK)
    installed_sandbox.wait_for_state("waiting")
    second_terminal = reopen_conversation(installed_sandbox)
    installed_sandbox.wait_for_state("watching", "was reopened")
    installed_sandbox.wait_for_single_resume()
    second_terminal.wait_for_text("All done")


@pytest.mark.parametrize("scenario", ["before the limit", "during the wait", "list stays open"])
def test_session_resumes_after_left_arrow_opens_agent_list(installed_sandbox, scenario):
    def open_agent_list():
        terminal.send_keys("\x1b[D")
        terminal.wait_for_text("describe a task")
        time.sleep(3)
        if scenario != "list stays open":
            terminal.send_keys("\x1b")
            terminal.wait_for_text("All done")

    terminal = installed_sandbox.start_claude()
    terminal.submit_prompt(f"plan to {TASK}")
    terminal.wait_for_text("All done")
    if scenario == "before the limit":
        open_agent_list()
    installed_sandbox.api.set_usage_limit(7200)
    terminal.submit_prompt("go")
    installed_sandbox.wait_for_state("waiting")
    if scenario != "before the limit":
        terminal.close_menu()
        open_agent_list()
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()


def test_queued_prompt_released_by_escape_does_not_count_as_resume(installed_sandbox):
    shutil.rmtree(installed_sandbox.home / ".claude/skills")  # With a mod, the prompt can leave before the menu opens.
    installed_sandbox.api.tool_call = ("Bash", {"command": "true"})
    terminal = installed_sandbox.start_claude("--allowedTools", "Bash", "--permission-mode", "manual")
    installed_sandbox.api.set_usage_limit(7200)
    installed_sandbox.api.rejection_delay_seconds = 8
    terminal.submit_prompt(TASK)
    installed_sandbox.wait_until(lambda: any(not message.accepted for message in installed_sandbox.api.messages))
    terminal.submit_prompt("then this")
    terminal.wait_for_text("What do you want to do?")
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_log("resumed after")
    assert [message.text[:9] for message in installed_sandbox.get_resume_messages()] == ["then this", "Continue "]


def test_cancel_stops_auto_continue(installed_sandbox):
    terminal = start_auto_continue(installed_sandbox)
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.run_cli("cancel")
    terminal.wait_for_text("Automatic continue cancelled")
    installed_sandbox.wait_until(
        lambda: installed_sandbox.wait_for_state("cancelled")["reason"] == "5-hour limit; cancelled by you"
    )


def test_custom_retry_message_replaces_auto_continue(installed_sandbox):
    installed_sandbox.write_config(retryMessage="tests first")
    terminal = start_auto_continue(installed_sandbox, limit_seconds=10)
    assert installed_sandbox.wait_for_single_resume().text == "tests first"
    assert terminal.has_text("Automatic continue cancelled")


def test_auto_continue_counts_as_resume(installed_sandbox):
    installed_sandbox.write_config(notifyCommand=["sh", "-c", 'cat >>"$HOME/events"'])
    start_auto_continue(installed_sandbox, limit_seconds=6)
    installed_sandbox.wait_for_log("resumed after", timeout_seconds=170)
    assert (
        "continued by itself" in installed_sandbox.read_log() and "sent the message" not in installed_sandbox.read_log()
    )
    events_path = installed_sandbox.home / "events"
    expected_events = ["waiting", "resumed", "finished"]
    installed_sandbox.wait_until(
        lambda: [json.loads(line)["event"] for line in events_path.read_text().splitlines()] == expected_events
    )


def test_detached_session_with_cron_job_is_kept_and_unused_session_exits(installed_sandbox):
    installed_sandbox.write_config(detachedIdleHours=2 / 3600)
    installed_sandbox.api.tool_call = (
        "CronCreate",
        {"cron": f"7 {(time.gmtime().tm_hour + 12) % 24} * * *", "prompt": "check it"},
    )
    cron_terminal = installed_sandbox.start_claude("--allowedTools", "CronCreate", "--permission-mode", "manual")
    cron_terminal.submit_prompt("check it daily")
    cron_terminal.wait_for_text("All done")
    cron_session_id = installed_sandbox.wait_for_state("watching")["id"]
    cron_terminal.close()
    installed_sandbox.start_claude().close()
    installed_sandbox.wait_until(
        lambda: "it had no prompt" in installed_sandbox.read_log() and len(installed_sandbox.read_records()) == 1
    )
    assert installed_sandbox.wait_for_state("watching")["id"] == cron_session_id


def test_detached_instance_with_draft_and_cron_job_is_suspended_until_attach(installed_sandbox):
    installed_sandbox.api.tool_call = (
        "CronCreate",
        {"cron": f"7 {(time.gmtime().tm_hour + 12) % 24} * * *", "prompt": "check it"},
    )
    detached_terminal = installed_sandbox.start_limited_claude(
        "--allowedTools", "CronCreate", "--permission-mode", "manual"
    )
    detached_terminal.send_keys(DRAFT)
    (record,) = installed_sandbox.read_records()
    detached_terminal.close()
    reopen_conversation(installed_sandbox)
    installed_sandbox.wait_for_log("suspended until you attach")
    time.sleep(3)
    assert psutil.Process(record["pid"]).status() == psutil.STATUS_STOPPED
    assert {session["state"] for session in installed_sandbox.list_sessions()} == {"watching", "waiting"}
    terminal = installed_sandbox.open_terminal()
    terminal.send_line(f"claude-restarter attach {record['id']}")
    terminal.wait_for_text(f"❯ {DRAFT}")
    terminal.send_keys(" tables")
    terminal.wait_for_text(f"─❯ {DRAFT} tables─")
    assert not terminal.has_text("Stopped")
