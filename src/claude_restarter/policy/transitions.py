"""The legal transitions between stages, and those of a pending resume. `docs/architecture.md` has the diagram.

- A stop creates a pending resume, and fixes its reset time: observing the same banner again changes nothing.
- Only an answer, the end of a turn or a cleared conversation ends it. A running turn alone does not, because it may be
  a local command, a scheduled prompt, or a message that is about to be refused.
- A stop after the message is a refusal. Claude Code's auto-continue counts as that message.
- A user's cancel applies to the whole limit, in every instance of the conversation.
"""

from copy import replace
from enum import Enum, auto
from types import NoneType

from claude_restarter.claude.keyboard import Key
from claude_restarter.claude.messages import normalize_text, sanitize_message
from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.stops import Stop, StopCause, StopKind
from claude_restarter.claude.tracking import TurnSnapshot, TurnState
from claude_restarter.config import Config
from claude_restarter.policy import keystrokes, ownership, retry
from claude_restarter.policy.observation import PANE_KINDS, BackendKind, Observation, Request, ServiceState
from claude_restarter.policy.reasons import Event, LogEvent, Reason
from claude_restarter.policy.state import (
    Cancelled,
    Checking,
    FollowUp,
    PendingResume,
    PolicyState,
    Ready,
    Scheduled,
    SendMessage,
    Sent,
    Stage,
    Standby,
    Step,
    Typing,
)

# How long after Enter the previous stop may still be the last thing on the screen, and in the transcript.
SCREEN_LAG_SECONDS = 4
TRANSCRIPT_LAG_SECONDS = 30
_CLEARED_BY_NEXT_STOP = (Reason.RESUME_INTERRUPTED, Reason.BLOCKED_BY_HOOK)

# The stages that may follow each stage, other than itself. `NoneType` means that there is no message.
LEGAL_TRANSITIONS: dict[type, set[type]] = {
    NoneType: {Scheduled, Checking, Ready, Cancelled},
    Checking: {Ready, NoneType},
    Scheduled: {Ready, Sent, Standby, Cancelled, NoneType},
    Ready: {Scheduled, Typing, Sent, Standby, Cancelled, NoneType},
    Typing: {Scheduled, Ready, Sent, Standby, Cancelled, NoneType},
    Sent: {Scheduled, Ready, Typing, Cancelled, NoneType},
    Standby: {Scheduled, Sent, Cancelled, NoneType},
    Cancelled: {Scheduled, Ready, Sent, NoneType},
}


class IllegalTransitionError(RuntimeError):
    """A change of stage is not in `LEGAL_TRANSITIONS`, which is a bug in the policy."""


class Outcome(Enum):
    """The result of a resume message that was sent."""

    UNKNOWN = auto()
    ANSWERED = auto()
    REFUSED = auto()
    BLOCKED = auto()  # By a user's hook.
    INTERRUPTED = auto()
    IGNORED = auto()  # It started no turn.
    DROPPED = auto()  # Its turn ended with neither an answer nor a stop.


def check_transition(old: PendingResume | FollowUp | None, new: PendingResume | FollowUp | None) -> None:
    """Raise `IllegalTransitionError` unless the stage of `new` may follow the stage of `old`."""
    source, target = type(old and old.stage), type(new and new.stage)
    if target is not source and target not in LEGAL_TRANSITIONS[source]:
        raise IllegalTransitionError(f"illegal stage transition from {source.__name__} to {target.__name__}")


def set_resume(state: PolicyState, resume: PendingResume | None) -> PolicyState:
    """Return `state` with `resume` as its pending resume, after checking the transition."""
    check_transition(state.pending_resume, resume)
    return replace(state, pending_resume=resume)


def set_follow_up(state: PolicyState, follow_up: FollowUp | None) -> PolicyState:
    """Return `state` with `follow_up` as its follow-up, after checking the transition."""
    check_transition(state.follow_up, follow_up)
    return replace(state, follow_up=follow_up)


def set_stage(state: PolicyState, stage: Stage) -> PolicyState:
    """Return `state` with its pending resume, or else its follow-up, in `stage`."""
    if state.pending_resume:
        return set_resume(state, replace(state.pending_resume, stage=stage))
    assert state.follow_up
    return set_follow_up(state, replace(state.follow_up, stage=stage))


