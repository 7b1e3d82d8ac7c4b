"""End-to-end tests of the headless backend: `claude -p` and `run`."""

import json
import os
import signal
import subprocess
import time

import psutil
import pytest

from support.sandbox import TASK

CONVERSATION_ID = "11111111-1111-4111-8111-111111111111"


def test_print_resumes_mid_task_without_repeating_tool_call(installed_sandbox):
    installed_sandbox.api.tool_call = ("Bash", {"command": "echo ran >>side-effect"})
    installed_sandbox.api.set_usage_limit(2)
    result = installed_sandbox.run_shell(f"claude -p '{TASK}' --model haiku --allowedTools Bash")
    assert (result.returncode, result.stdout) == (0, "All done.\n")
    assert (installed_sandbox.project / "side-effect").read_text() == "ran\n"
    (message,) = installed_sandbox.get_resume_messages()
    assert message.prompts == [TASK, "Continue where you left off. The previous turn hit the usage limit."]
    assert "haiku" in message.model
    assert "waiting: 5-hour limit" in result.stderr
    assert [(session["state"], session["reason"]) for session in installed_sandbox.list_sessions()] == [
        ("ended", "finished")
    ]


@pytest.mark.parametrize(
    "flags",
    ["-pc", f"-pr {CONVERSATION_ID}", f"-p --resume={CONVERSATION_ID} --fork-session", "-pc --no-session-persistence"],
)
def test_print_resumes_original_conversation_despite_newer_one(installed_sandbox, flags):
    assert installed_sandbox.run_shell(f"claude -p first --session-id {CONVERSATION_ID}").stderr == ""
    installed_sandbox.api.set_usage_limit(4)
    process = installed_sandbox.start_shell(f"claude {flags} second")
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.run_command("claude", "-p", "a newer conversation")
    assert process.communicate(timeout=60)[0] == "All done.\n"
    assert installed_sandbox.api.messages[-1].prompts[:2] == ["first", "second"]


def test_print_resumes_behind_wrapper_script_with_process_substitution(installed_sandbox):
    installed_sandbox.write_executable(
        "claude", f'#!/bin/sh\n{(installed_sandbox.bin_directory / "claude").resolve()} "$@"\nexit $?\n'
    )
    installed_sandbox.run_shell("claude -p first")
    installed_sandbox.api.set_usage_limit(2)
    assert (
        installed_sandbox.run_shell("""claude -pc second --mcp-config <(echo '{"mcpServers": {}}')""").stdout
        == "All done.\n"
    )
    assert installed_sandbox.get_resume_messages()[0].prompts[:2] == ["first", "second"]


def test_run_is_held_while_conversation_is_open_in_another_instance(installed_sandbox):
    installed_sandbox.api.set_usage_limit(7200)
    process = installed_sandbox.start_process("claude-restarter", "run", TASK, "--", "--session-id", CONVERSATION_ID)
    installed_sandbox.wait_for_state("waiting")
    terminal = installed_sandbox.open_terminal()
    terminal.send_line(f"command claude --resume {CONVERSATION_ID}")
    terminal.wait_for_text("Claude Code v")
    installed_sandbox.wait_until(
        lambda: any(
            CONVERSATION_ID in path.read_text() for path in installed_sandbox.home.glob(".claude/sessions/*.json")
        )
    )
    installed_sandbox.api.rejection = None
    assert "open in another Claude Code" in installed_sandbox.run_cli("now", expected_exit_code=1).stderr
    installed_sandbox.wait_for_state("held", "open in another Claude Code")
    terminal.submit_prompt("by hand")
    assert "continued in another" in process.communicate(timeout=60)[1]
    assert [message.text for message in installed_sandbox.get_resume_messages()] == ["by hand"]


@pytest.mark.parametrize("kill_target", ["process group", "child"])
def test_run_killed_during_tool_call_is_resumable(sandbox, kill_target):
    sandbox.api.tool_call = ("Bash", {"command": "touch started; sleep 100"})
    process = sandbox.start_process("claude-restarter", "run", TASK, "--", "--allowedTools", "Bash")
    sandbox.wait_until((sandbox.project / "started").exists)
    sandbox.wait_until(
        lambda: any('"tool_use"' in path.read_text() for path in sandbox.home.glob(".claude/projects/*/*.jsonl"))
    )
    if kill_target == "process group":
        os.killpg(process.pid, signal.SIGINT)
    else:
        os.kill(sandbox.read_records()[0]["pid"], signal.SIGKILL)
    assert "to resume it" in process.communicate(timeout=60)[1]
    sandbox.api.tool_call = None
    assert sandbox.run_cli("resume", "--yes").stdout == "All done.\n"
    assert "interrupted before it finished" in sandbox.api.messages[-1].text


