"""The backend of a headless session, from its first attempt on."""

import math
import os
import time
from copy import replace

from claude_restarter.backends.headless.attempts import AttemptRunner
from claude_restarter.backends.headless.child import HeadlessChild
from claude_restarter.backends.headless.streams import StatusPrinter
from claude_restarter.claude.banners import build_custom_limit
from claude_restarter.claude.messages import find_refusal, get_command_name
from claude_restarter.claude.stops import Stop, StopKind
from claude_restarter.claude.tracking import Conversation, TurnSnapshot, TurnState
from claude_restarter.claude.transcript import Transcript
from claude_restarter.config import Config
from claude_restarter.errors import EXIT_FAILURE
from claude_restarter.monitor import texts
from claude_restarter.monitor.backend import ActionResult, MonitorContext, ObservationResult, get_process_details
from claude_restarter.monitor.texts import REASON_TEMPLATES
from claude_restarter.policy.observation import BackendKind, Observation, TerminalState
from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.state import Action, PolicyState, SendMessage
from claude_restarter.store.records import SessionRecord
from claude_restarter.system.commands import unblock_termination_signals
from claude_restarter.system.console import get_local_zone
from claude_restarter.system.polling import PollSources, WatchedPath

MAX_DENIED_TOOL_COUNT = 20


