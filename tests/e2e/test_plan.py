"""End-to-end tests: checks, slash commands, the queue's holds, and the night that the manual describes."""

import json
import re
import shlex
import signal
import time
from pathlib import Path

import pytest

from support.sandbox import TASK

MANUAL_PAGE = Path(__file__).parents[2] / "docs" / "follow-ups.md"
LONG_CHECK = 'sleep 1000 & echo $! >"$HOME/pid"; wait'


def start_idle_claude(sandbox, *arguments):
    terminal = sandbox.start_claude(*arguments)
    terminal.submit_prompt("hello")
    terminal.wait_for_text("All done")
    return terminal


def count_transcript_records(sandbox, text):
    return sum(path.read_text().count(text) for path in sandbox.home.glob(".claude/projects/*/*.jsonl"))


def find_checks(sandbox):
    return sandbox.find_processes(lambda process: process.cmdline() == ["sleep", "1000"])


def test_night_in_manual_runs_as_described(installed_sandbox):
    sandbox, get_notifications = installed_sandbox, installed_sandbox.record_notifications()
    site = sandbox.create_trusted_directory("site")
    sandbox.write_file(".claude/commands/audit.md", "AUDIT $ARGUMENTS")
    sandbox.write_executable("pytest", '#!/bin/sh\necho SECRET_OUTPUT; test -e "$HOME/passing" || exit 3\n')
    terminal = sandbox.start_limited_claude("-n", "billing")
    script = re.search(r"```sh\n(.*?)```", MANUAL_PAGE.read_text(), re.DOTALL)[1]
    assert sandbox.run_shell(f"set -e\n{script}").returncode == 0
    terminal.close()
    sandbox.api.rejection = None
    sandbox.run_cli("now", "billing")
    sandbox.wait_for_state("needs-user", "exit status 3")
    sandbox.wait_for_state("needs-user", "billing has stopped")
    assert sandbox.get_accepted_prompts()[1] == "fix the failing tests"
    assert count_transcript_records(sandbox, '"compact_boundary"') == 1
    assert [each["event"] for each in get_notifications() if each["name"] == "billing"].count("needs-user") == 1

    sandbox.write_file("passing", "")
    sandbox.run_cli("now", "billing")
    sandbox.wait_until(lambda: "finished" in [each["event"] for each in get_notifications() if each["name"] == "site"])
    pull_request, audit, docs = sandbox.api.messages[-3:]
    assert (pull_request.text, audit.text, docs.prompts) == ("open a PR", "AUDIT billing", ["update the billing docs"])
    assert "open a PR" not in audit.prompts and "haiku" in docs.model
    assert {each["cwd"] for each in sandbox.list_sessions()} == {str(sandbox.project), str(site)}
    stored = sandbox.read_log() + sandbox.find_state_files("state.db")[0].read_text("latin-1")
    assert not re.search("SECRET_OUTPUT|pytest|billing docs|open a PR", stored)


def test_check_has_session_environment_and_is_repeated_after_typed_turn(installed_sandbox):
    sandbox = installed_sandbox
    sandbox.env["MARKER"] = "of-session"
    terminal = start_idle_claude(sandbox)
    sandbox.env["MARKER"] = "of-caller"
    sandbox.kill_monitor_and_watchdog()
    sandbox.wait_for_state("unwatched")
    sandbox.run_cli("enable")
    check = '[[ $MARKER == of-session ]] && echo "$PWD" >>"$HOME/runs" && test -e passing'
    sandbox.run_cli("then", "-s", "project", "--if", check, "open a PR", cwd="/")
    sandbox.wait_for_state("needs-user", "exit status 1")
    terminal.wait_for_text("its check failed")
    (sandbox.project / "passing").touch()
    terminal.submit_prompt("I fixed it")
    sandbox.wait_for_log("finished")
    assert sandbox.get_accepted_prompts() == ["hello", "I fixed it", "open a PR"]
    assert (sandbox.home / "runs").read_text().split() == [str(sandbox.project)] * 2


