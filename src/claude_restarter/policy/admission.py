"""Whether unattended work may spend quota now: known limits, the reserve, and the order of sessions.

- A message that is not admitted is deferred: it stays `Scheduled`, or in the queue. `now` overrides every rule.
- A running turn is paused only for the reserve, and only if it is unattended. The pause is a stop like any other.
- A session waits only for an earlier one that is making progress, or is about to.
"""

from collections.abc import Sequence
from copy import replace

from msgspec import Struct

from claude_restarter.claude.stops import StopKind
from claude_restarter.claude.tracking import TurnState
from claude_restarter.config import Config
from claude_restarter.policy import preconditions, retry, transitions
from claude_restarter.policy.forecast import WindowUsage
from claude_restarter.policy.observation import Observation, Predecessor, Quota, Request
from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.state import ActiveStage, Cancelled, PolicyState, Ready, Scheduled, Standby, Status

ATTENDED_SECONDS = 15 * 60  # A turn counts as the user's own for this long after their prompt.
OWN_PROMPT_SECONDS = 10  # Claude Code has received a message that we typed within this time after Enter.
RECHECK_SECONDS = 60
ORDER_LOOKAHEAD_SECONDS = 5 * 60  # Covers Claude Code's own countdown, and the backoff after an error.
ORDER_SYNC_SECONDS = 10  # By then every monitor has seen a change that makes messages due early.
_ACTIVE_STATES = (SessionState.WORKING, SessionState.RESUMING, SessionState.HELD)


class RunningTurn(Struct, frozen=True):
    """What is known of a turn that is about to make a request. Times are Unix times."""

    prompt_times: Sequence[float]  # Of the last prompts that came through the input box, since the last stop.
    typed_at: float | None  # When the monitor last pressed Enter.
    is_forced: bool  # `now` started it.


def find_reserved_window(quota: Quota, after: float) -> WindowUsage | None:
    """Return the window that is inside its reserve and resets last, if that is after the Unix time `after`."""
    reserved = (
        window
        for window in quota.windows
        if (percent := quota.reserves.get(window.kind)) and window.used_percent >= 100 - percent
    )
    return max((each for each in reserved if each.resets_at > after), key=lambda each: each.resets_at, default=None)


def get_admission_deadline(turn: RunningTurn, quota: Quota, now: float) -> float | None:
    """Return the Unix time until which `turn` may make requests without asking again; None if it has to pause."""
    user_times = [at for at in turn.prompt_times if turn.typed_at is None or at >= turn.typed_at]
    if user_times and turn.typed_at is not None and user_times[0] < turn.typed_at + OWN_PROMPT_SECONDS:
        del user_times[0]
    if user_times and now < user_times[-1] + ATTENDED_SECONDS:
        return user_times[-1] + ATTENDED_SECONDS
    if turn.is_forced:
        return now + RECHECK_SECONDS
    return None if find_reserved_window(quota, now) else now


def update_deferral(state: PolicyState, observation: Observation, now: float, config: Config) -> PolicyState:
    """Set `deferral` for the next message. A resume that was `Ready`, and is no longer admitted, is scheduled again."""
    state, due_at = _update_forced(state, observation), _get_due_time(state, observation, now, config)
    is_forced = observation.shared.request is Request.NOW or (state.is_forced and state.stage)
    if due_at is None or is_forced or state.has_forced_launch:
        return replace(state, deferral=None)
    if (state.status.due_at or 0) > max(now, due_at) + 1:
        state = replace(state, due_time_advanced_at=now)
    return _apply_deferral(state, observation, due_at, now, config)


def _apply_deferral(
    state: PolicyState, observation: Observation, due_at: float, now: float, config: Config
) -> PolicyState:
    deferral = _defer_for_limit(state, observation, max(now, due_at), config)
    deferral = deferral or _defer_for_reserve(observation.shared.quota, max(now, due_at), config)
    state = replace(state, deferral=deferral) if deferral else _defer_for_order(state, observation, due_at, now)
    is_withdrawn = state.deferral and state.pending_resume and isinstance(state.stage, Ready)
    return transitions.set_stage(state, Scheduled()) if is_withdrawn else state