def roll_back_undelivered_key(state: PolicyState, observation: Observation, now: float) -> PolicyState:
    """Undo the step that chose the pending key, if `observation` reports that the key was not delivered."""
    pending = state.input.pending_key
    if not (pending and observation.is_input_undelivered):
        return state
    # A cancel or a new stop may have changed the stage since.
    if pending.key in (None, Key.SUBMIT) and pending.previous_stage and isinstance(state.stage, Typing | Sent):
        stage = pending.previous_stage
        if isinstance(stage, Typing) and stage.tail:
            stage = replace(stage, pasted_at=None)
        state = set_stage(replace(state, is_unattended=False), stage)
    restored = replace(pending.previous_input, last_key_at=now, undelivered_count=state.input.undelivered_count + 1)
    return replace(state, input=restored).with_report(LogEvent.INPUT_NOT_DELIVERED)


def roll_back_declined_message(state: PolicyState, observation: Observation, now: float) -> PolicyState:
    """Make the message `Ready` again, if `observation` reports that the mod did not submit it."""
    is_declined = is_sent_by_mod(state, observation) and observation.is_input_undelivered
    if not (is_declined and (isinstance(state.stage, Sent) or state.stage == Cancelled(Reason.MESSAGE_IGNORED))):
        return state
    state = state.with_input(last_key_at=now, undelivered_count=state.input.undelivered_count + 1)
    return set_stage(replace(state, is_unattended=False), Ready(now)).with_report(LogEvent.INPUT_NOT_DELIVERED)


def is_sent_by_mod(state: PolicyState, observation: Observation) -> bool:
    """Return whether the mod delivers the message. A slash command is never typed: Enter would run a completion."""
    is_command = state.pending_resume is None and state.follow_up is not None and state.follow_up.message.command
    return observation.backend_kind is BackendKind.PLUGIN or (
        bool(is_command) and observation.backend_kind in PANE_KINDS
    )


def get_message_text(state: PolicyState, config: Config) -> str:
    """Return the text of the pending resume, or else of the follow-up."""
    if state.pending_resume:
        return retry.get_resume_message(state.pending_resume, config)
    assert state.follow_up
    return state.follow_up.message.text


def is_turn_ready(state: PolicyState, observation: Observation) -> bool:
    """Return whether the last turn is as the message requires: stopped for a resume, and ended for a follow-up."""
    return observation.snapshot.turn is (TurnState.STOPPED if state.pending_resume else TurnState.ENDED)


def is_message_due(state: PolicyState, observation: Observation, now: float) -> bool:
    """Return whether `send_message` may be called at `now`."""
    return isinstance(state.stage, Ready) and now >= state.stage.at and is_turn_ready(state, observation)


def send_message(state: PolicyState, now: float, config: Config) -> Step:
    """Send the message in one step, for a backend that has no input box."""
    action = SendMessage(sanitize_message(get_message_text(state, config)), state.pending_resume is not None)
    return mark_sent(state, Sent(now)), action


def mark_sent(state: PolicyState, stage: Sent, resume_event: LogEvent = LogEvent.SENT) -> PolicyState:
    """Move the message to `stage`, and log `resume_event` for a resume or the event of a follow-up."""
    is_task = state.follow_up is not None and state.follow_up.message.is_task
    log_event = resume_event if state.pending_resume else LogEvent.TASK_STARTED if is_task else LogEvent.FOLLOW_UP_SENT
    return replace(set_stage(state, stage), is_unattended=True).with_report(log_event)


def has_new_hook_block(state: PolicyState, snapshot: TurnSnapshot) -> bool:
    """Return whether a hook has blocked a prompt since the previous decision."""
    return snapshot.blocked_at not in (0, state.blocked_at)


def record_blocked_prompt(state: PolicyState, stage: Sent) -> PolicyState:
    """Mark `stage.text` for erasure, because Claude Code returns a blocked message to the input box."""
    state = replace(state, is_unattended=False)
    return state.with_input(own_text=normalize_text(stage.text)) if stage.text else state


def can_start_resume(state: PolicyState, observation: Observation, now: float, config: Config) -> bool:
    """Return whether the pending resume may become `Ready`, because it is due or the user requested `now`."""
    if state.pending_resume is None or observation.shared.service_state is not ServiceState.ENABLED:
        return False
    if observation.shared.request is Request.NOW:
        return isinstance(state.stage, Scheduled | Cancelled) and ownership.find_preferred_instance(observation) is None
    is_due = now >= retry.get_due_time(state.pending_resume, observation, config, state.seed)
    return isinstance(state.stage, Scheduled) and is_due and state.deferral is None


