"""CPU and memory of the processes that each tool adds, while the real Claude Code waits at a limit or works."""

import json
import os
import statistics
import time
import uuid
from contextlib import ExitStack, suppress
from itertools import product
from typing import NamedTuple

import psutil

from benchmarks.meter import ResourceMeter
from benchmarks.npm_comparison import ComparisonRow, create_tool_sandbox
from support.api import build_success_response
from support.sandbox import TASK, find_claude_executable

TOOLS = ("npm", "ours")
TOOL_CALL_INTERVAL_SECONDS = 2
WARM_UP_SECONDS = 30


class ResourceUsage(NamedTuple):
    cpu_without_tmux: float  # Both in milliseconds per minute.
    cpu: float
    rss_mb: float


def start_waiting(sandbox, terminal):
    """Make Claude Code hit a limit. Return a predicate for whether it has stayed there."""
    sandbox.api.set_usage_limit(3 * 3600)
    terminal.submit_prompt(TASK)
    terminal.wait_for_text("resets")
    return lambda: not sandbox.get_resume_messages()


def start_working(sandbox, terminal):
    """Make Claude Code call a tool periodically. Return a predicate for whether it has sustained the rate."""
    build_default_response, call_times = sandbox.api.build_response, []

    def build_response(request):
        if not request.get("tools"):
            return build_default_response(request)
        assert '"is_error": true' not in json.dumps(request["messages"][-2:])
        time.sleep(-time.monotonic() % TOOL_CALL_INTERVAL_SECONDS)
        call_times.append(time.monotonic())
        tool_call = {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": "Bash"}
        return build_success_response(request, tool_call | {"input": {"command": f"echo step {len(call_times)}"}}, {})

    sandbox.api.build_response = build_response
    terminal.submit_prompt(TASK)
    sandbox.wait_until(lambda: len(call_times) > 1)
    return lambda: len(call_times) >= 0.9 * (time.monotonic() - call_times[0]) / TOOL_CALL_INTERVAL_SECONDS


STATE_SETUPS = {"waiting": start_waiting, "working": start_working}


def find_claude_processes(processes):
    """Return the Claude Code processes in `processes`, and their descendants."""
    claude_processes = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.exe() == str(find_claude_executable().resolve()):
                claude_processes += [process, *process.children(recursive=True)]
    return claude_processes


def is_tmux(process):
    """Return whether `process` is the tmux server or the terminal's client. A monitor's client counts as the tool."""
    is_on_terminal = os.readlink(f"/proc/{process.pid}/fd/0").startswith("/dev/pts/")
    return process.name() == "tmux: server" or (process.name() == "tmux: client" and is_on_terminal)


def find_added_processes(sandbox, initial_processes):
    """Return the tool's processes and the tmux processes, excluding `initial_processes` and Claude Code."""
    tool_processes, tmux_processes, processes = [], [], sandbox.find_processes()
    claude_processes, listeners = find_claude_processes(processes), sandbox.find_listeners()
    for process in processes:
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            # Our hook, the mod's listener and its `cat` are Claude Code's descendants too.
            is_listener = process in listeners or process.parent() in listeners
            is_restarter = is_listener or "claude_restarter" in " ".join(process.cmdline())
            if process not in initial_processes and (is_restarter or process not in claude_processes):
                (tmux_processes if is_tmux(process) else tool_processes).append(process)
    assert tool_processes and len(tmux_processes) == 2, (tool_processes, tmux_processes)
    if sandbox.find_monitors():
        names = [process.name() for process in tool_processes]
        assert names.count("sh") >= 3 and "cat" in names, f"expected the watchdog and the listener in {names}"
    return tool_processes, tmux_processes


def sample_usage(meters, minutes):
    """Return the usage over `minutes` for each pair in `meters`. RSS is a median, to discount short-lived children."""
    initial_cpu_ms = {key: [meter.read_cpu_ms() for meter in pair] for key, pair in meters.items()}
    start_time = time.monotonic()
    rss_samples = {key: [] for key in meters}
    for _ in range(15):
        time.sleep(60 * minutes / 15)
        for key, pair in meters.items():
            rss_samples[key].append(sum(meter.read_rss_mb() for meter in pair))
    elapsed_minutes, usage = (time.monotonic() - start_time) / 60, {}
    for key, pair in meters.items():
        tool_cpu, tmux_cpu = (
            (meter.read_cpu_ms() - initial_ms) / elapsed_minutes
            for meter, initial_ms in zip(pair, initial_cpu_ms[key], strict=True)
        )
        usage[key] = ResourceUsage(tool_cpu, tool_cpu + tmux_cpu, statistics.median(rss_samples[key]))
    return usage


def measure_usage(npm_cli, states, minutes):
    """Return the usage for each (state, tool), measured concurrently in separate sandboxes."""
    with ExitStack() as stack:
        sandboxes, checks = {}, {}
        for state, tool in product(states, TOOLS):
            sandbox = stack.enter_context(create_tool_sandbox(tool, npm_cli))
            terminal = sandbox.open_terminal()
            sandboxes[state, tool] = sandbox, sandbox.find_processes()
            terminal.send_line("claude")
            terminal.wait_for_text("────\n❯")
            checks[state, tool] = STATE_SETUPS[state](sandbox, terminal)
        time.sleep(WARM_UP_SECONDS)
        meters = {
            key: [stack.enter_context(ResourceMeter(processes)) for processes in find_added_processes(*entry)]
            for key, entry in sandboxes.items()
        }
        usage = sample_usage(meters, minutes)
        for (state, tool), check in checks.items():
            assert check(), f"with {tool}, Claude Code was not {state} throughout"
        for state in states:
            assert [session["state"] for session in sandboxes[state, "ours"][0].list_sessions()] == [state]
        return usage


def measure_rows(npm_cli, states, minutes):
    usage = measure_usage(npm_cli, states, minutes)
    if "waiting" in states:
        npm_usage, restarter_usage = (usage["waiting", tool] for tool in TOOLS)
        yield ComparisonRow("CPU while waiting, with tmux (ms a minute)", npm_usage.cpu, restarter_usage.cpu, 0.04)
        yield ComparisonRow("  without it", npm_usage.cpu_without_tmux, restarter_usage.cpu_without_tmux)
        yield ComparisonRow(
            "resident memory while waiting, with tmux (MB)", npm_usage.rss_mb, restarter_usage.rss_mb, 0.3
        )
    if "working" in states:
        npm_usage, restarter_usage = (usage["working", tool] for tool in TOOLS)
        yield ComparisonRow(
            "CPU while working, without tmux (ms a minute)",
            npm_usage.cpu_without_tmux,
            restarter_usage.cpu_without_tmux,
            0.2,
        )
        yield ComparisonRow("  with the tmux server and client", npm_usage.cpu, restarter_usage.cpu)
