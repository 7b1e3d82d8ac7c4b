import os
import re
import time

import pytest

from claude_restarter import paths
from claude_restarter.store import logs

pytestmark = pytest.mark.usefixtures("state_directory")


def test_logs_are_private_rotated_and_deleted_after_30_days(sandbox):
    for number in range(2000):
        logs.append_line("busy", f"{number} \x1b[31m{'x' * 200}")
    logs.append_line("old", "expired")
    directory = paths.get_log_directory()
    os.utime(directory / "old.log", (0, time.time() - 31 * 86400))
    sandbox.run_cli("enable")
    assert sorted(path.name for path in directory.iterdir()) == ["busy.log", "busy.log.1"]
    assert all(path.stat().st_size < logs.MAX_LOG_BYTES + 300 for path in directory.iterdir())
    assert not any(
        path.stat().st_mode & 0o077 for path in (paths.get_state_directory(), directory, *directory.iterdir())
    )
    assert " busy 1999 \\x1b[31m" in sandbox.run_cli("status").stdout.splitlines()[-1]


def test_status_follow_prints_appended_lines(sandbox):
    logs.append_line("one", "first")
    output = sandbox.start_process("claude-restarter", "status", "--follow").stdout
    assert any("one first" in line for line in output)
    logs.append_line("two", "second")
    timestamp, text = output.readline().split(" ", 1)
    assert text == "two second\n" and re.fullmatch(r"\d\d:\d\d", timestamp)


def test_banner_logged_by_release_1_0_is_not_shown(sandbox):
    logs.append_line("3f2a", 'request refused: "API Error: 400 key sk-made-up"')
    assert sandbox.run_cli("status").stdout.endswith("3f2a request refused\n")


def test_lines_are_in_time_order_across_utc_offset_change():
    lines = ["2026-10-25T01:50:00+01:00 a 1", "2026-10-25T01:10:00+00:00 b 2", "2026-10-25T01:20:00+00:00 a 3"]
    follower, directory = logs.LogFollower(), paths.make_private_directory(paths.get_log_directory())
    (directory / "a.log").write_text(f"{lines[0]}\n{lines[2]}\n")
    (directory / "b.log").write_text(f"{lines[1]}\n")
    assert logs.read_last_lines(8, excluded_ids=()) == follower.read_new_lines() == lines
