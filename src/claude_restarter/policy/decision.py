"""The policy's entry points for every backend: the next action, a preview of it, and the result of a request."""

from copy import replace

from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.config import Config
from claude_restarter.policy import (
    admission,
    follow_ups,
    input_box,
    keystrokes,
    lifecycle,
    pane,
    plugin,
    status,
    transitions,
)
from claude_restarter.policy.observation import PANE_KINDS, Observation, Request, ServiceState
from claude_restarter.policy.reasons import PENDING_STATES, LogEvent, Reason, RequestResult
from claude_restarter.policy.state import (
    Action,
    ActiveStage,
    Blocked,
    Cancelled,
    Checking,
    ClaimResumeSlot,
    PolicyState,
    Ready,
    Sent,
    Stage,
    Step,
    StopMonitoring,
    Typing,
)

type Decision = tuple[PolicyState, Action]


def decide_action(state: PolicyState, observation: Observation, now: float, config: Config) -> Decision:
    """Return the state that follows `state` after `observation` at `now` (Unix time), and the action to execute."""
    shared = observation.shared
    state = _shift_timestamps(replace(state, reports=(), next_decision_at=None), observation.clock_jump_seconds)
    state = transitions.roll_back_undelivered_key(state, observation, now)
    state = transitions.roll_back_declined_message(state, observation, now)
    if shared.request is Request.NOW:
        state = state.with_input(undelivered_count=0)
    if shared.request is Request.NOW or not isinstance(state.stage, Ready | Typing):
        state = state.with_input(failed_readback_sizes=())
    state = input_box.reconcile_checkpoint(lifecycle.record_use(state, observation), observation)
    state = keystrokes.update_input(state, observation, now)
    state = transitions.update_resume(state, observation, now, config)
    state = admission.update_deferral(state, observation, now, config)
    if transitions.can_start_resume(state, observation, now, config):
        if shared.resume_slot is None:
            return state, ClaimResumeSlot()
        state = transitions.start_resume(state, observation, shared.resume_slot)
    state = admission.update_delay(follow_ups.update_follow_up(state, observation, now), observation)
    state, action = _decide_step(replace(state, blocked_at=observation.snapshot.blocked_at), observation, now, config)
    if isinstance(action, Blocked):
        return status.update_status(state, observation, action, now, config), None
    return status.update_status(state, observation, None, now, config), action


def _decide_step(state: PolicyState, observation: Observation, now: float, config: Config) -> Step:
    service_state, screen = observation.shared.service_state, observation.snapshot.screen
    if lifecycle.should_stop_monitoring(observation):
        return state, StopMonitoring()
    if lifecycle.is_run_finished(state, observation):
        return lifecycle.report_unknown_error(state, observation), StopMonitoring()
    if service_state is not ServiceState.ENABLED:
        return replace(state, idle_since=None), None
    if observation.blocking_reason:
        return replace(state, idle_since=None), Blocked(observation.blocking_reason)
    if screen:
        uses_mod = transitions.is_sent_by_mod(state, observation) and not state.input.has_own_text
        decide_step = plugin.decide_step if uses_mod else pane.decide_step
        return decide_step(state, observation, screen, now, config)
    is_due = transitions.is_message_due(state, observation, now)
    return transitions.send_message(state, now, config) if is_due else (state, None)


