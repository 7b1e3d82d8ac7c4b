import json
import subprocess
import sys
from pathlib import Path

import pytest

from claude_restarter.config import Config
from windows.sandbox import RESTARTER_EXECUTABLE, TASK, TIMEOUT_SECONDS, send_ctrl_c, wait_for_exit, wait_until

RETRY_MESSAGE = Config().retry_message


def start_limited_run(sandbox, *arguments):
    sandbox.api.set_usage_limit(3600)
    process = sandbox.start_process(RESTARTER_EXECUTABLE, "run", TASK, *arguments)
    sandbox.wait_for_state("waiting")
    return process


def lift_limit(sandbox):
    sandbox.api.rejection = None
    sandbox.run_cli("now")


def test_follow_up_is_sent_after_resume(sandbox):
    process = start_limited_run(sandbox)
    sandbox.run_cli("then", 'then "this" & 続')
    lift_limit(sandbox)
    assert wait_for_exit(process)[0].split("\n")[:2] == ["All done."] * 2
    assert sandbox.list_answered_prompts() == [[TASK, RETRY_MESSAGE], [TASK, RETRY_MESSAGE, 'then "this" & 続']]


def test_cancel_exits_with_code_75(sandbox):
    process = start_limited_run(sandbox)
    sandbox.run_cli("cancel")
    wait_for_exit(process, 75)
    assert sandbox.list_answered_prompts() == []


def test_at_delays_task_until_now(sandbox):
    process = sandbox.start_process(RESTARTER_EXECUTABLE, "run", "--at", "+2h", TASK)
    assert sandbox.wait_for_state("waiting")["resumes_at"]
    assert sandbox.api.messages == []
    sandbox.run_cli("now")
    wait_for_exit(process)
    assert sandbox.list_answered_prompts() == [[TASK]]


def test_piped_task_and_long_response_are_preserved(sandbox):
    sandbox.api.response_text = "café 続 " * 50_000 + "end"
    sandbox.api.set_usage_limit(1)
    process = sandbox.start_process(RESTARTER_EXECUTABLE, "run", stdin=subprocess.PIPE)
    assert process.communicate("piped: café 続", TIMEOUT_SECONDS)[0].strip() == sandbox.api.response_text
    assert sandbox.list_answered_prompts() == [["piped: café 続", RETRY_MESSAGE]]


def test_resume_from_other_directory_after_ctrl_c_keeps_flags(sandbox):
    for path in (sandbox.project / "near.txt", sandbox.home / "far.json"):
        path.write_text("{}")
    flags = "--append-system-prompt-file", r".\near.txt", "--settings", str(sandbox.home / "far.json")
    process = start_limited_run(sandbox, "--", *flags, "--add-dir", r"..\bin", "--model", "kept")
    send_ctrl_c(process)
    assert "to resume it" in wait_for_exit(process, 130)[1]
    sandbox.wait_for_state("interrupted")
    resumed_process = sandbox.start_process(RESTARTER_EXECUTABLE, "resume", "--yes", cwd=sandbox.bin_directory)
    sandbox.wait_for_state("waiting")
    lift_limit(sandbox)
    assert "Not kept" not in wait_for_exit(resumed_process)[1]
    assert sandbox.list_answered_prompts() == [[TASK, RETRY_MESSAGE]]
    assert sandbox.api.messages[-1].model == "kept"


def test_resume_all_continues_turn_interrupted_by_ctrl_c(sandbox):
    sandbox.api.response_delay_seconds = TIMEOUT_SECONDS
    process = sandbox.start_process(RESTARTER_EXECUTABLE, "run", TASK)
    wait_until(lambda: sandbox.api.messages and list(sandbox.home.glob(".claude/projects/*/*.jsonl")))
    send_ctrl_c(process)
    assert "to resume it" in wait_for_exit(process, 130)[1]
    sandbox.api.response_delay_seconds = 0
    assert "was reopened" in sandbox.run_cli("resume", "--all", "--yes")
    sandbox.wait_for_state("ended")
    assert [prompts[0] for prompts in sandbox.list_answered_prompts()] == [TASK, TASK]


def test_ctrl_c_before_scheduled_time_leaves_no_session(sandbox):
    process = sandbox.start_process(RESTARTER_EXECUTABLE, "run", "--at", "+2h", TASK)
    sandbox.wait_for_state("waiting")
    send_ctrl_c(process)
    wait_for_exit(process, 130)
    assert json.loads(sandbox.run_cli("status", "--json"))["sessions"] == []


def test_custom_pattern_triggers_wait(sandbox):
    sandbox.write_config(customPatterns=[r"quota\s+épuisé"])
    sandbox.api.set_error(3600, 400, "invalid_request_error", "Quota épuisé")
    process = sandbox.start_process(RESTARTER_EXECUTABLE, "run", TASK)
    sandbox.wait_for_state("waiting")
    lift_limit(sandbox)
    assert wait_for_exit(process)[0].strip() == "All done."


@pytest.mark.parametrize("is_batch", [False, True])
def test_notify_command_receives_each_event(sandbox, is_batch):
    events_path, script = sandbox.home / "events", sandbox.bin_directory / "note.py"
    script.write_text("import sys; open(sys.argv[1], 'a').write(sys.stdin.read())")
    (sandbox.bin_directory / "note.cmd").write_text(f'@set A=1\n@"{sys.executable}" "%~dp0note.py" %*', "oem")
    program = ["note"] if is_batch else [sys.executable, str(script)]
    sandbox.write_config(notifyCommand=[*program, str(events_path)])
    sandbox.api.set_usage_limit(4)
    output = sandbox.run_cli("run", TASK)
    wait_until(lambda: "ended" in events_path.read_text())
    events = [json.loads(line) for line in events_path.read_text().splitlines()]
    assert [event["event"] for event in events] == ["waiting", "resumed", "finished", "ended"]
    assert Path(events[0]["cwd"]).samefile(sandbox.project)
    assert "could not" not in output


def test_keep_awake_does_not_block_process_exit(sandbox):
    code = "from claude_restarter.system.desktop import SleepInhibitor; SleepInhibitor(print).set_active(True); 1 / 0"
    output, errors = wait_for_exit(sandbox.start_process(sys.executable, "-c", code), 1)
    assert (output, "ZeroDivisionError" in errors) == ("", True)
