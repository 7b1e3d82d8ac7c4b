"""End-to-end tests: the budget, turn limit and result of `claude -p` cover all attempts of a task."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
from e2e.scripted_api import (
    USAGE_LIMIT,
    build_tool_call,
    build_touch_call,
    interrupt_waiting_run,
    resume_run,
    use_scripted_api,
)

from support.api import RATE_LIMIT_HEADER_PREFIX

CONVERSATION_ID = "11111111-1111-4111-8111-111111111111"
OUTPUT_FORMATS = ["text", "json", "stream-json --verbose"]
FLAGS = "--model haiku --allowedTools=Bash"
TOOL_CALLS = [build_touch_call(f"step{index}") for index in range(9)]
AGENT_CALL = build_tool_call(
    "Agent", description="help", prompt="help", subagent_type="general-purpose", run_in_background=False
)


def parse_events(completed):
    values = [json.loads(line) for line in completed.stdout.splitlines()]
    return values[0] if isinstance(values[0], list) else values


def summarize_outcome(completed, output_format):
    """Return the exit code and the parts of the output that are deterministic across runs."""
    if output_format == "text":
        return completed.returncode, completed.stdout
    (result,) = [event for event in parse_events(completed) if event["type"] == "result"]
    fields = [result.get(key) for key in ("subtype", "is_error", "errors", "result", "num_turns", "usage")]
    costs = {model: round(usage["costUSD"], 12) for model, usage in result["modelUsage"].items()}
    denied_inputs = [denial["tool_input"] for denial in result["permission_denials"]]
    return completed.returncode, fields, round(result["total_cost_usd"], 12), costs, denied_inputs


def build_budget_flag(sandbox, request_count):
    """Return a `--max-budget-usd` flag that is first exceeded by request number `request_count`."""
    use_scripted_api(sandbox)
    request_cost = json.loads(sandbox.run_shell(f"command claude -p price {FLAGS} --output-format json").stdout)[
        "total_cost_usd"
    ]
    return f"--max-budget-usd {request_cost * (request_count - 0.5):.9f}"


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS)
@pytest.mark.parametrize("constraint", ["budget", "turns"])
@pytest.mark.parametrize(
    "session_flags", ["", f"--resume {CONVERSATION_ID}", "--no-session-persistence"], ids=["new", "old", "unsaved"]
)
def test_budget_and_max_turns_apply_across_usage_limits(installed_sandbox, output_format, constraint, session_flags):
    flag = build_budget_flag(installed_sandbox, 4) if constraint == "budget" else "--max-turns 4"
    line = f"claude -p work {FLAGS} {flag} --output-format {output_format} {session_flags}"
    use_scripted_api(installed_sandbox)
    installed_sandbox.run_shell(f"command claude -p earlier {FLAGS} --session-id {CONVERSATION_ID}")
    transcript = next(installed_sandbox.home.glob(f".claude/projects/*/{CONVERSATION_ID}.jsonl"))
    original_transcript = transcript.read_bytes()
    use_scripted_api(installed_sandbox, *TOOL_CALLS)
    unwrapped = installed_sandbox.run_shell(f"command {line}")
    transcript.write_bytes(original_transcript)
    api = use_scripted_api(installed_sandbox, *TOOL_CALLS[:2], USAGE_LIMIT, TOOL_CALLS[2], USAGE_LIMIT, *TOOL_CALLS[3:])
    wrapped = installed_sandbox.run_shell(line)
    assert summarize_outcome(wrapped, output_format) == summarize_outcome(unwrapped, output_format)
    assert "could not continue" not in wrapped.stderr
    assert len(api.accepted_requests) == 4


def test_subagent_cost_counts_toward_budget(installed_sandbox):
    flag = build_budget_flag(installed_sandbox, 5)
    api = use_scripted_api(installed_sandbox, AGENT_CALL, TOOL_CALLS[0], "helped", USAGE_LIMIT, *TOOL_CALLS)
    assert installed_sandbox.run_shell(f"claude -p work {FLAGS} {flag}").stdout.startswith("Error: Exceeded USD budget")
    assert len(api.accepted_requests) == 5


def test_forked_session_budget_excludes_source_conversation(installed_sandbox):
    flag = build_budget_flag(installed_sandbox, 3)
    use_scripted_api(installed_sandbox, *TOOL_CALLS[:4])
    installed_sandbox.run_shell(f"claude -p earlier {FLAGS} --session-id {CONVERSATION_ID}")
    for source_flags in (
        f"--resume {CONVERSATION_ID}",
        "--continue",
        f"--resume {CONVERSATION_ID} --no-session-persistence",
    ):
        api = use_scripted_api(installed_sandbox, TOOL_CALLS[0], USAGE_LIMIT, *TOOL_CALLS)
        installed_sandbox.run_shell(f"claude -p work {FLAGS} {flag} {source_flags} --fork-session")
        assert len(api.accepted_requests) == 3


@pytest.mark.parametrize("output_format", ["json", "json --verbose", "stream-json --verbose"])
def test_result_matches_uninterrupted_run(installed_sandbox, output_format):
    line = f"claude -p work --permission-mode manual --output-format {output_format}"
    use_scripted_api(installed_sandbox, *TOOL_CALLS[:3])
    unwrapped = installed_sandbox.run_shell(f"command {line}")
    use_scripted_api(
        installed_sandbox, TOOL_CALLS[0], USAGE_LIMIT, USAGE_LIMIT, TOOL_CALLS[1], USAGE_LIMIT, TOOL_CALLS[2]
    )
    wrapped = installed_sandbox.run_shell(line)
    assert summarize_outcome(wrapped, output_format) == summarize_outcome(unwrapped, output_format)
    event_types = [
        [event["type"] for event in parse_events(completed) if event["type"] != "rate_limit_event"]
        for completed in (wrapped, unwrapped)
    ]
    assert event_types[0] == event_types[1]


def test_result_after_max_retries_includes_usage_of_all_attempts(sandbox):
    use_scripted_api(sandbox, TOOL_CALLS[0], USAGE_LIMIT, TOOL_CALLS[1], USAGE_LIMIT)
    completed = sandbox.run_cli(
        "run", "--max-retries", "1", "work", "--", "--output-format", "json", *FLAGS.split(), expected_exit_code=75
    )
    result = json.loads(completed.stdout)
    assert (result["is_error"], result["usage"]["input_tokens"]) == (True, 2)


def test_totals_survive_interruption(sandbox):
    api = use_scripted_api(
        sandbox,
        build_tool_call("Write", file_path="/nowhere/private-name", content=""),
        USAGE_LIMIT,
        *TOOL_CALLS,
        limit_seconds=7200,
    )
    interrupt_waiting_run(sandbox, "--permission-mode", "manual", "--max-turns", "3", "--output-format", "json")
    assert "private-name" not in f"{sandbox.read_records()}{sandbox.read_log()}"
    result = json.loads(resume_run(sandbox))
    assert (len(api.accepted_requests), result["usage"]["input_tokens"]) == (3, 3)
    assert result["errors"] == ["Reached maximum number of turns (3)"]
    assert result["permission_denials"][0]["tool_input"]["file_path"] == "/nowhere/private-name"


@pytest.mark.parametrize(("constraint", "request_count"), [("budget", 4), ("--max-turns 2", 2)])
def test_budget_and_max_turns_apply_across_crash(sandbox, constraint, request_count):
    flag = build_budget_flag(sandbox, request_count) if constraint == "budget" else constraint
    api = use_scripted_api(
        sandbox, TOOL_CALLS[0], build_tool_call("Bash", command="touch started; sleep 100"), *TOOL_CALLS
    )
    sandbox.start_process("claude-restarter", "run", "work", "--", *FLAGS.split(), *flag.split())
    sandbox.wait_until((sandbox.project / "started").exists)
    sandbox.wait_until(
        lambda: any(has_tool_call(path, "sleep 100") for path in sandbox.home.glob(".claude/projects/*/*.jsonl"))
    )
    sandbox.kill_processes()
    assert sandbox.run_cli("resume", "--yes", expected_exit_code=1).stdout.startswith("Error: ")
    assert len(api.accepted_requests) == request_count


def has_tool_call(transcript, command):
    return any('"type":"assistant"' in line and command in line for line in transcript.read_text().splitlines())


def enable_wrap_up(sandbox):
    """Set the feature flags and rate limit headers that make Claude Code end its turn early near a usage limit."""
    claude_state = json.loads((sandbox.home / ".claude.json").read_text())
    features = {"tengu_lantern_spool": True, "tengu_lantern_wick_mode": "wrap-up"}
    sandbox.write_file(".claude.json", json.dumps(claude_state | {"cachedGrowthBookFeatures": features}))
    del sandbox.env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"]  # It disables feature flags.
    # The mock API rejects CONNECT, so no request leaves the machine even without a network namespace.
    sandbox.env |= {"HTTPS_PROXY": sandbox.api.url, "NO_PROXY": "127.0.0.1"}
    reset_time = int(time.time() + 7200)
    limit_headers = {
        "status": "allowed_warning",
        "reset": reset_time,
        "representative-claim": "five_hour",
        "5h-reset": reset_time,
    }
    limit_headers |= {"5h-utilization": "1.0", "grace-5h-utilization": "0.2", "grace-status": "active"}
    sandbox.api.headers = {RATE_LIMIT_HEADER_PREFIX + name: value for name, value in limit_headers.items()}


@pytest.mark.parametrize("cause", ["wrapped up", "subagent", "subagent, and a slow exit"])
def test_stream_resumes_after_limit_without_banner(installed_sandbox, cause):
    api = use_scripted_api(
        installed_sandbox,
        *([TOOL_CALLS[0]] if cause == "wrapped up" else [AGENT_CALL, USAGE_LIMIT]),
        "So far.",
        limit_seconds=7200,
    )
    if cause == "wrapped up":
        enable_wrap_up(installed_sandbox)
    if "slow" in cause:
        installed_sandbox.write_executable(
            "claude", f'#!/bin/sh\n{(installed_sandbox.bin_directory / "claude").resolve()} "$@"\nsleep 4\n'
        )
    process = installed_sandbox.start_shell(f"claude -p work {FLAGS} --output-format stream-json --verbose")
    installed_sandbox.wait_for_state("waiting")
    api.headers = {}
    installed_sandbox.run_cli("now")
    stream_events = [json.loads(line) for line in process.stdout]
    assert [event for event in stream_events if event["type"] == "result"] == stream_events[-1:]
    assert (process.wait(), stream_events[-1]["result"], stream_events[-1]["usage"]["input_tokens"]) == (
        0,
        "All done.",
        3,
    )


def test_stream_result_is_written_before_slow_process_exits(installed_sandbox):
    installed_sandbox.write_executable(
        "claude", f'#!/bin/sh\n{(installed_sandbox.bin_directory / "claude").resolve()} "$@"\nsleep 1000\n'
    )
    process = installed_sandbox.start_shell("claude -p work --output-format stream-json --verbose")
    assert next(event for event in map(json.loads, process.stdout) if event["type"] == "result")["result"]
    os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS)
def test_exhausted_max_turns_fails_without_waiting_for_reset(installed_sandbox, output_format):
    use_scripted_api(installed_sandbox, AGENT_CALL, USAGE_LIMIT, "So far.", limit_seconds=7200)
    wrapped = installed_sandbox.run_shell(f"claude -p work {FLAGS} --max-turns 2 --output-format {output_format}")
    assert wrapped.returncode == 1
    if output_format == "text":
        assert wrapped.stdout == "Error: Reached max turns (2)"
    else:
        assert summarize_outcome(wrapped, output_format)[1][:4] == [
            "error_max_turns",
            True,
            ["Reached maximum number of turns (2)"],
            None,
        ]


def test_unpersisted_session_with_max_turns_prints_plain_text(installed_sandbox):
    assert installed_sandbox.run_shell("claude -p work --no-session-persistence --max-turns 2").stdout == "All done.\n"


@pytest.mark.parametrize("session_file", ["read", "missed"])
def test_compact_command_is_retried(installed_sandbox, session_file):
    """Under load, a short attempt can exit before the monitor reads its session file."""
    if session_file == "missed":
        installed_sandbox.write_file(".claude/sessions", "not a directory")
    use_scripted_api(installed_sandbox)
    installed_sandbox.run_shell("claude -p first")
    installed_sandbox.api.steps = [USAGE_LIMIT]
    wrapped = installed_sandbox.run_shell("claude -pc", input="/compact keep it short")
    transcript = next(installed_sandbox.home.glob(".claude/projects/*/*.jsonl")).read_text()
    assert (wrapped.returncode, "Error" in wrapped.stdout) == (0, False)
    assert "compact_boundary" in transcript and "Continue where" not in transcript


def test_compact_command_is_retried_after_interruption(sandbox):
    use_scripted_api(sandbox)
    sandbox.run_command("claude", "-p", "first")
    sandbox.api.steps, sandbox.api.limit_seconds = [USAGE_LIMIT], 7200
    time.sleep(2)  # The transcript's last turn is then clearly not this run's.
    interrupt_waiting_run(sandbox, "--continue", task="/compact")
    resume_run(sandbox)
    transcript = next(sandbox.home.glob(".claude/projects/*/*.jsonl")).read_text()
    assert "compact_boundary" in transcript and "Continue where" not in transcript


# A child's peak RSS includes its parent's size at the fork, so measure from a small parent process instead of pytest.
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""
LARGE_OUTPUT_SCRIPT = """
import json, sys
is_first = "--resume" not in sys.argv
print("[", end="")
for _ in range(10):
    print('{"type":"user","text":"', *["x" * 1000] * 10_000, '"},', sep="", end="")
text = "You've hit your session limit" if is_first else "All done."
print(json.dumps({"type": "result", "is_error": is_first, "result": text, "num_turns": 2, "session_id": "abc"}) + "]")
"""


def test_large_json_output_is_merged_in_bounded_memory(sandbox):
    sandbox.write_executable("claude", LARGE_OUTPUT_SCRIPT)
    with (sandbox.project / "out").open("wb") as output_file:
        command = ("claude-restarter", "run", "work", "--", "--output-format", "json")
        process = sandbox.start_process(sys.executable, "-c", PEAK_MEMORY_SCRIPT, *command, stdout=output_file)
        sandbox.wait_for_state("waiting")
        sandbox.run_cli("now")
        peak_rss = int(process.communicate(timeout=90)[1].split()[-1])
    assert (process.returncode, peak_rss * (1 if sys.platform == "darwin" else 1024) < 100 << 20) == (0, True)
    assert [len(event.get("text", "")) for event in json.loads(Path(output_file.name).read_text())] == [10**7] * 20 + [
        0
    ]
