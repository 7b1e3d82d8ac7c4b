"""`claude-restarter run`: its progress file, its wait for a start time, and its exit code."""

import os
import re
import signal
import stat
import sys
import time
from contextlib import suppress
from copy import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from claude_restarter import paths
from claude_restarter.backends.headless.backend import show_wait
from claude_restarter.backends.headless.child import (
    HeadlessChild,
    assign_conversation_id,
    replace_with_pipe,
    start_first_attempt,
)
from claude_restarter.backends.headless.restart import RestartPlanner
from claude_restarter.backends.headless.streams import StatusPrinter
from claude_restarter.backends.task import TaskBackend
from claude_restarter.claude import permissions
from claude_restarter.claude.arguments import Arguments
from claude_restarter.errors import EXIT_FAILURE, EXIT_GAVE_UP, EXIT_UNFINISHED, EXIT_USAGE, RestarterError
from claude_restarter.formatting import convert_to_utf8
from claude_restarter.install import programs
from claude_restarter.launch.headless import (
    HeadlessSession,
    build_headless_record,
    find_conversation_id,
    list_dropped_settings,
    load_config,
    redact_target,
    report_closed_terminal,
    set_termination_handler,
)
from claude_restarter.launch.monitor import build_record
from claude_restarter.monitor import supervisor
from claude_restarter.monitor.control import ControlChannel, allocate_session
from claude_restarter.monitor.loop import Monitor
from claude_restarter.monitor.texts import REASON_TEMPLATES, format_denied_tools
from claude_restarter.policy.observation import BackendKind
from claude_restarter.policy.reasons import Event, Reason
from claude_restarter.policy.state import TASK_MESSAGE_ID, QueuedMessage, Report
from claude_restarter.store import quota
from claude_restarter.store.config_file import ConfigFile
from claude_restarter.store.database import StoreError
from claude_restarter.store.records import HeadlessTarget, SessionRecord, Task
from claude_restarter.store.sessions import Lifecycle
from claude_restarter.system import files
from claude_restarter.system.commands import Command
from claude_restarter.system.polling import wait_readable

INPUT_TIMEOUT_SECONDS = 3
MAX_INPUT_BYTES = 10 << 20  # Claude Code refuses more.
_EXIT_CODES = {Reason.RUN_FINISHED: 0, Reason.RUN_UNFINISHED: EXIT_UNFINISHED, Reason.RUN_NOT_RESUMED: EXIT_GAVE_UP}
# Markdown may decorate the line, but a list item is only one step.
_COMPLETED_LINE = re.compile(r"\s*(?:#+ )?[*_`]*COMPLETED[*_`]*:")
_PROGRESS_TASK = "Read {path} and go on with the work that it describes."
_PROGRESS_INSTRUCTION = (
    "\n\nKeep {path} current as you work: what is done, and what comes next. Once all of the work is done, and only"
    ' then, end that file with a line that starts with "COMPLETED:" and sums it up.'
)
_PROGRESS_REMINDER = (
    "\n\nRead {path} first, and keep it current. Once all of the work is done, end it with a line that starts with"
    ' "COMPLETED:".'
)


def start_run(
    task: str | None, flags: list[str], target: HeadlessTarget, printer: StatusPrinter, starts_at: float | None
) -> int:
    """Run `task` with Claude Code's `flags`, not before the Unix time `starts_at`. Return the exit code of `run`."""
    arguments = Arguments(["--print", *flags])
    if arguments.operands or not arguments.is_conversation() or arguments.get_value("--input-format") == "stream-json":
        message = "after -- come only Claude Code's flags for one task; the task goes before it, in quotes"
        raise RestarterError(message, EXIT_USAGE)
    if path := target.progress_path:
        if not os.path.isfile(path):
            raise RestarterError(f"could not find the progress file {path}; write the plan there first", EXIT_USAGE)
        target = replace(target, progress_modified_ns=os.stat(path).st_mtime_ns)
        if task is None and is_progress_completed(path):
            printer.print_line(f"{path} ends with its COMPLETED: line, so there is nothing to do")
            return 0
        task = (task or _PROGRESS_TASK.format(path=path)) + _PROGRESS_INSTRUCTION.format(path=path)
    program = programs.find_claude()
    command = Command(program, ["--print", *flags], programs.build_claude_environment(program))
    if starts_at is None and not _may_be_deferred():
        return _start_first_attempt(_add_prompt(command, task), target, printer, None)
    command, assigned_id = assign_conversation_id(command)  # So that messages can be queued behind the task.
    task_message = QueuedMessage(TASK_MESSAGE_ID, "", time.time(), starts_at)
    stored_task = Task(task_message, assigned_id is not None, task, _read_input_text(is_prompt=task is None))
    session_id, channel = allocate_session()
    record = _build_scheduled_record(session_id, command, target, stored_task)
    if starts_at and (names := record.restart.dropped_flags):
        printer.print_line(f"{', '.join(names)} is not stored, so after a reboot `resume` needs it again")
    return run_when_due(record, channel, command, target, printer)


def run_when_due(
    record: SessionRecord,
    channel: ControlChannel | None,
    command: Command,
    target: HeadlessTarget,
    printer: StatusPrinter,
) -> int:
    """Wait until the task of `record` is admitted, and run it with `command`. Return the exit code of `run`."""
    assert record.task
    monitor = Monitor(record, channel, load_config(target))
    if not _wait_for_start(monitor, printer):
        printer.print_line("cancelled or disabled before it started")
        return EXIT_GAVE_UP
    monitor.record = replace(monitor.record, task=None)
    monitor.store.save_record(monitor.record)  # From here on, a `resume` must not start the task again.
    if record.task.input_text is not None:
        replace_with_pipe(0, os.fsencode(record.task.input_text))
    return _start_first_attempt(_add_prompt(command, record.task.prompt), target, printer, monitor)


