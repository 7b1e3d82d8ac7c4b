"""Supervise one headless task over as many attempts as it takes: `claude -p` and `claude-restarter run`."""

import re
import signal
import sys
import time
from collections.abc import Callable
from copy import replace
from pathlib import Path

from msgspec import Struct

from claude_restarter.backends.headless.attempts import AttemptRunner
from claude_restarter.backends.headless.backend import HeadlessBackend
from claude_restarter.backends.headless.child import (
    HeadlessChild,
    is_persistent,
)
from claude_restarter.backends.headless.restart import RestartPlanner
from claude_restarter.backends.headless.streams import StatusPrinter
from claude_restarter.claude.arguments import Arguments
from claude_restarter.claude.stops import StopCause, StopKind
from claude_restarter.errors import EXIT_FAILURE
from claude_restarter.launch.monitor import build_record
from claude_restarter.monitor import supervisor
from claude_restarter.monitor.control import ControlChannel, allocate_session
from claude_restarter.monitor.conversation import ConversationTracker
from claude_restarter.monitor.loop import Monitor
from claude_restarter.policy.observation import BackendKind
from claude_restarter.policy.reasons import LogEvent, Reason, SessionState
from claude_restarter.policy.state import Report
from claude_restarter.store.config_file import ConfigFile
from claude_restarter.store.records import HeadlessTarget, SessionRecord
from claude_restarter.store.sessions import Lifecycle
from claude_restarter.system import processes
from claude_restarter.system.commands import TERMINATION_SIGNALS, Command

_UUID = re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")  # `--resume` also takes a name.


class Outcome(Struct, frozen=True):
    """How a headless session ended."""

    exit_code: int  # Claude Code's, or the negative number of the signal that ended the session.
    reason: Reason
    is_interrupted: bool = False
    is_resumable: bool = False


class HeadlessSession:
    """The monitor of a headless task, which runs in the foreground process. `resume_suffix` follows each resume."""

    def __init__(
        self,
        planner: RestartPlanner,
        record: SessionRecord,
        channel: ControlChannel | None,
        printer: StatusPrinter,
        kind: BackendKind,
        resume_suffix: str = "",
    ) -> None:
        assert record.headless
        stored_record = replace(record, target=redact_target(record.headless))
        self.monitor = Monitor(stored_record, channel, load_config(record.headless))
        self.monitor.reporter.echo = self._echo_log_line
        self._printer, self.has_printed_log = printer, False  # A session that never waits prints nothing of its own.
        self._attempts = AttemptRunner(planner, ConversationTracker(record.config_dir, None, 0, record.conversation_id))
        self.backend = HeadlessBackend(stored_record, self._attempts, printer, kind, resume_suffix)

    def run_to_completion(self, first_child: HeadlessChild | None) -> Outcome:
        """Run until no further attempt follows. Without `first_child`, begin by waiting out the stop in the record."""
        monitor, backend, started_at = self.monitor, self.backend, time.time() - 1
        set_termination_handler(backend.handle_signal)
        backend.begin_attempt(first_child)
        monitor.run_loop(backend)
        self._printer.draw_countdown("")
        if backend.signal_number:
            outcome = Outcome(-backend.signal_number, Reason.RUN_FAILED, is_interrupted=True)
        else:
            outcome = self._finish_task()
        if self._is_resumable(outcome, started_at, is_reopened=first_child is None):
            command = f"claude-restarter resume {monitor.record.id}"
            self._printer.print_line(f"to resume it: {command} (or {self._format_claude_command()})")
            monitor.record = replace(monitor.record, pid=None)
            return replace(outcome, is_resumable=True)
        if outcome.is_interrupted:
            self._printer.print_line("interrupted; no conversation was saved to resume")
        return outcome

    def close(self, outcome: Outcome, reports: tuple[Report, ...] | None) -> None:
        """Notify of `reports`, and keep the record to show `outcome`. For None, keep it only if it is resumable."""
        if reports is None or outcome.is_interrupted:
            self.monitor.close(Lifecycle.INTERRUPTED if outcome.is_resumable else None)
        elif outcome.is_resumable:
            self.monitor.reporter.send_notifications(self.monitor.view, reports, self.monitor.config)
            self.monitor.close(Lifecycle.INTERRUPTED)
        else:
            self.monitor.close_with_outcome(outcome.reason, reports)

    def _finish_task(self) -> Outcome:
        backend, state, queued_count = self.backend, self.monitor.state, self.monitor.view.queued_count
        has_moved = any(report.log_event is LogEvent.CONTINUED_ELSEWHERE for report in state.reports)
        is_blocked = bool(backend.problem or backend.exhausted_limit)
        is_pending = state.pending_resume is not None or has_moved or (queued_count > 0 and backend.exit_code == 0)
        has_given_up = is_pending and not is_blocked and backend.exit_code >= 0
        if explanation := self._explain_end(is_still_stopped=has_given_up and not has_moved):
            self._printer.print_line(explanation)
        if queued_count:
            self._printer.print_line(f"{queued_count} queued, and not sent; see claude-restarter then --list")
        is_paused = backend.stop is not None and backend.stop.cause is StopCause.PAUSED
        self._attempts.finish_output(backend.exhausted_limit, is_unanswered=is_paused or bool(backend.missing_answer))
        is_stopped = backend.stop is not None and backend.stop.kind is not StopKind.NEEDS_USER
        exit_code = backend.exit_code or (EXIT_FAILURE if is_stopped or is_blocked else 0)
        reason = Reason.RUN_NOT_RESUMED if has_given_up else Reason.RUN_FAILED if exit_code else Reason.RUN_FINISHED
        return Outcome(exit_code, backend.missing_answer or reason)

    def _explain_end(self, is_still_stopped: bool) -> str | None:
        backend = self.backend
        if not self._attempts.planner.is_persistent:
            return backend.problem
        if backend.problem:
            return backend.problem + (
                f"; to continue: {self._format_claude_command()}" if backend.missing_answer else ""
            )
        if is_still_stopped:
            return f"not resumed; to continue later: {self._format_claude_command()}"
        has_failed = backend.exit_code > 0 and backend.stop is None and not self._attempts.has_reached_limit()
        conversation_id = self.monitor.record.conversation_id
        return f"could not continue conversation {conversation_id}" if has_failed and self.has_printed_log else None

    def _is_resumable(self, outcome: Outcome, started_at: float, is_reopened: bool) -> bool:
        transcript = self._attempts.refresh_conversation().transcript
        if not is_reopened:
            # A slash command leaves no turn in the transcript.
            is_saved = (
                transcript.active_at > started_at or self.monitor.state.pending_resume or self.backend.has_restarted
            )
            return outcome.exit_code < 0 and self._attempts.planner.is_persistent and bool(is_saved)
        # A `resume` that got no answer can be repeated.
        has_failed = outcome.exit_code > 0 and outcome.reason is not Reason.RUN_NOT_RESUMED
        return outcome.exit_code < 0 or (has_failed and transcript.answered_at < started_at)

    def _format_claude_command(self) -> str:
        return f"claude --resume {self.monitor.record.conversation_id}"

    def _echo_log_line(self, text: str) -> None:
        state = self.monitor.state
        is_notable = state.pending_resume is not None or state.status.state is SessionState.NEEDS_USER
        self.has_printed_log |= self._printer.is_verbose or is_notable
        if self.has_printed_log:
            self._printer.print_line(text)


