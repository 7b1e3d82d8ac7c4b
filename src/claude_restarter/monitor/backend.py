"""The interface between the monitor's loop and the place where a conversation runs."""

from enum import Enum, auto
from typing import Protocol

from msgspec import Struct

from claude_restarter.claude.tracking import Conversation
from claude_restarter.config import Config
from claude_restarter.monitor.views import SessionView
from claude_restarter.policy.observation import Observation
from claude_restarter.policy.state import Action, PolicyState
from claude_restarter.store.config_file import PatternMatcher
from claude_restarter.store.records import RestartOptions, SessionRecord
from claude_restarter.system.polling import PollSources, WatchedPath


class ActionResult(Enum):
    """Whether an action reached Claude Code. The backend resolves `UNKNOWN` in its next observation."""

    EXECUTED = auto()
    NOT_EXECUTED = auto()
    UNKNOWN = auto()


class MonitorContext(Struct, frozen=True):
    """What a backend may read of its monitor."""

    state: PolicyState
    view: SessionView
    config: Config
    matcher: PatternMatcher
    has_request: bool
    poll_interval_seconds: float  # How soon a change of a file has to be noticed.


class ObservationResult(Struct, frozen=True):
    """The result of one observation."""

    observation: Observation
    conversation: Conversation


class ProcessDetails(Struct, frozen=True):
    """The fields of a record whose values only the backend knows. The monitor copies them before each write."""

    pid: int | None
    started_at: float
    restart: RestartOptions
    denied_tools: tuple[str, ...]


class Backend(Protocol):
    """Observes and controls Claude Code. It decides nothing, and writes no record."""

    process_details: ProcessDetails

    def is_finished(self, state: PolicyState) -> bool:
        """Return whether nothing is left to observe."""

    def show_status(self, context: MonitorContext) -> float:
        """Display the session's status to the user. Return the Unix time at which that display becomes outdated."""

    def get_poll_sources(self, context: MonitorContext) -> PollSources:
        """Return what the next poll has to wait for."""

    def handle_poll(self, context: MonitorContext, changed_paths: set[WatchedPath], has_control_event: bool) -> bool:
        """Process the end of a poll. Return whether to observe; after a control event the monitor does in any case."""

    def observe_session(self, context: MonitorContext) -> ObservationResult | None:
        """Return the current observation, or None if it failed and no decision is needed."""

    def execute_action(self, action: Action, config: Config) -> ActionResult:
        """Carry out `action`, which was decided on the latest observation."""


def get_process_details(record: SessionRecord) -> ProcessDetails:
    """Return the values with which a backend starts."""
    return ProcessDetails(record.pid, record.started_at, record.restart, record.denied_tools)
