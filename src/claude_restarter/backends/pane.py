"""A conversation in a tmux pane: its screen and files are observed, and keys are sent to it."""

import math
import os
import signal
import sys
import time
from collections.abc import Callable
from copy import replace
from operator import attrgetter
from pathlib import Path

from claude_restarter.backends.mod_sender import ModSender
from claude_restarter.claude.layouts import parse_screen, update_observed_mode
from claude_restarter.claude.pasting import encode_paste
from claude_restarter.claude.screen import Focus, Screen
from claude_restarter.claude.stops import Stop
from claude_restarter.claude.tracking import Conversation, TurnState, TurnTracker
from claude_restarter.claude.transcript import RecordKind
from claude_restarter.config import Config
from claude_restarter.monitor.backend import ActionResult, MonitorContext, ObservationResult, get_process_details
from claude_restarter.monitor.conversation import ConversationTracker, get_key_bindings_file, load_key_bindings
from claude_restarter.monitor.mod import ModFooter
from claude_restarter.monitor.reporter import Reporter
from claude_restarter.monitor.texts import MONITOR_DEAD_TEXT, get_redraw_time, list_status_line_variants
from claude_restarter.policy.observation import BackendKind, ModState, Observation, TerminalState
from claude_restarter.policy.reasons import PENDING_STATES, Reason, SessionState
from claude_restarter.policy.state import Action, PasteText, PolicyState, PressKey, SendMessage, Suspend, Terminate
from claude_restarter.store.records import SessionRecord
from claude_restarter.system import processes
from claude_restarter.system.console import get_local_zone
from claude_restarter.system.polling import (
    CONTENT,
    LAST_READ,
    Dispatcher,
    FileSignature,
    PollSources,
    WatchedPath,
    get_signature,
)
from claude_restarter.tmux import PaneTarget, server
from claude_restarter.tmux.pane import (
    MIN_HEIGHT_FOR_STATUS,
    Pane,
    PaneCapture,
    PaneNotFoundError,
    StatusLine,
    TmuxError,
)

if sys.platform == "win32":
    raise ImportError

# The seconds between observations: while the user types, shortly before a resume, and when nothing changes.
TYPING_INTERVAL_SECONDS, FAST_INTERVAL_SECONDS, IDLE_INTERVAL_SECONDS = 60, 20, 600
FAST_POLLING_LEAD_SECONDS = 60
FOOTER_MARGIN = 16  # The columns of the footer that Claude Code takes for the name of the plugin.
POLLS_PER_TRANSCRIPT_CHECK = 3
MAX_CAPTURE_AGE_SECONDS = 0.25  # A slow commit can separate a key from its capture, which is then taken again.
_CREATION_TIME = attrgetter("st_ctime_ns")  # A closed terminal's device is removed, and the next one reuses its name.
_INPUT_TARGET = attrgetter("focus", "box", "stash", "is_working", "countdown")
TTY_RESOLUTION_SECONDS = 8  # Linux updates a terminal's timestamps only once in this time.
TYPING_TIMEOUT_SECONDS = TTY_RESOLUTION_SECONDS + 6  # By then, a further key would have shown in them.
RENDER_LAG_SECONDS = 0.5  # Claude Code draws this long after it has written its files.