def _shift_timestamps(state: PolicyState, jump_seconds: float) -> PolicyState:
    """Shift the timestamps so that a suspend counts toward no timeout, and a clock set back extends no delay."""
    backward_seconds = min(jump_seconds, 0)
    edited_at = _shift_optional(state.input.edited_at, backward_seconds)
    state = state.with_input(last_key_at=state.input.last_key_at + jump_seconds, edited_at=edited_at)
    state = replace(state, idle_since=_shift_optional(state.idle_since, jump_seconds))
    state = replace(state, held_since=_shift_optional(state.held_since, backward_seconds))
    state = replace(state, respawned_at=_shift_optional(state.respawned_at, jump_seconds))
    state = replace(state, launched_at=_shift_optional(state.launched_at, jump_seconds))
    if follow_up := state.follow_up:
        state = transitions.set_follow_up(state, replace(follow_up, stage=_shift_stage(follow_up.stage, jump_seconds)))
    if (resume := state.pending_resume) is None:
        return state
    observed_at, failing_since = resume.observed_at + backward_seconds, resume.failing_since + jump_seconds
    resume = replace(resume, observed_at=observed_at, failing_since=failing_since)
    return transitions.set_resume(state, replace(resume, stage=_shift_stage(resume.stage, jump_seconds)))


def _shift_optional(timestamp: float | None, seconds: float) -> float | None:
    return None if timestamp is None else timestamp + seconds


def _shift_stage(stage: Stage, jump_seconds: float) -> Stage:
    if isinstance(stage, Sent):
        return Sent(stage.at + jump_seconds, stage.text)
    if isinstance(stage, Checking):  # Its timeout is on the wall clock: a check seldom survives a long suspend.
        return replace(stage, at=stage.at + min(jump_seconds, 0))
    return Ready(stage.at + min(jump_seconds, 0)) if isinstance(stage, Ready) else stage


def preview_action(
    state: PolicyState, observation: Observation, now: float, config: Config
) -> tuple[PolicyState, Action | Reason]:
    """Return the state at `now`, and the first action if `observation` never changed or the reason that blocks it."""
    observation = replace(observation, shared=replace(observation.shared, resume_slot=now))
    state, action = decide_action(state, observation, now, config)
    if action or state.status.state not in PENDING_STATES:
        return state, action
    unblocked_at = (state.status.due_at or now) + keystrokes.DRAFT_IDLE_SECONDS
    later_state, action = decide_action(state, observation, unblocked_at, config)
    return state, action or later_state.status.reason


def get_request_result(
    previous: PolicyState, state: PolicyState, observation: Observation, action: Action
) -> RequestResult:
    """Return the result of the request in `observation`, whose decision turned `previous` into `state` and `action`."""
    is_resumed = any(report.log_event in (LogEvent.AUTO_CONTINUED, LogEvent.RESUMED) for report in state.reports)
    if is_resumed or _is_still_sent(previous, state, observation):
        return RequestResult.POSSIBLY_SENT if state.input.pending_key and not is_resumed else RequestResult.ALREADY_SENT
    if observation.shared.request is Request.NOW:
        return RequestResult.ACCEPTED if isinstance(state.stage, ActiveStage) else RequestResult.REJECTED
    if isinstance(state.stage, Cancelled):
        return _get_cancel_result(observation)
    has_ended_run = isinstance(action, StopMonitoring) and not previous.pending_resume
    is_queue_cancelled = state.status.reason is Reason.QUEUE_CANCELLED
    return RequestResult.ACCEPTED if has_ended_run or is_queue_cancelled else RequestResult.REJECTED


def _get_cancel_result(observation: Observation) -> RequestResult:
    if observation.snapshot.auto_continue is not AutoContinueState.COUNTING:
        return RequestResult.ACCEPTED
    return RequestResult.STOPPING_COUNTDOWN if observation.backend_kind in PANE_KINDS else RequestResult.COUNTDOWN_RUNS


def _is_still_sent(previous: PolicyState, state: PolicyState, observation: Observation) -> bool:
    """Return whether the resume message was sent, and has been neither refused, blocked nor undelivered since."""
    has_failed = any(report.log_event in (LogEvent.REFUSED, LogEvent.INPUT_NOT_DELIVERED) for report in state.reports)
    is_blocked = transitions.has_new_hook_block(previous, observation.snapshot)
    return previous.pending_resume is not None and isinstance(previous.stage, Sent) and not (has_failed or is_blocked)
