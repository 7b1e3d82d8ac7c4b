"""The status that users see and the notifications that they get, derived at every decision."""

from copy import replace

from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.screen import Focus
from claude_restarter.claude.stops import StopKind
from claude_restarter.claude.tracking import TurnState
from claude_restarter.config import Config
from claude_restarter.policy import follow_ups, preconditions, retry, transitions
from claude_restarter.policy.observation import Observation, ServiceState, TerminalState
from claude_restarter.policy.reasons import Event, Reason, SessionState
from claude_restarter.policy.state import (
    Blocked,
    Cancelled,
    Checking,
    PendingResume,
    PermissionPrompt,
    PolicyState,
    Ready,
    Scheduled,
    Sent,
    Standby,
    Status,
)

HELD_NOTIFICATION_DELAY_SECONDS = 5
PERMISSION_NOTIFICATION_DELAY_SECONDS = 300  # For a visible prompt, in a turn that the user started.
# These are reported before the resume is due, while the user may still be present.
_EARLY_REASONS = (Reason.MENU_UNREACHABLE, Reason.MOD_NOT_LOADED, Reason.NO_PLUGIN, Reason.CLAUDE_TOO_OLD)
_CHOSEN_DELAYS = (
    Reason.NEXT_MESSAGE, Reason.START_TIME, Reason.DEPENDENCY, Reason.PAUSED_BY_USER, Reason.QUEUE_IN_EDITOR
)  # fmt: skip
_STATES_BY_CANCEL_REASON = {
    Reason.NOT_RETRYABLE: SessionState.NEEDS_USER,
    Reason.MESSAGE_IGNORED: SessionState.NEEDS_USER,
    Reason.BLOCKED_BY_HOOK: SessionState.NEEDS_USER,
    Reason.MAX_RETRIES: SessionState.GIVEN_UP,
    Reason.RETRY_TIMEOUT: SessionState.GIVEN_UP,
}
_EVENTS_BY_STATE = {
    SessionState.WAITING: Event.WAITING,
    SessionState.HELD: Event.NEEDS_USER,
    SessionState.NEEDS_USER: Event.NEEDS_USER,
    SessionState.GIVEN_UP: Event.GAVE_UP,
}


def update_status(
    state: PolicyState, observation: Observation, blocked: Blocked | None, now: float, config: Config
) -> PolicyState:
    """Set the status, the next deadline and the notifications of `state`. `blocked` is what prevented its action."""
    state = replace(state, status=_get_status(state, observation, blocked, now, config))
    # A block that expires by itself needs no notification.
    is_held = state.status.state is SessionState.HELD and not (blocked and blocked.until)
    state = _start_held_timer(state, observation, now, config) if is_held else replace(state, held_since=None)
    is_held_long = state.held_since is not None and now >= state.held_since + HELD_NOTIFICATION_DELAY_SECONDS
    state = replace(state, is_stalled=is_held_long or observation.blocking_reason is Reason.NOT_FOREGROUND)
    state = _add_deadlines(state, observation, blocked, now)
    if state.status == Status(SessionState.NEEDS_USER, Reason.PERMISSION):
        return _notify_permission_prompt(state, observation, now)
    return _notify_status(state if observation.blocking_reason else replace(state, permission_prompt=None), now)


def _get_status(
    state: PolicyState, observation: Observation, blocked: Blocked | None, now: float, config: Config
) -> Status:
    service_state, is_working = observation.shared.service_state, observation.snapshot.turn is TurnState.WORKING
    if service_state is ServiceState.DISABLED:
        return Status(SessionState.DISABLED, Reason.DISABLED)
    if service_state is ServiceState.UNINSTALLED:
        return Status(SessionState.DISABLED, Reason.UNINSTALLED)
    if _is_awaiting_permission(state, observation):
        return Status(SessionState.NEEDS_USER, Reason.PERMISSION)
    if isinstance(state.stage, Sent):
        if blocked and not is_working:
            return Status(SessionState.HELD, blocked.reason)
        return Status(SessionState.RESUMING, Reason.AWAITING_ANSWER)
    if is_working:
        return Status(SessionState.WORKING)
    if state.pending_resume:
        return _get_resume_status(state, state.pending_resume, observation, blocked, now, config)
    return _get_follow_up_status(state, observation, blocked, now)


def _is_awaiting_permission(state: PolicyState, observation: Observation) -> bool:
    """Return whether a permission prompt is the status. At a stop, the prompt only blocks the resume."""
    screen, turn = observation.snapshot.screen, observation.snapshot.turn
    is_at_stop = state.pending_resume and turn is not TurnState.WORKING and not state.is_unattended
    return screen is not None and screen.focus is Focus.PERMISSION and not is_at_stop


def _get_follow_up_status(state: PolicyState, observation: Observation, blocked: Blocked | None, now: float) -> Status:
    if isinstance(state.stage, Checking):
        return Status(SessionState.RESUMING, Reason.CHECK_RUNNING)
    if state.follow_up:
        return _get_sending_status(blocked, Reason.SENDING_NEXT)
    message = preconditions.get_next_message(state, observation)
    status = message and preconditions.get_queue_status(state, observation, message, now)
    return status or Status(SessionState.WATCHING)