class PaneObserver:
    """Reads one pane: the foreground process, the screen and Claude Code's files.

    `implicit_stop` is a stop that is known to be active, although the pane may not show it. `is_reopened` means that
    the pane starts on an earlier conversation, with no new prompt.
    """

    def __init__(
        self, record: SessionRecord, target: PaneTarget, implicit_stop: Stop | None = None, is_reopened: bool = False
    ) -> None:
        self.pane, self._record = Pane(target), record
        self.tracker = ConversationTracker(record.config_dir, record.pid, record.started_at, record.conversation_id)
        self.capture: PaneCapture | None = None
        self.error: TmuxError | None = None  # Of the last observation.
        self._turn_tracker, self._screen = TurnTracker(implicit_stop, time.time(), is_reopened), Screen()
        self._client_ttys: dict[str, FileSignature] = {}

    def observe_pane(self, config: Config, matches_custom: Callable[[str], bool]) -> ObservationResult:
        """Return the current observation. If tmux fails, it has a `blocking_reason` and `error` is set."""
        self._refresh_conversation()
        key_bindings, is_input_undelivered = load_key_bindings(self._record), False
        try:
            blocking_reason = None if self._capture_screen(config) else Reason.NOT_FOREGROUND
            is_input_undelivered, self.error = self.pane.revoke_failed_keys(), None
        except TmuxError as error:
            blocking_reason, self.error = Reason.NO_TMUX, error
        screen = Screen() if blocking_reason else self._screen
        conversation = self._refresh_conversation()  # Again, or a turn that began meanwhile would have no record.
        snapshot = self._turn_tracker.take_snapshot(screen, conversation, time.time(), get_local_zone(), matches_custom)
        terminal = self._get_terminal_state()
        needs_schedule = terminal is not TerminalState.ATTACHED and snapshot.turn is not TurnState.WORKING
        observation = Observation(
            snapshot=snapshot,
            backend_kind=BackendKind.PRIVATE_PANE if self.pane.target.is_private else BackendKind.USER_PANE,
            terminal=terminal,
            blocking_reason=blocking_reason,
            key_bindings=key_bindings,
            activity=(self.capture and self.capture.last_attached, conversation.transcript, screen.turn.text),
            has_queued_prompt=conversation.transcript.queued_count > 0,
            scheduled_until=self.tracker.get_schedule_end() if needs_schedule else 0,
            is_input_undelivered=is_input_undelivered,
            is_window_hidden=self.capture is not None and not self.capture.is_window_active,
            accepts_messages=True,
        )
        return ObservationResult(observation, conversation)

    def is_input_unchanged(self, config: Config) -> bool:
        """Capture the pane again, and return whether a key would reach the same thing as at the last capture."""
        previous_screen = self._screen
        return self._capture_screen(config) and _INPUT_TARGET(self._screen) == _INPUT_TARGET(previous_screen)

    def _refresh_conversation(self) -> Conversation:
        previous_id = self.tracker.conversation.id
        conversation = self.tracker.refresh_conversation(get_local_zone())
        if previous_id and previous_id != conversation.id:
            self._turn_tracker = TurnTracker()
        return conversation

    def _capture_screen(self, config: Config) -> bool:
        """Update `capture` and the parsed screen. Return whether Claude Code is in the pane's foreground."""
        statuses = processes.read_terminal_statuses(filter(None, [self._record.pid]))
        # The screen comes last: it changes fastest, and a key may follow at once.
        previous, capture = self.capture, self.pane.capture_pane()
        if capture.is_attached and not (
            previous and previous.is_attached and previous.last_attached == capture.last_attached
        ):
            self._client_ttys = {tty: get_signature(tty, _CREATION_TIME) for tty in self.pane.list_client_ttys()}
        if capture != previous:
            self.capture = capture
            self._screen = parse_screen(capture.text, capture.cursor, capture.height, capture.width)
        if statuses is None:
            return capture.current_command in config.foreground_commands
        return processes.TerminalStatus(self.pane.target.tty, is_foreground=True) in statuses.values()

    def _get_terminal_state(self) -> TerminalState:
        if self.capture is None or self.capture.is_attached:
            return TerminalState.ATTACHED
        is_open = any(value and get_signature(tty, _CREATION_TIME) == value for tty, value in self._client_ttys.items())
        return TerminalState.DETACHED if is_open else TerminalState.NONE


