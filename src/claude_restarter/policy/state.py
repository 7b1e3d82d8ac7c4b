"""The stages of a message, the stored types, the policy's state between observations, and its actions."""

import math
from copy import replace
from typing import Annotated, Any

from msgspec import Meta, Struct

from claude_restarter.claude.keyboard import Key
from claude_restarter.claude.messages import get_command_name
from claude_restarter.claude.stops import Stop, StopCause, Timestamp
from claude_restarter.policy.reasons import Event, LogEvent, Reason, SessionState

TASK_MESSAGE_ID = "task"


class Scheduled(Struct, frozen=True, tag="scheduled"):
    """The message is not due yet."""


class Checking(Struct, frozen=True, tag="checking"):
    """The check of a queued message has been running since `at`."""

    at: Timestamp


class Ready(Struct, frozen=True, tag="ready"):
    """The message is due. From `at` on, keys may be pressed to reach an empty input box."""

    at: Timestamp


class Typing(Struct, frozen=True, tag="typing"):
    """The message is being pasted. `chunks` is fixed, so that a config change cannot mix two messages."""

    chunks: tuple[str, ...]
    pasted_count: int
    tail: str = ""  # The end of a long message. It is pasted with the first chunk, and the cursor stays before it.
    cursor_row: int = 0  # The cursor's row before the last paste.
    pasted_at: Timestamp | None = None  # None if the hidden rows have not been observed since the last paste.

    @property
    def head(self) -> str:
        """The text that has been pasted before the cursor."""
        return "".join(self.chunks[: self.pasted_count])


class Sent(Struct, frozen=True, tag="sent"):
    """The message was submitted at `at`, and has no answer yet."""

    at: Timestamp
    text: str = ""  # Empty if unknown, as after an auto-continue or a monitor restart.


class Standby(Struct, frozen=True, tag="standby"):
    """Another instance owns the conversation."""

    reason: Reason


class Cancelled(Struct, frozen=True, tag="cancelled"):
    """The message will not be sent unless the user requests it."""

    reason: Reason


type Stage = Scheduled | Checking | Ready | Typing | Sent | Standby | Cancelled
ActiveStage = Checking | Ready | Typing | Sent  # The message is being checked or sent.


class PendingResume(Struct, frozen=True):
    """A stop, and the stage of the message that resumes it."""

    stop: Stop
    stage: Stage
    observed_at: Timestamp
    failing_since: Timestamp  # Shifted forward by the duration of each system suspend.
    attempt_count: int = 0
    honors_cancel_notice: bool = True  # An "auto-continue cancelled" notice would mean that the user cancelled it.
    was_refused: bool = False  # `stop` refused an earlier message for the same limit.


class Dependency(Struct, frozen=True):
    """A session that has to finish first. Its ID outlasts /clear, and its conversation outlasts a crash."""

    session_id: str
    conversation_id: str | None
    label: str


class QueuedMessage(Struct, frozen=True):
    """A user's message, to be sent after the previous turn has finished and once its preconditions hold."""

    id: str
    text: str
    queued_at: Timestamp
    due_at: Timestamp | None = None
    claimed_at: Timestamp | None = None  # Committed just before Enter is pressed.
    check: str | None = None  # A shell command that has to succeed.
    after: Dependency | None = None

    @property
    def command(self) -> str | None:
        """The name of the slash command that it runs, if it is one."""
        return get_command_name(self.text)

    @property
    def is_task(self) -> bool:
        """Whether sending it starts Claude Code."""
        return self.id == TASK_MESSAGE_ID


class Status(Struct, frozen=True):
    """The session state that users see, its reason, and when the next message is due."""

    state: SessionState = SessionState.WATCHING
    reason: Reason | None = None
    due_at: Timestamp | None = None
    subject: str | None = None  # What the reason refers to: a window, or another session.


class QueueFailure(Struct, frozen=True):
    """Why the queue is paused before the message `message_id`, after the turn that began at `prompted_at`."""

    message_id: str
    status: Status
    prompted_at: float


class InputCheckpoint(Struct, frozen=True):
    """What a restarted monitor needs to clean up the input box. The last key may or may not have been delivered."""

    own_text: str = ""  # The longest `InputState.own_text` that can be in the box.
    own_tail: str = ""
    min_length: Annotated[int, Meta(ge=0)] = 0  # Of the shortest prefix of `own_text` that can be in the box.
    stashed_draft: str | None = None  # A hash, never the text.


class Report(Struct, frozen=True):
    """A log event, a notification event, or both."""

    log_event: LogEvent | None
    event: Event | None = None
    cause: StopCause | None = None


class FollowUp(Struct, frozen=True):
    """The queued message that is being sent. None starts while a resume is pending."""

    message: QueuedMessage
    stage: Stage
    interrupted_at: float = 0  # The last interruption known at its start. The transcript can record one later.
    prompted_at: float = 0  # When the turn before it began. Its check says nothing of a later one.


class PendingKey(Struct, frozen=True):
    """A key, or a paste if `key` is None, whose effect has not been observed."""

    key: Key | None
    fingerprint: tuple[object, ...]  # The part of the screen that it should change.
    previous_input: InputState  # This and `previous_stage` are restored if it was not delivered.
    previous_stage: Stage | None
    repeat_count: int = 1


