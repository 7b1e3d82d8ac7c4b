"""The input of a decision: what a backend observed, and what other processes contribute."""

from collections.abc import Mapping
from enum import Enum, StrEnum, auto

from msgspec import Struct, field

from claude_restarter.claude.keyboard import Key, parse_key_bindings
from claude_restarter.claude.stops import Stop
from claude_restarter.claude.tracking import TurnSnapshot
from claude_restarter.policy.forecast import WindowUsage
from claude_restarter.policy.reasons import Reason
from claude_restarter.policy.state import PendingResume, QueuedMessage, Status


class BackendKind(Enum):
    """Where the conversation runs."""

    PRIVATE_PANE = auto()
    USER_PANE = auto()
    PLUGIN = auto()  # No pane: the mod submits the message.
    PRINT = auto()
    RUN = auto()
    TASK = auto()  # A task of `start`, which has no Claude Code yet.


PANE_KINDS = (BackendKind.PRIVATE_PANE, BackendKind.USER_PANE)
HEADLESS_KINDS = (BackendKind.PRINT, BackendKind.RUN)


class ModState(Enum):
    """Whether the mod can submit a message or a slash command."""

    LISTENING = auto()
    NOT_LOADED = auto()
    NOT_INSTALLED = auto()  # There is no plugin, or one of an earlier release.
    UNSUPPORTED = auto()  # This Claude Code is older than mods.
    NEEDS_RESPAWN = auto()  # A background job has no process, or a hidden one without the mod.


class TerminalState(Enum):
    """Whether a terminal shows the session."""

    ATTACHED = auto()
    DETACHED = auto()  # The user detached explicitly, and the terminal is still open.
    NONE = auto()


class ServiceState(Enum):
    """Whether claude-restarter may act."""

    ENABLED = auto()
    DISABLED = auto()
    UNINSTALLED = auto()


class Request(StrEnum):
    """A user's command to a monitor."""

    NOW = "now"
    CANCEL = "cancel"


class Instance(Struct, frozen=True):
    """A process that has the conversation open, or a headless run that is waiting to resume it."""

    is_visible: bool = False
    used_at: float = 0
    session_id: str | None = None  # None if it is not monitored.
    is_working: bool = False
    is_outdated: bool = False  # The conversation has continued in another instance.
    pending_resume: PendingResume | None = None


class Predecessor(Struct, frozen=True):
    """A session that comes before this one in the order."""

    label: str
    status: Status
    is_delayed: bool  # A limit, the reserve or the order has delayed its work, which has not finished since.
    is_stalled: bool = False  # It cannot continue without the user, or its monitor has exited.


class DependencyState(Enum):
    """How far the session is that a task comes after."""

    PENDING = auto()
    COMPLETE = auto()
    FAILED = auto()  # It will not finish without the user.


class Quota(Struct, frozen=True):
    """What decides whether unattended work may start."""

    windows: tuple[WindowUsage, ...] = ()  # Of the session's account.
    reserves: Mapping[str, float] = {}  # The reserved percentage of each `WindowKind` that has one.
    predecessors: tuple[Predecessor, ...] = ()
    dependency: DependencyState = DependencyState.PENDING  # Only for a task.
    account_limit: Stop | None = None  # Only for a task: the limit that is known to be active, and ends last.


class SharedState(Struct, frozen=True):
    """The part of an observation that the monitor reads from the store and from other processes."""

    queued_messages: tuple[QueuedMessage, ...] = ()
    queue_hold: Reason | None = None  # The user has paused the queue, or is editing it.
    check_exit_code: int | None = None  # Of the check of the `Checking` stage, once it has exited.
    instance: Instance = Instance()
    peers: tuple[Instance, ...] = ()
    countdown_stopped_at: float | None = None  # When a monitor last stopped this conversation's countdown unrequested.
    quota: Quota = Quota()
    service_state: ServiceState = ServiceState.ENABLED
    request: Request | None = None
    resume_slot: float | None = None  # The result of `ClaimResumeSlot`, in Unix time.
    can_claim: bool = True  # The store can commit the claim of a queued message.


class Observation(Struct, frozen=True):
    """One reading of the screen, the process and Claude Code's files. At most one key follows it."""

    snapshot: TurnSnapshot
    backend_kind: BackendKind = BackendKind.PRIVATE_PANE
    terminal: TerminalState = TerminalState.ATTACHED
    blocking_reason: Reason | None = None  # Why nothing may be sent, regardless of the screen.
    key_bindings: Mapping[Key, str] = field(default_factory=lambda: parse_key_bindings({}))
    mod_state: ModState = ModState.NOT_LOADED
    activity: object = None  # An opaque value that changes with any activity in the session.
    has_queued_prompt: bool = False  # Claude Code will submit a prompt when its dialog closes.
    scheduled_until: float = 0  # Until this Unix time, a scheduled prompt may start a turn.
    is_input_undelivered: bool = False  # The last key, or the message to the mod, was not delivered, and never will be.
    is_window_hidden: bool = False  # A terminal is attached, but shows another tmux window.
    accepts_messages: bool = False  # The backend can submit text as the user's own input.
    clock_jump_seconds: float = 0  # Time suspended since the last observation; negative if the clock was set back.
    shared: SharedState = SharedState()
