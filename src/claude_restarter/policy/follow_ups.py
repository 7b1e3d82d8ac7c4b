"""The stages of a queued message. From `Ready` on, it passes through the same ones as a resume.

- It starts once its `preconditions` hold, and is withdrawn if one fails before it is sent.
- With a check it starts as `Checking`. A failure pauses the queue, until the user's next turn ends or `now`.
- After Enter it is never sent again. If a limit refuses it, that is an ordinary stop.
- A message that a hook blocks counts as unsent, and so does a slash command that fails. It stays first in the queue.
"""

from copy import replace

from claude_restarter.claude.messages import CommandOutcome, hash_text
from claude_restarter.claude.tracking import TurnSnapshot, TurnState
from claude_restarter.policy import preconditions, retry, transitions
from claude_restarter.policy.observation import HEADLESS_KINDS, BackendKind, Observation, Request
from claude_restarter.policy.preconditions import get_interruption_time, get_next_message, may_be_starting
from claude_restarter.policy.reasons import CANCELLABLE_QUEUE_REASONS, Event, LogEvent, Reason, SessionState
from claude_restarter.policy.state import (
    Checking,
    FollowUp,
    PolicyState,
    QueuedMessage,
    QueueFailure,
    Ready,
    Sent,
    Status,
)

ANSWER_SETTLE_SECONDS = 0.4  # After a final answer no stop can follow, but a prompt that the user had queued can.
CHECK_TIMEOUT_SECONDS = 3600
HOOK_LAG_SECONDS = 2


def update_follow_up(state: PolicyState, observation: Observation, now: float) -> PolicyState:
    """Start, advance, withdraw or complete the follow-up according to `observation`."""
    if (
        state.follow_up
        and isinstance(state.stage, Sent)
        and _is_hook_result_pending(observation.snapshot, state.stage, now)
    ):
        return state.with_deadline(observation.snapshot.prompted_at + HOOK_LAG_SECONDS)
    state = _update_failure(_update_delivered_ids(state, observation), observation)
    match state.follow_up:
        case FollowUp(_, Sent() as stage) if transitions.has_new_hook_block(state, observation.snapshot):
            return transitions.set_follow_up(transitions.record_blocked_prompt(state, stage), None)
        case FollowUp(message, Sent() as stage):
            state = _update_sent(state, observation, message, stage, now)
        case FollowUp() as follow_up if not _is_still_valid(state, observation, follow_up):
            state = transitions.set_follow_up(state, None)
        case FollowUp(message, Checking() as stage):
            state = _update_check(state, observation, message, stage, now)
    if state.stage is None:
        state = _start_follow_up(_report_finish(state, observation, now), observation, now)
    return replace(state, is_complete=_is_complete(state, observation))


def pause_queue(state: PolicyState, message_id: str, status: Status, prompted_at: float) -> PolicyState:
    """Withdraw the follow-up, and show `status` until a message after the Unix time `prompted_at`, or `now`."""
    state = replace(state, queue_failure=QueueFailure(message_id, status, prompted_at), notified_events=frozenset())
    return transitions.set_follow_up(state, None)


def _update_failure(state: PolicyState, observation: Observation) -> PolicyState:
    """Apply `cancel` to a check or to a command's retry, and clear a failure that no longer applies."""
    message, request = get_next_message(state, observation), observation.shared.request
    prompted_at = observation.snapshot.last_message_at
    if message and request is Request.CANCEL and state.status.reason in CANCELLABLE_QUEUE_REASONS:
        return pause_queue(state, message.id, Status(SessionState.CANCELLED, Reason.QUEUE_CANCELLED), prompted_at)
    is_current = state.queue_failure and _is_failure_current(state.queue_failure, observation)
    return state if is_current and request is not Request.NOW else replace(state, queue_failure=None)


def _is_failure_current(failure: QueueFailure, observation: Observation) -> bool:
    """A message that is put before a failed check goes, and may repair it. One before a cancelled check does not."""
    message_ids = [message.id for message in observation.shared.queued_messages]
    is_next = failure.message_id in (message_ids if failure.status.state is SessionState.CANCELLED else message_ids[:1])
    return is_next and observation.snapshot.last_message_at <= failure.prompted_at