def start_resume(state: PolicyState, observation: Observation, resume_slot: float) -> PolicyState:
    """Make the pending resume `Ready` at `resume_slot` (Unix time), or once the screen has settled if that is later."""
    assert state.pending_resume
    ready_at = max(resume_slot, state.pending_resume.observed_at + retry.SETTLE_SECONDS)
    resume = replace(state.pending_resume, stage=Ready(ready_at))
    if state.status.reason in (Reason.RESERVE, Reason.ORDER):  # That delay does not count toward the retry timeout.
        resume = replace(resume, failing_since=ready_at)
    if observation.shared.request is Request.NOW:
        return set_resume(state, replace(resume, honors_cancel_notice=False)).with_report(LogEvent.NOW_REQUESTED)
    return set_resume(state, resume)


def update_resume(state: PolicyState, observation: Observation, now: float, config: Config) -> PolicyState:
    """Create, advance or end the pending resume according to `observation`."""
    observation = _preserve_escalation(state, observation)
    resume, stop = state.pending_resume, observation.snapshot.stop
    if resume and not isinstance(resume.stage, Sent) and observation.snapshot.continued_at > resume.stop.at:
        state = mark_sent(state, Sent(now), LogEvent.AUTO_CONTINUED)
    if resume := state.pending_resume:
        update_stage = _update_sent if isinstance(resume.stage, Sent) else _update_unsent
        state = update_stage(state, resume, observation, now)
    if state.pending_resume is None and stop and retry.should_track_stop(state, observation, stop, now):
        state = _create_resume(state, observation, stop, now)
    return _apply_cancellation_rules(state, observation, config)


def _preserve_escalation(state: PolicyState, observation: Observation) -> Observation:
    """Treat a further 429 as the same limit once throttling has been escalated to a limit."""
    stop = observation.snapshot.stop
    if stop and state.pending_resume and state.pending_resume.stop.cause is StopCause.PERSISTENT_THROTTLING:
        return replace(observation, snapshot=replace(observation.snapshot, stop=retry.escalate_throttling(stop)))
    return observation


def _update_sent(state: PolicyState, resume: PendingResume, observation: Observation, now: float) -> PolicyState:
    stage = resume.stage
    assert isinstance(stage, Sent)
    match _get_outcome(state, resume.stop, stage, observation.snapshot, now):
        case Outcome.ANSWERED:
            state = replace(state, limit_count=state.limit_count + (resume.stop.kind is StopKind.LIMIT))
            return _end_resume(state.with_report(LogEvent.RESUMED, Event.RESUMED), resume)
        case Outcome.BLOCKED:  # The hook may enforce a spending limit, so only the user retries.
            return set_stage(record_blocked_prompt(state, stage), Cancelled(Reason.BLOCKED_BY_HOOK))
        case Outcome.IGNORED if observation.backend_kind is BackendKind.PLUGIN:  # Claude Code may still be holding it.
            return set_stage(replace(state, is_unattended=False), Cancelled(Reason.MESSAGE_IGNORED))
        case Outcome.REFUSED | Outcome.IGNORED:
            return _handle_refusal(state.with_report(LogEvent.REFUSED), resume, observation.snapshot, now)
        case Outcome.INTERRUPTED:
            return set_stage(replace(state, is_unattended=False), Cancelled(Reason.RESUME_INTERRUPTED))
        case Outcome.DROPPED:
            return _end_resume(replace(state, is_unattended=False), resume)
        case Outcome.UNKNOWN:  # The answer timeout starts when Claude Code has processed Enter.
            return set_stage(state, replace(stage, at=now)) if state.input.pending_key else state


def _get_outcome(state: PolicyState, previous_stop: Stop, stage: Sent, snapshot: TurnSnapshot, now: float) -> Outcome:
    if has_new_hook_block(state, snapshot):
        return Outcome.BLOCKED
    if snapshot.stop and snapshot.stop.is_repeat_of(previous_stop):
        return Outcome.UNKNOWN if state.input.pending_key else _get_repeat_outcome(previous_stop, stage, snapshot, now)
    if snapshot.is_answered and snapshot.turn is not TurnState.OUT_OF_SIGHT:
        return Outcome.ANSWERED
    if snapshot.stop:
        return Outcome.REFUSED
    # Just after Enter, a turn that has not started is indistinguishable from one that has ended.
    is_current = snapshot.screen is None or now - stage.at >= SCREEN_LAG_SECONDS
    has_ended = snapshot.turn in (TurnState.ENDED, TurnState.ELSEWHERE)
    return Outcome.DROPPED if has_ended and is_current else Outcome.UNKNOWN


