"""A session as it is shown: its stored record, corrected for a monitor or a process that has died."""

import os

from msgspec import Struct

from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.state import PendingResume, Status
from claude_restarter.store.records import HistoryEntry, SessionRecord
from claude_restarter.tmux import PaneTarget

_URGENT_STATES = (
    SessionState.NEEDS_USER, SessionState.HELD, SessionState.GIVEN_UP, SessionState.INTERRUPTED, SessionState.UNWATCHED
)  # fmt: skip

_EXPECTED_END_REASONS = (Reason.RUN_FINISHED, Reason.EXITED_FINISHED, Reason.TASK_REMOVED)


class SessionView(Struct, frozen=True, kw_only=True):
    """A session as it is now, whatever its monitor last stored.

    `record` is None for a Claude Code that has no monitor, a monitor that could not write, and a queue alone.
    """

    id: str
    status: Status
    cwd: str | None = None
    name: str | None = None
    conversation_id: str | None = None
    pid: int | None = None
    queued_count: int = 0
    record: SessionRecord | None = None
    has_outdated_monitor: bool = False
    updated_at: float = 0  # When `record` was stored.
    is_exited: bool = False  # Only the archive has it.

    @property
    def label(self) -> str:
        """Its name, or else the name of its directory."""
        return self.name or os.path.basename(self.cwd or "") or self.id

    @property
    def needs_user(self) -> bool:
        """Whether its work is stopped until the user does something."""
        has_failed = self.state is SessionState.ENDED and self.status.reason not in _EXPECTED_END_REASONS
        return self.state in _URGENT_STATES or has_failed

    @property
    def has_finished(self) -> bool:
        """Whether it has finished its work and its queue."""
        is_complete = self.state is SessionState.WATCHING and self.record is not None and self.record.is_complete
        return is_complete or self.status.reason in (Reason.RUN_FINISHED, Reason.EXITED_FINISHED)

    @property
    def can_attach(self) -> bool:
        """Whether it runs in a pane."""
        return self.pane is not None and not self.is_over

    @property
    def is_orderable(self) -> bool:
        """Whether it can have a rank in the order."""
        return self.state is not SessionState.ENDED

    @property
    def state(self) -> SessionState:
        """The state in `status`."""
        return self.status.state

    @property
    def pending_resume(self) -> PendingResume | None:
        """The stop that has not been resumed."""
        return self.record.pending_resume if self.record else None

    @property
    def history(self) -> tuple[HistoryEntry, ...]:
        """The events of which the user was notified."""
        return self.record.history if self.record else ()

    @property
    def pane(self) -> PaneTarget | None:
        """The pane in which the session runs, or ran before a crash."""
        return self.record.pane if self.record else None

    @property
    def is_headless(self) -> bool:
        """Whether this is a `claude -p` or a `run`."""
        return bool(self.record and self.record.headless)

    @property
    def is_task(self) -> bool:
        """Whether its Claude Code has not been started yet."""
        return bool(self.record and self.record.task)

    @property
    def has_dependency(self) -> bool:
        """Whether it is a task that comes after another session."""
        return bool(self.record and self.record.task and self.record.task.message.after)

    @property
    def is_over(self) -> bool:
        """Whether its Claude Code has exited."""
        return self.state in (SessionState.INTERRUPTED, SessionState.ENDED)

    @property
    def needs_monitor(self) -> bool:
        """Whether its monitor has died and can be replaced. A run, or a session being reopened, brings its own."""
        is_replaceable = self.record is not None and bool(self.record.pane or self.record.plugin)
        return is_replaceable and self.status.reason in (Reason.MONITOR_DEAD, Reason.UNINSTALLED)


def build_view(
    record: SessionRecord,
    queued_count: int,
    status: Status | None = None,
    has_outdated_monitor: bool = False,
    updated_at: float = 0,
) -> SessionView:
    """Return the view of `record`, with `status` in place of the stored one."""
    return SessionView(
        id=record.id,
        status=status or record.status,
        cwd=record.cwd,
        name=record.name,
        conversation_id=record.conversation_id,
        pid=record.pid,
        queued_count=queued_count,
        record=record,
        has_outdated_monitor=has_outdated_monitor,
        updated_at=updated_at,
    )
