"""A task that has not started: a session whose monitor has no Claude Code yet."""

import math
import time
from collections.abc import Callable

from claude_restarter.claude.tracking import Conversation, TurnSnapshot, TurnState
from claude_restarter.config import Config
from claude_restarter.monitor.backend import ActionResult, MonitorContext, ObservationResult, get_process_details
from claude_restarter.policy.observation import BackendKind, Observation, TerminalState
from claude_restarter.policy.state import Action, PolicyState, SendMessage
from claude_restarter.store.records import SessionRecord
from claude_restarter.system.polling import PollSources, WatchedPath

type StatusDisplay = Callable[[MonitorContext], float]


class TaskBackend:
    """The `Backend` until the policy sends the task's message, after which the caller starts Claude Code.

    `show_status` displays the wait, where a terminal shows it.
    """

    def __init__(self, record: SessionRecord, show_status: StatusDisplay = lambda _: math.inf) -> None:
        self.process_details, self._show_status = get_process_details(record), show_status
        self._kind = BackendKind.RUN if record.headless else BackendKind.TASK
        self.is_due = False

    def is_finished(self, state: PolicyState) -> bool:
        """Return whether the policy has released the task."""
        return self.is_due

    def show_status(self, context: MonitorContext) -> float:
        """Display the wait, and return when to display it again."""
        return self._show_status(context)

    def get_poll_sources(self, context: MonitorContext) -> PollSources:
        """Wait for the next decision."""
        return PollSources(deadline=context.state.next_decision_at or math.inf)

    def handle_poll(self, context: MonitorContext, changed_paths: set[WatchedPath], has_control_event: bool) -> bool:
        """Return whether a decision is due."""
        return time.time() >= (context.state.next_decision_at or math.inf)

    def observe_session(self, context: MonitorContext) -> ObservationResult:
        """Report a conversation that is ready for the task."""
        snapshot = TurnSnapshot(TurnState.ENDED, is_answered=True, has_final_answer=True)
        observation = Observation(snapshot, self._kind, TerminalState.NONE, accepts_messages=True)
        return ObservationResult(observation, Conversation())

    def execute_action(self, action: Action, config: Config) -> ActionResult:
        """Finish on `SendMessage`."""
        self.is_due = isinstance(action, SendMessage)
        return ActionResult.EXECUTED