class HeadlessBackend:
    """The `Backend` for `claude -p` and `run`. `resume_suffix` is appended to each resume message."""

    def __init__(
        self,
        record: SessionRecord,
        attempts: AttemptRunner,
        printer: StatusPrinter,
        kind: BackendKind,
        resume_suffix: str,
    ) -> None:
        self.process_details, self._cwd = get_process_details(record), record.cwd
        self._attempts, self._printer, self._kind, self._resume_suffix = attempts, printer, kind, resume_suffix
        self._signal_reader, self._signal_writer = os.pipe()
        self._last_answered_at = 0.0  # In the transcript, when the last attempt ended.
        self._transcript, self._observed_at = Transcript(), 0.0  # Of the last observation.
        self.exit_code = EXIT_FAILURE if record.pending_resume else 0
        self.stop: Stop | None = record.pending_resume.stop if record.pending_resume else None
        self.signal_number: int | None = None
        self.has_restarted = False
        self.problem: str | None = None  # Why there can be no further attempt.
        self.missing_answer: Reason | None = None  # Why the last attempt, which exited 0, got no answer.
        self.exhausted_limit: str | None = None  # The budget flag that leaves nothing for a further attempt.

    def begin_attempt(self, child: HeadlessChild | None) -> None:
        """Relay `child`. Without one, begin by waiting out the stop in the record."""
        self._last_answered_at = 0 if child else self._attempts.refresh_conversation().transcript.answered_at
        if child:
            self.process_details = replace(self.process_details, pid=child.process.pid, started_at=time.time())
            self._attempts.begin_attempt(child)
        self._update_restart_options(will_continue=child is None and self.stop is not None)
        unblock_termination_signals()  # Only now is there a child to forward one to.

    def handle_signal(self, signal_number: int, _frame: object) -> None:
        """End the session after the running attempt, which gets the signal too."""
        self.signal_number = signal_number
        os.write(self._signal_writer, b".")
        self._attempts.forward_signal(signal_number)

    def is_finished(self, state: PolicyState) -> bool:
        """Return whether no attempt runs, and none may follow."""
        is_blocked = self.signal_number or self.problem or self.exhausted_limit or self.exit_code < 0
        return self._attempts.child is None and bool(is_blocked)

    def show_status(self, context: MonitorContext) -> float:
        """Draw the countdown between attempts."""
        return math.inf if self._attempts.child else show_wait(self._printer, context)

    def get_poll_sources(self, context: MonitorContext) -> PollSources:
        """Wait for the attempt's output or, between attempts, for the next decision, a signal and the transcript."""
        if self._attempts.child:
            return PollSources(deadline=time.time() + self._attempts.get_poll_timeout(), dispatcher=self._attempts)
        paths = [WatchedPath(path) for path in self._attempts.tracker.list_files()]
        return PollSources(paths, [self._signal_reader], self._get_decision_time(context))

    def handle_poll(self, context: MonitorContext, changed_paths: set[WatchedPath], has_control_event: bool) -> bool:
        """Check whether the attempt has ended. Between attempts, return whether a decision is due."""
        if self._attempts.child:
            if outcome := self._attempts.check_attempt():
                self._record_outcome(context, *outcome)
            return True
        has_changed = bool(changed_paths) and self._attempts.refresh_conversation().transcript != self._transcript
        return has_changed or time.time() >= self._get_decision_time(context)

    def observe_session(self, context: MonitorContext) -> ObservationResult:
        """Derive the turn's state from the running attempt, or from how the last one ended."""
        conversation, is_persistent = self._attempts.refresh_conversation(), self._attempts.planner.is_persistent
        transcript = self._transcript = conversation.transcript
        self._observed_at = time.time()
        is_answered = transcript.answered_at > self.process_details.started_at - 0.5 and bool(self._attempts.relay)
        if self._attempts.child:
            snapshot = TurnSnapshot(TurnState.WORKING, is_answered=is_answered)
        elif self.stop is None:
            snapshot = TurnSnapshot(TurnState.ENDED, is_answered=self.exit_code == 0)
        elif is_persistent and transcript.answered_at > self._last_answered_at:
            snapshot = TurnSnapshot(TurnState.ELSEWHERE)
        else:
            snapshot = TurnSnapshot(TurnState.STOPPED, self.stop, is_answered)
        snapshot = replace(
            snapshot, prompted_at=transcript.prompted_at, prompts=transcript.prompts, has_transcript=is_persistent
        )
        snapshot = replace(snapshot, command_result=None if self._attempts.child else conversation.command_result)
        accepts_messages = self._kind is BackendKind.RUN and is_persistent
        observation = Observation(snapshot, self._kind, TerminalState.NONE, accepts_messages=accepts_messages)
        return ObservationResult(observation, conversation if is_persistent else Conversation())

    def execute_action(self, action: Action, config: Config) -> ActionResult:
        """Start the next attempt for `SendMessage`, unless its permissions or its budget forbid that."""
        if not isinstance(action, SendMessage):
            return ActionResult.EXECUTED
        if self.signal_number:
            return ActionResult.NOT_EXECUTED
        self._printer.draw_countdown("")
        is_resume, name = self.stop is not None, get_command_name(action.message)
        if name and find_refusal(name, self._attempts.list_commands()):  # `claude -p` would send it to the model.
            self._attempts.tracker.record_refusal(name)
            return ActionResult.EXECUTED
        self.has_restarted = True
        if not is_resume:
            self._attempts.end_turn()
        self._update_restart_options(will_continue=True)
        try:
            if not (self.problem or self.exhausted_limit):
                self.begin_attempt(self._attempts.start_next_attempt(action.message + self._resume_suffix * is_resume))
                return ActionResult.EXECUTED
        except OSError as error:
            self.problem = f"could not start Claude Code again: {error.strerror}"
        return ActionResult.NOT_EXECUTED

    def _get_decision_time(self, context: MonitorContext) -> float:
        return context.state.next_decision_at or self._observed_at + context.config.poll_interval_seconds

    def _record_outcome(self, context: MonitorContext, exit_code: int, stop: Stop | None) -> None:
        relay = self._attempts.relay
        banner = (exit_code == 1 and relay and relay.filter.banner) or ""
        if banner and not (stop and stop.kind is StopKind.LIMIT) and context.matcher(banner):
            stop = replace(build_custom_limit(banner, time.time(), get_local_zone()), is_recorded=True)
        # A `claude -p` that has met no stop keeps Claude Code's own exit code.
        if exit_code == 0 and stop is None and (self._kind is BackendKind.RUN or self.has_restarted):
            self.missing_answer = self._attempts.find_missing_answer()
        if self.missing_answer:
            exit_code, self.problem = EXIT_FAILURE, REASON_TEMPLATES[self.missing_answer]
        if self._kind is BackendKind.RUN:
            names = dict.fromkeys([*self.process_details.denied_tools, *self._attempts.find_denied_tools()])
            self.process_details = replace(self.process_details, denied_tools=tuple(names)[:MAX_DENIED_TOOL_COUNT])
        self.exit_code, self.stop = exit_code, stop
        self._last_answered_at = self._attempts.refresh_conversation().transcript.answered_at
        if stop or self.signal_number:
            self._attempts.count_attempt()
        self._update_restart_options(will_continue=stop is not None and stop.kind is not StopKind.NEEDS_USER)

    def _update_restart_options(self, will_continue: bool) -> None:
        """Update what `resume` would need and, if `will_continue`, check whether another attempt is allowed."""
        planner, details = self._attempts.planner, self.process_details
        self.process_details = replace(details, restart=planner.build_restart_options(details.restart, self._cwd))
        if will_continue and not self._attempts.is_conversation_known():
            self.problem = "could not tell which conversation this was, so it is not resumed"
        elif will_continue:
            self.exhausted_limit = planner.limits.find_exhausted_limit(planner.consumed)
            self.problem = None if self.exhausted_limit else planner.find_problem()


def show_wait(printer: StatusPrinter, context: MonitorContext) -> float:
    """Announce the wait, and draw its countdown on a terminal. Return when to draw it again."""
    if context.view.state is SessionState.WAITING and context.view.status.reason is not Reason.START_TIME:
        printer.announce_wait(texts.format_summary(context.view, time.time(), get_local_zone()), context.view.id)
    if not printer.is_live:
        return math.inf
    printer.draw_countdown(texts.format_countdown(context.view, context.config, time.time(), get_local_zone()))
    return time.time() + 1
