"""Creates sandboxes with the fake Claude Code, and starts sessions in them."""

import json
import time
from contextlib import contextmanager
from pathlib import Path

from support.sandbox import Sandbox

TESTS_DIRECTORY = str(Path(__file__).resolve().parents[1])


@contextmanager
def create_fake_claude_sandbox(limit_seconds=7200, **config):
    with Sandbox() as sandbox:
        sandbox.write_executable(
            "claude",
            f"import sys; sys.path.append({TESTS_DIRECTORY!r})\nfrom benchmarks.fake_claude import main; main()",
        )
        sandbox.write_file(".claude-restarter.json", json.dumps({"marginSeconds": 0, "keepAwake": False} | config))
        for directory in ("sessions", "projects/x"):
            (sandbox.home / ".claude" / directory).mkdir(parents=True)
        sandbox.run_cli("install")
        sandbox.env["RESET"] = str(int(time.time()) + limit_seconds)
        yield sandbox


def start_sessions(sandbox, session_count):
    """Start `session_count` sessions, and return their records once all are waiting."""
    for _ in range(session_count):
        sandbox.open_terminal().send_line("claude")
    return wait_until_all_waiting(sandbox, session_count)


def wait_until_all_waiting(sandbox, session_count):
    """Return the records of the waiting sessions, once there are `session_count`."""
    select = "SELECT data FROM sessions WHERE lifecycle = 'open' AND json_extract(data, '$.status.state') = 'waiting'"
    sandbox.wait_until(lambda: len(sandbox.query_database(select)) == session_count)
    return [json.loads(data) for (data,) in sandbox.query_database(select)]
