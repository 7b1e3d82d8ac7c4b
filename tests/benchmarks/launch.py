"""The launch overhead relative to plain `claude`, and its lower bound for any Python implementation."""

import os
import select
import shlex
import statistics
import sys
import time
from contextlib import ExitStack

from benchmarks.npm_comparison import ComparisonRow, create_tool_sandbox

TARGET_RATIO = 0.45
PYTHON_EXEC_COMMAND = [sys.executable, "-ESP", "-c", "import posix, sys; posix.execv(sys.argv[1], sys.argv[1:])"]
BASELINE_LABELS = {
    "python": "floor: Python starts and execs",
    "python and tmux": "floor: the same, then a new tmux server",
    "python in pane": "floor: the same, with a Python in the pane too",
    "disabled": "disabled",
}
LAUNCH_MODES = {
    "outside tmux": ("", False, ["python", "python and tmux", "python in pane", "disabled"]),
    "inside tmux": ("", True, ["python"]),
    "-p": ("-p hello", False, ["python"]),
}


def define_baseline_function(sandbox, *prefix):
    """Define `claude` as a minimal Python that execs `prefix`, followed by the path of the fake Claude Code."""
    command = shlex.join(map(str, [*PYTHON_EXEC_COMMAND, *prefix, sandbox.bin_directory / "claude"]))
    with (sandbox.home / ".bashrc").open("a") as file:
        file.write(f'claude() {{ {command} "$@"; }}\n')


def measure_launch_ms(sandbox, arguments, in_tmux):
    """Return the milliseconds from the shell's call to the first statement of a fake Claude Code."""
    trigger_fd, started_fd = (os.open(sandbox.root / name, os.O_RDWR) for name in ("go", "started"))
    terminal = sandbox.open_terminal(in_tmux=in_tmux)
    terminal.send_line(f'read -r <"$TMPDIR/go"; claude {arguments}')
    start_time = time.perf_counter()
    os.write(trigger_fd, b"\n")
    assert select.select([started_fd], [], [], 10)[0], terminal.capture_screen()
    elapsed_seconds = time.perf_counter() - start_time
    time.sleep(0.3)
    sandbox.kill_processes()
    os.close(trigger_fd)
    os.close(started_fd)
    return elapsed_seconds * 1000


def measure_rows(npm_cli, round_count):
    with ExitStack() as stack:
        sandboxes = {
            tool: stack.enter_context(create_tool_sandbox(tool, npm_cli))
            for tool in ("plain", "npm", "ours", *BASELINE_LABELS)
        }
        for sandbox in sandboxes.values():
            sandbox.write_executable("claude", '#!/bin/sh\necho >"$TMPDIR/started"\nexec sleep 5\n')
            os.mkfifo(sandbox.root / "go")
            os.mkfifo(sandbox.root / "started")
        define_baseline_function(sandboxes["python"])
        # tmux runs a single argument through a shell, and several arguments directly.
        for tool, pane_command in [("python and tmux", ["/bin/sh"]), ("python in pane", PYTHON_EXEC_COMMAND)]:
            define_baseline_function(
                sandboxes[tool], sandboxes[tool].bin_directory / "tmux", "-f", os.devnull, "new-session", *pane_command
            )
        for mode, (arguments, in_tmux, baselines) in LAUNCH_MODES.items():
            # The tools are interleaved, so that a load spike affects all of them equally.
            tools = ["plain", "npm", "ours", *baselines]
            samples = [
                [measure_launch_ms(sandboxes[tool], arguments, in_tmux) for tool in tools] for _ in range(round_count)
            ]
            plain_ms, npm_ms, restarter_ms, *baseline_medians = map(statistics.median, zip(*samples, strict=True))
            yield ComparisonRow(
                f"launch, {mode} (ms over plain)", npm_ms - plain_ms, restarter_ms - plain_ms, TARGET_RATIO
            )
            for tool, baseline_ms in zip(baselines, baseline_medians, strict=True):
                yield ComparisonRow(f"  {BASELINE_LABELS[tool]}", npm_ms - plain_ms, baseline_ms - plain_ms)