def _start_follow_up(state: PolicyState, observation: Observation, now: float) -> PolicyState:
    message, snapshot = get_next_message(state, observation), observation.snapshot
    is_forced = observation.shared.request is Request.NOW
    if message and (may_be_starting(snapshot, now) or preconditions.is_launching(state, now)):
        state = state.with_deadline(now + 1)
    if message is None or not preconditions.can_send(state, observation):
        return state
    if not is_forced and preconditions.get_queue_status(state, observation, message, now):
        return state
    delay_seconds = ANSWER_SETTLE_SECONDS if snapshot.has_final_answer and not message.after else retry.SETTLE_SECONDS
    stage = Checking(now) if message.check else Ready(now + delay_seconds)
    state = replace(state, is_forced=is_forced or state.has_forced_launch, launched_at=None)
    follow_up = FollowUp(message, stage, get_interruption_time(state, snapshot), snapshot.prompted_at)
    return transitions.set_follow_up(state, follow_up)


def _is_still_valid(state: PolicyState, observation: Observation, follow_up: FollowUp) -> bool:
    message, stage, snapshot = get_next_message(state, observation), follow_up.stage, observation.snapshot
    # An undelivered Enter leaves its `claimed_at` in the queue.
    if message is None or replace(follow_up.message, claimed_at=message.claimed_at) != message:
        return False
    is_interrupted = get_interruption_time(state, snapshot) > follow_up.interrupted_at
    is_check_outdated = message.check and snapshot.prompted_at != follow_up.prompted_at
    is_delayed = state.deferral or (not state.is_forced and preconditions.get_dependency_status(observation, message))
    is_deferred = is_delayed and isinstance(stage, Checking | Ready)
    return preconditions.can_send(state, observation) and not (is_interrupted or is_check_outdated or is_deferred)


def _update_check(
    state: PolicyState, observation: Observation, message: QueuedMessage, stage: Checking, now: float
) -> PolicyState:
    exit_code = observation.shared.check_exit_code
    if exit_code == 0:
        return transitions.set_stage(state, Ready(now)).with_report(LogEvent.CHECK_PASSED)
    if exit_code is not None:
        status = Status(SessionState.NEEDS_USER, Reason.CHECK_FAILED, subject=str(exit_code))
    elif now >= stage.at + CHECK_TIMEOUT_SECONDS:
        status = Status(SessionState.NEEDS_USER, Reason.CHECK_TIMEOUT)
    else:
        return state
    return pause_queue(state, message.id, status, observation.snapshot.last_message_at)


def _update_sent(
    state: PolicyState, observation: Observation, message: QueuedMessage, stage: Sent, now: float
) -> PolicyState:
    snapshot, sent_at = observation.snapshot, _get_sending_time(observation, message, stage)
    result = preconditions.get_command_result(replace(message, claimed_at=sent_at), snapshot)
    # A /clear has run once the queue has moved on without it.
    has_run = result or (message.command and all(each.id != message.id for each in observation.shared.queued_messages))
    if _has_turn_started(snapshot, sent_at):
        return _mark_delivered(state, message, ignored_at=None)
    if result and result.outcome is not CommandOutcome.SUCCEEDED:
        return transitions.set_follow_up(replace(state, is_unattended=False, notified_events=frozenset()), None)
    return _mark_delivered(state, message, None) if has_run else _wait_for_turn(state, observation, message, stage, now)


def _get_sending_time(observation: Observation, message: QueuedMessage, stage: Sent) -> float:
    """Return the Unix time to compare with the transcript's. A suspend moves `stage.at` forward, but not the claim."""
    claim_times = (each.claimed_at for each in observation.shared.queued_messages if each.id == message.id)
    return min([stage.at, *filter(None, claim_times)])