class PaneBackend:
    """The `Backend` for a pane, for as long as its Claude Code runs. `relay` is served during each poll."""

    def __init__(
        self, record: SessionRecord, observer: PaneObserver, reporter: Reporter, relay: Dispatcher | None
    ) -> None:
        self.process_details = get_process_details(record)
        self._observer, self._reporter, self._relay = observer, reporter, relay
        self._tracker, self._target = observer.tracker, observer.pane.target
        self._key_bindings_file = get_key_bindings_file(record)
        self._exit_watcher, self._schedule = processes.ExitWatcher(record.pid), PollSchedule()
        self._status_line, self._footer = (
            StatusLine(observer.pane, [MONITOR_DEAD_TEXT, MONITOR_DEAD_TEXT.partition(" · ")[0]]),
            ModFooter(),
        )
        self._observation: Observation | None = None
        self._observed_at, self._has_terminated = 0.0, False
        self._sender = ModSender(self._tracker)

    def is_finished(self, state: PolicyState) -> bool:
        """Return whether Claude Code or its pane is gone."""
        return isinstance(self._observer.error, PaneNotFoundError) or self._exit_watcher.has_exited()

    def show_status(self, context: MonitorContext) -> float:
        """Update the status line, and return when its rounded countdown changes."""
        self.show_status_text(list_status_line_variants(context.view, time.time(), get_local_zone()))
        return get_redraw_time(context.view, time.time())

    def show_status_text(self, variants: list[str]) -> None:
        """Show one of `variants` in tmux's status line or, where that is not ours or has no room, in the footer."""
        if (capture := self._observer.capture) and not (variants and self._observer.error):
            self._status_line.show_text(variants, capture.height)
            has_status_line = self._target.is_private and capture.height >= MIN_HEIGHT_FOR_STATUS
            fitting = [each for each in variants if len(each) <= capture.width - FOOTER_MARGIN] or variants[-1:]
            self._footer.show_text(self._tracker.conversation.pid, "" if has_status_line else "".join(fitting[:1]))

    def get_poll_sources(self, context: MonitorContext) -> PollSources:
        """Watch Claude Code's files and the terminal: its reads while the files suffice, and otherwise its writes."""
        state, is_in_turn = context.state, self._is_in_turn(context.state)
        # tmux changes its socket's mode when a terminal attaches or detaches.
        files = [*self._tracker.list_files(include_transcript=not is_in_turn), Path(self._target.socket_path)]
        if state.pending_resume:  # A Claude Code that has no monitor may open the conversation.
            files.append(self._tracker.sessions_directory)
        if not (can_rely_on_files := self._can_rely_on_files(state)):
            files.append(self._key_bindings_file)
        paths = [*map(WatchedPath, files), WatchedPath(self._target.tty, LAST_READ if can_rely_on_files else CONTENT)]
        deadline = self._get_observation_time(context)
        if is_in_turn:  # The session file stays busy if the turn stops while its agents continue.
            deadline = min(deadline, time.time() + POLLS_PER_TRANSCRIPT_CHECK * context.config.poll_interval_seconds)
        return PollSources(paths, self._exit_watcher.descriptors, deadline, self._relay)

    def handle_poll(self, context: MonitorContext, changed_paths: set[WatchedPath], has_control_event: bool) -> bool:
        """Record what has changed, and return whether the next observation is due."""
        tty_changes = {each for each in changed_paths if each.path == self._target.tty}
        has_stopped = self._is_in_turn(context.state) and self._tracker.may_have_stopped(get_local_zone())
        self._schedule.record_changes(
            changed_paths != tty_changes or has_stopped or has_control_event, bool(tty_changes)
        )
        return self._get_observation_time(context) <= time.time()

    def observe_session(self, context: MonitorContext) -> ObservationResult | None:
        """Observe the pane. If tmux fails, a decision is needed only during a wait or for a request."""
        self._schedule.record_observation()
        report = self._observer.observe_pane(context.config, context.matcher)
        self._observation, self._observed_at = report.observation, time.monotonic()
        if error := self._observer.error:
            self._reporter.log_warning_once(str(error))
            # If tmux has died, Claude Code is about to exit, and the record must stay as it was.
            if self.is_finished(context.state) or not (context.state.pending_resume or context.has_request):
                return None
        screen, capture = report.observation.snapshot.screen, self._observer.capture
        if capture and screen and screen.focus is Focus.INPUT:
            restart = self.process_details.restart
            restart = replace(restart, mode=update_observed_mode(restart.mode, capture.text, time.time()))
            self.process_details = replace(self.process_details, restart=restart)
        return self._add_mod_state(report, context.state)

    def execute_action(self, action: Action, config: Config) -> ActionResult:
        """Send a key or a signal, unless the screen has changed since the observation."""
        if isinstance(action, SendMessage):
            return self._sender.send_message(action)
        if not isinstance(action, PressKey | PasteText | Terminate | Suspend):
            return ActionResult.EXECUTED
        assert self._observation and self.process_details.pid
        try:
            is_stale = time.monotonic() - self._observed_at > MAX_CAPTURE_AGE_SECONDS
            if is_stale and not self._observer.is_input_unchanged(config):
                return ActionResult.NOT_EXECUTED
        except TmuxError:
            return ActionResult.NOT_EXECUTED
        try:
            match action:
                case PressKey(key, repeat_count):
                    self._observer.pane.send_keys(self._observation.key_bindings[key] * repeat_count)
                case PasteText(text):
                    self._observer.pane.send_keys(encode_paste(text))
                case Terminate() | Suspend():
                    self._has_terminated = isinstance(action, Terminate)
                    signal_number = signal.SIGHUP if self._has_terminated else signal.SIGSTOP
                    os.killpg(os.getpgid(self.process_details.pid), signal_number)
        except TmuxError as error:
            self._reporter.log_line(f"could not send a key: {error}")
            return ActionResult.UNKNOWN
        return ActionResult.EXECUTED

    def is_exit_abnormal(self) -> bool:
        """Return whether Claude Code ended by something other than the user's wish or our `Terminate`."""
        server.restore_socket(self._target.socket_path, self._target.server_pid)
        has_closed = (server.has_closed_marker if self._target.is_private else server.is_listening)(
            self._target.socket_path
        )
        has_crashed = isinstance(self._observer.error, PaneNotFoundError) or self._tracker.has_session_file()
        is_still_running = self._tracker.conversation.is_in_background  # Ctrl+C there says that the job continues.
        return not self._has_terminated and (has_crashed or is_still_running or not has_closed)

    def _add_mod_state(self, report: ObservationResult, state: PolicyState) -> ObservationResult:
        """In a pane, the mod matters only to a follow-up that is a slash command."""
        is_undelivered = self._sender.check_submission(state) or report.observation.is_input_undelivered
        mod_state = ModState.LISTENING if state.follow_up and self._sender.is_listening() else ModState.NOT_LOADED
        observation = replace(report.observation, mod_state=mod_state, is_input_undelivered=is_undelivered)
        return replace(report, observation=observation)

    def _get_observation_time(self, context: MonitorContext) -> float:
        """Return the Unix time of the next observation, given the changes so far."""
        state, poll_seconds, now = context.state, context.config.poll_interval_seconds, time.time()
        if self._observation is None or self._observer.error:
            return now + self._schedule.get_delay(poll_seconds, poll_seconds, poll_seconds)
        # Only the footer shows Shift+Tab, and `resume` needs the mode, above all during a wait.
        tty_seconds = TYPING_INTERVAL_SECONDS if self._can_rely_on_files(state) and not state.pending_resume else 0
        fast_polling_at = _get_fast_polling_start(state)
        idle_seconds = FAST_INTERVAL_SECONDS if now >= fast_polling_at else IDLE_INTERVAL_SECONDS
        delay = self._schedule.get_delay(
            context.poll_interval_seconds, max(poll_seconds, tty_seconds), max(poll_seconds, idle_seconds)
        )
        return min(
            now + delay, fast_polling_at if now < fast_polling_at else math.inf, state.next_decision_at or math.inf
        )

    def _can_rely_on_files(self, state: PolicyState) -> bool:
        """Return whether Claude Code's files report every change that matters now."""
        conversation, box = self._tracker.conversation, state.input
        has_files = conversation.status is not None and conversation.transcript.last_record is not RecordKind.NONE
        is_typing = box.pending_key or box.stashed_draft is not None or box.has_own_text
        return has_files and time.time() < _get_fast_polling_start(state) and not is_typing

    def _is_in_turn(self, state: PolicyState) -> bool:
        """Return whether a turn runs, whose transcript keeps growing and whose end the session file will report."""
        is_busy = state.status.state is SessionState.WORKING and self._tracker.conversation.status == "busy"
        return is_busy and state.stage is None and self._can_rely_on_files(state)


