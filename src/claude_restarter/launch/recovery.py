"""Reopen a session that a crash, a reboot or Ctrl+C interrupted, with no wider permissions and no larger budget."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from copy import replace
from functools import partial
from typing import NoReturn

from msgspec import Struct

from claude_restarter.backends.headless.restart import RestartPlanner
from claude_restarter.backends.headless.streams import StatusPrinter
from claude_restarter.claude import budget, permissions
from claude_restarter.claude.arguments import (
    Arguments,
    Option,
    get_option_value,
    remove_child_variables,
    remove_options,
    serialize_options,
)
from claude_restarter.claude.budget import BudgetLimits, ConsumedBudget
from claude_restarter.claude.runtime import ObservedMode
from claude_restarter.claude.summary import TranscriptSummary
from claude_restarter.claude.transcript import Transcript
from claude_restarter.errors import EXIT_FAILURE, NO_TMUX_ON_WINDOWS, RestarterError
from claude_restarter.install import programs
from claude_restarter.launch.monitor import load_pane_backend
from claude_restarter.launch.run import run_task, run_when_due
from claude_restarter.monitor import control, discovery, peers, supervisor
from claude_restarter.monitor.control import ControlChannel
from claude_restarter.monitor.conversation import ConversationTracker
from claude_restarter.monitor.resumability import (
    ResumeChecker,
    find_tmux,
    format_resume_command,
    list_missing_files,
)
from claude_restarter.monitor.transcripts import add_unrecorded_denials, has_transcript, load_summary
from claude_restarter.monitor.views import SessionView
from claude_restarter.policy.lifecycle import restore_pending_resume
from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.state import Status, get_first_task_status
from claude_restarter.policy.timeline import WORK_ACTIVITIES, Activity, append_mark
from claude_restarter.store import logs, sessions
from claude_restarter.store.records import SessionRecord
from claude_restarter.system import commands, processes
from claude_restarter.system.commands import Command, exit_with_code, get_caller_environment
from claude_restarter.system.console import get_local_zone
from claude_restarter.system.polling import wait_until

if sys.platform != "win32":
    from claude_restarter.launch import terminal

START_TIMEOUT_SECONDS = 40
MAX_CONCURRENCY = 8
_TURN_STATES = (SessionState.WORKING, SessionState.RESUMING)


class RecoveryPlan(Struct, frozen=True):
    """How an interrupted session is reopened."""

    record: SessionRecord  # With the directory, the flags and the pending resume that it gets now.
    arguments: list[str]  # The flags in full, including those that the record may not hold.
    turn_options: list[Option]  # For a run, until its turn has finished.
    summary: TranscriptSummary
    consumed: ConsumedBudget
    lost_flags: list[str]  # The names of the flags that it had, and does not get again.


def plan_recovery(view: SessionView, overrides: list[Option]) -> RecoveryPlan:
    """Return how to reopen `view` with the user's `overrides`. Raise `RestarterError` if it cannot be reopened."""
    record, now = view.record, time.time()
    assert record
    if record.task:
        return _plan_task_recovery(record, overrides)
    if peers.list_peer_records(record):
        _refuse_recovery(record, "its conversation is open in another Claude Code")
    if problem := ResumeChecker().find_problem(record):
        _refuse_recovery(record, problem)
    assert record.conversation_id
    tracker = ConversationTracker(record.config_dir, None, now, record.conversation_id)
    transcript = tracker.refresh_conversation(get_local_zone()).transcript
    has_sent_message = record.pending_resume or any(
        each.claimed_at for each in discovery.load_queue(record.conversation_id)
    )
    is_idle_run = record.headless and record.instance and record.status.state not in _TURN_STATES
    is_turn_finished = view.status.reason is Reason.ENDED_QUEUED or (is_idle_run and not record.pending_resume)
    if record.headless and not (has_sent_message or is_turn_finished) and transcript.active_at < record.started_at - 1:
        supervisor.delete_sessions([view])
        _refuse_recovery(record, "it ended before its task was saved, so none of it ran; start it again")
    plan = _restore_permissions(record, overrides, now)
    if record.headless and plan.summary.failed_command:  # That is no turn, so the transcript shows the previous one.
        transcript = Transcript()
    resume = None if is_turn_finished else restore_pending_resume(record.pending_resume, transcript, now)
    timeline = record.timeline
    if timeline and timeline[-1].activity in WORK_ACTIVITIES:  # The time that it was down is no work.
        timeline = append_mark(timeline, Activity.IDLE, transcript.active_at)
    return replace(plan, record=replace(plan.record, pending_resume=resume, timeline=timeline))


