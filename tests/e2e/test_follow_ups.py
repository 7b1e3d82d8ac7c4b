"""End-to-end tests: queued follow-up messages, session names, scheduled runs and session history."""

import json
import time

import pytest

from support.sandbox import TASK

SPECIAL_CHARACTER_MESSAGE = "!rm -rf; $(touch x) #{pane_id} 'é' \\\nsecond line"


def get_history_events(session):
    return [entry["event"] for entry in session["history"]]


def wait_for_finished_session(sandbox):
    return sandbox.wait_until(
        lambda: [session for session in sandbox.list_sessions() if "finished" in get_history_events(session)]
    )[0]


def test_follow_ups_are_sent_in_order_after_resume_and_then_deleted(installed_sandbox):
    installed_sandbox.start_limited_claude("-n", "billing")
    assert (
        "2. open a PR"
        in installed_sandbox.run_cli("then", "-s", "billing", SPECIAL_CHARACTER_MESSAGE, "open a PR", "never").stdout
    )
    installed_sandbox.run_cli("then", "--remove", "3")
    assert installed_sandbox.get_queue_file_modes() == [0o600]
    assert "2 queued" in installed_sandbox.run_cli("status").stdout
    assert "2 queued messages stay" in installed_sandbox.run_cli("cancel", installed_sandbox.project.name).stdout
    installed_sandbox.wait_for_state("cancelled")
    installed_sandbox.lift_limit()
    session = wait_for_finished_session(installed_sandbox)
    assert (installed_sandbox.get_accepted_prompts()[1:], installed_sandbox.count_queues()) == (
        [SPECIAL_CHARACTER_MESSAGE, "open a PR"],
        0,
    )
    assert (session["name"], session["queued"], get_history_events(session)) == (
        "billing",
        0,
        ["waiting", "resumed", "finished"],
    )
    assert "open a PR" not in installed_sandbox.read_log()


def test_denied_permission_prompt_pauses_queue(installed_sandbox):
    terminal = installed_sandbox.start_claude("--permission-mode", "default")
    installed_sandbox.api.tool_call = ("Bash", {"command": "touch approved"})
    terminal.submit_prompt(TASK)
    terminal.wait_for_text("Do you want to proceed")
    installed_sandbox.run_cli("then", "open a PR")
    installed_sandbox.wait_for_state("needs-user", "permission prompt")
    terminal.send_keys("\x1b")
    installed_sandbox.wait_for_state("held", "the queue is paused")
    installed_sandbox.api.tool_call = None
    installed_sandbox.run_cli("now")
    wait_for_finished_session(installed_sandbox)
    assert (
        installed_sandbox.get_accepted_prompts().count("open a PR"),
        (installed_sandbox.project / "approved").exists(),
    ) == (1, False)


def test_rename_updates_session_name_and_clear_keeps_queue_of_closed_conversation(installed_sandbox):
    terminal = installed_sandbox.start_claude()
    terminal.submit_prompt(TASK)
    terminal.wait_for_text("All done")
    assert "(in 2h 0m)" in installed_sandbox.run_cli("then", "--at", "+2h1s", "later").stdout
    assert installed_sandbox.wait_for_state("waiting", "next message")["name"] is None
    terminal.submit_prompt("/rename my site")
    installed_sandbox.wait_until(lambda: installed_sandbox.list_sessions()[0]["name"] == "my site")
    terminal.submit_prompt("/clear")
    installed_sandbox.wait_until(lambda: "not open" in installed_sandbox.run_cli("status").stdout)
    assert "later" in installed_sandbox.run_cli("then").stdout
    installed_sandbox.run_cli("then", "--clear")
    assert installed_sandbox.count_queues() == 0


def test_queue_transfers_to_reopened_instance(installed_sandbox):
    detached_terminal = installed_sandbox.start_claude()
    detached_terminal.submit_prompt(TASK)
    detached_terminal.wait_for_text("All done")
    installed_sandbox.run_cli("then", "--at", "+2h", "later")
    detached_terminal.close()
    terminal = installed_sandbox.open_terminal()
    terminal.send_line("claude --continue")
    installed_sandbox.wait_for_state("watching", "waits there")
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.run_cli("now")
    terminal.wait_for_text("❯ later")
    wait_for_finished_session(installed_sandbox)
    assert installed_sandbox.get_accepted_prompts() == [TASK, "later"]


