"""The hook, `then`, `start`, adoption and `resume --all`, at typical scale and at ten times that."""

import json
import math
import os
import subprocess
import sys
import time

from benchmarks.sessions import create_fake_claude_sandbox, start_sessions, wait_until_all_waiting
from benchmarks.timing import benchmark_command, measure_ms, print_median
from support.sandbox import Sandbox


def get_slow_rounds(round_count):
    return range(math.ceil(round_count / 4))


def start_hook(sandbox, pid):
    """Start the hook as the Claude Code process `pid` would at a limit."""
    hooks = json.loads((sandbox.home / ".claude/skills/restarter/hooks/hooks.json").read_text())
    (entry,) = hooks["hooks"]["StopFailure"][0]["hooks"]
    environment = sandbox.env | {"CLAUDE_PID": str(pid), "CLAUDE_CODE_ENTRYPOINT": "cli"}
    return sandbox.start_process(entry["command"], *entry["args"], env=environment, stdout=subprocess.DEVNULL)


def run_hook_until_exit(sandbox, pid):
    process = start_hook(sandbox, pid)
    assert process.communicate()[1] == "" and process.returncode == 0


def measure_hook_without_pane_ms(sandbox):
    claude = sandbox.start_process("claude")
    sandbox.wait_until((sandbox.home / f".claude/sessions/{claude.pid}.json").exists)
    elapsed_ms = measure_ms(run_hook_until_exit, sandbox, claude.pid)
    sandbox.wait_until(
        lambda: any(
            record["pid"] == claude.pid and record["status"]["state"] == "waiting" for record in sandbox.read_records()
        )
    )
    claude.terminate()
    claude.communicate()
    sandbox.wait_until(lambda: all(record["pid"] != claude.pid for record in sandbox.read_records()))
    return elapsed_ms


def benchmark_hook(round_count):
    for session_count in (1, 10):
        with create_fake_claude_sandbox() as sandbox:
            pid = start_sessions(sandbox, session_count)[0]["pid"]
            samples = [measure_ms(run_hook_until_exit, sandbox, pid) for _ in range(round_count)]
            print_median(f"hook, start to exit, with a pane, {session_count} waiting", samples)
            samples = [measure_hook_without_pane_ms(sandbox) for _ in get_slow_rounds(round_count)]
            print_median(f"hook, start to exit, with no pane, {session_count} waiting", samples)


def benchmark_then(round_count):
    for session_count, message_count in [(1, 10), (10, 100)]:
        with create_fake_claude_sandbox() as sandbox:
            records, scenario = (
                start_sessions(sandbox, session_count),
                f"{session_count} waiting, {message_count} queued in each",
            )
            for record in records:
                sandbox.run_cli("then", "-s", record["id"], *(f"do step {index}" for index in range(message_count - 1)))
            samples = []
            for _ in range(round_count):
                samples.append(measure_ms(sandbox.run_cli, "then", "-s", records[0]["id"], "run the tests"))
                sandbox.run_cli("then", "-s", records[0]["id"], "--remove", "1")
            print_median(f"then MESSAGE, {scenario}", samples)
            benchmark_command(sandbox, "then --list", scenario, round_count)


def benchmark_start(round_count):
    """Each task has 10 queued messages, and a monitor that has finished starting."""
    for task_count in (1, 100):
        with create_fake_claude_sandbox() as sandbox:
            for index in range(task_count):
                sandbox.run_cli("start", "-n", f"task{index}", "--at", "+5h", "do the first step")
                sandbox.run_cli("then", "-s", f"task{index}", *(f"do step {number}" for number in range(9)))
            scenario = f"{task_count} tasks, {10 * task_count:,} queued messages"
            commands = {"then": ["-s", "task0", "run the tests"], "start": ["--after", "task0", "update the docs"]}
            for name, arguments in commands.items():
                samples = []
                for _ in range(round_count):
                    sandbox.wait_until(lambda: all(record["instance"] for record in sandbox.read_records()))
                    time.sleep(1)
                    samples.append(measure_ms(sandbox.run_cli, name, *arguments))
                print_median(f"{name}, {scenario}", samples)


def measure_adoption_ms(session_count):
    with create_fake_claude_sandbox() as sandbox:
        terminal = sandbox.open_terminal(in_tmux=True)
        for _ in range(session_count):
            terminal.run_tmux("new-window", "-d", "env", "claude")
        sandbox.wait_until(lambda: len(list(sandbox.home.glob(".claude/sessions/*.json"))) == session_count)
        elapsed_ms = measure_ms(sandbox.run_cli, "enable")
        wait_until_all_waiting(sandbox, session_count)
        return elapsed_ms


def benchmark_adoption(round_count):
    for session_count in (1, 10):
        print_median(
            f"enable, {session_count} unwatched in panes",
            [measure_adoption_ms(session_count) for _ in get_slow_rounds(round_count)],
        )


def measure_server_start_ms(session_count):
    """Start that many tmux servers at once, each with a Python that execs the fake Claude Code, and no monitor."""
    with create_fake_claude_sandbox() as sandbox:
        command = sys.executable, "-ISc", "import os; os.execvp('claude', ['claude'])"
        start_time = time.perf_counter()
        for index in range(session_count):
            sandbox.start_process("tmux", "-S", sandbox.root / str(index), "-f", os.devnull, "new", "-d", *command)
        sandbox.wait_until(lambda: len(os.listdir(sandbox.home / ".claude/sessions")) == session_count)
        return (time.perf_counter() - start_time) * 1000


def benchmark_resume_all(round_count):
    for session_count in (3, 30):
        with create_fake_claude_sandbox() as sandbox:
            start_sessions(sandbox, session_count)
            samples = []
            for _ in get_slow_rounds(round_count):
                sandbox.kill_processes()
                sandbox.wait_until(
                    lambda: all(session["state"] == "interrupted" for session in sandbox.list_sessions())
                )
                samples.append(measure_ms(sandbox.run_cli, "resume", "--all", "--yes"))
                wait_until_all_waiting(sandbox, session_count)
            print_median(f"resume --all, {session_count} interrupted", samples)
        samples = [measure_server_start_ms(session_count) for _ in get_slow_rounds(round_count)]
        print_median("  floor: tmux and the fake Claude Code", samples)


def benchmark_slash_then(round_count):
    """From Enter until the message is in the database, in the real Claude Code."""
    for queued_count in (9, 90):
        with Sandbox() as sandbox:
            sandbox.run_cli("install")
            terminal, samples = sandbox.start_limited_claude(), []
            sandbox.run_cli("then", *(f"do step {index}" for index in range(queued_count)))
            for count in range(queued_count + 1, queued_count + 1 + min(round_count, 10)):
                terminal.send_keys("/then run the tests")
                start_time = time.perf_counter()
                terminal.run_tmux("send-keys", "Enter")
                while sandbox.query_database("SELECT count(*) FROM messages") != [(count,)]:
                    assert time.perf_counter() < start_time + 60, terminal.capture_screen()
                    time.sleep(0.005)
                samples.append((time.perf_counter() - start_time) * 1000)
                time.sleep(1)
            print_median(f"/then, {queued_count} queued", samples)
