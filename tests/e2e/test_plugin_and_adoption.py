"""End-to-end tests: sessions without a pane, and sessions that the shell function did not start."""

import json
import shutil
import time

import psutil
import pytest

from support.sandbox import SHELL_PROMPT, TASK

CONVERSATION_ID = "11111111-1111-4111-8111-111111111111"
DRAFT = "and then drop the old"


def test_panel_resumes_with_only_plugin_installed(sandbox):
    sandbox.run_cli("ide", "install")
    sandbox.start_limited_panel(6)
    sandbox.wait_for_single_resume()


def resume_before_reset(sandbox, attempt_count):
    """Run `now` `attempt_count` times while the limit is active, waiting for each rejection."""
    initial_count = sandbox.read_log().count("still stopped")
    for expected_count in range(initial_count + 1, initial_count + attempt_count + 1):
        sandbox.wait_for_state("waiting")
        sandbox.run_cli("now")
        sandbox.wait_until(
            lambda expected_count=expected_count: sandbox.read_log().count("still stopped") == expected_count
        )
    sandbox.wait_for_state("waiting")


def test_panel_resume_is_retried_while_limit_persists_after_reset(installed_sandbox):
    panel = installed_sandbox.start_panel()
    installed_sandbox.api.set_usage_limit(1, overrun_seconds=7200)
    panel.submit_prompt(TASK)
    installed_sandbox.wait_for_log("still stopped")
    resume_before_reset(installed_sandbox, 3)
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()


def test_panel_keeps_wait_after_many_refused_now_requests(installed_sandbox):
    installed_sandbox.start_limited_panel()
    resume_before_reset(installed_sandbox, 5)
    installed_sandbox.lift_limit()
    assert installed_sandbox.wait_for_single_resume().text.startswith("Continue where")


def test_panel_without_limit_is_listed_with_no_monitor_or_record(installed_sandbox):
    installed_sandbox.start_panel().submit_prompt(TASK)
    installed_sandbox.wait_until(lambda: installed_sandbox.api.messages and installed_sandbox.find_listeners())
    assert [session["state"] for session in installed_sandbox.list_sessions()] == ["watching"]
    assert (installed_sandbox.find_monitors(), installed_sandbox.read_records()) == ([], [])


@pytest.mark.parametrize("action", ["by hand", "/clear", "cancel", "disable", "ide disable", "uninstall"])
def test_panel_is_not_resumed_after_user_action(installed_sandbox, action):
    panel = installed_sandbox.start_limited_panel(14)
    installed_sandbox.wait_for_state("waiting")
    reset_time, installed_sandbox.api.rejection = installed_sandbox.api.rejection.reset_time, None
    panel.submit_prompt(action) if action in ("by hand", "/clear") else installed_sandbox.run_cli(*action.split())
    installed_sandbox.wait_until(lambda: time.time() > reset_time + 6)
    assert ("sent the message" in installed_sandbox.read_log(), len(installed_sandbox.get_accepted_prompts())) == (
        False,
        action == "by hand",
    )


@pytest.mark.parametrize("options", [{"entrypoint": "sdk-ts"}, {"CLAUDE_RESTARTER": "off"}])
def test_sdk_session_and_opted_out_panel_are_not_monitored(installed_sandbox, options):
    installed_sandbox.start_limited_panel(2, **options)
    time.sleep(8)
    assert (len(installed_sandbox.get_accepted_prompts()), installed_sandbox.read_records()) == (0, [])
    assert [session["state"] for session in installed_sandbox.list_sessions()] == ["unwatched"] * (
        "entrypoint" not in options
    )


def test_unwritable_state_directory_does_not_resume_panel(installed_sandbox):
    installed_sandbox.env["XDG_STATE_HOME"] = str(installed_sandbox.write_file("not a directory", ""))
    installed_sandbox.start_limited_panel(1)
    time.sleep(6)
    assert (len(installed_sandbox.get_accepted_prompts()), len(installed_sandbox.api.messages)) == (0, 1)


def test_panel_resumes_after_monitor_is_replaced(installed_sandbox):
    installed_sandbox.start_limited_panel()
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.kill_monitor_and_watchdog()
    installed_sandbox.wait_for_state("unwatched")
    installed_sandbox.run_cli("enable")
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()


