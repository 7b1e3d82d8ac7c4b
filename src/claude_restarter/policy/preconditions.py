"""The preconditions of the next queued message, and the status that each gives while it is not met.

- A hold on the queue, another owner and an unwritable store prevent the message. `now` overrides none of them.
- A failure, an interrupted turn, a dependency, a deferral and a due time delay it. `now` overrides all of them.
- The check comes last, and `now` does not skip it: see `follow_ups`.
"""

from claude_restarter.claude.messages import CommandOutcome, CommandResult
from claude_restarter.claude.stops import StopKind
from claude_restarter.claude.tracking import TurnSnapshot, TurnState
from claude_restarter.policy import ownership, transitions
from claude_restarter.policy.observation import DependencyState, Observation, ServiceState
from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.state import PolicyState, QueuedMessage, Status

STARTUP_SECONDS = 30  # A task's Claude Code shows its input box within this time.


def get_next_message(state: PolicyState, observation: Observation) -> QueuedMessage | None:
    """Return the first queued message that has not been delivered."""
    messages = observation.shared.queued_messages
    return next((message for message in messages if message.id not in state.delivered_ids), None)


def can_send(state: PolicyState, observation: Observation) -> bool:
    """Return whether the preconditions hold that `now` does not override."""
    shared = observation.shared
    is_idle = state.pending_resume is None and observation.snapshot.turn is TurnState.ENDED
    is_permitted = shared.service_state is ServiceState.ENABLED and shared.can_claim and shared.queue_hold is None
    return is_idle and is_permitted and ownership.find_queue_owner(observation) is None


def get_queue_status(state: PolicyState, observation: Observation, message: QueuedMessage, now: float) -> Status | None:
    """Return why `message` is not sent although no turn runs and no resume is pending; None if it may be sent."""
    return (
        _get_instance_status(state, observation, now)
        or _get_failure_status(state, observation, message)
        or _get_last_turn_status(state, observation.snapshot, message, now)
        or get_dependency_status(observation, message)
        or state.deferral
        or _get_admitted_status(observation, message, now)
    )


def get_dependency_status(observation: Observation, message: QueuedMessage) -> Status | None:
    """Return why the session that `message` comes after delays it; None if that has finished, or there is none."""
    if message.after is None or observation.shared.quota.dependency is DependencyState.COMPLETE:
        return None
    if observation.shared.quota.dependency is DependencyState.FAILED:
        return Status(SessionState.NEEDS_USER, Reason.DEPENDENCY_FAILED, subject=message.after.label)
    return Status(SessionState.WAITING, Reason.DEPENDENCY, subject=message.after.label)


def get_command_result(message: QueuedMessage, snapshot: TurnSnapshot) -> CommandResult | None:
    """Return how the slash command `message` ended, if it was run, started no turn, and no turn has begun since."""
    result, claimed_at = snapshot.command_result, message.claimed_at
    is_own = result and message.command and result.name == message.command
    return result if is_own and result and claimed_at and result.at >= claimed_at else None


def may_be_starting(snapshot: TurnSnapshot, now: float) -> bool:
    """A turn that is just starting has the same snapshot as one that was interrupted before its first response."""
    return snapshot.is_prompt_aborted and now < snapshot.prompted_at + transitions.SCREEN_LAG_SECONDS


def get_interruption_time(state: PolicyState, snapshot: TurnSnapshot) -> float:
    """Return when the last turn was interrupted or the last follow-up was ignored (Unix time); 0 if neither."""
    if state.ignored_at is not None and state.ignored_at > snapshot.prompted_at:
        return max(snapshot.interrupted_at, state.ignored_at)
    return snapshot.interrupted_at


def is_launching(state: PolicyState, now: float) -> bool:
    """Return whether a task's Claude Code has just been started, and has not received its first message."""
    return state.launched_at is not None and now < state.launched_at + STARTUP_SECONDS


def _get_instance_status(state: PolicyState, observation: Observation, now: float) -> Status | None:
    turn = observation.snapshot.turn
    if owner := ownership.find_queue_owner(observation):
        if owner.session_id:
            return Status(SessionState.WATCHING, Reason.SUPERSEDED)
        return Status(SessionState.HELD, Reason.OPEN_ELSEWHERE)
    if turn is TurnState.ELSEWHERE:
        return Status(SessionState.HELD, Reason.OUTDATED_INSTANCE)
    if hold := observation.shared.queue_hold:
        return Status(SessionState.HELD, hold)
    if turn is not TurnState.OUT_OF_SIGHT:
        return None
    if state.launched_at is None:
        return Status(SessionState.HELD, Reason.TURN_NOT_VISIBLE)
    if is_launching(state, now):
        return Status(SessionState.RESUMING, Reason.LAUNCHING)
    return Status(SessionState.NEEDS_USER, Reason.STARTUP_DIALOG)


def _get_failure_status(state: PolicyState, observation: Observation, message: QueuedMessage) -> Status | None:
    """A command that met a limit or a transient error is not failed, but deferred: see `admission`."""
    if state.queue_failure:
        return state.queue_failure.status
    if message.claimed_at and observation.snapshot.blocked_at >= message.claimed_at:
        return Status(SessionState.NEEDS_USER, Reason.BLOCKED_BY_HOOK)
    match get_command_result(message, observation.snapshot):
        case CommandResult(outcome=CommandOutcome.REFUSED):
            return Status(SessionState.NEEDS_USER, Reason.COMMAND_REFUSED)
        case CommandResult(outcome=CommandOutcome.FAILED, stop=stop) if (
            stop is None or stop.kind is StopKind.NEEDS_USER
        ):
            return Status(SessionState.NEEDS_USER, Reason.COMMAND_FAILED)
    return None


def _get_last_turn_status(
    state: PolicyState, snapshot: TurnSnapshot, message: QueuedMessage, now: float
) -> Status | None:
    if may_be_starting(snapshot, now):
        return Status(SessionState.WORKING)
    is_interrupted = get_interruption_time(state, snapshot) > message.queued_at
    return Status(SessionState.HELD, Reason.QUEUE_PAUSED) if is_interrupted else None


def _get_admitted_status(observation: Observation, message: QueuedMessage, now: float) -> Status | None:
    if message.due_at is not None and now < message.due_at:
        reason = Reason.START_TIME if message.is_task else Reason.NEXT_MESSAGE
        return Status(SessionState.WAITING, reason, message.due_at)
    return None if observation.shared.can_claim else Status(SessionState.HELD, Reason.STORE_UNWRITABLE)
