"""When a headless run ends, when a hidden instance is terminated or suspended, and how an interrupted one resumes."""

from copy import replace

from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.screen import Focus, Screen, StashState
from claude_restarter.claude.stops import Stop, StopCause, StopKind
from claude_restarter.claude.tracking import TurnState
from claude_restarter.claude.transcript import RecordKind, Transcript
from claude_restarter.config import Config
from claude_restarter.policy import ownership, preconditions
from claude_restarter.policy.observation import (
    HEADLESS_KINDS,
    BackendKind,
    Observation,
    Request,
    ServiceState,
    TerminalState,
)
from claude_restarter.policy.reasons import Event, LogEvent, Reason
from claude_restarter.policy.state import (
    Cancelled,
    PendingResume,
    PolicyState,
    Report,
    Scheduled,
    Standby,
    Step,
    Suspend,
    Terminate,
)

GRACE_SECONDS = 5  # Time for a command-line prompt to appear, or for a terminal to attach.


def record_use(state: PolicyState, observation: Observation) -> PolicyState:
    """Set `is_used` once the transcript or the screen has a turn."""
    screen = observation.snapshot.screen
    has_visible_turn = screen is not None and screen.turn.is_visible and not screen.turn.is_cleared
    return replace(state, is_used=state.is_used or observation.snapshot.has_transcript or has_visible_turn)


def should_stop_monitoring(observation: Observation) -> bool:
    """Return whether `uninstall` releases a session that is not headless, or `cancel` ends a task of `start`."""
    kind, shared = observation.backend_kind, observation.shared
    is_uninstalled = shared.service_state is ServiceState.UNINSTALLED and kind not in HEADLESS_KINDS
    return is_uninstalled or (kind is BackendKind.TASK and shared.request is Request.CANCEL)


def is_run_finished(state: PolicyState, observation: Observation) -> bool:
    """Return whether the backend is headless, is not working, and has no further message to send."""
    snapshot, shared = observation.snapshot, observation.shared
    if observation.backend_kind not in HEADLESS_KINDS or snapshot.turn is TurnState.WORKING:
        return False
    if isinstance(state.stage, Cancelled) or shared.service_state is not ServiceState.ENABLED:
        return True
    can_follow_up = snapshot.is_answered and shared.request is not Request.CANCEL
    return not (state.pending_resume or (can_follow_up and preconditions.get_next_message(state, observation)))


def report_unknown_error(state: PolicyState, observation: Observation) -> PolicyState:
    """Notify if an unrecognised error ended the run, because it may have been retryable."""
    stop = observation.snapshot.stop
    if stop is None or stop.cause is not StopCause.UNKNOWN_ERROR:
        return state
    return replace(state, reports=(*state.reports, Report(LogEvent.STOPPED, Event.NEEDS_USER, stop.cause)))


def is_hidden_duplicate(state: PolicyState, observation: Observation) -> bool:
    """Return whether no terminal shows this instance, and another instance has taken over its conversation."""
    if observation.terminal is TerminalState.ATTACHED:
        return False
    if observation.snapshot.turn is TurnState.ELSEWHERE and observation.backend_kind is BackendKind.PRIVATE_PANE:
        return True
    return state.stage == Standby(Reason.SUPERSEDED) or ownership.is_superseded(observation)


def should_close_limit_menu(state: PolicyState, observation: Observation, screen: Screen, now: float) -> bool:
    """Return whether to close a hidden duplicate's menu to check for a draft; never if that would release a prompt."""
    would_release_prompt = observation.has_queued_prompt or observation.scheduled_until > now
    return screen.focus is Focus.LIMIT_MENU and is_hidden_duplicate(state, observation) and not would_release_prompt


def end_if_abandoned(state: PolicyState, observation: Observation, screen: Screen, now: float, config: Config) -> Step:
    """Terminate a hidden instance that is a duplicate, unused or idle, unless that would lose the user's state."""
    if _would_duplicate_schedule(state, observation, screen, now):
        return suspend_when_idle(state, observation, now)
    termination = _get_termination(state, observation, screen, now, config)
    if termination is None or _has_user_state(observation, screen):
        return replace(state, idle_since=None), None
    log_event, idle_seconds = termination
    deferral = defer_until_idle(state, observation, now, idle_seconds)
    return deferral or (replace(state, idle_since=None).with_report(log_event), Terminate())


