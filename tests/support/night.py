"""A made-up night in the store of the current HOME, for tests and screenshots of `status`, `report` and `dashboard`."""

import os
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager
from copy import replace
from pathlib import Path

from claude_restarter import paths
from claude_restarter.claude.stops import Stop, StopCause
from claude_restarter.claude.usage import Account, Reading, Window, WindowKind
from claude_restarter.formatting import format_iso_time
from claude_restarter.monitor import control
from claude_restarter.policy.reasons import Event, Reason, SessionState
from claude_restarter.policy.state import (
    TASK_MESSAGE_ID,
    Dependency,
    PendingResume,
    QueuedMessage,
    Scheduled,
    Status,
)
from claude_restarter.policy.timeline import Activity, Mark
from claude_restarter.store import messages, quota, sessions
from claude_restarter.store.records import HistoryEntry, InstanceInfo, SessionRecord, Task
from claude_restarter.tmux import PaneTarget
from support.records import build_answer, build_prompt, build_tool_records

HOUR = 3600
QUESTION = "The invoice table is split, and 41 tests pass.\n\nI am blocked: which database should staging use?"


def build_session(session_id, name, status, marks, **fields):
    """Return a record in ~/src/NAME. `marks` has the hours ago at which each activity began."""
    now, directory = time.time(), Path.home() / "src" / name
    directory.mkdir(parents=True, exist_ok=True)
    timeline = tuple(Mark(now - hours * HOUR, activity) for hours, activity in marks)
    events = {Activity.WAITING: Event.WAITING, Activity.RESUMED: Event.RESUMED, Activity.IDLE: Event.FINISHED}
    history = [
        HistoryEntry(events[m.activity], m.at, StopCause.FIVE_HOUR_LIMIT) for m in timeline if m.activity in events
    ]
    defaults = {
        "target": PaneTarget("tmux", "/nonexistent/tmux", 1, "%0", "/dev/null", True),
        "conversation_id": f"{session_id}0000-0000-4000-8000-000000000000",
        "instance": InstanceInfo(None, False, now, True),
        "history": tuple(history),
    }
    return SessionRecord(
        id=session_id, cwd=str(directory), name=name, pid=None, started_at=now - 10 * HOUR, status=status,
        timeline=timeline, **defaults | fields,
    )  # fmt: skip


def write_transcript(record, *lines):
    path = Path.home() / ".claude" / "projects" / record.name / f"{record.conversation_id}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(lines))
    return path


def create_commit(directory, subject, at, *options):
    date = f"@{int(at)} +0000"
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.test"]
    environment = {"PATH": os.environ["PATH"], "GIT_COMMITTER_DATE": date, "GIT_AUTHOR_DATE": date}
    for arguments in (["init", "-q"], [*identity, "commit", "-q", "--allow-empty", "-m", subject, *options]):
        subprocess.run(["git", *arguments], cwd=directory, env=environment, check=True)


@contextmanager
def create_night():
    """Store four sessions, and yield their records by name. They count as monitored inside the block."""
    now = time.time()
    night = [(9, Activity.WORKING), (8.2, Activity.WAITING), (4.6, Activity.RESUMED)]
    stop = Stop(StopCause.FIVE_HOUR_LIMIT, now - 0.5 * HOUR, now + 0.4 * HOUR)
    task = Task(QueuedMessage(TASK_MESSAGE_ID, "", now, after=Dependency("3f2a", None, "api")))
    check_failure = Status(SessionState.NEEDS_USER, Reason.CHECK_FAILED, subject="1")
    records = [
        build_session("91c0", "shop", check_failure, [*night, (3.9, Activity.BLOCKED)]),
        build_session(
            "3f2a", "api", Status(SessionState.WAITING, None, stop.resets_at + 120), [*night, (0.5, Activity.WAITING)],
            pending_resume=PendingResume(stop, Scheduled(), stop.at, stop.at),
        ),
        build_session(
            "c41d", "site", Status(SessionState.WAITING, Reason.DEPENDENCY, subject="api"), [(8, Activity.WAITING)],
            task=task, target=None, history=(),
        ),
        build_session("77e1", "billing", Status(), [*night, (2.3, Activity.IDLE)], is_complete=True),
    ]  # fmt: skip
    shop, api, site, billing = records
    with ExitStack() as stack:
        for record in records:
            stack.enter_context(closing(control.open_channel(record.id)))
            sessions.save_record(record)
        messages.add_messages(
            shop.conversation_id, messages.create_messages(["open a PR", "deploy it"], None, "pytest -q")
        )
        messages.add_messages(api.conversation_id, messages.create_messages(["/compact"]))
        messages.add_messages(site.conversation_id, messages.create_messages(["update the API docs"]))
        _write_work(shop, api, billing, now)
        _write_readings(records, now)
        _write_logs(now)
        yield {record.name: record for record in records}


def _write_work(shop, api, billing, now):
    at = now - 4 * HOUR
    edits = [
        build_tool_records(at, "Edit", {"file_path": f"{billing.cwd}/{name}"}) for name in ("invoice.py", "db/0007.sql")
    ]
    denial = build_tool_records(at, "Bash", {"command": "psql"}, is_error=True, toolDenialKind="permission-rule")
    write_transcript(billing, build_prompt(at), *edits, denial, build_answer(at, QUESTION))
    write_transcript(
        shop,
        build_tool_records(at, "Write", {"file_path": f"{shop.cwd}/cart.py"}),
        build_answer(at, "3 tests FAIL. Do NOT merge this."),
    )
    write_transcript(api, build_answer(at, "The v2 routes are in place. Next: pagination."))
    create_commit(billing.cwd, "Before the night", now - 10 * HOUR)
    create_commit(billing.cwd, "Split the invoice table", at)
    create_commit(api.cwd, "Add the v2 routes", at)
    create_commit(shop.cwd, "Before the night", now - 10 * HOUR)


def _write_readings(records, now):
    readings = []
    for index in range(1, 101):
        at, record = now - 0.5 * HOUR - (100 - index) * 0.041 * HOUR, records[[0, 1, 3, 3, 1, 3][index % 6]]
        five_hour = Window(WindowKind.FIVE_HOUR, index, now + 0.4 * HOUR)
        weekly = Window(WindowKind.SEVEN_DAY, 44 + index // 8, now + 60 * HOUR)
        readings.append(Reading(at, record.conversation_id, record.cwd, record.name, 0.1, (five_hour, weekly)))
    earlier = [
        replace(
            readings[0], at=now - hours * HOUR, cost_usd=0, windows=(replace(weekly, used_percent=48 - hours * 0.45),)
        )
        for hours in range(100, 9, -5)
    ]
    quota.save_readings([(Account(str(Path.home() / ".claude"), "anthropic"), earlier + readings)], now)


def _write_logs(now):
    entries = [
        (8.2, "91c0", "stopped: 5-hour limit"),
        (4.6, "91c0", "resumed after the stop (5-hour limit)"),
        (3.9, "91c0", "needs-user: its check failed with exit status 1"),
        (2.3, "77e1", "finished"),
        (0.5, "3f2a", "stopped: 5-hour limit"),
    ]
    for hours, session_id, text in entries:
        with (paths.make_private_directory(paths.get_log_directory()) / f"{session_id}.log").open("a") as file:
            print(format_iso_time(now - hours * HOUR, None), session_id, text, file=file)
