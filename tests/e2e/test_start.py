"""End-to-end tests: `start`, and the stored task of `run --at`."""

import os
import signal

import pytest

from support.sandbox import TASK

DOCS_TASK = "update the docs"


def find_session(sandbox, name):
    return next(session for session in sandbox.list_sessions() if session["name"] == name)


def test_task_keeps_id_and_environment_and_can_be_attached(installed_sandbox):
    sandbox = installed_sandbox
    sandbox.api.tool_call = ("Bash", {"command": 'echo "$MARKER" >marker'})
    environment = sandbox.env | {"MARKER": "of-caller", "TERM": "dumb"}
    flags = "--", "--permission-mode", "default"
    sandbox.run_cli("start", "-n", "site", "--at", "+1h", "-", *flags, input=DOCS_TASK, env=environment)
    session = find_session(sandbox, "site")
    assert (session["state"], session["queued"]) == ("waiting", 1) and session["resumes_at"]
    sandbox.run_cli("then", "then publish")
    sandbox.wait_until(lambda: sandbox.read_records()[0]["instance"])
    sandbox.find_monitors()[0].kill()
    sandbox.wait_for_state("interrupted")
    sandbox.wait_for_state("waiting")
    sandbox.run_cli("now")
    assert sandbox.wait_for_state("needs-user", "permission prompt")["id"] == session["id"]
    assert sandbox.find_processes(lambda process: DOCS_TASK in " ".join(process.cmdline())) == []
    assert b"of-caller" not in sandbox.find_state_files("state.db")[0].read_bytes()
    terminal = sandbox.open_terminal()
    terminal.send_line("claude-restarter attach site")
    terminal.wait_for_text("Do you want to proceed")
    terminal.send_keys("\r")
    sandbox.wait_for_log("finished")
    assert sandbox.get_accepted_prompts() == [DOCS_TASK, "then publish"]
    assert (sandbox.project / "marker").read_text() == "of-caller\n"


def test_task_starts_in_background_without_tmux(installed_sandbox):
    sandbox = installed_sandbox
    sandbox.hide_program("tmux")
    sandbox.run_cli("start", "-n", "site", DOCS_TASK, "--", "--model", "haiku")
    session_id = find_session(sandbox, "site")["id"]
    sandbox.wait_for_log("finished")
    (message,) = sandbox.api.messages
    assert (message.prompts, "haiku" in message.model) == ([DOCS_TASK], True)
    assert find_session(sandbox, "site")["id"] == session_id


def test_task_waits_for_known_limit_and_obeys_disable_and_cancel(installed_sandbox):
    sandbox = installed_sandbox
    sandbox.start_limited_claude()
    sandbox.run_cli("start", "-n", "site", DOCS_TASK)
    assert sandbox.wait_for_state("waiting", "5-hour limit is active")["name"] == "site"
    sandbox.run_cli("disable")
    sandbox.wait_until(lambda: find_session(sandbox, "site")["state"] == "disabled")
    sandbox.run_cli("enable")
    assert "its task is removed" in sandbox.run_cli("cancel", "site").stdout
    sandbox.wait_until(lambda: len(sandbox.list_sessions()) == 1)
    assert (sandbox.count_queues(), [message.text for message in sandbox.api.messages]) == (0, [TASK])


@pytest.mark.parametrize("end", ["cancel", "/exit", "/clear"])
def test_task_needs_user_if_dependency_ends_unfinished(installed_sandbox, end):
    sandbox = installed_sandbox
    terminal = sandbox.start_limited_claude("-n", "billing")
    sandbox.run_cli("then", "open a PR")
    sandbox.run_cli("start", "-n", "site", "--after", "billing", DOCS_TASK)
    sandbox.wait_for_state("waiting", "once billing has finished")
    sandbox.api.rejection = None
    sandbox.run_cli("cancel", "billing") if end == "cancel" else terminal.submit_prompt(end)
    sandbox.wait_for_state("needs-user", "billing has stopped without finishing")
    assert sandbox.get_accepted_prompts() == []
    sandbox.run_cli("now", "site")
    sandbox.wait_for_log("finished")
    assert sandbox.get_accepted_prompts() == [DOCS_TASK]