def _get_fast_polling_start(state: PolicyState) -> float:
    return (state.status.due_at or 0) - FAST_POLLING_LEAD_SECONDS if state.status.state in PENDING_STATES else math.inf


class PollSchedule:
    """The monotonic times of the last observation, and of the last changes to files and to the terminal."""

    def __init__(self) -> None:
        self._observed_at = self._file_changed_at = self._tty_changed_at = time.monotonic()

    def record_observation(self) -> None:
        """Record that an observation starts now."""
        self._observed_at = time.monotonic()

    def record_changes(self, has_file_changed: bool, has_tty_changed: bool) -> None:
        """Record the changes that a poll has just found."""
        self._file_changed_at = time.monotonic() if has_file_changed else self._file_changed_at
        self._tty_changed_at = time.monotonic() if has_tty_changed else self._tty_changed_at

    def get_delay(self, file_seconds: float, tty_seconds: float, idle_seconds: float) -> float:
        """Return the seconds until the next observation, given the intervals for each kind of change and for none."""
        typing_seconds = self._tty_changed_at + TYPING_TIMEOUT_SECONDS - self._observed_at
        tty_seconds = min(tty_seconds, max(file_seconds, typing_seconds))
        interval_seconds = min(
            file_seconds if self._observed_at < self._file_changed_at + RENDER_LAG_SECONDS else math.inf,
            tty_seconds if self._observed_at < self._tty_changed_at + TTY_RESOLUTION_SECONDS else math.inf,
            idle_seconds,
        )
        return self._observed_at + interval_seconds - 0.1 - time.monotonic()
