"""The text that describes a session in `status`, the status line, the log and notifications."""

import math
from collections.abc import Callable
from datetime import timedelta, tzinfo

from claude_restarter.claude.stops import StopCause, StopKind
from claude_restarter.config import Config
from claude_restarter.formatting import (
    format_duration,
    format_iso_time,
    format_rounded_duration,
    format_short_time,
    get_seconds_until_rounding_changes,
)
from claude_restarter.monitor.views import SessionView
from claude_restarter.policy.reasons import PENDING_STATES, Event, LogEvent, Reason, SessionState
from claude_restarter.policy.state import Cancelled, PendingResume, Report, Status
from claude_restarter.store.records import HistoryEntry, SessionRecord

REASON_TEMPLATES = {
    None: "{stop}",
    Reason.ESTIMATED_TIME: "{stop}, the reset time is estimated",
    Reason.AUTO_CONTINUE_FIRST: "{stop}, unless Claude Code continues first",
    Reason.STILL_ACTIVE: "{stop}, still active",
    Reason.AWAITING_ANSWER: "the message is sent; no answer yet",
    Reason.NEXT_MESSAGE: "the next message",
    Reason.RESERVE: "{stop_prefix}the {subject} window is inside your reserve",
    Reason.ORDER: "{stop_prefix}after {subject} in the order",
    Reason.SENDING_NEXT: "sending the next message",
    Reason.START_TIME: "the task",
    Reason.DEPENDENCY: "the task starts once {subject} has finished",
    Reason.KNOWN_LIMIT: "the {subject} is active",
    Reason.COMMAND_STOPPED: "a queued slash command was stopped ({subject})",
    Reason.CHECK_RUNNING: "its check is running",
    Reason.LAUNCHING: "Claude Code is starting",
    Reason.CHECK_FAILED: "its check failed with exit status {subject}",
    Reason.CHECK_TIMEOUT: "its check ran for over an hour, and was ended",
    Reason.QUEUE_CANCELLED: "the next message was cancelled by you, so the queue is paused",
    Reason.COMMAND_REFUSED: (
        "the next message is a slash command that is unknown or built in, or the plugin is not loaded;"
        " change it with claude-restarter then --edit"
    ),
    Reason.COMMAND_FAILED: "a queued slash command failed; read why in Claude Code",
    Reason.COMMAND_NEEDS_MOD: "a slash command needs the plugin, which is not loaded; run /reload-plugins there",
    Reason.DEPENDENCY_FAILED: "the task does not start, as {subject} has stopped without finishing",
    Reason.LAUNCH_FAILED: "the task could not start: {subject}",
    Reason.STARTUP_DIALOG: "Claude Code has started, but shows no input box; answer what it asks",
    Reason.PAUSED_BY_USER: "you paused the queue",
    Reason.QUEUE_IN_EDITOR: "the queue is open in an editor; it continues once that is closed",
    Reason.CANCELLED: "{stop}; cancelled by you",
    Reason.CANCELLED_WITH_COUNTDOWN: "{stop}; cancelled by you, but Claude Code's own countdown is still running",
    Reason.AUTO_CONTINUE_CANCELLED: "{stop}; you cancelled Claude Code's auto-continue",
    Reason.RESUME_INTERRUPTED: "{stop}; you interrupted the resume",
    Reason.INHERITED_STOP: "{stop}; it stopped before this session was opened",
    Reason.NOT_RETRYABLE: "{stop}; {remediation}",
    Reason.MESSAGE_IGNORED: "{stop}; Claude Code ignored the plugin's message; tell it to continue yourself",
    Reason.BLOCKED_BY_HOOK: "a UserPromptSubmit hook blocked the message; read its reason in Claude Code",
    Reason.COUNTDOWN_RUNNING: "the conversation was reopened, but its countdown still runs here; attach, and stop it",
    Reason.MAX_RETRIES: "{stop}; gave up after {limits} (maxRetries)",
    Reason.RETRY_TIMEOUT: "{stop}; gave up after {attempts} tries",
    Reason.SUPERSEDED: "the conversation was reopened, and waits there; this copy stays while it may hold a draft",
    Reason.OPEN_ELSEWHERE: "the conversation is open in another Claude Code; continue there, or close it",
    Reason.NOT_FOREGROUND: "Claude Code is suspended, or another program is in the foreground; run fg",
    Reason.NO_TMUX: "tmux does not answer",
    Reason.CONVERSATION_LOCKED: "another session has this conversation; end or cancel one of them",
    Reason.SHELL_MODE: "the input box is in shell mode; leave that mode",
    Reason.OTHER_INPUT: (
        "on screen is a box or list that does not write to the conversation; go back to the conversation"
    ),
    Reason.PERMISSION: "a permission prompt or a question is open; answer it",
    Reason.UNKNOWN_SCREEN: "on screen is a dialog, an editor or a view that is not recognised; close it",
    Reason.TURN_NOT_VISIBLE: "the end of the last turn is not visible; scroll to it, or enlarge the pane",
    Reason.DRAFT_IN_USE: "a draft is being written; it is stashed once nothing is typed for 30 s",
    Reason.BOX_IN_USE: "the input box was just cleared; it continues once nothing is typed for 5 s",
    Reason.STASH_IN_USE: "a draft is in the input box and another is stashed; send or clear the one in the box",
    Reason.STASH_HIDDEN: "a draft has a list open, which hides whether another is stashed; send or clear the draft",
    Reason.KEY_UNBOUND: "Claude Code's keybindings.json leaves no key for the next step; do it yourself, or bind one",
    Reason.KEY_UNCONFIRMED: "Claude Code has not reacted to the last key; it continues once it does",
    Reason.INPUT_NOT_DELIVERED: "the last key or message was not delivered; it is tried again",
    Reason.NOT_VERIFIED: "the message scrolls the input box and could not be read back; enlarge the pane",
    Reason.NOT_SENT: "the message is in the input box, but Enter did not send it; send it there",
    Reason.INPUT_MISMATCH: "the input box does not show the message as it was entered; send or clear it",
    Reason.PANE_TOO_SMALL: "the pane is too short to show the whole input box; enlarge it",
    Reason.MENU_UNREACHABLE: "{stop}; close the limit menu there with Esc, or it cannot be resumed",
    Reason.COUNTDOWN_UNREACHABLE: (
        "{stop}; Claude Code's own countdown would send a second message; let it run, or stop it with Esc and run now"
    ),
    Reason.MOD_NOT_LOADED: "it runs outside tmux, and the plugin is not loaded in it; run /reload-plugins there",
    Reason.CLAUDE_TOO_OLD: "outside tmux it needs Claude Code 2.1.287 or later; run claude update, and reopen it",
    Reason.RESPAWN_FAILED: "claude respawn did not start its background process with the plugin; attach to it",
    Reason.BACKGROUND_UNREACHABLE: (
        "{stop}; it was moved to the background; send it any message there, and it will wait"
    ),
    Reason.QUEUE_PAUSED: "the queue is paused, as the last turn was interrupted; it continues after your next one",
    Reason.OUTDATED_INSTANCE: (
        "it was continued in another Claude Code; exit this one and reopen it, and the queue continues"
    ),
    Reason.MOD_READY: "the plugin will resume it if it stops",
    Reason.OPTED_OUT: "it was started with CLAUDE_RESTARTER=off",
    Reason.UNWRAPPED_PRINT: "a claude -p that the function did not start; next time, use claude-restarter run or exec",
    Reason.NOT_ADOPTED: "the function did not start it; claude-restarter enable watches it",
    Reason.NO_PLUGIN: "it runs outside tmux; run claude-restarter install, then /reload-plugins there",
    Reason.PLUGIN_DISABLED: (
        "it runs outside tmux, and the plugin is disabled or failed to load there; enable it, and run /reload-plugins"
    ),
    Reason.DISABLED: "claude-restarter enable turns it back on",
    Reason.UNINSTALLED: "no longer watched, as claude-restarter was uninstalled",
    Reason.MONITOR_DEAD: "its monitor has exited",
    Reason.ENDED_WAITING: "it ended during a wait ({stop})",
    Reason.ENDED_WORKING: "it ended while it worked",
    Reason.ENDED_QUEUED: "it ended before its queue was sent",
    Reason.ENDED_SCHEDULED: "it was interrupted before its task started",
    Reason.TERMINAL_CLOSED: "its terminal was closed",
    Reason.EXITED_FINISHED: "finished, and exited",
    Reason.EXITED_UNFINISHED: "exited before it had finished",
    Reason.TASK_REMOVED: "its task was removed before it started",
    Reason.NOT_OPEN: "its queue continues when the conversation is reopened",
    Reason.NOT_STARTED: "it was interrupted before its start time, and its task was not stored; start it again",
    Reason.RUN_FINISHED: "finished",
    Reason.RUN_UNFINISHED: "unfinished: Claude did not end the progress file with a COMPLETED: line",
    Reason.RUN_FAILED: "failed: Claude Code ended with an error",
    Reason.RUN_BLOCKED: "failed: a UserPromptSubmit hook blocked the message, so the model did not answer",
    Reason.RUN_UNANSWERED: "failed: Claude Code exited without an answer from the model",
    Reason.RUN_NOT_RESUMED: "not resumed, so the work is still stopped",
    Reason.OTHER_HOST: "it runs on another host that shares this home directory; use claude-restarter there",
    Reason.STORE_UNWRITABLE: "the next message is not sent until the database can be written; is the disk full?",
    Reason.UNRECORDED: "its record could not be written; is the disk full?",
}
REMEDIATIONS = {
    StopCause.LOGGED_OUT: "sign in again with /login",
    StopCause.NO_CREDIT: "add credit, or choose another /model",
    StopCause.CONTEXT_FULL: "run /compact or /clear",
    StopCause.BLOCKED: "waiting will not lift that; ask your admin to allow usage",
    StopCause.VERIFICATION_REQUIRED: "verify your account as Claude Code's message says",
    StopCause.OUTPUT_TOO_LONG: "ask for a shorter response, or raise CLAUDE_CODE_MAX_OUTPUT_TOKENS",
}
_RESUME_HINT = "; to continue, run `claude --resume{conversation}` in {directory}"
LOG_TEMPLATES = {
    LogEvent.STOPPED: "stopped: {stop}",
    LogEvent.NOW_REQUESTED: "asked to try now",
    LogEvent.SENT: "sent the message",
    LogEvent.AUTO_CONTINUED: "Claude Code continued by itself",
    LogEvent.REFUSED: "still stopped after the message",
    LogEvent.RESUMED: "resumed after the stop ({stop})",
    LogEvent.FOLLOW_UP_SENT: "sent a queued message",
    LogEvent.CHECK_PASSED: "the check passed",
    LogEvent.TASK_STARTED: "starting the task",
    LogEvent.EXITED_AT_LAUNCH: "Claude Code exited before it got its task; claude-restarter resume shows why",
    LogEvent.TERMINAL_CLOSED: "its terminal was closed; claude-restarter status shows how to resume the run",
    LogEvent.FINISHED: "finished",
    LogEvent.CONTINUED_BY_USER: "you continued it yourself",
    LogEvent.REWOUND: "the stopped task was rewound, so it is not resumed",
    LogEvent.CONTINUED_ELSEWHERE: "it was continued in another Claude Code",
    LogEvent.INPUT_NOT_DELIVERED: "the last key or message was not delivered, so its step is repeated",
    LogEvent.STOPPING_COUNTDOWN: "stopping Claude Code's own countdown",
    LogEvent.DRAFT_RESTORED: "the draft is back in the input box",
    LogEvent.DRAFT_NOT_RESTORED: "your draft is still stashed; Ctrl+S in an empty input box brings it back",
    LogEvent.SUSPENDED: "suspended until you attach, as it would repeat what the reopened conversation does",
    LogEvent.MONITOR_CRASHED: "not watched: its monitor crashed repeatedly; claude-restarter enable starts another",
    LogEvent.ENDED_IDLE: f"ended, as it was detached and idle for detachedIdleHours{_RESUME_HINT}",
    LogEvent.ENDED_UNUSED: "ended with its terminal, as it had no prompt",
    LogEvent.ENDED_SUPERSEDED: "ended, as its conversation was reopened elsewhere",
}
NOTIFICATION_TITLES = {
    Event.WAITING: "Claude Code is waiting",
    Event.RESUMED: "Claude Code resumed",
    Event.NEEDS_USER: "Claude Code needs you",
    Event.GAVE_UP: "Gave up on resuming Claude Code",
    Event.FINISHED: "Claude Code finished",
    Event.ENDED: "Claude Code's run ended",
    Event.USAGE_WARNING: "Claude Code's quota is running low",
}