def test_chain_survives_reboot_and_contradicting_order(installed_sandbox):
    sandbox = installed_sandbox
    sandbox.run_cli("start", "-n", "first", "--at", "+1h", "first task")
    sandbox.run_cli("start", "-n", "second", "--after", "first", "--if", "test -e passing", "second task")
    sandbox.run_cli("order", "second", "first")
    sandbox.kill_processes()
    before = sandbox.list_sessions()
    assert [session["state"] for session in before] == ["interrupted"] * 2
    sandbox.run_cli("resume", "--all", "--yes")
    assert find_session(sandbox, "first")["resumes_at"]
    sandbox.wait_for_state("waiting", "once first has finished")
    (sandbox.project / "passing").touch()
    sandbox.run_cli("now", "first")
    sandbox.wait_until(lambda: sandbox.read_log().count(" finished\n") == 2)
    assert sandbox.get_accepted_prompts() == ["first task", "second task"]
    assert {session["id"] for session in sandbox.list_sessions()} == {session["id"] for session in before}


def test_tasks_take_turns_in_order(installed_sandbox):
    sandbox = installed_sandbox
    sandbox.run_cli("disable")
    for name in ("last", "first"):
        sandbox.run_cli("start", "-n", name, f"{name} task")
    sandbox.run_cli("then", "-s", "first", "first follow-up")
    sandbox.run_cli("order", "first", "last")
    sandbox.wait_until(lambda: all(record["is_delayed"] for record in sandbox.read_records()))
    sandbox.run_cli("enable")
    sandbox.wait_until(lambda: len(sandbox.api.messages) == 3)
    assert sandbox.get_accepted_prompts() == ["first task", "first follow-up", "last task"]


def test_task_follows_print_whose_record_is_deleted(installed_sandbox):
    sandbox = installed_sandbox
    sandbox.api.response_delay_seconds = 8
    process = sandbox.start_shell("claude -p 'first task'")
    session_id = sandbox.wait_for_state("working")["id"]
    sandbox.run_cli("start", "--after", session_id, "second task")
    sandbox.api.response_delay_seconds = 0
    process.communicate(timeout=60)
    sandbox.wait_until(lambda: sandbox.get_accepted_prompts() == ["first task", "second task"])


def test_task_whose_claude_exits_at_once_is_kept_and_reported(installed_sandbox):
    sandbox, get_notifications = installed_sandbox, installed_sandbox.record_notifications()
    sandbox.run_cli("start", DOCS_TASK, "--", "--agent", "nobody")
    assert "exited before it got its task" in sandbox.wait_until(get_notifications)[0]["message"]
    assert sandbox.wait_for_state("interrupted")["queued"] == 1
    sandbox.run_command("claude-restarter", "resume", "--all", "--yes")
    sandbox.wait_until(lambda: not sandbox.find_monitors())
    assert sandbox.wait_for_state("interrupted")["queued"] == 1


def test_task_beside_running_session_needs_its_id(installed_sandbox):
    sandbox = installed_sandbox
    sandbox.start_claude()
    sandbox.wait_for_state("watching")
    sandbox.run_cli("start", "--at", "+1h", DOCS_TASK)
    sandbox.run_cli("cancel", expected_exit_code=1)
    assert "its task is removed" in sandbox.run_cli("cancel", "--all").stdout


def test_task_needs_user_if_its_directory_is_gone(installed_sandbox):
    sandbox = installed_sandbox
    site = sandbox.create_trusted_directory("site")
    sandbox.run_cli("start", "--at", "+1h", DOCS_TASK, cwd=site)
    site.rmdir()
    sandbox.run_cli("now")
    sandbox.wait_for_state("needs-user", "~/site no longer exists")
    site.mkdir()
    sandbox.run_cli("now")
    sandbox.wait_for_log("finished")
    assert sandbox.get_accepted_prompts() == [DOCS_TASK]