@pytest.mark.parametrize("initial_prompts", [[TASK], []], ids=["idle", "no prompt"])
def test_scheduled_follow_up_survives_reboot(installed_sandbox, initial_prompts):
    installed_sandbox.start_claude(*initial_prompts)
    installed_sandbox.wait_until(lambda: installed_sandbox.get_accepted_prompts() == initial_prompts)
    installed_sandbox.run_cli("then", "--at", "+2h", "later")
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.kill_processes()
    assert "was reopened" in installed_sandbox.run_cli("resume", "--all", "--yes").stdout
    installed_sandbox.wait_for_state("waiting", "next message")
    installed_sandbox.run_cli("now")
    wait_for_finished_session(installed_sandbox)
    assert installed_sandbox.get_accepted_prompts() == [*initial_prompts, "later"]


def test_adopted_pane_accepts_follow_up(installed_sandbox):
    terminal = installed_sandbox.open_terminal(in_tmux=True)
    terminal.send_line("sh -c 'exec claude'")
    installed_sandbox.wait_until(installed_sandbox.list_sessions)
    installed_sandbox.run_cli("then", "hello")
    wait_for_finished_session(installed_sandbox)
    assert installed_sandbox.get_accepted_prompts() == ["hello"]


def test_cancel_and_finished_history_survive_reboot(installed_sandbox):
    installed_sandbox.start_claude()
    installed_sandbox.run_cli("then", "hello")
    wait_for_finished_session(installed_sandbox)
    installed_sandbox.start_limited_claude("-n", "billing")
    installed_sandbox.run_cli("then", "-s", "billing", "open a PR")
    installed_sandbox.run_cli("cancel")
    installed_sandbox.wait_for_state("cancelled")
    installed_sandbox.kill_processes()
    installed_sandbox.run_cli("resume", "--all", "--yes")
    installed_sandbox.wait_for_state("cancelled", "cancelled by you")
    assert sorted(session["state"] for session in installed_sandbox.list_sessions()) == ["cancelled", "ended"]


def test_follow_up_for_ended_run_is_not_sent_to_session_in_another_directory(installed_sandbox):
    installed_sandbox.start_claude()
    installed_sandbox.run_cli("run", TASK, cwd=installed_sandbox.home)
    assert (
        "has ended"
        in installed_sandbox.run_cli("then", "open a PR", cwd=installed_sandbox.home, expected_exit_code=1).stderr
    )
    (ended_record,) = [record for record in installed_sandbox.read_records() if record["status"]["state"] == "ended"]
    installed_sandbox.write_records(
        [ended_record | {"id": f"r{index}", "cwd": f"/{index}"} for index in range(55)], "ended"
    )
    assert (
        "has ended"
        in installed_sandbox.run_cli("then", "open a PR", cwd=installed_sandbox.home, expected_exit_code=1).stderr
    )


def test_then_rejects_invalid_messages_and_targets(installed_sandbox):
    assert "no session" in installed_sandbox.run_cli("then", "x", expected_exit_code=1).stderr
    installed_sandbox.start_claude("-n", "one")
    installed_sandbox.start_claude("-n", "two")
    installed_sandbox.wait_until(
        lambda: sum(bool(session["name"]) for session in installed_sandbox.list_sessions()) == 2
    )
    assert {"one", "two"} < set(installed_sandbox.run_cli("then", "x", expected_exit_code=1).stderr.split())
    assert "built in" in installed_sandbox.run_cli("then", "-s", "one", "go on", "/exit", expected_exit_code=2).stderr
    assert "would exit" in installed_sandbox.run_cli("then", "-s", "one", "exit", expected_exit_code=2).stderr
    assert "10,000" in installed_sandbox.run_cli("then", "-s", "one", "x" * 10_001, expected_exit_code=2).stderr
    assert (
        "at most 100" in installed_sandbox.run_cli("then", "-s", "one", *["go on"] * 101, expected_exit_code=1).stderr
    )
    installed_sandbox.start_panel(CLAUDE_RESTARTER="off").submit_prompt(TASK)
    panel_session = installed_sandbox.wait_for_state("unwatched")
    result = installed_sandbox.run_cli("then", "-s", panel_session["id"], "x", expected_exit_code=1)
    assert "CLAUDE_RESTARTER=off" in result.stderr
    assert installed_sandbox.count_queues() == 0


