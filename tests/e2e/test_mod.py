"""End-to-end tests: the mod, which submits messages, adds /then and draws a line in Claude Code's footer."""

import json
import os
import shutil
import sys
import time

import pytest

from support.sandbox import TASK

FOLLOW_UP = "count the zebras"
HOOKS_PATH = ".claude/skills/restarter/hooks"
FOOTER_PREFIX = "⚠ restarter: "
MIN_LISTENER_LIFETIME_SECONDS = 10  # The mod does not restart a listener that exits sooner.


def start_idle_panel(sandbox):
    panel = sandbox.start_panel()
    panel.submit_prompt("hello")
    panel.wait_for_text('"type":"result"')
    return panel


def start_limited_terminal(sandbox):
    """Return a terminal that has no pane, and waits at a usage limit after one answered prompt."""
    terminal = sandbox.start_claude_with_command("command claude")
    terminal.submit_prompt(f"plan to {TASK}")
    terminal.wait_for_text("All done")
    sandbox.api.set_usage_limit(7200)
    terminal.submit_prompt("go")
    terminal.close_menu()
    sandbox.wait_for_state("waiting")
    return terminal


def reload_panel(sandbox, panel):
    """Close `panel`, and return a new one that has the same conversation and a monitor."""
    conversation_id = sandbox.read_records()[0]["conversation_id"]
    panel.close()
    panel = sandbox.start_panel("--resume", conversation_id)
    sandbox.wait_until(lambda: [record["pid"] for record in sandbox.read_records()] == [panel.process.pid])
    return panel


def replace_python(sandbox, path):
    """Make the installed plugin run `path` instead of Python."""
    for file in (sandbox.home / HOOKS_PATH).iterdir():
        file.write_text(file.read_text().replace(sys.executable, str(path)))


def has_model_seen(sandbox, text):
    return any(text in body for body in sandbox.api.request_bodies)


def test_follow_ups_are_sent_in_panel_that_has_met_no_limit(installed_sandbox):
    start_idle_panel(installed_sandbox)
    installed_sandbox.run_cli("then", FOLLOW_UP, "open a PR")
    installed_sandbox.wait_for_log("finished")
    assert installed_sandbox.get_accepted_prompts() == ["hello", FOLLOW_UP, "open a PR"]
    assert installed_sandbox.count_queues() == 0


def test_message_that_expires_before_mod_reads_it_is_declined(installed_sandbox):
    start_idle_panel(installed_sandbox)
    (transcript_path,) = installed_sandbox.wait_until(
        lambda: list(installed_sandbox.home.glob(".claude/projects/*/*.jsonl"))
    )
    (pipe,) = installed_sandbox.wait_until(lambda: list(installed_sandbox.home.glob(".claude-restarter/mod/*.pipe")))
    command = {"type": "submit", "conversationId": transcript_path.stem, "isResume": False}
    for text, expires_at in [("expired", time.time() - 1), ("current", time.time() + 60)]:
        pipe.write_text(json.dumps(command | {"id": text, "text": text, "expiresAt": expires_at}) + "\n")
    installed_sandbox.wait_until(lambda: "current" in installed_sandbox.get_accepted_prompts())
    assert installed_sandbox.get_accepted_prompts() == ["hello", "current"]
    assert json.loads(pipe.with_name(f"{transcript_path.stem}.json").read_text())["declinedId"] == "expired"


def test_panel_reload_keeps_wait_session_id_and_cancel(installed_sandbox):
    panel = installed_sandbox.start_limited_panel()
    original_session = installed_sandbox.wait_for_state("waiting")
    panel = reload_panel(installed_sandbox, panel)
    session = installed_sandbox.wait_for_state("waiting")
    assert (session["id"], session["resumes_at"]) == (original_session["id"], original_session["resumes_at"])
    installed_sandbox.run_cli("cancel")
    reload_panel(installed_sandbox, panel)
    assert installed_sandbox.wait_for_state("cancelled")["id"] == original_session["id"]
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()