def recover_session(view: SessionView, plan: RecoveryPlan) -> None:
    """Reopen `view` in this terminal or, for a run, in this process. Return only for a task of `start`."""
    record, channel, command = _claim_session(plan)
    if record.task:
        _reschedule_task(record, channel, command)
    elif record.headless:
        _store_reopened_session(record)
        planner = RestartPlanner(command, plan.consumed, plan.summary, plan.turn_options)
        exit_with_code(run_task(planner, record, channel, StatusPrinter()))
    elif sys.platform == "win32":
        _refuse_recovery(record, NO_TMUX_ON_WINDOWS)
    else:
        terminal.start_in_pane(_prepare_pane_command(view, record, channel, command), record.id)


def _claim_session(plan: RecoveryPlan) -> tuple[SessionRecord, ControlChannel, Command]:
    """Enter the session's directory and config directory. Return its new record, its channel and its command."""
    record, program = plan.record, plan.record.restart.program
    assert program
    channel = _acquire_interrupted_session(record)
    supervisor.remove_server_directory(record)
    program = programs.resolve_claude(program)
    os.chdir(record.cwd)
    os.environ["PWD"] = record.cwd
    os.environ.pop("CLAUDE_CONFIG_DIR", None)
    os.environ |= {"CLAUDE_CONFIG_DIR": record.config_dir} if record.config_dir else {}
    environment = permissions.restore_environment(programs.build_claude_environment(program), record.restart.variables)
    # With our own pid in it, the record counts as running until its new monitor has started.
    record = replace(record, pid=os.getpid(), started_at=time.time(), host_id=processes.get_host_id())
    record = replace(
        record, target=record.headless, instance=None, status=Status(), limit_count=0, input_checkpoint=None
    )
    return record, channel, Command(program, plan.arguments, environment)


def _store_reopened_session(record: SessionRecord) -> None:
    sessions.save_record(record)
    logs.append_line(record.id, f"reopening conversation {record.conversation_id}")


def _prepare_pane_command(
    view: SessionView, record: SessionRecord, channel: ControlChannel, command: Command
) -> Command:
    """Store `record`, release `channel` for the pane's monitor, and return `command` with the conversation."""
    _store_reopened_session(record)
    channel.close()
    flag = "--session-id" if view.queued_count and not has_transcript(record) else "--resume"
    return command.with_arguments([flag, record.conversation_id or "", *command.arguments])


def _plan_task_recovery(record: SessionRecord, overrides: list[Option]) -> RecoveryPlan:
    """A task that has not started gets its flags as they were given, with `overrides`."""
    if problem := ResumeChecker().find_problem(record):
        _refuse_recovery(record, problem)
    overrides = [permissions.resolve_option_paths(option, os.getcwd()) for option in overrides]
    options, lost_flags = permissions.restore_options(
        record.restart.arguments.options,
        list(record.restart.dropped_flags),
        overrides,
        TranscriptSummary(),
    )
    _require_restrictions(record, options, lost_flags)
    flags, dropped_flags = permissions.redact_options(options, record.cwd)
    if dropped_flags and not record.headless:
        _refuse_recovery(record, f"the value of {dropped_flags[0]} cannot be stored; put it in a file")
    restart = replace(record.restart, flags=tuple(flags), dropped_flags=(*lost_flags, *dropped_flags))
    record = replace(record, restart=restart)
    return RecoveryPlan(record, serialize_options(options), [], TranscriptSummary(), ConsumedBudget(0), lost_flags)