@pytest.mark.parametrize("output_format", ["text", "json", "stream-json"])
def test_scheduled_run_sends_follow_ups_and_records_history(sandbox, output_format):
    flags = ["--output-format", output_format, *["--verbose"] * (output_format == "stream-json")]
    process = sandbox.start_process("claude-restarter", "run", "--at", "+2h", TASK, "--", *flags)
    sandbox.wait_for_state("waiting")
    sandbox.run_cli("then", "run the tests", "open a PR")
    time.sleep(1)
    assert sandbox.api.messages == []
    sandbox.api.set_usage_limit(2)
    sandbox.run_cli("now")
    stdout, _ = process.communicate(timeout=90)
    assert (process.returncode, sandbox.get_accepted_prompts()[1:]) == (0, ["run the tests", "open a PR"])
    if output_format == "text":
        assert stdout == "All done.\n" * 3
    else:
        assert [event["type"] for event in map(json.loads, stdout.splitlines())].count("result") == 1
    assert get_history_events(sandbox.wait_for_state("ended", "finished")) == [
        "waiting",
        "resumed",
        "finished",
        "ended",
    ]
    assert "· finished " in sandbox.run_cli("status").stdout
    assert sandbox.read_log().count(" finished\n") == 1


def test_scheduled_run_can_be_cancelled_before_start(sandbox):
    process = sandbox.start_process("claude-restarter", "run", "--at", "3am", TASK)
    sandbox.wait_for_state("waiting")
    sandbox.run_cli("cancel")
    assert (process.wait(20), sandbox.list_sessions(), sandbox.api.messages) == (75, [], [])


def test_max_turns_applies_to_follow_ups(sandbox):
    process = sandbox.start_process("claude-restarter", "run", "--at", "+2h", TASK, "--", "--max-turns", "2")
    sandbox.wait_for_state("waiting")
    sandbox.run_cli("then", "second step", "third step")
    sandbox.run_cli("now")
    assert (process.wait(60), sandbox.get_accepted_prompts(), sandbox.count_queues()) == (1, [TASK, "second step"], 1)


def test_resume_all_restores_run_with_its_queue(sandbox):
    sandbox.api.set_usage_limit(7200)
    sandbox.start_process("claude-restarter", "run", TASK)
    sandbox.wait_for_state("waiting")
    sandbox.run_cli("then", "open a PR")
    sandbox.kill_processes()
    sandbox.run_cli("resume", "--all", "--yes")
    sandbox.wait_for_state("waiting")
    sandbox.lift_limit()
    sandbox.wait_for_state("ended", "finished")
    assert sandbox.get_accepted_prompts()[1:] == ["open a PR"]


def test_scheduled_run_terminated_before_start_is_reported(sandbox):
    process = sandbox.start_process("claude-restarter", "run", "--at", "+2h", TASK)
    sandbox.wait_for_state("waiting")
    process.terminate()
    assert process.wait(30) == 143
    assert "before its task started" in sandbox.list_sessions()[0]["reason"]


def test_finished_is_reported_once(installed_sandbox):
    installed_sandbox.write_executable("notify-send", '#!/bin/sh\necho "$4" >>"$HOME/notifications"\n')
    installed_sandbox.write_config(notifications=True)
    installed_sandbox.api.set_usage_limit(2)
    installed_sandbox.run_cli("run", TASK)
    notifications_path = installed_sandbox.home / "notifications"
    installed_sandbox.wait_until(lambda: "finished" in notifications_path.read_text())
    time.sleep(1)
    assert notifications_path.read_text().count("finished") == 1
    installed_sandbox.api.set_usage_limit(2)
    assert installed_sandbox.run_shell("claude -p hello").stderr.count("finished") == 1