def _update_forced(state: PolicyState, observation: Observation) -> PolicyState:
    """Set `is_forced` at `now`, and keep it until the message is refused or its turn has ended."""
    if observation.shared.request is Request.NOW and state.stage:
        return replace(state, is_forced=True)
    is_running = state.stage is None and (state.is_unattended or observation.snapshot.turn is TurnState.WORKING)
    is_active = isinstance(state.stage, ActiveStage) or state.launched_at is not None
    return replace(state, is_forced=state.is_forced and (is_running or is_active))


def update_delay(state: PolicyState, observation: Observation) -> PolicyState:
    """Set `is_delayed` at a limit, a pause, a deferral or a task, and clear it once nothing is left to do."""
    message = preconditions.get_next_message(state, observation)
    if state.deferral or _is_after_limit(state) or (message and message.is_task):
        return replace(state, is_delayed=True)
    has_work = state.stage or message
    return state if has_work or observation.snapshot.turn is TurnState.WORKING else replace(state, is_delayed=False)


def _is_after_limit(state: PolicyState) -> bool:
    return state.pending_resume is not None and state.pending_resume.stop.kind is not StopKind.ERROR


def _get_due_time(state: PolicyState, observation: Observation, now: float, config: Config) -> float | None:
    """Return when the next message is due if it is admitted; None if there is none."""
    if resume := state.pending_resume:
        is_dropped = isinstance(resume.stage, Cancelled | Standby) and observation.shared.request is not Request.NOW
        return None if is_dropped else retry.get_due_time(resume, observation, config, state.seed)
    message = preconditions.get_next_message(state, observation)
    return (message.due_at or now) if message else None


def _defer_for_limit(state: PolicyState, observation: Observation, due_at: float, config: Config) -> Status | None:
    """Defer a slash command that a stop made fail, and a task while a limit is known to be active."""
    if state.pending_resume or (message := preconditions.get_next_message(state, observation)) is None:
        return None
    result = preconditions.get_command_result(message, observation.snapshot)
    reason = Reason.COMMAND_STOPPED if result else Reason.KNOWN_LIMIT
    if (stop := result.stop if result else observation.shared.quota.account_limit) is None:
        return None
    retry_at = retry.get_first_retry_time(stop, observation.shared.quota.windows, config)
    return Status(SessionState.WAITING, reason, retry_at, stop.cause.label) if retry_at > due_at else None


def _defer_for_reserve(quota: Quota, due_at: float, config: Config) -> Status | None:
    window = find_reserved_window(quota, due_at - config.margin_seconds)
    if window is None:
        return None
    return Status(SessionState.WAITING, Reason.RESERVE, window.resets_at + config.margin_seconds, window.kind.label)


def _defer_for_order(state: PolicyState, observation: Observation, due_at: float, now: float) -> PolicyState:
    """A retry after an error, or a follow-up, waits only for a session that a limit has delayed."""
    candidates = [each for each in observation.shared.quota.predecessors if _is_after_limit(state) or each.is_delayed]
    horizon = max(now, due_at) + ORDER_LOOKAHEAD_SECONDS
    # After a limit was lifted or the reserve was lowered, the others' due times are about to change too.
    if (
        candidates
        and state.due_time_advanced_at is not None
        and 0 <= now - state.due_time_advanced_at < ORDER_SYNC_SECONDS
    ):
        state, horizon = state.with_deadline(state.due_time_advanced_at + ORDER_SYNC_SECONDS), float("inf")
    blockers = [each for each in candidates if _is_active(each, horizon)]
    if not blockers:
        return replace(state, deferral=None)
    status = Status(SessionState.WAITING, Reason.ORDER, due_at if due_at > now else None, blockers[-1].label)
    return replace(state, deferral=status)


def _is_active(predecessor: Predecessor, horizon: float) -> bool:
    """Return whether `predecessor` is working, or will continue by itself before the Unix time `horizon`."""
    status = predecessor.status
    is_due = status.state is SessionState.WAITING and (status.due_at or 0) <= horizon
    return not predecessor.is_stalled and (is_due or status.state in _ACTIVE_STATES)