MONITOR_DEAD_TEXT = "not watched: its monitor has exited · claude-restarter enable starts another"
MAX_HISTORY_ENTRIES_SHOWN = 6
_RETRYABLE_REASONS = (
    Reason.BLOCKED_BY_HOOK, Reason.NOT_VERIFIED, Reason.RESPAWN_FAILED, Reason.CHECK_FAILED, Reason.CHECK_TIMEOUT,
    Reason.QUEUE_CANCELLED, Reason.COMMAND_FAILED, Reason.LAUNCH_FAILED,
)  # fmt: skip
_IDLE_STATES = (SessionState.WATCHING, SessionState.WAITING, SessionState.ENDED)


def format_status_reason(status: Status, resume: PendingResume | None, limit_count: int = 0) -> str:
    """Return the text of `status.reason`, for a session that has been through `limit_count` limits."""
    if status.reason is None and status.state not in PENDING_STATES:
        return ""
    cause = resume.stop.cause if resume else StopCause.INTERRUPTED
    return REASON_TEMPLATES[status.reason].format(
        stop=cause.label,
        stop_prefix=f"{cause.label}; " if resume else "",
        subject=status.subject,
        remediation=REMEDIATIONS.get(cause, "read Claude Code's message there"),
        limits=f"{limit_count} limit{'s' * (limit_count != 1)}",
        attempts=resume and resume.attempt_count,
    )