def test_check_ends_with_cancel_and_with_its_monitor(installed_sandbox):
    sandbox = installed_sandbox
    start_idle_claude(sandbox)
    sandbox.run_cli("then", "--if", LONG_CHECK, "open a PR")
    sandbox.wait_until(lambda: find_checks(sandbox))
    sandbox.run_cli("cancel")
    assert (find_checks(sandbox), sandbox.list_sessions()[0]["state"]) == ([], "cancelled")
    sandbox.run_cli("now")
    sandbox.wait_until(lambda: find_checks(sandbox))
    sandbox.kill_monitor_and_watchdog()
    sandbox.wait_until(lambda: not find_checks(sandbox))
    assert sandbox.get_accepted_prompts() == ["hello"]


@pytest.mark.parametrize("prefix", ["", "env -u CLAUDECODE -u CLAUDE_CODE_ENTRYPOINT "])
def test_check_is_refused_for_claude_tools(installed_sandbox, prefix):
    sandbox = installed_sandbox
    terminal = sandbox.start_claude("--permission-mode", "default", "--allowedTools", "Bash")
    command = f"{prefix}claude-restarter then --if true 'open a PR' 2>{shlex.quote(str(sandbox.project))}/error"
    sandbox.api.tool_call = ("Bash", {"command": command})
    terminal.submit_prompt(TASK)
    terminal.wait_for_text("All done")
    assert "permission rules" in (sandbox.project / "error").read_text()
    assert sandbox.count_queues() == 0


def test_slash_command_keeps_draft_and_bad_ones_are_refused(installed_sandbox):
    sandbox = installed_sandbox
    sandbox.write_file(".claude/commands/deploy-prod.md", "DEPLOY $ARGUMENTS")
    sandbox.write_file(".claude/commands/broken.md", "BROKEN !`false`")
    terminal = start_idle_claude(sandbox)
    for command, problem in [("/deploy", "no command /deploy"), ("/model opus", "built in"), ("/diff", "built in")]:
        assert problem in sandbox.run_cli("then", "first step", command, expected_exit_code=2).stderr
    terminal.send_keys("my draft")
    sandbox.run_cli("then", "/deploy-prod eu\nwest", "/broken", "announce it")
    sandbox.wait_for_state("needs-user", "slash command failed")
    assert (sandbox.get_accepted_prompts(), sandbox.list_sessions()[0]["queued"]) == (["hello", "DEPLOY eu\nwest"], 2)
    assert terminal.has_text("❯ my draft")


def test_slash_command_is_refused_without_plugin(sandbox):
    sandbox.run_cli("install", "--no-plugin")
    start_idle_claude(sandbox)
    assert "needs the plugin" in sandbox.run_cli("then", "/compact", expected_exit_code=2).stderr


@pytest.mark.parametrize("place", ["pane", "panel"])
def test_compact_is_run_again_after_limit_and_queue_follows_clear(installed_sandbox, place):
    sandbox = installed_sandbox
    if place == "pane":
        start_idle_claude(sandbox)
    else:
        panel = sandbox.start_panel()
        panel.submit_prompt("hello")
        panel.wait_for_text('"type":"result"')
    sandbox.api.set_usage_limit(7200)
    sandbox.run_cli("then", "/compact", "/clear", "start afresh")
    session = sandbox.wait_for_state("waiting", "slash command was stopped (5-hour limit)")
    assert session["queued"] == 3 and session["resumes_at"]
    sandbox.lift_limit()
    sandbox.wait_for_log("finished")
    assert sandbox.api.messages[-1].prompts[-1] == "start afresh" and "hello" not in sandbox.api.messages[-1].prompts
    assert count_transcript_records(sandbox, '"compact_boundary"') == 1
    assert not any("Continue where" in text for text in sandbox.get_accepted_prompts())


def test_run_takes_slash_commands_and_checks(installed_sandbox):
    sandbox = installed_sandbox
    sandbox.write_file(".claude/commands/audit.md", "AUDIT $ARGUMENTS")
    process = sandbox.start_process("claude-restarter", "run", "--at", "+1h", TASK)
    sandbox.wait_for_state("waiting")
    sandbox.run_cli("then", "/audit it", "/compact", "/clear", "/unknown")
    sandbox.run_cli("then", "--if", "true", "start afresh")
    sandbox.run_cli("now")
    sandbox.wait_for_state("needs-user", "unknown")
    sandbox.run_cli("then", "--remove", "1")
    stdout, stderr = process.communicate(timeout=60)
    assert (process.returncode, stdout.count("All done")) == (0, 3), stderr
    assert sandbox.get_accepted_prompts()[:2] == [TASK, "AUDIT it"]
    assert sandbox.api.messages[-1].text == "start afresh" and TASK not in " ".join(sandbox.api.messages[-1].prompts)
    assert "/unknown" not in "".join(sandbox.api.request_bodies)
    assert count_transcript_records(sandbox, '"compact_boundary"') == 1