def _get_resume_status(
    state: PolicyState,
    resume: PendingResume,
    observation: Observation,
    blocked: Blocked | None,
    now: float,
    config: Config,
) -> Status:
    is_counting = observation.snapshot.auto_continue is AutoContinueState.COUNTING
    match resume.stage:
        case Cancelled(Reason.CANCELLED) if is_counting:
            return Status(SessionState.CANCELLED, Reason.CANCELLED_WITH_COUNTDOWN)
        case Cancelled(reason):
            return Status(_STATES_BY_CANCEL_REASON.get(reason, SessionState.CANCELLED), reason)
        case Standby(reason):
            return _get_standby_status(reason, blocked, is_counting)
        case Scheduled() if blocked and blocked.reason in _EARLY_REASONS:
            return Status(SessionState.HELD, blocked.reason)
        case Scheduled():
            return state.deferral or _get_scheduled_status(resume, state.seed, observation, config)
        case Ready(ready_at) if now < ready_at:
            return Status(SessionState.WAITING, None, ready_at)
        case _:
            return _get_sending_status(blocked, None)


def _get_standby_status(reason: Reason, blocked: Blocked | None, is_counting: bool) -> Status:
    if is_counting and blocked and not blocked.until:
        return Status(SessionState.NEEDS_USER, Reason.COUNTDOWN_RUNNING)
    return Status(SessionState.WATCHING if reason is Reason.SUPERSEDED else SessionState.HELD, reason)


def _get_sending_status(blocked: Blocked | None, unblocked_reason: Reason | None) -> Status:
    if blocked is None:
        return Status(SessionState.RESUMING, unblocked_reason)
    return Status(SessionState.RESUMING if blocked.reason is Reason.BOX_IN_USE else SessionState.HELD, blocked.reason)


def _get_scheduled_status(resume: PendingResume, seed: int, observation: Observation, config: Config) -> Status:
    due_at = retry.get_due_time(resume, observation, config, seed)
    return Status(SessionState.WAITING, _get_waiting_reason(resume, observation, config), due_at)


def _get_waiting_reason(resume: PendingResume, observation: Observation, config: Config) -> Reason | None:
    if resume.stop.kind is StopKind.LIMIT and resume.stop.resets_at is None:
        return Reason.ESTIMATED_TIME
    if retry.prefers_auto_continue(observation, config):
        return Reason.AUTO_CONTINUE_FIRST
    return Reason.STILL_ACTIVE if resume.attempt_count else None


def _start_held_timer(state: PolicyState, observation: Observation, now: float, config: Config) -> PolicyState:
    """Set `held_since`, unless it is set, to the time from which the held state delays the message."""
    resume, due_at = state.pending_resume, now
    if resume and isinstance(resume.stage, Standby):
        due_at = retry.get_due_time(resume, observation, config, state.seed)
    held_since = state.held_since or max(due_at, now)
    notify_at = held_since + HELD_NOTIFICATION_DELAY_SECONDS
    return replace(state.with_deadline(notify_at) if now < notify_at else state, held_since=held_since)


def _add_deadlines(state: PolicyState, observation: Observation, blocked: Blocked | None, now: float) -> PolicyState:
    """Decide again when the message is due or `blocked` expires, and every second while an answer is expected."""
    stage = state.stage
    if isinstance(stage, Checking):
        return state.with_deadline(stage.at + follow_ups.CHECK_TIMEOUT_SECONDS)
    return _add_answer_deadline(_add_due_deadlines(state, blocked, now), observation, now)


def _add_due_deadlines(state: PolicyState, blocked: Blocked | None, now: float) -> PolicyState:
    stage = state.stage
    for deadline in (stage.at if isinstance(stage, Ready) else None, state.status.due_at, blocked and blocked.until):
        state = state.with_deadline(deadline) if deadline and deadline > now else state
    return state


def _add_answer_deadline(state: PolicyState, observation: Observation, now: float) -> PolicyState:
    stage = state.stage
    if not isinstance(stage, Sent) or state.status.state is not SessionState.RESUMING:
        return state
    is_lagging = now - stage.at < transitions.SCREEN_LAG_SECONDS or observation.snapshot.turn is TurnState.STOPPED
    return state.with_deadline(now + 1) if is_lagging else state


def _notify_permission_prompt(state: PolicyState, observation: Observation, now: float) -> PolicyState:
    """Notify once for each prompt: immediately if it is hidden or the turn is unattended, else after a delay."""
    prompt, status_at = state.permission_prompt, observation.snapshot.status_at
    if prompt is None or prompt.status_at not in (None, status_at):
        prompt = PermissionPrompt(status_at, now)
    prompt = replace(prompt, status_at=status_at, opened_at=min(prompt.opened_at, now))  # The clock can be set back.
    state = replace(state, permission_prompt=prompt)
    if prompt.is_notified:
        return state
    is_visible = observation.terminal is TerminalState.ATTACHED and not observation.is_window_hidden
    notify_at = prompt.opened_at + PERMISSION_NOTIFICATION_DELAY_SECONDS
    if is_visible and not state.is_unattended and now < notify_at:
        return state.with_deadline(notify_at)
    return replace(state, permission_prompt=replace(prompt, is_notified=True)).with_report(None, Event.NEEDS_USER)


def _notify_status(state: PolicyState, now: float) -> PolicyState:
    """Report each notification event at most once for each stop. A delay that the user chose gets none."""
    event = None if state.status.reason in _CHOSEN_DELAYS else _EVENTS_BY_STATE.get(state.status.state)
    is_held_briefly = state.held_since is None or now < state.held_since + HELD_NOTIFICATION_DELAY_SECONDS
    if event is None or event in state.notified_events or (state.status.state is SessionState.HELD and is_held_briefly):
        return state
    return replace(state, notified_events=state.notified_events | {event}).with_report(None, event)