def test_rewind_past_stopped_task_ends_wait(installed_sandbox):
    terminal = start_limited_terminal(installed_sandbox)
    terminal.wait_for_text(FOOTER_PREFIX)
    terminal.submit_prompt("/rewind")
    terminal.wait_for_text("(current)")
    terminal.send_keys("\x1b[A")
    terminal.send_keys("\r")
    terminal.wait_for_text("Restore conversation")
    terminal.send_keys("\r")
    installed_sandbox.wait_for_log("was rewound")
    terminal.wait_for_text_absent(FOOTER_PREFIX)
    assert (installed_sandbox.read_records()[0]["pending_resume"], installed_sandbox.get_resume_messages()) == (
        None,
        [],
    )


def test_wait_follows_conversation_to_background_without_tmux(installed_sandbox):
    terminal = start_limited_terminal(installed_sandbox)
    session_id = installed_sandbox.wait_for_state("waiting")["id"]
    terminal.send_keys("\x1b[D")
    terminal.wait_for_text("describe a task")
    installed_sandbox.wait_until(
        lambda: [each for each in installed_sandbox.read_records() if each["target"]["job_id"]]
    )
    assert installed_sandbox.wait_for_state("waiting")["id"] == session_id
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()


def test_slash_then_in_terminal_queues_lists_and_rejects(installed_sandbox):
    terminal = start_limited_terminal(installed_sandbox)
    terminal.submit_prompt("/then")
    terminal.wait_for_text("Nothing is queued")
    terminal.submit_prompt(f"/then {FOLLOW_UP}")
    terminal.wait_for_text(f"1. {FOLLOW_UP}")
    terminal.submit_prompt("/then --remove x")
    terminal.wait_for_text("nothing was changed; usage")
    terminal.wait_for_text("─❯ /then --remove x")  # Rejected input is returned to the input box.
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_log("finished")
    resume, follow_up = installed_sandbox.get_resume_messages()
    assert (resume.text[:14], follow_up.text) == ("Continue where", FOLLOW_UP)
    first_body = next(body for body in installed_sandbox.api.request_bodies if "Continue where" in body)
    assert FOLLOW_UP not in first_body and not has_model_seen(installed_sandbox, "--remove x")


def test_slash_then_in_panel_hides_text_from_model_until_its_turn(installed_sandbox):
    panel = start_idle_panel(installed_sandbox)
    panel.submit_prompt(f"/then --at +2h {FOLLOW_UP}")
    installed_sandbox.wait_for_state("waiting")
    panel.submit_prompt("more")
    installed_sandbox.wait_until(lambda: panel.read_output().count('"result":"All done."') == 2)
    assert not has_model_seen(installed_sandbox, FOLLOW_UP)
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.run_cli("now")
    installed_sandbox.wait_for_log("finished")
    assert installed_sandbox.get_accepted_prompts() == ["hello", "more", FOLLOW_UP]


def test_users_own_then_command_takes_precedence(installed_sandbox):
    installed_sandbox.write_file(".claude/commands/then.md", "Own command: $ARGUMENTS\n")
    start_idle_panel(installed_sandbox).submit_prompt(f"/then {FOLLOW_UP}")
    installed_sandbox.wait_until(lambda: has_model_seen(installed_sandbox, f"Own command: {FOLLOW_UP}"))
    assert (installed_sandbox.count_queues(), installed_sandbox.read_records()) == (0, [])


def test_footer_shows_wait_in_users_tmux_until_resume(installed_sandbox):
    terminal = installed_sandbox.start_limited_claude(in_tmux=True)
    terminal.wait_for_text(f"{FOOTER_PREFIX}5-hour limit")
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()
    terminal.wait_for_text_absent(FOOTER_PREFIX)


