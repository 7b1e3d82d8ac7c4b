"""The view model of `status`, `report` and `dashboard`: a session, a log line and a queued message in words."""

import os
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from copy import replace

from msgspec import Struct

from claude_restarter import paths
from claude_restarter.claude.work import has_question
from claude_restarter.cli.parsing import format_future_time
from claude_restarter.formatting import format_iso_time, format_short_time
from claude_restarter.monitor.resumability import ResumeChecker
from claude_restarter.monitor.texts import build_json_object, split_history
from claude_restarter.monitor.views import SessionView
from claude_restarter.monitor.work import load_last_answer
from claude_restarter.policy.reasons import Event, Reason, SessionState
from claude_restarter.policy.state import QueuedMessage
from claude_restarter.store import logs
from claude_restarter.system.console import get_local_zone

MAX_SHOWN_LENGTH = 200
QUESTION_TEXT = "its last answer has a question"


class SessionSummary(Struct, frozen=True):
    """A session with its `events` since it last finished, and its `next_step`, which ends in the command that helps."""

    view: SessionView
    directory: str
    events: list[str]
    next_step: str


class LogLine(Struct, frozen=True):
    """A line of a log, with its local time and its session's label."""

    time: str
    label: str
    text: str


def summarize_sessions(views: Sequence[SessionView]) -> list[SessionSummary]:
    """Return the summary of each of `views`."""
    now, zone, home = time.time(), get_local_zone(), os.path.expanduser("~")
    records = [view.record for view in views if view.record and view.state is SessionState.INTERRUPTED]
    checker = ResumeChecker() if records else None
    hints = {record.id: checker.format_hint(record) for record in records if checker}
    result = []
    for view in views:
        is_closed = view.is_exited or (view.state is SessionState.ENDED and not view.is_headless)
        hint = _format_reopen_command(view) if is_closed else hints.get(view.id) or _format_question_hint(view)
        directory = paths.abbreviate_path(view.cwd or "", home)
        result.append(SessionSummary(view, directory, *split_history(view, now, zone, hint)))
    return result


def sort_sessions(views: Iterable[SessionView]) -> list[SessionView]:
    """Return `views` with those that need the user first, and those that have ended last."""
    return sorted(views, key=lambda view: (not view.needs_user, view.state is SessionState.ENDED))


def build_status_object(view: SessionView) -> dict[str, object]:
    """Return the keys of a session in `status --json`."""
    zone = get_local_zone()
    history = [{"event": entry.event.value, "time": format_iso_time(entry.at, zone)} for entry in view.history]
    return build_json_object(view, zone) | {"history": history}


def parse_log_lines(lines: Iterable[str], views: Iterable[SessionView]) -> list[LogLine]:
    """Return `lines`, each under the name of its session if that is one of `views` and has one."""
    now, zone, labels = time.time(), get_local_zone(), {view.id: view.label for view in views}
    ambiguous_labels = {label for label, count in Counter(labels.values()).items() if count > 1}
    result = []
    for at, session_id, text in map(logs.split_line, lines):
        label = labels.get(session_id, session_id)
        label = f"{label} {session_id}" if label in ambiguous_labels else label
        result.append(LogLine(format_short_time(at, now, zone) if at else "", label, text))
    return result


def format_queued_message(message: QueuedMessage) -> str:
    """Return the start of `message`, after its preconditions."""
    return ": ".join(filter(None, [format_preconditions(message), _shorten_text(message.text)]))


def format_preconditions(message: QueuedMessage) -> str:
    """Return the dependency, the time and the check of `message`; empty if it has none."""
    conditions = [f"once {message.after.label} has finished"] if message.after else []
    conditions += (
        [f"at {format_future_time(message.due_at)}"] if message.due_at and message.due_at > time.time() else []
    )
    conditions += [f"if `{_shorten_text(message.check)}`"] if message.check else []
    return ", ".join(conditions)


def format_task(view: SessionView) -> str | None:
    """Return when the task of `view` starts, with the prompt of a `run`; None if it is no task, or has no condition."""
    if view.record is None or (task := view.record.task) is None:
        return None
    text = format_queued_message(replace(task.message, text=task.prompt or ""))
    return f"The task starts {text}" if format_preconditions(task.message) else None


def _format_question_hint(view: SessionView) -> str | None:
    """Unattended work that ends with a question has only seemed to finish."""
    if view.is_over or not (view.has_finished and view.record and view.record.last_event is Event.FINISHED):
        return None
    command = f" · claude-restarter attach {view.id}" if view.can_attach else ""
    return QUESTION_TEXT + command if has_question(load_last_answer(view.record)) else None


def _format_reopen_command(view: SessionView) -> str | None:
    if view.conversation_id is None or view.status.reason is Reason.TASK_REMOVED:
        return None
    directory = paths.abbreviate_path(view.cwd or "")
    is_in_home = directory.startswith("~/")
    quoted_directory = f"~/{shlex.quote(directory[2:])}" if is_in_home else shlex.quote(view.cwd or "")
    return f"cd {quoted_directory} && claude --resume {view.conversation_id}"


def _shorten_text(text: str) -> str:
    return text if len(text) <= MAX_SHOWN_LENGTH else f"{text[:MAX_SHOWN_LENGTH]}…"