@pytest.mark.parametrize("job_state", ["running", "killed", "stopped by the user"])
def test_background_job_resumes_unless_stopped_by_user(installed_sandbox, job_state):
    installed_sandbox.api.set_usage_limit(7200)
    installed_sandbox.run_command("claude", "--bg", TASK, "--model", "haiku")
    installed_sandbox.wait_for_state("waiting")
    (job,) = json.loads(installed_sandbox.run_command("claude", "agents", "--json").stdout)
    if job_state == "stopped by the user":
        installed_sandbox.run_command("claude", "stop", job["id"])
        installed_sandbox.wait_until(lambda: not installed_sandbox.read_records())
        return
    if job_state == "killed":  # This also kills the background service, which alone holds the credentials.
        installed_sandbox.kill_processes(exclude=installed_sandbox.find_monitors())
        installed_sandbox.wait_until(lambda: installed_sandbox.find_processes() == installed_sandbox.find_monitors())
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()
    (resumed_job,) = json.loads(installed_sandbox.run_command("claude", "agents", "--json", "--all").stdout)
    assert (resumed_job["sessionId"], "haiku" in installed_sandbox.api.messages[-1].model) == (job["sessionId"], True)


def test_pane_started_by_script_is_adopted_at_first_limit(installed_sandbox):
    terminal = installed_sandbox.start_claude_with_command("sh -c 'exec claude'", in_tmux=True)
    installed_sandbox.api.set_usage_limit(6)
    terminal.submit_prompt(TASK)
    assert installed_sandbox.wait_for_single_resume().text.startswith("Continue where")


@pytest.mark.parametrize("in_tmux", [False, True])
def test_session_running_at_install_is_adopted_or_listed(sandbox, in_tmux):
    terminal = sandbox.start_claude(in_tmux=in_tmux)
    sandbox.api.set_usage_limit(7200)
    terminal.submit_prompt(TASK)
    terminal.wait_for_text("What do you want")
    stdout = sandbox.run_cli("install").stdout
    if in_tmux:
        assert "Now watching" in stdout
        sandbox.wait_for_state("waiting")
        sandbox.kill_processes()
        assert "--resume" in sandbox.run_cli("resume", "--yes", expected_exit_code=1).stderr
    else:
        session = sandbox.wait_for_state("unwatched", "/reload-plugins")
        assert session["cwd"] == str(sandbox.project)


def test_terminal_outside_tmux_resumes_through_plugin_after_menu_closes(installed_sandbox):
    terminal = installed_sandbox.start_claude_with_command("command claude")
    installed_sandbox.api.set_usage_limit(4)
    terminal.submit_prompt(TASK)
    installed_sandbox.wait_for_state("held", "close the limit menu")
    terminal.close_menu()
    installed_sandbox.wait_for_single_resume()
    terminal.wait_for_text("Continue where")


@pytest.mark.parametrize("tmux_state", ["missing", "broken"])
def test_menu_is_closed_and_draft_is_preserved_without_tmux(installed_sandbox, tmux_state):
    terminal = installed_sandbox.open_terminal()
    installed_sandbox.write_executable("tmux", "#!/bin/sh\nexit 127\n", installed_sandbox.root / "broken")
    installed_sandbox.write_executable(
        "claude",
        f'#!/bin/sh\nPATH=/usr/bin:/bin exec {installed_sandbox.bin_directory}/claude "$@"\n',
        installed_sandbox.root / "only",
    )
    path = f"{installed_sandbox.root}/only" if tmux_state == "missing" else f"{installed_sandbox.root}/broken:$PATH"
    terminal.send_line(f"PATH={path} claude; echo status=$?")
    terminal.wait_for_text("────\n❯")
    installed_sandbox.api.set_usage_limit(4 * 86400, "seven_day")
    installed_sandbox.api.rejection_delay_seconds = 3
    terminal.submit_prompt(TASK)
    terminal.send_keys(DRAFT)
    terminal.wait_for_text("What do you want")
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()
    terminal.wait_for_text(f"❯ {DRAFT}")
    terminal.send_keys("\x1a")
    terminal.wait_for_text("status=148")
    terminal.send_line("fg; echo status=$?")
    terminal.run_tmux("resize-window", "-x", "70")
    installed_sandbox.wait_until(lambda: f"\n{'─' * 70}\n" in terminal.capture_screen())
    terminal.send_keys("\x15")
    terminal.submit_prompt("/exit")
    terminal.wait_for_text(f"status=0 {SHELL_PROMPT}")
    installed_sandbox.wait_until(lambda: len(installed_sandbox.find_processes()) == 2)