def _reschedule_task(record: SessionRecord, channel: ControlChannel, command: Command) -> None:
    """A `run` waits in this process, and a task of `start` in a new monitor."""
    assert record.task
    logs.append_line(record.id, "reopening the task")
    record = replace(record, status=get_first_task_status(record.task.message, time.time()))
    if record.headless:
        sessions.save_record(record)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Its input is the stored one.
        exit_with_code(run_when_due(record, channel, command, record.headless, StatusPrinter()))
    with closing(channel):
        pid = control.start_task_monitor(record.id, remove_child_variables(command.environment))
        sessions.save_record(replace(record, pid=pid))


def _require_restrictions(record: SessionRecord, options: list[Option], lost_flags: list[str]) -> None:
    restricting_flags = permissions.select_restricting_flags(lost_flags)
    _require_flags(record, restricting_flags, "may have restricted Claude, and could not be stored")
    for option in options:
        if missing_files := list_missing_files(option):
            _require_flags(record, [option.name], f"names {missing_files[0]}, which no longer exists")


def _acquire_interrupted_session(record: SessionRecord) -> ControlChannel:
    """Return the session's channel, provided that no other process has reopened it since `record` was read."""
    views = discovery.list_sessions(sessions.build_id_query(record.id)).sessions
    is_interrupted = any(view.id == record.id and view.state is SessionState.INTERRUPTED for view in views)
    acquired = supervisor.acquire_session(record.id) if is_interrupted else None
    conversation_lock = acquired and peers.try_lock_conversation(record.conversation_id or record.id)
    if not (acquired and conversation_lock) or acquired[0].record.pid != record.pid:
        _refuse_recovery(record, "another process has reopened it")
    conversation_lock.release()
    return acquired[1]


def _restore_permissions(record: SessionRecord, overrides: list[Option], now: float) -> RecoveryPlan:
    """Raise `RestarterError` where a restriction would be lost."""
    restart = record.restart
    # Format 1 stored only when we first saw the process, which can be after its first transcript records.
    consumed = restart.budget or ConsumedBudget(record.started_at - 1, turns=None, usd=None)
    call_ids = [denial["tool_use_id"] for denial in consumed.denials]
    summary = (
        load_summary(record.config_dir, [record.conversation_id], consumed.started_at, call_ids) or TranscriptSummary()
    )
    # Claude Code enters a worktree again by itself, and resolves settings and relative paths where it started.
    directory = summary.worktree_origin or record.cwd
    overrides = [permissions.resolve_option_paths(option, os.getcwd()) for option in overrides]
    add_unrecorded_denials(summary, record.config_dir, restart.arguments.options)
    options = _load_stored_options(record, summary, directory, overrides)
    options, lost_flags = permissions.restore_options(options, list(restart.dropped_flags), overrides, summary)
    environment = permissions.restore_environment(get_caller_environment(), restart.variables)
    consumed = _reset_unknown_budget(budget.add_attempt(consumed, summary, []), overrides)

    for path in filter(None, (directory, summary.worktree)):
        if not os.path.isdir(path):
            _refuse_recovery(record, f"its directory {path} no longer exists")
    _require_restrictions(record, options, lost_flags)
    if record.headless:
        unknown_limits = BudgetLimits(options, environment).list_unknown_limits(consumed)
        _require_flags(record, unknown_limits, "may have been used up")

    flags, dropped_flags = permissions.redact_options(options, directory)
    restart = replace(
        restart,
        flags=tuple(flags),
        dropped_flags=tuple(dict.fromkeys(lost_flags + dropped_flags)),
        mode=None if record.headless else ObservedMode(permissions.get_mode(options) or "default", now),
        variables=permissions.redact_environment(environment),
    )
    turn_options = permissions.update_turn_options(Arguments(list(restart.turn_flags)).options, summary)
    turn_options = remove_options(turn_options, "--model") if get_option_value(overrides, "--model") else turn_options
    record, consumed = replace(record, cwd=directory, restart=restart), consumed.restore_inputs(summary.inputs)
    return RecoveryPlan(record, serialize_options(options), turn_options, summary, consumed, lost_flags)


