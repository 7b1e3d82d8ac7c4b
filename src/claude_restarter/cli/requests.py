"""`now` and `cancel`. They report what the monitor acknowledged, or what was stored for its successor."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import click

from claude_restarter import paths
from claude_restarter.cli import selection
from claude_restarter.cli.parsing import TextCommand
from claude_restarter.cli.selection import format_table, load_sessions, session_argument
from claude_restarter.errors import RestarterError
from claude_restarter.monitor import control, discovery, supervisor
from claude_restarter.monitor.control import Reply
from claude_restarter.monitor.views import SessionView
from claude_restarter.policy.observation import Request
from claude_restarter.policy.reasons import (
    CANCELLABLE_QUEUE_REASONS,
    PENDING_STATES,
    Reason,
    RequestResult,
    SessionState,
)
from claude_restarter.policy.state import Ready, Sent
from claude_restarter.store import database, messages, sessions
from claude_restarter.store.database import StoreError
from claude_restarter.system import processes

_CLEAR_HINT = "; queued messages stay, and `claude-restarter then --clear` removes them"
_COUNTDOWN_WARNING = "Claude Code's own countdown is still running; stop it there with Esc"
_QUEUE_REASONS = (
    Reason.NEXT_MESSAGE, Reason.QUEUE_PAUSED, Reason.BLOCKED_BY_HOOK, Reason.NOT_VERIFIED, Reason.INPUT_NOT_DELIVERED,
    Reason.RESPAWN_FAILED, Reason.RESERVE, Reason.ORDER, Reason.QUEUE_CANCELLED, Reason.COMMAND_REFUSED,
    Reason.COMMAND_FAILED, Reason.QUEUE_IN_EDITOR, *CANCELLABLE_QUEUE_REASONS,
)  # fmt: skip
# The states from which a session is chosen if none is waiting.
_FALLBACK_STATES = {
    Request.NOW: (SessionState.CANCELLED, SessionState.GIVEN_UP, SessionState.NEEDS_USER, SessionState.UNWATCHED),
    Request.CANCEL: (SessionState.DISABLED, SessionState.UNWATCHED),
}
_all_option = click.option("--all", "select_all", is_flag=True, help="Every waiting session.")


class NotWaitingError(RestarterError):
    """The monitor replied that nothing waits in its session."""


@click.command("now", cls=TextCommand, short_help="Try to resume at once, with the same safety checks.")
@session_argument
@_all_option
def request_now(selector: str | None, select_all: bool) -> None:
    """Try to resume at once, with the same safety checks.

    It also starts a task, sends the next queued message, runs a failed check again, or ends a queue's pause.
    """
    click.echo(run_now(selector, select_all))


def run_now(selector: str | None, select_all: bool = False) -> str:
    """Carry out `now`, and return its output."""
    if paths.is_disabled():
        raise RestarterError("nothing is typed while disabled; run `claude-restarter enable` first")
    views = _select_sessions(Request.NOW, _load_restored_sessions(selector), selector, select_all)
    return _collect_results(_end_pause_or_send_now, views)


@click.command("cancel", cls=TextCommand, short_help="Do not resume after this limit.")
@session_argument
@_all_option
def request_cancel(selector: str | None, select_all: bool) -> None:
    """Drop this wait, Claude Code's own countdown included, and keep watching for the next limit.

    Queued messages stay, and are sent once the work resumes. It also ends a running check, and removes a task that
    has not started. With the ID of a session that is over, forget it.
    """
    click.echo(run_cancel(selector, select_all))


def run_cancel(selector: str | None, select_all: bool = False) -> str:
    """Carry out `cancel`, and return its output."""
    views = _load_restored_sessions(selector)
    if (
        selector
        and (view := selection.find_session(selector, views, lambda each: each.state in PENDING_STATES)).is_over
    ):
        supervisor.delete_sessions([view], is_archived=False)
        return f"Removed {view.id} from the list.{_describe_queue(view)}"
    selected = _select_sessions(Request.CANCEL, views, selector, select_all)
    # Another instance of the same conversation could resume it.
    conversation_ids = {view.conversation_id for view in selected} - {None}
    instances = [view for view in views if view.conversation_id in conversation_ids and view not in selected]
    return _collect_results(
        _send_cancel, selected + [each for each in instances if each.pending_resume and each.state in PENDING_STATES]
    )


def _load_restored_sessions(selector: str | None) -> list[SessionView]:
    """If the state directory was deleted, first give running monitors the time to restore their files."""
    if not paths.get_sessions_directory().exists() and processes.has_other_process(control.PROCESS_PATTERN):
        time.sleep(control.RESTORE_SECONDS)
    return load_sessions(selector)


def _end_pause_or_send_now(view: SessionView) -> str:
    """Ending a pause overrides nothing else of the queue, such as the time of its first message."""
    if view.conversation_id not in _list_paused_conversations():
        return _send_now(view)
    messages.remove_hold(view.conversation_id, messages.PAUSE_HOLD)
    discovery.notify_monitors(view.conversation_id)
    text = f"The queue of {view.id} is no longer paused."
    return f"{text} {_send_now(view)}" if view.pending_resume else text


def _send_now(view: SessionView) -> str:
    """Return the line that reports success, or raise `RestarterError`."""
    match reply := _send_request(view, Request.NOW):
        case None if view.has_outdated_monitor:
            return f"Asked {view.id} to try now. Its monitor is of an earlier release, and does not confirm that."
        case None:
            raise RestarterError(f"the monitor of {view.id} did not acknowledge `now`; see `claude-restarter status`")
        case Reply(RequestResult.ALREADY_SENT):
            return f"The message for {view.id} has already been sent."
        case Reply(RequestResult.POSSIBLY_SENT):
            raise RestarterError(
                f"Enter was pressed in {view.id}, with no visible effect yet; see `claude-restarter status`"
            )
        case Reply(RequestResult.REJECTED, blocking_reason=""):
            raise NotWaitingError(f"{view.id} is not waiting")
        case Reply(RequestResult.REJECTED, blocking_reason=reason):
            raise RestarterError(f"{view.id} cannot be tried now: {reason}")
    _delete_stored_cancel(view)
    detail = (
        f"it is held: {reply.blocking_reason}"
        if reply.blocking_reason
        else "`claude-restarter status` shows how it goes"
    )
    return f"Trying {view.id} now; {detail}."


def _send_cancel(view: SessionView) -> str:
    """Return the line that reports success, or raise `RestarterError`."""
    is_stored = _store_cancel(view)
    if (reply := _send_request(view, Request.CANCEL)) is None:
        return _describe_unacknowledged_cancel(view, is_stored)
    if reply.is_saved:
        _delete_stored_cancel(view)
    match reply.result:
        case RequestResult.REJECTED:
            raise NotWaitingError(f"{view.id} is not waiting")
        case RequestResult.ALREADY_SENT:
            remedy = "its process with Ctrl+C" if view.is_headless else "the turn with Esc"
            raise RestarterError(
                f"too late: the message for {view.id} has been sent, and is not sent again; stop {remedy}"
            )
        case RequestResult.POSSIBLY_SENT:
            raise RestarterError(
                f"Enter was already pressed in {view.id}, so its message may have been sent; no other follows"
            )
        case RequestResult.COUNTDOWN_RUNS:
            raise RestarterError(f"{view.id} gets no message from claude-restarter, but {_COUNTDOWN_WARNING}")
        case RequestResult.STOPPING_COUNTDOWN:
            text = f"{view.id} is cancelled. Claude Code's own countdown is being stopped; `status` shows when it is."
        case _ if view.is_task or (view.is_headless and not view.pending_resume):
            text = f"{view.id} ends{', and its task is removed' * view.is_task}."
        case _ if not view.pending_resume and view.status.reason in CANCELLABLE_QUEUE_REASONS:
            return f"The next message for {view.id} is not sent. `claude-restarter now {view.id}` tries it again."
        case _:
            text = f"{view.id} will not be resumed this time."
    if not (reply.is_saved or is_stored or view.is_headless):
        raise RestarterError(
            f"{text} But that could not be stored, so it is lost if its monitor dies while the disk is full."
        )
    return text + _describe_queue(view)


def _store_cancel(view: SessionView) -> bool:
    """Store the cancel for a monitor that takes over. Return whether that succeeded."""
    with suppress(StoreError):
        if view.pending_resume:
            sessions.save_cancel_request(view.id, view.pending_resume)
            return True
    return False


def _delete_stored_cancel(view: SessionView) -> None:
    with suppress(StoreError):
        if view.pending_resume:
            sessions.delete_cancel_requests(view.id)


def _describe_unacknowledged_cancel(view: SessionView, is_stored: bool) -> str:
    """Raise `RestarterError` unless the cancel is stored, and no message can have been on its way."""
    problem, status = f"the monitor of {view.id} did not acknowledge `cancel`", view.record and view.record.status
    if not (is_stored and view.pending_resume and status):
        raise RestarterError(f"{problem}, and it could not be stored")
    is_due = status.state is SessionState.RESUMING or (status.due_at is not None and status.due_at <= time.time())
    if is_due or isinstance(view.pending_resume.stage, Ready | Sent):
        raise RestarterError(f"{problem}; it is stored, but the message may have been sent")
    if status.reason in (Reason.AUTO_CONTINUE_FIRST, Reason.CANCELLED_WITH_COUNTDOWN):
        raise RestarterError(f"{problem}; it is stored, but {_COUNTDOWN_WARNING}")
    return f"{view.id} will not be resumed this time. Its monitor did not answer, so that is stored for the next."


def _send_request(view: SessionView, request: Request) -> Reply | None:
    """Start a monitor first if the session has lost its own."""
    if view.needs_monitor and not paths.is_uninstalled():
        control.start_monitor(view.id)
        control.wait_for_monitor(view.id)
    elif view.is_task:  # Its monitor may still be starting.
        control.wait_for_monitor(view.id)
    return control.send_request(view.id, request)


def _collect_results(send: Callable[[SessionView], str], views: list[SessionView]) -> str:
    """Call `send` for all `views` at once. Beside a success, a session that has stopped waiting is no error."""
    with ThreadPoolExecutor(len(views)) as pool:
        futures = [pool.submit(send, view) for view in views]
    lines, errors = [], []
    for future in futures:
        try:
            lines.append(future.result())
        except RestarterError as error:
            errors.append(error)
    if len(errors) < len(views):
        errors = [each for each in errors if not isinstance(each, NotWaitingError)]
    if errors:
        click.echo("\n".join(lines), nl=bool(lines))
        raise RestarterError("\n".join(map(str, errors)))
    return "\n".join(lines)


def _select_sessions(
    request: Request, views: list[SessionView], selector: str | None, select_all: bool
) -> list[SessionView]:
    if selector and select_all:
        raise click.UsageError("give an ID or --all, not both")
    stopped, waiting = _list_candidates(views, request)
    has_queue = any(view.queued_count for view in views)
    hint = selection.format_resume_hint(views) if request is Request.NOW else _CLEAR_HINT * has_queue
    tasks = [view for view in stopped if view.is_task and view not in waiting]
    # `now --all` keeps each task's dependency.
    tasks = [view for view in tasks if request is Request.CANCEL or not view.has_dependency]
    if select_all and (waiting or tasks):
        return waiting + tasks
    if selector:
        view = selection.find_session(selector, views, stopped.__contains__)
    else:
        fallback = [each for each in stopped if each.state in _FALLBACK_STATES[request] or not each.pending_resume]
        running = [each for each in views if not each.is_over]
        project = selection.select_project_sessions(running) or selection.select_project_sessions(views)
        # Beside a running session, only an ID selects a task: `cancel` would remove it.
        has_started_session = any(not each.is_task for each in project or running if not each.is_over)
        fallback = [each for each in fallback if each in waiting or not (each.is_task and has_started_session)]
        # Another project's wait is never chosen in place of this project's session.
        groups = [
            [each for each in group if each in project or not project]
            for group in (waiting, [] if select_all else fallback)
        ]
        message = f"this project's session is not waiting; name another\n{format_table(waiting)}"
        message = message if waiting else f"no session is waiting{hint}"
        view = selection.choose_session(
            groups[0] or groups[1], message, may_prompt=False, hint="name one, or use --all"
        )
    if view not in stopped or view.is_over:
        raise RestarterError(f"{view.id} is not waiting{hint}\n{format_table([view])}")
    return [view]


def _list_candidates(views: list[SessionView], request: Request) -> tuple[list[SessionView], list[SessionView]]:
    """Return the sessions to which `request` can apply, and those of them that are waiting."""
    if not database.is_writable():  # The records are outdated, so any running session may be waiting.
        running = [view for view in views if control.has_monitor(view.id)]
        return running, running
    stopped = [view for view in views if view.pending_resume and view.status.reason is not Reason.SUPERSEDED]
    paused_ids = _list_paused_conversations()
    queued = [
        view for view in views if not (view.pending_resume or view.is_over) and _has_wait(view, request, paused_ids)
    ]
    waiting = [view for view in stopped if view.state in PENDING_STATES]
    return stopped + queued, waiting or [view for view in queued if view.is_headless or not view.is_task]


def _has_wait(view: SessionView, request: Request, paused_ids: set[str]) -> bool:
    """`now` sends a queued message early, or ends a pause. `cancel` ends a task, a check, and a run that waits."""
    is_waiting = view.status.reason in _QUEUE_REASONS or view.conversation_id in paused_ids
    is_cancellable = view.status.reason in CANCELLABLE_QUEUE_REASONS or (
        view.is_headless and view.state is not SessionState.WORKING
    )
    return view.is_task or (is_waiting and (request is Request.NOW or is_cancellable))


def _list_paused_conversations() -> set[str]:
    with suppress(StoreError):
        return {conversation_id for conversation_id, name in messages.load_holds() if name == messages.PAUSE_HOLD}
    return set()


def _describe_queue(view: SessionView) -> str:
    if not view.queued_count or (view.record and view.record.task and view.record.task.has_new_conversation):
        return ""
    subject = f"Its {view.queued_count} queued {'message stays' if view.queued_count == 1 else 'messages stay'}"
    return f" {subject}, paused until the work resumes; `claude-restarter then --clear` empties the queue."