def _get_repeat_outcome(previous_stop: Stop, stage: Sent, snapshot: TurnSnapshot, now: float) -> Outcome:
    """Return the outcome of a message after which `snapshot` still shows `previous_stop`."""
    if snapshot.screen and stage.text and keystrokes.is_text_shown(snapshot.screen, stage.text):
        return Outcome.INTERRUPTED  # Esc before an answer returns the message to the input box.
    if snapshot.is_prompt_aborted and previous_stop.is_recorded and now - stage.at >= SCREEN_LAG_SECONDS:
        return Outcome.INTERRUPTED  # A refusal would be in the transcript by now.
    lag_seconds = TRANSCRIPT_LAG_SECONDS if snapshot.stop and snapshot.stop.is_recorded else SCREEN_LAG_SECONDS
    return Outcome.IGNORED if now - stage.at >= lag_seconds else Outcome.UNKNOWN


def _handle_refusal(state: PolicyState, resume: PendingResume, snapshot: TurnSnapshot, now: float) -> PolicyState:
    stop = snapshot.stop
    assert stop
    if not retry.is_same_outage(resume.stop, stop, now):
        is_next_limit = resume.stop.kind is stop.kind is StopKind.LIMIT and resume.stop.resets_at is not None
        return set_resume(replace(state, limit_count=state.limit_count + is_next_limit), None)
    is_before_reset = stop.kind is StopKind.LIMIT and (stop.resets_at or 0) > now  # That is no failed attempt.
    failing_since = now if resume.attempt_count == 0 and stop.resets_at else resume.failing_since
    attempt_count = resume.attempt_count + (not is_before_reset)
    resume = PendingResume(stop, Scheduled(), now, failing_since, attempt_count, was_refused=True)
    return replace(set_resume(state, resume), is_unattended=False, typed_at=None)


def _update_unsent(state: PolicyState, resume: PendingResume, observation: Observation, now: float) -> PolicyState:
    turn, stop = observation.snapshot.turn, observation.snapshot.stop
    if turn is TurnState.ELSEWHERE:
        return _end_resume(state.with_report(LogEvent.CONTINUED_ELSEWHERE), resume)
    if observation.snapshot.is_rewound:
        return _end_resume(state.with_report(LogEvent.REWOUND), resume)
    if stop is None:
        has_continued = turn is TurnState.ENDED or (turn is TurnState.WORKING and observation.snapshot.is_answered)
        return _end_resume(state.with_report(LogEvent.CONTINUED_BY_USER), resume) if has_continued else state
    if resume.stage == Cancelled(Reason.INHERITED_STOP) and _get_first_stage(state, observation, stop) != resume.stage:
        return set_resume(state, None)
    return _update_stop(state, resume, stop, now)


def _update_stop(state: PolicyState, resume: PendingResume, stop: Stop, now: float) -> PolicyState:
    if stop.cause is resume.stop.cause is StopCause.PAUSED:  # If a side turn was paused too, that undoes no cancel.
        return set_resume(state, replace(resume, stop=stop))
    return state if stop.is_repeat_of(resume.stop) else _handle_new_stop(state, resume, stop, now)


def _handle_new_stop(state: PolicyState, resume: PendingResume, stop: Stop, now: float) -> PolicyState:
    """Handle a `stop` that refused someone else's message, or that is the transcript's version of `resume.stop`."""
    is_refinement, stage = stop.is_recorded and not resume.stop.is_recorded, resume.stage
    if stop.kind is not resume.stop.kind or not (retry.has_same_reset(resume.stop, stop) or stop.resets_at is None):
        return set_resume(state, None)
    if stop.resets_at is None and not is_refinement and (resume.stop.resets_at or isinstance(stage, Cancelled)):
        return set_resume(state, None)
    if not (is_refinement or (isinstance(stage, Standby | Cancelled) and stage.reason not in _CLEARED_BY_NEXT_STOP)):
        stage = Scheduled()
    return set_resume(state, replace(resume, stop=stop, observed_at=min(stop.at, now), stage=stage))


