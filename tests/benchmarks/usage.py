"""`usage` and `status` with a year of readings, and `usage` against ccusage with 1 GB of transcripts."""

import json
import os
import statistics
import time
import uuid
from itertools import batched
from shutil import which
from types import SimpleNamespace
from unittest.mock import patch

from store.fixtures import clear_path_caches

from benchmarks.npm_comparison import ComparisonRow
from benchmarks.timing import benchmark_command, measure_ms
from claude_restarter.monitor import readings
from support.readings import build_reading, write_readings
from support.records import build_metadata_record, build_record
from support.sandbox import Sandbox

CCUSAGE_PACKAGE = "ccusage@20.0.24"
TARGET_RATIO = 0.1
DAY_SECONDS = 86400
READING_INTERVAL_SECONDS = 120
READINGS_PER_FILE = 360
WINDOW_SECONDS = {"five_hour": 5 * 3600, "seven_day": 7 * DAY_SECONDS}
TRANSCRIPT_COUNT, TRANSCRIPT_BYTES, TRANSCRIPT_DAYS = 200, 5_000_000, 30
TOOL_RESULT_TEXT = "def add(left, right):\n    return left + right\n" * 80


def build_steady_reading(at):
    """Return a reading at `at` from an account that uses 80% of each window at a constant rate."""
    windows = {
        kind: (round(80 * (at % seconds) / seconds), at - at % seconds + seconds)
        for kind, seconds in WINDOW_SECONDS.items()
    }
    return build_reading(at, **windows)


def import_readings(sandbox, day_count):
    """Have the product import `day_count` days of readings, each file at the time of its last reading."""
    now = int(time.time())
    reading_times = range(now - day_count * DAY_SECONDS, now + 1, READING_INTERVAL_SECONDS)
    clear_path_caches()
    with patch.object(os, "environ", sandbox.env):
        for times in batched(reading_times, READINGS_PER_FILE, strict=False):
            write_readings(sandbox, *map(build_steady_reading, times), name=str(uuid.uuid4()))
            with patch.object(readings, "time", SimpleNamespace(time=lambda at=times[-1]: at)):
                readings.import_readings()
    clear_path_caches()
    assert "weekly" in sandbox.run_cli("usage", "--short").stdout


def run_benchmarks(round_count):
    with Sandbox() as sandbox:
        sandbox.run_cli("install")
        import_readings(sandbox, 365)
        ((row_count,),) = sandbox.query_database("SELECT count(*) FROM readings")
        for command_line in ("usage", "usage --short", "status"):
            benchmark_command(sandbox, command_line, f"a year of readings ({row_count:,} kept)", round_count)


def build_exchange(at, conversation_id):
    """Return the transcript lines of one tool call and its result."""
    key = uuid.uuid4().hex
    tokens = {
        "input_tokens": 9,
        "output_tokens": 200,
        "cache_creation_input_tokens": 900,
        "cache_read_input_tokens": 9000,
    }
    message = {"id": f"msg_{key}", "role": "assistant", "model": "claude-sonnet-4-5", "usage": tokens}
    call = {"type": "tool_use", "id": f"toolu_{key}", "name": "Read", "input": {"file_path": "/work/add.py"}}
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": TOOL_RESULT_TEXT}
    fields = {"sessionId": conversation_id, "cwd": "/work", "version": "2.1.361"}
    lines = [
        build_record("assistant", [call], at, message, requestId=f"req_{key}", **fields),
        build_record("user", [result], at, {"role": "user"}, **fields),
    ]
    # ccusage matches Claude Code's exact format: no spaces, and timestamps in UTC with milliseconds.
    timestamp = time.strftime("%FT%T.000Z", time.gmtime(at))
    return "".join(
        f"{json.dumps(json.loads(line) | {'timestamp': timestamp}, separators=(',', ':'))}\n" for line in lines
    )


def write_transcripts(sandbox):
    """Write consecutive conversations that end now, and return the ID of the last."""
    now, duration_seconds = time.time(), TRANSCRIPT_DAYS * DAY_SECONDS / TRANSCRIPT_COUNT
    for index in range(TRANSCRIPT_COUNT):
        conversation_id, end_time = str(uuid.uuid4()), now - (TRANSCRIPT_COUNT - 1 - index) * duration_seconds
        exchange_count = TRANSCRIPT_BYTES // len(build_exchange(now, conversation_id)) + 1
        times = (end_time - duration_seconds * step / exchange_count for step in reversed(range(exchange_count)))
        content = "".join(build_exchange(at, conversation_id) for at in times).encode()
        title = build_metadata_record("custom-title", customTitle=f"task {index}")
        path = sandbox.write_file(f".claude/projects/-work{index % 10}/{conversation_id}.jsonl", title + content)
        os.utime(path, (end_time, end_time))
    return conversation_id


def run_ccusage(sandbox, ccusage_cli, *arguments):
    result = sandbox.run_command(ccusage_cli, "blocks", "--active", "--offline", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def measure_rows(ccusage_cli, round_count):
    with Sandbox() as sandbox:
        (sandbox.bin_directory / "node").symlink_to(which("node"))
        sandbox.run_cli("install")
        conversation_id = write_transcripts(sandbox)
        import_readings(sandbox, TRANSCRIPT_DAYS)
        (block,) = json.loads(run_ccusage(sandbox, ccusage_cli, "--json"))["blocks"]
        assert block["totalTokens"], "ccusage has not counted the transcripts"
        samples = []
        for _ in range(round_count):  # Each `usage` has a new reading to import, as while a session works.
            write_readings(sandbox, build_steady_reading(time.time()), name=conversation_id)
            samples.append((measure_ms(run_ccusage, sandbox, ccusage_cli), measure_ms(sandbox.run_cli, "usage")))
    ccusage_ms, restarter_ms = map(statistics.median, zip(*samples, strict=True))
    yield ComparisonRow("usage against ccusage, 1 GB of transcripts (ms)", ccusage_ms, restarter_ms, TARGET_RATIO)