def format_reason(view: SessionView) -> str:
    """Return why `view` is in its state; empty if there is nothing to explain."""
    text = format_status_reason(view.status, view.pending_resume, view.record.limit_count if view.record else 0)
    return f"{text}{format_denied_tools(view.record)}" if view.record and view.state is SessionState.ENDED else text


def format_denied_tools(record: SessionRecord) -> str:
    """Return the clause that lists the denied tools of a run; empty if there are none."""
    return f"; tool calls were denied: {', '.join(record.denied_tools)}" if record.denied_tools else ""


def format_report(view: SessionView, report: Report) -> str:
    """Return the log line for `report`; empty if it is only a notification."""
    return (LOG_TEMPLATES[report.log_event] if report.log_event else "").format(
        stop=report.cause and report.cause.label,
        conversation=f" {view.conversation_id}" if view.conversation_id else "",
        directory=view.cwd,
    )


def format_summary(
    view: SessionView, now: float, zone: tzinfo | None, format_remaining: Callable[[float], str] = format_duration
) -> str:
    """Return why `view` is in its state, and when its message is due."""
    if (due_at := view.status.due_at) is None:
        return format_reason(view)
    verb = "resumes" if view.pending_resume else "starts" if view.is_task else "is due"
    verb = f" {verb}" if view.status.reason in (Reason.NEXT_MESSAGE, Reason.START_TIME) else f" · {verb}"
    return f"{format_reason(view)}{verb} {format_short_time(due_at, now, zone)} (in {format_remaining(due_at - now)})"