class InputState(Struct, frozen=True):
    """The policy's edits to the input box, and what it last observed there."""

    last_key_at: float = -math.inf
    pending_key: PendingKey | None = None
    own_text: str = ""  # Our unsent text that may be in the box, normalized.
    own_tail: str = ""  # The same for the tail after the cursor, not normalized.
    has_separator: bool = False  # Claude Code has inserted a newline between the draft and our blocked message.
    stashed_draft: str | None = None  # The hash of the draft that we stashed, until it is back in the box.
    restored_checkpoint: InputCheckpoint | None = None  # Until it has been reconciled with the box.
    has_closed_completions: bool = False  # Our last key closed the draft's completion list.
    text: str = ""  # The last observed content of the box.
    edited_at: float | None = None  # When `text` last changed other than by an editing key of ours.
    undelivered_count: int = 0  # Consecutive keys that tmux did not deliver.
    failed_readback_sizes: tuple[tuple[int, int], ...] = ()  # The pane's size at each failed read-back of this message.

    @property
    def has_own_text(self) -> bool:
        """Whether the box may contain text that we caused."""
        return bool(self.own_text or self.own_tail or self.has_separator)


class PermissionPrompt(Struct, frozen=True):
    """An open permission prompt or question."""

    status_at: float | None  # Identifies the prompt. None if it was observed by an earlier monitor.
    opened_at: float
    is_notified: bool = False


class PolicyState(Struct, frozen=True):
    """Everything that one decision passes to the next."""

    status: Status = Status()
    pending_resume: PendingResume | None = None
    cancelled_resume: PendingResume | None = None  # The last one that the user cancelled, in case its stop reappears.
    follow_up: FollowUp | None = None
    queue_failure: QueueFailure | None = None
    launched_at: float | None = None  # When a task's Claude Code was started, until its first message starts.
    is_complete: bool = False  # The last turn ended normally, and nothing is pending.
    delivered_ids: frozenset[str] = frozenset()  # Of messages that were sent, and are still in the stored queue.
    ignored_at: float | None = None  # When a follow-up was found to have started no turn.
    blocked_at: float = 0  # `TurnSnapshot.blocked_at` at the previous decision.
    permission_prompt: PermissionPrompt | None = None
    limit_count: int = 0  # Usage limits that were waited out.
    seed: int = 0  # For the backoff jitter.
    is_unattended: bool = False  # The running turn is a resume or a follow-up, so the user may be absent.
    is_forced: bool = False  # `now` started the message, or the turn that it began.
    typed_at: float | None = None  # When Enter was last pressed.
    deferral: Status | None = None  # Why a limit, the reserve or the order delays the next message.
    due_time_advanced_at: float | None = None  # When the next message last became due earlier than announced.
    is_delayed: bool = False  # A limit, the reserve or the order has delayed work that has not finished since.
    is_stalled: bool = False  # Nothing can be sent, and waiting will not change that.
    is_used: bool = False  # The session has had a turn.
    input: InputState = InputState()
    respawned_at: float | None = None  # When `RespawnJob` was requested, until the mod listens.
    held_since: float | None = None
    idle_since: float | None = None
    idle_activity: object = None  # `Observation.activity` at `idle_since`.
    notified_events: frozenset[Event] = frozenset()
    next_decision_at: float | None = None  # When to decide again even if nothing changes.
    reports: tuple[Report, ...] = ()  # Of the last decision only.

    @property
    def stage(self) -> Stage | None:
        """The stage of the pending resume, or else of the follow-up."""
        message = self.pending_resume or self.follow_up
        return message.stage if message else None

    @property
    def has_forced_launch(self) -> bool:
        """Whether `now` started a task, so that it also applies to the first message."""
        return self.is_forced and self.launched_at is not None

    def with_input(self, **changes: Any) -> PolicyState:
        """Return a copy with `changes` applied to `input`."""
        return replace(self, input=replace(self.input, **changes))

    def with_report(self, log_event: LogEvent | None, event: Event | None = None) -> PolicyState:
        """Return a copy with a report of `log_event`, `event` and the current stop's cause appended."""
        report = Report(log_event, event, self.pending_resume.stop.cause if self.pending_resume else None)
        return replace(self, reports=(*self.reports, report))

    def with_deadline(self, deadline: float) -> PolicyState:
        """Return a copy whose `next_decision_at` is no later than `deadline` (Unix time)."""
        is_earlier = self.next_decision_at is None or deadline < self.next_decision_at
        return replace(self, next_decision_at=deadline) if is_earlier else self


class ClaimResumeSlot(Struct, frozen=True):
    """Claim a start time that no other session has, and decide again with it as `SharedState.resume_slot`."""


class PressKey(Struct, frozen=True):
    """Press `key` `repeat_count` times."""

    key: Key
    repeat_count: int = 1


class PasteText(Struct, frozen=True):
    """Paste `text` at the cursor."""

    text: str


class SendMessage(Struct, frozen=True):
    """Deliver `message` through a backend that has no input box."""

    message: str
    is_resume: bool


class RespawnJob(Struct, frozen=True):
    """Start a new process for the background job, with no message."""


class Terminate(Struct, frozen=True):
    """Terminate Claude Code, as closing its terminal would."""


class Suspend(Struct, frozen=True):
    """Suspend the Claude Code process until the user attaches to it."""


class StopMonitoring(Struct, frozen=True):
    """Stop monitoring this conversation."""


class Blocked(Struct, frozen=True):
    """A precondition of the next action is not met. It becomes a status, and never reaches a backend."""

    reason: Reason
    until: float | None = None  # When it expires, if it needs no user action.


type Action = (
    ClaimResumeSlot | PressKey | PasteText | SendMessage | RespawnJob | Terminate | Suspend | StopMonitoring | None
)
type Step = tuple[PolicyState, Action | Blocked]


def get_first_task_status(message: QueuedMessage, now: float) -> Status:
    """Return the status of the task `message` until its monitor has made a decision."""
    if message.after:
        return Status(SessionState.WAITING, Reason.DEPENDENCY, subject=message.after.label)
    return Status(SessionState.WAITING, Reason.START_TIME, max(message.due_at or 0, now))