def test_plugin_disabled_at_local_scope_is_reported(installed_sandbox):
    result = installed_sandbox.run_command("claude", "plugin", "disable", "restarter@skills-dir", "--scope", "local")
    assert result.returncode == 0, result.stderr
    start_idle_panel(installed_sandbox)
    session_id = installed_sandbox.wait_for_state("unwatched", "the plugin is disabled")["id"]
    output = installed_sandbox.run_cli("doctor", expected_exit_code=1).stdout
    assert "it is disabled here" in output and f"will not resume session {session_id}" in output


def test_reload_plugins_activates_mod_after_late_install(sandbox):
    terminal = sandbox.start_claude()
    sandbox.run_cli("install")
    sandbox.wait_for_state("unwatched", "run /reload-plugins")
    terminal.submit_prompt("/reload-plugins")
    sandbox.wait_until(lambda: [session["state"] for session in sandbox.list_sessions()] == ["watching"])
    sandbox.run_cli("then", FOLLOW_UP)
    assert sandbox.wait_until(sandbox.get_accepted_prompts) == [FOLLOW_UP]


def test_healthy_session_starts_no_python_and_listener_exits_after_sigkill(installed_sandbox):
    script = f'#!/bin/sh\ntouch "$HOME/python-started"\nexec {sys.executable} "$@"\n'
    replace_python(installed_sandbox, installed_sandbox.write_executable("traced-python", script))
    expired_reading = installed_sandbox.write_file(".claude-restarter/readings/old.json", "{}")
    os.utime(expired_reading, (0, time.time() - 9 * 86400))
    panel = start_idle_panel(installed_sandbox)
    installed_sandbox.wait_until(lambda: len(installed_sandbox.find_listeners()) == 2 and not expired_reading.exists())
    (pipe,) = installed_sandbox.home.glob(".claude-restarter/mod/*.pipe")
    assert (pipe.stat().st_mode & 0o777, pipe.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    panel.process.kill()
    panel.process.wait()
    installed_sandbox.wait_until(lambda: not installed_sandbox.find_processes())
    assert (pipe.exists(), (installed_sandbox.home / "python-started").exists()) == (False, False)


@pytest.mark.parametrize("missing_component", ["Python", "package"])
def test_broken_installation_shows_no_error(sandbox, missing_component):
    package_directory = sandbox.install_package_copy()
    if missing_component == "Python":
        replace_python(sandbox, sandbox.root / "missing-python")
    else:
        shutil.rmtree(package_directory)
        hooks_path = sandbox.home / HOOKS_PATH / "hooks.json"  # The hook would import the original of the copy.
        hooks_path.write_text(hooks_path.read_text().replace("claude_restarter.launch", "missing_package.launch"))
    terminal = sandbox.start_claude_with_command("clear; command claude")
    sandbox.api.set_usage_limit(7200)
    terminal.submit_prompt(TASK)
    terminal.close_menu()
    time.sleep(2)
    screen = terminal.capture_screen()
    assert not [word for word in ("error", "hook", "restarter", "plugin", "python") if word in screen.lower()], screen
    assert (sandbox.find_listeners(), sandbox.read_records()) == ([], [])


def test_killed_relay_of_listener_is_restarted(installed_sandbox):
    def find_relays():
        return installed_sandbox.find_processes(lambda process: process.cmdline() == ["cat"])

    installed_sandbox.start_limited_panel()
    installed_sandbox.wait_for_state("waiting")
    (relay,) = installed_sandbox.wait_until(find_relays)
    time.sleep(MIN_LISTENER_LIFETIME_SECONDS)
    relay.kill()
    installed_sandbox.wait_until(lambda: [each for each in find_relays() if each != relay])
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()


def test_exit_during_wait_removes_pending_marker(installed_sandbox):
    terminal = start_limited_terminal(installed_sandbox)
    (marker,) = installed_sandbox.wait_until(
        lambda: list(installed_sandbox.home.glob(".claude-restarter/mod/*.pending"))
    )
    terminal.submit_prompt("/exit")
    installed_sandbox.wait_until(lambda: not installed_sandbox.find_monitors())
    assert not marker.exists()
