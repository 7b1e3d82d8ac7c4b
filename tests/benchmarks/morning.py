"""`report` with large transcripts, and the dashboard's start and idle cost."""

import os
import sys
import time
from unittest import mock

from store.fixtures import clear_path_caches

from benchmarks.timing import measure_median_ms, measure_ms, print_result
from claude_restarter.monitor.report import archive_sessions
from claude_restarter.monitor.views import build_view
from claude_restarter.policy.state import Status
from claude_restarter.policy.timeline import Activity
from support.night import build_session, create_commit, create_night, write_transcript
from support.records import build_answer, build_record, build_tool_records
from support.sandbox import Sandbox

IDLE_SECONDS = 30
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
"""


def write_large_transcript(record, megabyte_count):
    """Each megabyte has 20 edits, each beside a tool result of 50 KB. All of it is inside the period."""
    at = time.time() - 3600
    output = build_record("user", [{"type": "tool_result", "tool_use_id": "x", "content": "a line\n" * 6250}], at)
    path = write_transcript(record)
    with path.open("ab") as file:
        for index in range(20 * megabyte_count):
            file.write(build_tool_records(at, "Edit", {"file_path": f"{record.cwd}/{index % 300}.py"}) + output)
        file.write(build_answer(at))
    return path


def benchmark_report(sandbox, round_count):
    for session_count, megabyte_count in [(1, 1), (10, 500), (100, 50)]:
        sandbox.query_database("DELETE FROM archive")
        source = None
        for index in range(session_count):
            record = build_session(
                f"{index:04}", f"project{index}", Status(), [(5, Activity.WAITING), (2, Activity.RESUMED)]
            )
            create_commit(record.cwd, "a commit", time.time() - 3600)
            archive_sessions([build_view(record, 0, updated_at=time.time())])
            if source:  # Links spare the disk, and the page cache would hold separate files as well.
                path = write_transcript(record)
                path.unlink()
                path.hardlink_to(source)
            source = source or write_large_transcript(record, megabyte_count)
        elapsed_ms = measure_median_ms(round_count, sandbox.run_cli, "report")
        megabytes = sandbox.run_command(sys.executable, "-c", PEAK_MEMORY_SCRIPT, "claude-restarter", "report").stdout
        print_result(
            f"report, {session_count} sessions of {megabyte_count} MB", f"{elapsed_ms:.0f} ms, {int(megabytes)} MB"
        )


def benchmark_dashboard(sandbox):
    with create_night():
        terminal = sandbox.open_terminal()
        terminal.send_keys("claude-restarter dashboard")
        start_ms = measure_ms(lambda: (terminal.run_tmux("send-keys", "Enter"), terminal.wait_for_text("Do NOT merge")))
        (process,) = sandbox.find_processes(lambda each: each.cmdline()[-1:] == ["dashboard"])
        time.sleep(2)
        cpu_seconds = sum(process.cpu_times()[:2])
        time.sleep(IDLE_SECONDS)
        idle_ms = (sum(process.cpu_times()[:2]) - cpu_seconds) * 60_000 / IDLE_SECONDS
        megabytes = process.memory_info().rss >> 20
        print_result(
            "dashboard, 4 sessions", f"{start_ms:.0f} ms to start; idle {idle_ms:.0f} ms a minute, {megabytes} MB"
        )


def run_benchmarks(round_count):
    with Sandbox() as sandbox, mock.patch.object(os, "environ", sandbox.env):
        clear_path_caches()
        benchmark_report(sandbox, round_count)
        benchmark_dashboard(sandbox)
    clear_path_caches()