def run_task(
    planner: RestartPlanner,
    record: SessionRecord,
    channel: ControlChannel | None,
    printer: StatusPrinter,
    first_child: HeadlessChild | None = None,
) -> int:
    """Supervise the task of `record` to its end, and return the exit code of `run`."""
    assert record.headless
    path = record.headless.progress_path
    reminder = _PROGRESS_REMINDER.format(path=path) if path else ""
    session = HeadlessSession(planner, record, channel, printer, BackendKind.RUN, reminder)
    outcome = session.run_to_completion(first_child)
    if path and outcome.reason is Reason.RUN_FINISHED:
        # A COMPLETED: line from before the task says nothing about it.
        is_completed = is_progress_completed(path) and os.stat(path).st_mtime_ns != record.headless.progress_modified_ns
        outcome = outcome if is_completed else replace(outcome, reason=Reason.RUN_UNFINISHED)
    is_success = outcome.reason is Reason.RUN_FINISHED
    has_finished = is_success and session.backend.has_restarted and not session.monitor.view.queued_count
    events = (Event.FINISHED, Event.ENDED) if has_finished else (Event.ENDED,)
    report_closed_terminal(session.monitor, -outcome.exit_code)
    session.close(outcome, tuple(Report(None, event) for event in events))
    if outcome.is_interrupted:
        return outcome.exit_code
    denied_tools = format_denied_tools(session.monitor.record)
    if not session.has_printed_log and (denied_tools or not (is_success or session.backend.missing_answer)):
        printer.print_line(REASON_TEMPLATES[outcome.reason] + denied_tools)
    return _EXIT_CODES.get(outcome.reason, EXIT_FAILURE)


def is_progress_completed(path: str) -> bool:
    """Return whether the progress file `path` ends with a COMPLETED: line."""
    lines = convert_to_utf8(files.read_file(Path(path)) or b"").decode("utf-8-sig", "replace").strip().splitlines()
    return bool(lines and _COMPLETED_LINE.match(lines[-1]))


def _may_be_deferred() -> bool:
    """Return whether a reserve or an order is set, and the tool is enabled."""
    with suppress(StoreError):
        return not paths.is_disabled() and bool(ConfigFile().config.reserves or quota.load_order())
    return False


def _add_prompt(command: Command, prompt: str | None) -> Command:
    return command.with_arguments([*command.arguments, "--", prompt]) if prompt else command


def _start_first_attempt(
    command: Command, target: HeadlessTarget, printer: StatusPrinter, previous: Monitor | None
) -> int:
    """Run `command`, in the session of the monitor `previous` that has waited for it, or in a new one."""
    try:
        child, conversation_id = start_first_attempt(command, needs_result=True)
    except OSError as error:
        if previous:
            previous.close_with_outcome(Reason.RUN_FAILED, (Report(None, Event.ENDED),))
        raise RestarterError(f"could not start {command.path}: {error.strerror}") from error
    session_id, channel = (previous.record.id, previous.control.channel) if previous else allocate_session()
    record = build_headless_record(session_id, command, child, target, conversation_id)
    if old := previous and previous.record:
        record = replace(
            record, history=old.history, timeline=old.timeline, is_forced=old.is_forced, is_delayed=old.is_delayed
        )
    supervisor.run_maintenance()
    return run_task(RestartPlanner(command, needs_result=True), record, channel, printer, child)


def _read_input_text(is_prompt: bool) -> str | None:
    """Return the standard input that Claude Code would read. Like it, wait only briefly for one beside a prompt."""
    mode = os.fstat(0).st_mode
    if stat.S_ISCHR(mode) or not (is_prompt or stat.S_ISREG(mode) or wait_readable([0], INPUT_TIMEOUT_SECONDS)):
        return None
    if len(data := sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)) > MAX_INPUT_BYTES:
        raise RestarterError(f"standard input is larger than {MAX_INPUT_BYTES >> 20} MB", EXIT_USAGE)
    return os.fsdecode(data)


def _build_scheduled_record(session_id: str, command: Command, target: HeadlessTarget, task: Task) -> SessionRecord:
    """Return a record with every flag of the first attempt that may be stored."""
    arguments = Arguments(command.arguments)
    record = build_record(session_id, command, os.getpid(), redact_target(target))
    flags, dropped_flags = permissions.redact_options(arguments.options, os.getcwd())
    dropped_flags += list_dropped_settings(target)
    restart = replace(record.restart, flags=tuple(flags), dropped_flags=tuple(dropped_flags))
    conversation_id, name = find_conversation_id(command), arguments.get_value("--name")
    return replace(record, task=task, restart=restart, conversation_id=conversation_id, name=name)


def _wait_for_start(monitor: Monitor, printer: StatusPrinter) -> bool:
    """Return True once the task is admitted. Otherwise close `monitor`, and after a signal exit."""
    backend, signal_number = TaskBackend(monitor.record, partial(show_wait, printer)), None

    def exit_on_signal(number: int, _frame: object) -> NoReturn:
        nonlocal signal_number
        signal_number, backend.is_due = number, False
        sys.exit(128 + number)

    set_termination_handler(exit_on_signal)
    is_cancelled = False
    try:
        is_cancelled = monitor.run_loop(backend)
    finally:
        set_termination_handler(signal.SIG_IGN if signal_number else signal.SIG_DFL)
        printer.draw_countdown("")
        if not backend.is_due:  # Ctrl+C drops the task too. After any other end, `resume` picks it up.
            report_closed_terminal(monitor, signal_number)
            monitor.close(None if is_cancelled or signal_number == signal.SIGINT else Lifecycle.INTERRUPTED)
    monitor.release_resources()
    return backend.is_due