def format_next_step(view: SessionView, now: float, zone: tzinfo | None, resume_hint: str | None = None) -> str:
    """Return the summary, the queue's length and the command that helps; for an interrupted session, `resume_hint`."""
    return _join_parts(format_summary(view, now, zone), _format_queue(view), resume_hint or _suggest_command(view))


def split_history(
    view: SessionView, now: float, zone: tzinfo | None, resume_hint: str | None = None
) -> tuple[list[str], str]:
    """Return the events since the work last finished, and the next step."""
    entries = [each for each in view.history if each.event in (Event.WAITING, Event.RESUMED, Event.FINISHED)]
    finishes = [index + 1 for index, entry in enumerate(entries[:-1]) if entry.event is Event.FINISHED]
    entries = entries[max(finishes, default=0) :]
    if entries and entries[-1].event is Event.WAITING and view.state is SessionState.WAITING and view.pending_resume:
        entries.pop()  # The summary describes it.
    if entries and entries[-1].event is Event.FINISHED and view.state not in _IDLE_STATES:
        entries = []  # That was earlier work.
    next_step = format_next_step(view, now, zone, resume_hint)
    if view.state is SessionState.ENDED and view.history and not view.is_exited:
        entries = [entry for entry in entries if entry.event is not Event.FINISHED]
        end_time = format_short_time(view.history[-1].at, now, zone)
        if view.status.reason is Reason.RUN_FINISHED:
            next_step = next_step.replace("finished", f"finished {end_time}", 1)
        else:
            next_step = f"ended {end_time} · {next_step}"
    parts = [f"{_get_entry_label(entry)} {format_short_time(entry.at, now, zone)}" for entry in entries]
    return parts if len(parts) <= MAX_HISTORY_ENTRIES_SHOWN else [*parts[:2], "…", *parts[-3:]], next_step