def test_trust_is_judged_as_claude_code_does(installed_sandbox):
    sandbox = installed_sandbox
    git = "git -c user.name=test -c user.email=test@example.test"
    sandbox.run_shell(f"git init -q . && {git} commit -q --allow-empty -m first && git worktree add -q ../tree")
    sandbox.run_shell("mkdir -p sub nested && git init -q nested")
    sandbox.run_shell(f"{git} -c protocol.file.allow=always submodule add ../tree module")
    for name in ("nested", "module"):
        result = sandbox.run_cli("start", DOCS_TASK, cwd=sandbox.project / name, expected_exit_code=2)
        assert "does not trust" in result.stderr
    for directory in (sandbox.project / "sub", sandbox.home / "tree"):
        sandbox.run_cli("start", f"work in {directory.name}", cwd=directory)
    sandbox.wait_until(lambda: sorted(sandbox.get_accepted_prompts()) == ["work in sub", "work in tree"])


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--after", "nobody", DOCS_TASK], "could not find a session"),
        (["-n", "site", "--after", "site", DOCS_TASK], "cycle"),
        ([DOCS_TASK, "--", "--append-system-prompt", "be brief"], "could not be restored"),
        ([DOCS_TASK, "--", "--settings", "missing.json"], "does not exist"),
        ([DOCS_TASK, "--", "--continue"], "new interactive session"),
        ([DOCS_TASK, "--", "another task"], "new interactive session"),
        ([DOCS_TASK, "--", "--bogus"], "unknown flag --bogus"),
        ([DOCS_TASK, "--", "--model"], "needs a value"),
        ([DOCS_TASK, "--", "--permission-mode", "acceptedits"], "must be one of"),
        (["--if", " ", DOCS_TASK], "shell command"),
        (["/model opus"], "built in"),
        ([" "], "is empty"),
    ],
)
def test_problem_is_reported_at_once(installed_sandbox, arguments, problem):
    result = installed_sandbox.run_command("claude-restarter", "start", *arguments)
    assert result.returncode and problem in result.stderr
    assert installed_sandbox.list_sessions() == []


def test_scheduled_run_notifies_of_closed_terminal_and_is_resumed_with_its_input(installed_sandbox):
    sandbox, get_notifications = installed_sandbox, installed_sandbox.record_notifications()
    sandbox.write_file("project/diff", "the diff")
    terminal = sandbox.open_terminal()
    terminal.send_line("cat diff | claude-restarter run --at +1h 'review this' -- --model haiku")
    due_time = sandbox.wait_for_state("waiting")["resumes_at"]
    terminal.close()
    sandbox.wait_for_state("interrupted", "before its task started")
    assert "terminal was closed" in sandbox.wait_until(get_notifications)[0]["message"]
    process = sandbox.start_process("claude-restarter", "resume", "--yes")
    assert sandbox.wait_for_state("waiting")["resumes_at"] == due_time
    sandbox.run_cli("now")
    assert process.communicate(timeout=60)[0] == "All done.\n"
    (message,) = sandbox.api.messages
    assert (message.text.split("\n"), "haiku" in message.model) == (["review this", "the diff"], True)
    assert b"review this" not in sandbox.find_state_files("state.db")[0].read_bytes()


def test_waiting_run_notifies_of_closed_terminal(installed_sandbox):
    sandbox, get_notifications = installed_sandbox, installed_sandbox.record_notifications()
    sandbox.api.set_usage_limit(7200)
    process = sandbox.start_process("claude-restarter", "run", TASK)
    sandbox.wait_for_state("waiting")
    os.killpg(process.pid, signal.SIGHUP)
    process.communicate(timeout=60)
    assert sandbox.wait_until(lambda: [each for each in get_notifications() if each["state"] == "interrupted"])


def test_uninstall_names_task_that_will_not_start(installed_sandbox):
    installed_sandbox.run_cli("start", "--at", "+2h", DOCS_TASK)
    task_id = installed_sandbox.wait_for_state("waiting")["id"]
    assert f"claude-restarter resume {task_id}" in installed_sandbox.run_cli("uninstall").stdout
    installed_sandbox.wait_for_state("interrupted")
    installed_sandbox.run_cli("resume", task_id, "--yes")
    installed_sandbox.wait_for_state("waiting")