def suspend_when_idle(state: PolicyState, observation: Observation, now: float) -> Step:
    """Suspend a hidden duplicate that can be neither terminated nor prevented from sending."""
    deferral = defer_until_idle(state, observation, now, GRACE_SECONDS)
    return deferral or (replace(state, idle_since=None).with_report(LogEvent.SUSPENDED), Suspend())


def defer_until_idle(state: PolicyState, observation: Observation, now: float, idle_seconds: float) -> Step | None:
    """Return a step that waits until `observation.activity` has been constant for `idle_seconds`; None once it has."""
    idle_since = (
        state.idle_since if state.idle_since is not None and state.idle_activity == observation.activity else now
    )
    if now >= idle_since + idle_seconds:
        return None
    state = replace(state, idle_since=idle_since, idle_activity=observation.activity)
    return state.with_deadline(idle_since + idle_seconds), None


def _would_duplicate_schedule(state: PolicyState, observation: Observation, screen: Screen, now: float) -> bool:
    """Return whether a redundant instance that has a draft would run each scheduled prompt a second time."""
    is_schedule_paused = observation.snapshot.turn is TurnState.WORKING or screen.focus is Focus.LIMIT_MENU
    has_active_schedule = observation.scheduled_until > now and not is_schedule_paused
    is_redundant = _is_redundant(state, observation, screen, now)
    return is_redundant and has_active_schedule and _has_user_state(observation, screen)


def _has_user_state(observation: Observation, screen: Screen) -> bool:
    """Return whether termination would lose an attached terminal, a running turn, a dialog, a draft or a stash."""
    if observation.terminal is TerminalState.ATTACHED or observation.snapshot.turn is TurnState.WORKING:
        return True
    return screen.focus is not Focus.INPUT or bool(screen.box.text) or screen.stash is not StashState.FREE


def _get_termination(
    state: PolicyState, observation: Observation, screen: Screen, now: float, config: Config
) -> tuple[LogEvent, float] | None:
    """Return why the instance should be terminated, and after how many idle seconds; None if it should not."""
    if _is_redundant(state, observation, screen, now):
        return LogEvent.ENDED_SUPERSEDED, GRACE_SECONDS
    if observation.backend_kind is not BackendKind.PRIVATE_PANE or _has_pending_work(state, observation, screen, now):
        return None
    if observation.terminal is TerminalState.NONE and screen.turn.is_cleared and not state.is_used:
        return LogEvent.ENDED_UNUSED, GRACE_SECONDS
    return (LogEvent.ENDED_IDLE, config.detached_idle_hours * 3600) if config.detached_idle_hours else None


def _is_redundant(state: PolicyState, observation: Observation, screen: Screen, now: float) -> bool:
    """Return whether this is a hidden duplicate whose scheduled prompts and background commands are not needed."""
    # `claude -p --continue` continues the conversation, but takes over neither of them.
    is_reopened = any(peer.is_visible for peer in observation.shared.peers)
    is_continued_headless = observation.snapshot.turn is TurnState.ELSEWHERE and not is_reopened
    has_needed_tasks = is_continued_headless and _has_tasks(observation, screen, now)
    return is_hidden_duplicate(state, observation) and not has_needed_tasks


def _has_tasks(observation: Observation, screen: Screen, now: float) -> bool:
    return screen.has_background_task or observation.scheduled_until > now


def _has_pending_work(state: PolicyState, observation: Observation, screen: Screen, now: float) -> bool:
    will_resume = state.pending_resume is not None and not isinstance(state.stage, Cancelled)
    will_continue = will_resume or observation.snapshot.auto_continue is AutoContinueState.COUNTING
    return will_continue or bool(observation.shared.queued_messages) or _has_tasks(observation, screen, now)


def restore_pending_resume(stored: PendingResume | None, transcript: Transcript, now: float) -> PendingResume | None:
    """Return the resume for an interrupted session from its `stored` one and `transcript`; None if it had finished."""
    stop = transcript.stop or transcript.unfinished_stop
    if stop is None and transcript.last_record is RecordKind.NONE and stored:
        stop = stored.stop
    if stop is None and transcript.last_record is RecordKind.ANSWER:
        return None
    if stop is None or stop.kind is StopKind.NEEDS_USER:
        stop = Stop(StopCause.INTERRUPTED, now, banner="(interrupted)")
    if stored and stop.is_repeat_of(stored.stop):
        stage = stored.stage if ownership.is_cancelled_by_user(stored.stage) else Scheduled()
        return replace(stored, stop=stop, stage=stage, failing_since=now)
    return PendingResume(stop, Scheduled(), min(stop.at, now), now)