def list_status_line_variants(view: SessionView, now: float, zone: tzinfo | None) -> list[str]:
    """Return the line below Claude Code, and shorter forms that each drop the least important part; none if idle."""
    has_failed = view.record is not None and view.record.queue_failure is not None
    is_shown = view.state in PENDING_STATES or (has_failed and view.state is SessionState.NEEDS_USER)
    if not is_shown or view.status.reason in (Reason.AWAITING_ANSWER, Reason.SENDING_NEXT, Reason.LAUNCHING):
        return []
    prefix = "" if view.state is SessionState.WAITING else f"{view.state}: "
    command = f"claude-restarter cancel {view.id}" if view.pending_resume else "claude-restarter then --list"
    summary = prefix + format_summary(view, now, zone, format_rounded_duration)
    if view.status.due_at is None:
        short_forms = [summary.partition(";")[0], f"{view.state} · claude-restarter status"]
    else:
        time_part = summary.rpartition(" (in ")[0]
        short_forms = [time_part, time_part.rpartition(" · ")[2]]
    return [
        _join_parts(summary, _format_queue(view), command),
        _join_parts(summary, _format_queue(view)),
        summary,
        *short_forms,
    ]


def get_redraw_time(view: SessionView, now: float) -> float:
    """Return the Unix time at which the status line's rounded countdown changes; infinity if it has none."""
    due_at = view.status.due_at
    return now + get_seconds_until_rounding_changes(due_at - now) + 0.01 if due_at and now < due_at else math.inf


def format_countdown(view: SessionView, config: Config, now: float, zone: tzinfo | None) -> str:
    """Return a headless session's countdown, to the second."""
    parts, stop = [format_reason(view)], view.pending_resume and view.pending_resume.stop
    if (due_at := view.status.due_at) is not None:
        label, timestamp = ("resets", stop.resets_at) if stop and stop.resets_at else ("at", due_at)
        parts.append(f"{label} {format_short_time(timestamp, now, zone)}")
        parts.append(f"{timedelta(seconds=max(0, round(due_at - now)))} left")
    if stop and stop.kind is StopKind.LIMIT and view.record:
        parts.append(f"resume {view.record.limit_count + 1} of {config.max_retries:g}")
    return " · ".join(parts)


def build_json_object(view: SessionView, zone: tzinfo | None) -> dict[str, object]:
    """Return the keys that `status --json` and `notifyCommand` share."""
    return {
        "id": view.id,
        "cwd": view.cwd or "",
        "state": view.state.value,
        "reason": format_reason(view) or None,
        "resumes_at": None if view.status.due_at is None else format_iso_time(view.status.due_at, zone),
        "name": view.name,
        "queued": view.queued_count,
    }


def _suggest_command(view: SessionView) -> str:
    match view.status:
        case Status(reason=Reason.MONITOR_DEAD) if not view.is_headless:
            return "claude-restarter enable starts another"
        case Status(reason=Reason.QUEUE_PAUSED):
            return f"claude-restarter now {view.id} sends the next"
        case Status(reason=Reason.PAUSED_BY_USER):
            return f"claude-restarter now {view.id} ends the pause"
        case Status(reason=Reason.DEPENDENCY_FAILED):
            return f"claude-restarter now {view.id} starts it anyway"
        case Status(reason=Reason.QUEUE_IN_EDITOR | Reason.COMMAND_REFUSED):
            return ""
        case Status(reason=reason) if reason in _RETRYABLE_REASONS:
            return f"claude-restarter now {view.id} tries again"
        case Status(state=SessionState.HELD | SessionState.NEEDS_USER) if view.pane:
            return f"claude-restarter attach {view.id}"
        case Status(state=SessionState.CANCELLED | SessionState.GIVEN_UP) if not view.is_headless:
            return f"claude-restarter now {view.id} resumes it"
        case _:
            return ""


def _get_entry_label(entry: HistoryEntry) -> str:
    if entry.event is not Event.WAITING:
        return entry.event.value
    if entry.cause is StopCause.PAUSED:
        return entry.cause.label
    labels = {StopKind.LIMIT: "limit", StopKind.INTERRUPTED: "interrupted", None: "deferred"}
    return labels.get(entry.cause.kind if entry.cause else None, "error")


def _format_queue(view: SessionView) -> str:
    is_paused = view.pending_resume is not None and isinstance(view.pending_resume.stage, Cancelled)
    return f"{view.queued_count} queued{', paused until the work resumes' * is_paused}" if view.queued_count else ""


def _join_parts(*parts: str) -> str:
    return " · ".join(filter(None, parts))