def supervise_print(command: Command, child: HeadlessChild, conversation_id: str | None) -> int:
    """Supervise a `claude -p` that has started as `child`, and return its exit code. This raises no exception."""
    printer = StatusPrinter()
    try:
        processes.terminate_with_parent(child.parent_pid)  # `kill $!` reaches only the shell that runs the function.
        session_id, channel = allocate_session()
        record = build_headless_record(session_id, command, child, HeadlessTarget(), conversation_id)
        session = HeadlessSession(RestartPlanner(command), record, channel, printer, BackendKind.PRINT)
        supervisor.run_maintenance()
    except Exception as error:
        printer.print_line(f"could not watch this run ({type(error).__name__})")
        return child.copy_streams_until_exit()
    try:
        outcome = session.run_to_completion(child)
        session.close(outcome, () if session.monitor.record.history else None)
        return outcome.exit_code
    except Exception as error:
        printer.print_line(f"could not complete this run ({getattr(error, 'strerror', None) or type(error).__name__})")
        return EXIT_FAILURE


def build_headless_record(
    session_id: str, command: Command, child: HeadlessChild, target: HeadlessTarget, conversation_id: str | None
) -> SessionRecord:
    """Return the first record for `child`. `conversation_id` is the one that we assigned to it, if any."""
    record = build_record(session_id, command, child.process.pid, target)
    restart = replace(record.restart, dropped_flags=(*record.restart.dropped_flags, *list_dropped_settings(target)))
    return replace(record, restart=restart, conversation_id=conversation_id or find_conversation_id(command))


def redact_target(target: HeadlessTarget) -> HeadlessTarget:
    """Return `target` without `--message`, which is the user's text and is not stored."""
    overrides = {key: value for key, value in target.config_overrides.items() if not isinstance(value, str)}
    return replace(target, config_overrides=overrides)


def list_dropped_settings(target: HeadlessTarget) -> list[str]:
    """Return the names of the options that `redact_target` removes."""
    return ["--message"] if "retryMessage" in target.config_overrides else []


def report_closed_terminal(monitor: Monitor, signal_number: int | None) -> None:
    """Notify if `signal_number` means that the terminal of a `run` was closed, where nobody reads its last line."""
    if sys.platform != "win32" and signal_number == signal.SIGHUP:
        monitor.report_interruption(LogEvent.TERMINAL_CLOSED, Reason.TERMINAL_CLOSED)


def find_conversation_id(command: Command) -> str | None:
    """Return the conversation in which `command` will run, if its arguments name that."""
    arguments = Arguments(command.arguments)
    resumed_id = None if arguments.has_option("--fork-session") else arguments.get_value("--resume")
    conversation_id = arguments.get_value("--session-id") or resumed_id
    return conversation_id if is_persistent(command) and _UUID.fullmatch(conversation_id or "") else None


def load_config(target: HeadlessTarget) -> ConfigFile:
    """Return the config file of a headless session, with its overrides."""
    return ConfigFile(Path(target.config_path) if target.config_path else None, target.config_overrides)


def set_termination_handler(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    """Install `handler` for each termination signal that the caller has not ignored."""
    for signal_number in TERMINATION_SIGNALS:
        if signal.getsignal(signal_number) is not signal.SIG_IGN:
            signal.signal(signal_number, handler)