def _load_stored_options(
    record: SessionRecord, summary: TranscriptSummary, directory: str, overrides: list[Option]
) -> list[Option]:
    """Return the record's options as the conversation left them. One whose file is gone yields to an override."""
    options = [permissions.resolve_option_paths(each, directory) for each in record.restart.arguments.options]
    options = [each for each in options if not (list_missing_files(each) and get_option_value(overrides, each.name))]
    if record.headless:
        return permissions.apply_mode(
            options, permissions.get_narrowest_mode(permissions.get_mode(options), summary.recorded_mode)
        )
    mode = permissions.get_interactive_mode(options, summary, record.restart.mode)
    return permissions.apply_mode(permissions.apply_denials(options, summary), mode)


def _reset_unknown_budget(consumed: ConsumedBudget, overrides: list[Option]) -> ConsumedBudget:
    """Where the consumed amount is unknown, a limit in `overrides` counts from now."""
    if consumed.turns is None and get_option_value(overrides, budget.MAX_TURNS_FLAG):
        consumed = replace(consumed, turns=0)
    if consumed.usd is None and get_option_value(overrides, budget.MAX_BUDGET_FLAG):
        consumed = replace(consumed, usd=0.0)
    return consumed


def _require_flags(record: SessionRecord, names: list[str], cause: str) -> None:
    if names:
        command = format_resume_command(record.id, names)
        _refuse_recovery(record, f"its {' and '.join(names)} {cause}; pass what it needs: {command}")


def _refuse_recovery(record: SessionRecord, cause: str) -> NoReturn:
    raise RestarterError(f"could not resume {record.id}: {cause}")


def recover_sessions(views: list[SessionView]) -> Iterator[str | None]:
    """Reopen `views` detached, `MAX_CONCURRENCY` at a time. Yield for each why it did not start, or None if it did."""
    waiters = deque[Callable[[], str | None]]()
    for view in views:
        waiters.append(_start_detached_recovery(view))
        if len(waiters) == MAX_CONCURRENCY:
            yield waiters.popleft()()
    for wait_until_started in waiters:
        yield wait_until_started()


def _start_detached_recovery(view: SessionView) -> Callable[[], str | None]:
    """Begin to reopen `view`. Return a function that waits for the result, as `recover_sessions` yields it."""
    record = view.record
    assert record
    try:
        plan = None if record.plugin and record.plugin.job_id else plan_recovery(view, [])
        if plan and not (record.headless or record.plugin or record.task):
            pid = _fork_pane_recovery(view, plan)
            return partial(_wait_until_started, record, lambda: None if processes.is_running(pid) else EXIT_FAILURE)
    except RestarterError as error:
        return partial(str, error)
    argv = [*control.MODULE_COMMAND, "claude_restarter", "resume", record.id, "--yes"]
    environment = commands.remove_tmux_variables(dict(os.environ))
    return partial(_wait_until_started, record, processes.start_detached(argv, environment).poll)


def _fork_pane_recovery(view: SessionView, plan: RecoveryPlan) -> int:
    """Return the pid of a child that reopens `view` in a detached pane, and then is its monitor."""
    if sys.platform != "win32" and (tmux_path := find_tmux()):
        load_pane_backend()

        def reopen_session() -> None:
            try:
                terminal.run_in_detached_pane(tmux_path, _prepare_pane_command(view, *_claim_session(plan)), view.id)
            except (RestarterError, OSError) as error:
                logs.append_line(view.id, f"not reopened: {getattr(error, 'strerror', None) or error}")

        return commands.fork_detached(reopen_session)
    _refuse_recovery(plan.record, "it needs tmux, which is not on PATH")


def _wait_until_started(record: SessionRecord, get_exit_code: Callable[[], int | None]) -> str | None:
    """`get_exit_code` is that of the process that reopens `record`, or None while it runs."""
    wait_until(lambda: get_exit_code() is not None or _has_started(record), START_TIMEOUT_SECONDS, 0.05)
    if _has_started(record) or ((record.plugin or record.task) and get_exit_code() == 0):
        return None
    return f"could not resume {record.id}; to see why, run `claude-restarter resume {record.id}` in a terminal"


def _has_started(previous: SessionRecord) -> bool:
    """Return whether the session's new monitor has made its first observation."""
    if (stored := discovery.load_stored_session(previous.id)) is None:
        return False
    is_new = stored.record.started_at > previous.started_at and stored.record.instance is not None
    return is_new and (control.has_monitor(previous.id) or stored.record.status.state is SessionState.ENDED)
