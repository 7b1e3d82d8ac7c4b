"""The cost of large transcripts and streams, and the resume latency at a reset."""

import subprocess
import time
from contextlib import suppress

import psutil

from benchmarks.sessions import create_fake_claude_sandbox, start_sessions
from benchmarks.timing import print_result
from support.records import build_prompt

FAKE_STREAMING_CLAUDE = """
import json, sys
line = json.dumps({"type": "assistant", "message": {"content": "x" * int(sys.argv[3])}}).encode() + b"\\n"
block = line * max(1, 100_000 // len(line))
for _ in range(int(sys.argv[4]) // len(block)):
    sys.stdout.buffer.write(block)
"""


def benchmark_shared_reset(session_count):
    with create_fake_claude_sandbox(limit_seconds=5 + session_count, pollIntervalSeconds=60) as sandbox:
        start_sessions(sandbox, session_count)
        sandbox.wait_until(lambda: sandbox.read_log().count("resumed after") == session_count, 600)
        key_events = [line.split() for line in (sandbox.home / "keys").read_text().splitlines()]
        latency_seconds = float(key_events[0][0]) - int(sandbox.env["RESET"])
        print_result("first key after reset plus margin, polling every 60 s", f"{latency_seconds:.3f} s")
        recipient_pids = [pid for _, pid, is_enter in key_events if is_enter == "True"]
        print_result(
            f"messages sent to {session_count} sessions that share a reset",
            f"{len(recipient_pids)}, to {len(set(recipient_pids))} sessions",
        )


def benchmark_large_transcript(megabytes, columns):
    with create_fake_claude_sandbox(pollIntervalSeconds=1) as sandbox:
        with sandbox.write_file(".claude/projects/x/big.jsonl", "").open("wb") as file:
            file.writelines([build_prompt(1, "x" * 20_000_000)] * (megabytes // 20))
        terminal = sandbox.open_terminal(columns=columns)
        start_time = time.perf_counter()
        terminal.send_line("claude --session-id big")
        sandbox.wait_until(
            lambda: any(
                record["pending_resume"] and record["pending_resume"]["stop"]["is_recorded"]
                for record in sandbox.read_records()
            )
        )
        elapsed_seconds, rss_mb = time.perf_counter() - start_time, sandbox.find_monitors()[0].memory_info().rss / 1e6
        print_result(
            f"limit seen, {megabytes} MB transcript, {columns} columns", f"{elapsed_seconds:.1f} s, {rss_mb:.0f} MB"
        )


def benchmark_large_stream(megabytes, line_length):
    with create_fake_claude_sandbox() as sandbox:
        sandbox.write_executable("claude", FAKE_STREAMING_CLAUDE)
        command = f"claude {line_length} {megabytes * 10**6} -p --output-format stream-json"
        start_time, peak_rss_bytes = time.perf_counter(), 0
        shell = sandbox.start_process(*sandbox.build_shell_command(command), stdout=subprocess.DEVNULL)
        while shell.poll() is None:
            with suppress(psutil.Error):
                peak_rss_bytes = max(
                    [peak_rss_bytes, *(child.memory_info().rss for child in psutil.Process(shell.pid).children())]
                )
            time.sleep(0.02)
        assert shell.returncode == 0
        elapsed_seconds = time.perf_counter() - start_time
        print_result(
            f"{megabytes} MB of stream-json, {line_length:,} bytes a line",
            f"{elapsed_seconds:.1f} s, {peak_rss_bytes / 1e6:.0f} MB",
        )


def run_benchmarks(_round_count):
    benchmark_large_transcript(0, 100)
    benchmark_large_transcript(500, 500)
    for megabytes, line_length in [(1, 500), (1000, 500), (1000, 20_000_000)]:
        benchmark_large_stream(megabytes, line_length)
    benchmark_shared_reset(10)