def test_parallel_print_commands_in_one_directory_resume_independently(installed_sandbox):
    installed_sandbox.api.set_usage_limit(8)
    result = installed_sandbox.run_shell("claude -p one & claude -p two & wait")
    assert result.stdout == "All done.\n" * 2
    assert sorted(message.prompts[0] for message in installed_sandbox.get_resume_messages()) == ["one", "two"]


@pytest.mark.parametrize("flags", ["", "--verbose", "--no-session-persistence"])
def test_piped_prompt_is_resumed_and_outputs_one_json_value(installed_sandbox, flags):
    installed_sandbox.api.set_usage_limit(2)
    result = installed_sandbox.run_shell(f"claude -p --output-format json {flags}", input=TASK)
    json_output = json.loads(result.stdout)
    assert (json_output[-1] if flags == "--verbose" else json_output)["result"] == "All done."
    prompts = installed_sandbox.get_resume_messages()[0].prompts
    assert (prompts[0], len(prompts)) == (TASK, 1 if "persistence" in flags else 2)


def test_stream_json_is_unbuffered_and_ends_with_one_result(installed_sandbox):
    installed_sandbox.api.set_usage_limit(7200)
    process = installed_sandbox.start_shell("claude -p hello --output-format stream-json --verbose")
    assert json.loads(process.stdout.readline())["subtype"] == "init"
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.lift_limit()
    events = [json.loads(line) for line in process.stdout]
    assert [event["type"] for event in events if event["type"] != "rate_limit_event"] == ["assistant", "result"]
    assert (process.wait(), events[-1]["result"]) == (0, "All done.")


def test_successful_response_and_non_retryable_error_return_immediately(installed_sandbox):
    installed_sandbox.api.response_text = "You've hit your session limit · resets 11pm (UTC)"
    result = installed_sandbox.run_shell("claude -p quote")
    assert (result.returncode, result.stdout, result.stderr) == (0, f"{installed_sandbox.api.response_text}\n", "")
    installed_sandbox.api.set_error(600, 400, "invalid_request_error", "Your credit balance is too low")
    result = installed_sandbox.run_shell("claude -p hello")
    assert (result.returncode, result.stderr) == (1, "")
    assert "Credit balance" in result.stdout


@pytest.mark.parametrize("command", ["cancel", "disable"])
def test_aborted_wait_prints_limit_message_and_exits_with_1(installed_sandbox, command):
    installed_sandbox.api.set_usage_limit(7200)
    terminal = installed_sandbox.open_terminal()
    terminal.send_line("claude -p hello >out; echo status=$?")
    terminal.wait_for_text("left · resume 1 of 100")
    installed_sandbox.run_cli(command)
    terminal.wait_for_text("status=1")
    assert (installed_sandbox.project / "out").read_text().startswith("You've hit your")


def test_print_fails_when_transcript_was_deleted(installed_sandbox):
    installed_sandbox.api.set_usage_limit(7200)
    process = installed_sandbox.start_shell("claude -p hello")
    installed_sandbox.wait_for_state("waiting")
    next(installed_sandbox.home.glob(".claude/projects/*/*.jsonl")).unlink()
    installed_sandbox.lift_limit()
    assert "could not continue conversation" in process.communicate(timeout=60)[1]
    assert (process.returncode, installed_sandbox.get_resume_messages()) == (1, [])