def test_exec_with_launcher_resumes_interactive_session(installed_sandbox):
    terminal = installed_sandbox.start_claude_with_command("claude-restarter exec -- nice -n 3 claude --model haiku")
    installed_sandbox.api.set_usage_limit(6)
    terminal.submit_prompt(TASK)
    assert "haiku" in installed_sandbox.wait_for_single_resume().model
    assert len(installed_sandbox.list_sessions()) == 1


def test_exec_with_launcher_resumes_print_command(installed_sandbox):
    installed_sandbox.api.set_usage_limit(2)
    assert installed_sandbox.run_cli("exec", "--", "env", "-u", "NOTHING", "claude", "-p", TASK).stdout == "All done.\n"
    assert installed_sandbox.get_resume_messages()[0].prompts[0] == TASK


def test_exec_with_script_resumes_print_command(installed_sandbox):
    installed_sandbox.api.set_usage_limit(2)
    script_path = installed_sandbox.write_executable("launch", '#!/bin/sh\nexec claude "$@"\n')
    assert installed_sandbox.run_cli("exec", "--", script_path, "-p", TASK).stdout == "All done.\n"


def test_launcher_that_runs_claude_twice_has_one_session(installed_sandbox):
    terminal = installed_sandbox.start_claude_with_command(
        "claude-restarter exec -- sh -c 'claude; echo between; claude -n second'"
    )
    installed_sandbox.wait_until(
        lambda: [record for record in installed_sandbox.read_records() if record["conversation_id"]]
    )
    terminal.submit_prompt("/exit")
    terminal.wait_for_text("second ─")
    installed_sandbox.api.set_usage_limit(6)
    terminal.submit_prompt(TASK)
    installed_sandbox.wait_for_single_resume()
    assert len(installed_sandbox.list_sessions()) == 1


def test_opt_out_applies_to_one_background_job_only(installed_sandbox):
    installed_sandbox.api.set_usage_limit(7200)
    installed_sandbox.run_shell("CLAUDE_RESTARTER=off claude --bg 'leave me'")
    installed_sandbox.run_shell(f"claude --bg '{TASK}'")
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.run_cli("enable")
    installed_sandbox.wait_for_state("unwatched", "CLAUDE_RESTARTER=off")
    assert len(installed_sandbox.read_records()) == 1


def test_leftover_plugin_is_inactive_after_uninstall(installed_sandbox):
    plugin_directory = installed_sandbox.home / ".claude/skills/restarter"
    shutil.copytree(plugin_directory, installed_sandbox.root / "backup")
    installed_sandbox.run_cli("uninstall")
    shutil.copytree(installed_sandbox.root / "backup", plugin_directory)
    installed_sandbox.start_limited_panel(1)
    time.sleep(6)
    assert (
        len(installed_sandbox.get_accepted_prompts()),
        "uninstalled" in installed_sandbox.run_cli("ide", "status").stdout,
    ) == (0, True)


def test_suspended_panel_is_held_until_process_continues(installed_sandbox):
    installed_sandbox.start_limited_panel()
    installed_sandbox.wait_for_state("waiting")
    claude_process = psutil.Process(installed_sandbox.read_records()[0]["pid"])
    claude_process.suspend()
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_state("held", "suspended")
    claude_process.resume()
    installed_sandbox.wait_for_single_resume()


def test_session_reopened_at_limit_without_monitor_shows_instructions(installed_sandbox):
    installed_sandbox.api.set_usage_limit(7200)
    installed_sandbox.run_command("claude", "-p", TASK, "--session-id", CONVERSATION_ID)
    installed_sandbox.start_claude_with_command(f"command claude --resume {CONVERSATION_ID}")
    installed_sandbox.wait_for_state("unwatched", "claude-restarter enable")


def test_panel_keeps_session_id_at_limit(installed_sandbox):
    panel = installed_sandbox.start_panel()
    panel.submit_prompt("hello")
    (initial_session,) = installed_sandbox.wait_until(
        lambda: installed_sandbox.api.messages and installed_sandbox.list_sessions()
    )
    installed_sandbox.api.set_usage_limit(7200)
    panel.submit_prompt(TASK)
    assert installed_sandbox.wait_for_state("waiting")["id"] == initial_session["id"]
