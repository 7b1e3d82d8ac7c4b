"""What is stored of each session, so that other processes can show it and restart it.

It holds no secret, and no prompt except that of a `run` that has not started.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct

from claude_restarter.claude.arguments import Arguments
from claude_restarter.claude.budget import ConsumedBudget
from claude_restarter.claude.runtime import ObservedMode
from claude_restarter.claude.stops import StopCause, Timestamp
from claude_restarter.policy.reasons import Event, Reason, SessionState
from claude_restarter.policy.state import (
    Cancelled,
    InputCheckpoint,
    PendingResume,
    QueuedMessage,
    QueueFailure,
    Standby,
    Status,
)
from claude_restarter.policy.timeline import Mark
from claude_restarter.tmux import PaneTarget

type Target = PaneTarget | PluginTarget | HeadlessTarget
Pid = Annotated[int, Meta(gt=0)]


class PluginTarget(Struct, frozen=True, tag="plugin"):
    """A session that has no pane, and whose messages the mod submits."""

    job_id: str | None = None  # Of a `--bg` session.
    escape_pid: Pid | None = None  # The terminal proxy, which presses Esc on SIGUSR1.
    is_panel: bool = False  # An editor or the desktop app runs it, and ends its process at each reload.


class HeadlessTarget(Struct, frozen=True, tag="headless"):
    """A `claude -p`, or a `claude-restarter run` with its own options."""

    config_path: str | None = None
    config_overrides: dict[str, Any] = {}
    progress_path: str | None = None
    progress_modified_ns: int | None = None  # The progress file's modification time when the task started.


class RestartOptions(Struct, frozen=True):
    """What `resume` needs to start Claude Code again with no wider permissions and no larger budget."""

    program: str | None = None  # None if a wrapper or another process started it, which may have restricted it.
    flags: tuple[str, ...] = ()
    dropped_flags: tuple[str, ...] = ()  # The names of the flags whose values may not be stored.
    turn_flags: tuple[str, ...] = ()  # Set by a slash command or a skill, for the current turn of a run.
    variables: dict[str, str | None] | None = None  # Those that affect permissions. None if they are unknown.
    mode: ObservedMode | None = None  # Of an interactive session, once its footer has been read.
    budget: ConsumedBudget | None = None  # Of a headless session.

    @property
    def arguments(self) -> Arguments:
        """`flags`, parsed."""
        return Arguments(list(self.flags))


class Task(Struct, frozen=True):
    """What a session needs until its Claude Code starts. The prompt of `start` is first in its conversation's queue."""

    message: QueuedMessage  # The preconditions of the start. It has no text.
    has_new_conversation: bool = True
    prompt: str | None = None  # Of a `run`: its argument.
    input_text: str | None = None  # Of a `run`: its standard input.


class InstanceInfo(Struct, frozen=True):
    """What the other instances of a conversation need to know of this one."""

    pid: Pid | None  # The process that has the conversation open: after ← or behind a wrapper, not the one we started.
    is_visible: bool
    used_at: Timestamp
    accepts_messages: bool
    identity: str | None = None  # `ClaudeProcess.identity`, which is the same in every PID namespace.


class HistoryEntry(Struct, frozen=True):
    """An event of which the user was notified."""

    event: Event
    at: Timestamp
    cause: StopCause | None = None


class SessionRecord(Struct, frozen=True, kw_only=True):
    """A session as its monitor last stored it."""

    id: str
    cwd: str
    pid: Pid | None  # None once the process is known to have exited.
    started_at: Timestamp
    target: Target | None  # None before a task of `start` has a pane, and once a pane is gone.
    task: Task | None = None  # Until Claude Code starts. Meanwhile `pid` is the monitor's.
    host_id: str | None = None  # The host on which `pid` has a meaning.
    restart: RestartOptions = RestartOptions()
    config_dir: str | None = None
    conversation_id: str | None = None
    name: str | None = None
    instance: InstanceInfo | None = None  # None before the first observation.
    status: Status = Status()
    pending_resume: PendingResume | None = None
    limit_count: int = 0
    typed_at: Timestamp | None = None  # When we last pressed Enter, so that this prompt is not taken for the user's.
    is_forced: bool = False  # `now` started the message or the running turn, so the reserve does not pause it.
    is_delayed: bool = False  # A limit, the reserve or the order has delayed work that has not finished since.
    is_stalled: bool = False  # It cannot continue without the user, so the order does not wait for it.
    is_complete: bool = False  # It has finished its work and its queue.
    queue_failure: QueueFailure | None = None
    input_checkpoint: InputCheckpoint | None = None
    denied_tools: tuple[str, ...] = ()  # Of a run: the names of the tools whose calls were denied.
    history: tuple[HistoryEntry, ...] = ()
    timeline: tuple[Mark, ...] = ()
    earlier_conversation_ids: tuple[str, ...] = ()  # Before each /clear, /resume or ←, oldest first.

    @property
    def conversation_ids(self) -> list[str]:
        """Each conversation that it has had, with the current one last."""
        earlier_ids = [each for each in dict.fromkeys(self.earlier_conversation_ids) if each != self.conversation_id]
        return [*earlier_ids, self.conversation_id] if self.conversation_id else earlier_ids

    @property
    def pane(self) -> PaneTarget | None:
        """`target`, if it is a pane."""
        return self.target if isinstance(self.target, PaneTarget) else None

    @property
    def plugin(self) -> PluginTarget | None:
        """`target`, if the plugin resumes the session."""
        return self.target if isinstance(self.target, PluginTarget) else None

    @property
    def headless(self) -> HeadlessTarget | None:
        """`target`, if the session is headless."""
        return self.target if isinstance(self.target, HeadlessTarget) else None

    @property
    def claude_pid(self) -> int | None:
        """The pid of the process that has the conversation open, as far as that is known."""
        return self.instance.pid if self.instance else self.pid

    @property
    def start_ticks(self) -> str | None:
        """When process `pid` started, if that process is Claude Code itself and has reported it."""
        identity = self.instance and self.instance.pid == self.pid and self.instance.identity
        return identity.partition("@")[2] if identity else None

    @property
    def last_event(self) -> Event | None:
        """The most recent event in `history`."""
        return self.history[-1].event if self.history else None

    @property
    def is_mid_turn(self) -> bool:
        """Whether a turn is running, or has stopped and is expected to continue."""
        is_stopped = self.pending_resume is not None and not isinstance(self.pending_resume.stage, Standby | Cancelled)
        needs_user = self.status.state is SessionState.NEEDS_USER and self.pending_resume is not None
        is_active = needs_user or self.status.state in (SessionState.WORKING, SessionState.GIVEN_UP)
        return is_stopped or is_active or self.headless is not None or self.status.reason is Reason.PERMISSION

    @property
    def has_open_work(self) -> bool:
        """Whether the record matters after its process has gone. A panel's reload must not undo a cancel."""
        return self.is_mid_turn or bool(self.task or (self.plugin and self.plugin.is_panel and self.pending_resume))

    def has_process(self, pid: int, identity: str | None) -> bool:
        """Return whether the session runs in the Claude Code with this `pid` and `ClaudeProcess.identity`."""
        if identity and self.instance and self.instance.identity:
            return identity == self.instance.identity or (pid == self.pid != self.instance.pid)
        return pid in (self.pid, self.claude_pid)