def _wait_for_turn(
    state: PolicyState, observation: Observation, message: QueuedMessage, stage: Sent, now: float
) -> PolicyState:
    """Give up on `message` once the screen or the transcript would have shown its turn."""
    snapshot = observation.snapshot
    relies_on_screen = not (transitions.is_sent_by_mod(state, observation) or snapshot.has_transcript)
    lag_seconds = transitions.SCREEN_LAG_SECONDS if relies_on_screen else transitions.TRANSCRIPT_LAG_SECONDS
    if state.input.pending_key or snapshot.turn is TurnState.WORKING:
        return state
    # A command's result is recorded just after its end, which can come long after it was sent.
    if now < max(stage.at + lag_seconds, snapshot.status_at + transitions.SCREEN_LAG_SECONDS * bool(message.command)):
        return state.with_deadline(now + 1)
    return _mark_delivered(state, message, ignored_at=None if relies_on_screen else now)


def _mark_delivered(state: PolicyState, message: QueuedMessage, ignored_at: float | None) -> PolicyState:
    state = replace(state, delivered_ids=state.delivered_ids | {message.id}, notified_events=frozenset())
    return transitions.set_follow_up(replace(state, ignored_at=ignored_at), None)


def _is_hook_result_pending(snapshot: TurnSnapshot, stage: Sent, now: float) -> bool:
    """Return whether the prompt has only just been recorded. The record of a hook that stopped it would follow."""
    is_new = stage.at <= snapshot.prompted_at <= now < snapshot.prompted_at + HOOK_LAG_SECONDS
    return is_new and not (snapshot.is_answered or snapshot.stop or snapshot.blocked_at)


def _has_turn_started(snapshot: TurnSnapshot, sent_at: float) -> bool:
    """Use the screen only if there is no transcript: until the prompt is recorded, a crash would lose it."""
    is_on_screen = snapshot.turn is TurnState.WORKING and snapshot.is_answered and not snapshot.has_transcript
    return snapshot.prompted_at >= sent_at or snapshot.turn is TurnState.STOPPED or is_on_screen


def _update_delivered_ids(state: PolicyState, observation: Observation) -> PolicyState:
    """Drop dequeued IDs, and add those that an earlier monitor sent but did not dequeue before it exited."""
    messages = observation.shared.queued_messages
    recorded_ids = {message.id for message in messages if _is_in_transcript(message, observation.snapshot)}
    return replace(state, delivered_ids=(state.delivered_ids & {message.id for message in messages}) | recorded_ids)


def _is_in_transcript(message: QueuedMessage, snapshot: TurnSnapshot) -> bool:
    if message.claimed_at is None:
        return False
    if result := preconditions.get_command_result(message, snapshot):
        return result.outcome is CommandOutcome.SUCCEEDED
    return any(at >= message.claimed_at and text_hash == hash_text(message.text) for at, text_hash in snapshot.prompts)


def _report_finish(state: PolicyState, observation: Observation, now: float) -> PolicyState:
    """Report `FINISHED` when an unattended turn has ended normally and the queue is empty."""
    snapshot = observation.snapshot
    if not (state.is_unattended and snapshot.turn is TurnState.ENDED):
        return state
    if may_be_starting(snapshot, now):
        return state.with_deadline(now + 1)
    state = replace(state, is_unattended=False, is_complete=_is_complete(state, observation))
    return state.with_report(LogEvent.FINISHED, Event.FINISHED) if state.is_complete else state


def _is_complete(state: PolicyState, observation: Observation) -> bool:
    """Return whether the last turn ended normally, and nothing is pending. A `run` is complete only once it exits."""
    snapshot, kind = observation.snapshot, observation.backend_kind
    has_failed = kind in HEADLESS_KINDS and not snapshot.is_answered
    has_work = state.stage or get_next_message(state, observation) or kind is BackendKind.RUN
    is_cut_short = get_interruption_time(state, snapshot) or _was_cleared_unfinished(state, snapshot)
    return snapshot.turn is TurnState.ENDED and not (has_work or has_failed or is_cut_short)


def _was_cleared_unfinished(state: PolicyState, snapshot: TurnSnapshot) -> bool:
    """Return whether the user's /clear has replaced a conversation that still had work."""
    is_empty = not (snapshot.has_transcript or snapshot.is_answered)
    return is_empty and state.is_used and not (state.is_complete or state.is_unattended)