def _create_resume(state: PolicyState, observation: Observation, stop: Stop, now: float) -> PolicyState:
    resume = PendingResume(stop, _get_first_stage(state, observation, stop), min(stop.at, now), failing_since=now)
    if peer_resume := ownership.find_peer_resume(stop, observation):
        resume = replace(resume, attempt_count=peer_resume.attempt_count)
    resume = replace(resume, honors_cancel_notice=not ownership.is_cancel_notice_from_peer(stop, observation))
    state = replace(state, notified_events=frozenset(), is_unattended=False, typed_at=None)
    return set_resume(state, resume).with_report(LogEvent.STOPPED)


def _get_first_stage(state: PolicyState, observation: Observation, stop: Stop) -> Stage:
    peer_resume = ownership.find_peer_resume(stop, observation)
    for earlier in (state.cancelled_resume, peer_resume):
        if earlier and ownership.is_cancelled_by_user(earlier.stage) and retry.is_same_stop(earlier.stop, stop):
            return earlier.stage
    return (
        Cancelled(Reason.INHERITED_STOP) if observation.snapshot.is_stop_inherited and not peer_resume else Scheduled()
    )


def _end_resume(state: PolicyState, resume: PendingResume) -> PolicyState:
    cancelled_resume = resume if ownership.is_cancelled_by_user(resume.stage) else None
    return set_resume(replace(state, cancelled_resume=cancelled_resume, notified_events=frozenset()), None)


def _apply_cancellation_rules(state: PolicyState, observation: Observation, config: Config) -> PolicyState:
    """Apply a cancel request, the auto-continue state, ownership and the retry limits, in that order."""
    if state.pending_resume and observation.shared.request is Request.CANCEL:
        state = set_stage(state, Cancelled(Reason.CANCELLED))
    for apply_rule in (_apply_auto_continue, _apply_ownership):
        state = apply_rule(state, state.pending_resume, observation) if state.pending_resume else state
    return _apply_retry_limits(state, state.pending_resume, config) if state.pending_resume else state


def _apply_auto_continue(state: PolicyState, resume: PendingResume, observation: Observation) -> PolicyState:
    auto_continue = observation.snapshot.auto_continue
    is_cancellable = resume.honors_cancel_notice and isinstance(resume.stage, Scheduled | Ready)
    if auto_continue is AutoContinueState.CANCELLED and is_cancellable:
        return set_stage(state, Cancelled(Reason.AUTO_CONTINUE_CANCELLED))
    if auto_continue is AutoContinueState.COUNTING and not state.input.pending_key:
        stage = Scheduled() if resume.stage == Cancelled(Reason.AUTO_CONTINUE_CANCELLED) else resume.stage
        return set_resume(state, replace(resume, stage=stage, honors_cancel_notice=True))
    return state


def _apply_ownership(state: PolicyState, resume: PendingResume, observation: Observation) -> PolicyState:
    if isinstance(resume.stage, Sent | Cancelled):
        return state
    owner = ownership.find_preferred_instance(observation)
    if owner and owner.pending_resume and ownership.is_cancelled_by_user(owner.pending_resume.stage):
        return set_stage(state, owner.pending_resume.stage)
    if resume.stage == Standby(Reason.SUPERSEDED) and not observation.shared.instance.is_visible:
        return state  # A hidden instance does not regain ownership, even if the owner exits.
    if owner:
        reason = Reason.SUPERSEDED if ownership.is_superseded(observation) else Reason.OPEN_ELSEWHERE
        return set_resume(state, replace(resume, stage=Standby(reason), honors_cancel_notice=False))
    return set_stage(state, Scheduled()) if isinstance(resume.stage, Standby) else state


def _apply_retry_limits(state: PolicyState, resume: PendingResume, config: Config) -> PolicyState:
    reason = retry.get_exhaustion_reason(resume, state.limit_count, config)
    if reason is Reason.RETRY_TIMEOUT and resume.stop.cause is StopCause.THROTTLED:
        stop = retry.escalate_throttling(resume.stop)  # Probably a quota whose error text is not recognised.
        resume = PendingResume(stop, resume.stage, resume.observed_at, failing_since=resume.observed_at)
        return set_resume(state, resume).with_report(LogEvent.STOPPED)
    if reason and isinstance(resume.stage, Scheduled):
        return set_stage(state, Cancelled(reason))
    if reason is None and resume.stage == Cancelled(Reason.MAX_RETRIES):  # `maxRetries` was raised.
        return set_stage(state, Scheduled())
    return state
