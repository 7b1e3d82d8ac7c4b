"""Every command that reads sessions, at the usual size and with 30 live and 30,000 old sessions."""

import os
import select
import sys
import termios
import time
from functools import partial

from benchmarks.history import copy_record
from benchmarks.sessions import create_fake_claude_sandbox, start_sessions
from benchmarks.timing import measure_ms, print_median
from benchmarks.usage import import_readings

COMMANDS = [
    "--version", "--help", "status", "status --json", "usage", "usage --short", "then --list", "order", "reserve",
    "message", "report", "enable", "install",
]  # fmt: skip
SCREENS = [("status", b"From the logs"), ("dashboard", b"waiting")]
SIZES = [(5, 30), (30, 30_000)]  # Live sessions, and old ones.
LIBRARY_IMPORTS = "import click, json, msgspec, platformdirs, sqlite3, zoneinfo"


def measure_on_terminal_ms(sandbox, command, expected_output):
    """Return the milliseconds until `command` has written `expected_output` to a terminal."""
    master_fd, slave_fd = os.openpty()
    termios.tcsetwinsize(slave_fd, (50, 120))
    output, start_time = b"", time.perf_counter()
    process = sandbox.start_process("claude-restarter", command, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd)
    while expected_output not in output:
        assert select.select([master_fd], [], [], 60)[0], output
        output += os.read(master_fd, 1 << 16)
    elapsed_ms = (time.perf_counter() - start_time) * 1000
    process.kill()
    process.wait()
    os.close(master_fd)
    os.close(slave_fd)
    return elapsed_ms


def measure_changes_ms(sandbox, session_id):
    """Queue a message for the waiting session `session_id`, cancel its wait, and resume it."""
    commands = {"then": ["-s", session_id, "run the tests"], "cancel": [session_id], "now": [session_id]}
    samples = {name: measure_ms(sandbox.run_cli, name, *arguments) for name, arguments in commands.items()}
    sandbox.wait_until(lambda: not sandbox.count_queues())
    return samples


def run_benchmarks(round_count):
    for live_count, old_count in SIZES:
        with create_fake_claude_sandbox() as sandbox:
            sandbox.run_cli("run", "work")
            copy_record(sandbox, "ended", old_count - 1)
            # They are older than the period of `report`, and newer than their expiry.
            sandbox.query_database("UPDATE sessions SET updated_at = updated_at - 2 * 86400")
            import_readings(sandbox, 8)
            records, scenario = start_sessions(sandbox, live_count), f"{live_count} live, {old_count:,} old"
            measure_floor_ms = partial(measure_ms, sandbox.run_command, sys.executable, "-c", LIBRARY_IMPORTS)
            # The commands take turns, so that a load spike affects all equally.
            rounds = [
                {"floor: Python and the libraries": measure_floor_ms()}
                | {line: measure_ms(sandbox.run_cli, *line.split()) for line in COMMANDS}
                | {f"{name} on a terminal": measure_on_terminal_ms(sandbox, name, text) for name, text in SCREENS}
                | measure_changes_ms(sandbox, record["id"])
                for record in records[:round_count]
            ]
            for name in rounds[0]:
                print_median(f"{name}, {scenario}", [samples[name] for samples in rounds])