def test_run_uses_progress_file_and_finds_claude_outside_path(installed_sandbox):
    (installed_sandbox.project / "PROGRESS.md").write_text("- migrate\n")
    installed_sandbox.write_config(notifyCommand=["sh", "-c", 'cat >>"$HOME/events"'])
    empty_path_options = {"env": installed_sandbox.env | {"PATH": "/nowhere"}}
    assert (
        "unfinished"
        in installed_sandbox.run_cli(
            "run", "--progress-file", "PROGRESS.md", expected_exit_code=3, **empty_path_options
        ).stderr
    )
    installed_sandbox.api.tool_call = ("Bash", {"command": "echo 'COMPLETED: all' >>PROGRESS.md"})
    installed_sandbox.api.set_usage_limit(2)
    flags = ["--", "--allowedTools", "Bash"]
    assert (
        installed_sandbox.run_cli("run", "--progress-file", "PROGRESS.md", "--message", "Weiter.", *flags).stdout
        == "All done.\n"
    )
    assert installed_sandbox.get_resume_messages()[0].text.startswith(
        f"Weiter.\n\nRead {installed_sandbox.project}/PROGRESS.md first"
    )
    last_event = json.loads((installed_sandbox.home / "events").read_text().splitlines()[-1])
    assert (last_event["event"], last_event["reason"]) == ("ended", "finished")
    assert "nothing to do" in installed_sandbox.run_cli("run", "--progress-file", "PROGRESS.md").stderr


def test_run_exits_with_75_after_max_retries(sandbox):
    sandbox.api.set_usage_limit(7200)
    process = sandbox.start_process("claude-restarter", "run", "--max-retries", "1", TASK)
    sandbox.wait_for_state("waiting")
    sandbox.api.set_usage_limit(86400, "seven_day")
    sandbox.run_cli("now")
    stdout, stderr = process.communicate(timeout=60)
    assert (process.returncode, stdout.startswith("You've hit your weekly")) == (75, True)
    assert "gave up after 1 limit" in stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_run_interrupted_by_signal_is_resumable(sandbox, signal_number):
    sandbox.api.set_usage_limit(7200)
    settings = '{"env": {"KEY": "made-up-secret"}}'
    process = sandbox.start_process("claude-restarter", "run", TASK, "--", "--model", "haiku", "--settings", settings)
    session_id = sandbox.wait_for_state("waiting")["id"]
    process.send_signal(signal_number)
    assert f"claude-restarter resume {session_id}" in process.communicate(timeout=60)[1]
    assert process.returncode == -signal_number
    stored_text = f"{sandbox.read_records()}{sandbox.read_log()}"
    assert "made-up-secret" not in stored_text and TASK not in stored_text
    assert "Not kept      --settings" in sandbox.run_cli("resume", input="n\n", expected_exit_code=1).stderr
    process = sandbox.start_process("claude-restarter", "resume", "--yes", cwd="/", stderr=subprocess.DEVNULL)
    sandbox.wait_for_log("reopening")
    sandbox.wait_for_state("waiting")
    assert "not interrupted" in sandbox.run_cli("resume", session_id, "--yes", expected_exit_code=1).stderr
    sandbox.lift_limit()
    assert process.communicate(timeout=60)[0] == "All done.\n"
    (message,) = sandbox.get_resume_messages()
    assert (message.prompts[0], "haiku" in message.model) == (TASK, True)


def test_slash_command_works_during_usage_limit(sandbox):
    sandbox.run_cli("ide", "install")
    sandbox.run_command("claude", "-p", "/claude-restarter")
    assert "SESSION  PROJECT" in sandbox.api.messages[-1].text
    sandbox.run_command("claude", "-p", "/claude-restarter x'; touch \"$HOME/ran\"; echo '")
    assert not (sandbox.home / "ran").exists()
    sandbox.api.set_usage_limit(7200)
    sandbox.run_command("claude", "-p", "/claude-restarter off")
    assert json.loads(sandbox.run_cli("status", "--json").stdout)["disabled"] is True


@pytest.mark.parametrize("state", ["working", "waiting"])
def test_monitor_of_run_blocks_instead_of_spinning(sandbox, state):
    sandbox.api.response_delay_seconds = 60
    if state == "waiting":
        sandbox.api.set_usage_limit(7200)
    monitor = psutil.Process(sandbox.start_process("claude-restarter", "run", TASK).pid)
    sandbox.wait_for_state(state)
    time.sleep(3)
    cpu_seconds = sum(monitor.cpu_times()[:2])
    time.sleep(4)
    assert sum(monitor.cpu_times()[:2]) - cpu_seconds < 0.25