@pytest.mark.parametrize("command", ["run", "start"])
def test_check_runs_in_worktree_also_after_clear(installed_sandbox, command):
    sandbox = installed_sandbox
    sandbox.run_shell(
        "git init -q . && git -c user.name=test -c user.email=test@example.test commit --allow-empty -m x"
    )
    sandbox.start_process("claude-restarter", command, "--at", "+1h", TASK, "--", "--worktree", "night")
    sandbox.wait_for_state("waiting")
    sandbox.run_cli("then", "--if", 'pwd >>"$HOME/runs"', "/clear")
    sandbox.run_cli("then", "--if", 'pwd >>"$HOME/runs"', "open a PR")
    sandbox.run_cli("now")
    sandbox.wait_until(lambda: "open a PR" in sandbox.get_accepted_prompts())
    assert (sandbox.home / "runs").read_text().split() == [f"{sandbox.project}/.claude/worktrees/night"] * 2
    assert "worktrees/night" in next(
        body for body in sandbox.api.request_bodies if "open a PR" in body and "Bash" in body
    )


def test_nothing_is_sent_while_paused_or_edited(installed_sandbox):
    sandbox = installed_sandbox
    start_idle_claude(sandbox)
    sandbox.run_cli("then", "--pause")
    sandbox.run_cli("then", "step one", "step two")
    sandbox.wait_for_state("held", "you paused")
    editor = '#!/bin/sh\nuntil [ -e "$HOME/saved" ]; do sleep 0.1; done\nsed -i.bak s/one/uno/ "$1"; rm "$1.bak"\n'
    environment = sandbox.env | {"EDITOR": str(sandbox.write_executable("editor", editor))}
    process = sandbox.start_process("claude-restarter", "then", "--edit", env=environment)
    sandbox.wait_for_state("held", "open in an editor")
    assert "another editor" in sandbox.run_cli("then", "--edit", env=environment, expected_exit_code=1).stderr
    sandbox.run_cli("now")
    sandbox.run_cli("then", "step three")
    sandbox.run_cli("then", "--first", "step zero")
    time.sleep(3)
    assert sandbox.get_accepted_prompts() == ["hello"]
    sandbox.write_file("saved", "")
    assert process.wait(timeout=60) == 0
    sandbox.wait_for_log("finished")
    assert sandbox.get_accepted_prompts()[1:] == ["step zero", "step uno", "step two", "step three"]
    assert sandbox.find_state_files("conversations/queue-*") == []


def test_queue_goes_on_when_editor_is_killed(installed_sandbox):
    sandbox = installed_sandbox
    start_idle_claude(sandbox)
    sandbox.run_cli("then", "--pause", "step one")
    environment = sandbox.env | {"EDITOR": str(sandbox.write_executable("editor", "#!/bin/sh\nsleep 1000\n"))}
    process = sandbox.start_process("claude-restarter", "then", "--edit", env=environment)
    sandbox.wait_for_state("held", "open in an editor")
    sandbox.run_cli("now")
    process.send_signal(signal.SIGKILL)
    sandbox.wait_for_log("finished")
    assert sandbox.get_accepted_prompts() == ["hello", "step one"]


def test_at_reset_is_end_of_five_hour_window(installed_sandbox):
    sandbox = installed_sandbox
    assert "five-hour window" in sandbox.run_cli("start", "--at", "reset", "a task", expected_exit_code=2).stderr
    sandbox.start_limited_claude()
    sandbox.run_cli("then", "--at", "reset", "open a PR")
    ((data,),) = sandbox.query_database("SELECT data FROM messages")
    assert json.loads(data)["due_at"] == sandbox.api.rejection.reset_time + 1
