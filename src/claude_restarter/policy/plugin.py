"""The next step for a message that the mod submits: any where there is no pane, and a slash command everywhere.

- A message is handed over only when it can start a turn at once. An open dialog would hold it, and release it at an
  arbitrary later time; a running countdown would send a second message after it.
- The only key is one Esc on the limit menu, and only in a terminal that we own.
"""

from copy import replace

from claude_restarter.claude.keyboard import Key
from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.screen import Focus, Screen
from claude_restarter.config import Config
from claude_restarter.policy import keystrokes, transitions
from claude_restarter.policy.observation import BackendKind, ModState, Observation, Request
from claude_restarter.policy.reasons import Reason
from claude_restarter.policy.state import Blocked, PolicyState, Ready, RespawnJob, Scheduled, Step

MOD_START_SECONDS = 10  # On Windows, the mod starts to listen only once there is work.
RESPAWN_TIMEOUT_SECONDS = 30


def decide_step(state: PolicyState, observation: Observation, screen: Screen, now: float, config: Config) -> Step:
    """Return the next step for a session whose dialogs `screen` describes."""
    if observation.mod_state is ModState.LISTENING or observation.shared.request is Request.NOW:
        state = replace(state, respawned_at=None)
    if isinstance(state.stage, Scheduled) and state.pending_resume:
        return _check_reachability(state, observation, screen, state.pending_resume.observed_at, now)
    if not (isinstance(state.stage, Ready) and transitions.is_message_due(state, observation, now)):
        return state, None
    return (
        keystrokes.defer_next_key(state, now)
        or _check_dialog_and_countdown(state, observation, screen, now)
        or _wait_for_mod(state, observation, state.stage.at, now)
        or transitions.send_message(state, now, config)
    )


def _check_reachability(
    state: PolicyState, observation: Observation, screen: Screen, stopped_at: float, now: float
) -> Step:
    """Report what will block the resume long before it is due, while the user may still be present."""
    if screen.focus is Focus.LIMIT_MENU and Key.CLOSE_DIALOG not in observation.key_bindings:
        return state, Blocked(Reason.MENU_UNREACHABLE)
    can_continue = observation.snapshot.auto_continue is AutoContinueState.COUNTING
    if can_continue or observation.mod_state in (ModState.LISTENING, ModState.NEEDS_RESPAWN):
        return state, None
    if observation.mod_state is ModState.NOT_LOADED and now < stopped_at + MOD_START_SECONDS:
        return state.with_deadline(stopped_at + MOD_START_SECONDS), None
    return state, Blocked(_get_missing_mod_reason(observation))


def _check_dialog_and_countdown(
    state: PolicyState, observation: Observation, screen: Screen, now: float
) -> Step | None:
    """Return the next step toward having no dialog and no countdown; None once there is neither."""
    if screen.focus is Focus.LIMIT_MENU:
        if Key.CLOSE_DIALOG not in observation.key_bindings:
            return state, Blocked(Reason.MENU_UNREACHABLE)
        return keystrokes.press_key(state, observation, Key.CLOSE_DIALOG, now)
    if screen.focus is not Focus.INPUT:
        return state, Blocked(Reason.PERMISSION if screen.focus is Focus.PERMISSION else Reason.UNKNOWN_SCREEN)
    is_counting = observation.snapshot.auto_continue is AutoContinueState.COUNTING
    return (state, Blocked(Reason.COUNTDOWN_UNREACHABLE)) if is_counting else None


def _wait_for_mod(state: PolicyState, observation: Observation, ready_at: float, now: float) -> Step | None:
    """Return None if the mod listens. A background job is respawned once, which loads it."""
    if observation.mod_state is ModState.LISTENING:
        return None
    if observation.mod_state is ModState.NEEDS_RESPAWN and state.respawned_at is None:
        return replace(state, respawned_at=now).with_deadline(now + 1), RespawnJob()
    if state.respawned_at is None:
        deadline, reason = ready_at + MOD_START_SECONDS, _get_missing_mod_reason(observation)
    else:
        deadline, reason = state.respawned_at + RESPAWN_TIMEOUT_SECONDS, Reason.RESPAWN_FAILED
    return (state.with_deadline(now + 1), None) if now < deadline else (state, Blocked(reason))


def _get_missing_mod_reason(observation: Observation) -> Reason:
    if observation.backend_kind is not BackendKind.PLUGIN:
        return Reason.COMMAND_NEEDS_MOD
    reasons = {ModState.UNSUPPORTED: Reason.CLAUDE_TOO_OLD, ModState.NOT_INSTALLED: Reason.NO_PLUGIN}
    return reasons.get(observation.mod_state, Reason.MOD_NOT_LOADED)
