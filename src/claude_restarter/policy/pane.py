"""The next key in a pane.

- Esc goes only to a focus in `_EXIT_KEYS`, and to the input box during a countdown. No menu row is ever confirmed.
- Text goes only into an empty box, or after our own text. Enter follows only a complete read-back: see `input_box`.
- A draft is stashed only when it is idle and the stash slot is visibly free, and it is restored afterward.
"""

from copy import replace

from claude_restarter.claude import messages, pasting, patterns
from claude_restarter.claude.keyboard import Key
from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.screen import Focus, Screen, StashState
from claude_restarter.claude.tracking import TurnState
from claude_restarter.config import Config
from claude_restarter.policy import input_box, keystrokes, lifecycle, retry, transitions
from claude_restarter.policy.observation import Observation, TerminalState
from claude_restarter.policy.reasons import Event, LogEvent, Reason
from claude_restarter.policy.state import Blocked, Cancelled, PolicyState, Ready, Scheduled, Sent, Standby, Step, Typing

DRAFT_RESTORE_DELAY_SECONDS = 2  # Claude Code restores a stashed draft itself after a message.
TRANSIENT_HINT_SECONDS = 3  # A key can replace the hints with its own for this long.
MAX_UNVERIFIED_COUNT = 3
_EXIT_KEYS = {
    Focus.LIMIT_MENU: Key.CLOSE_DIALOG,
    Focus.USAGE_PANEL: Key.CLOSE_DIALOG,
    Focus.SUMMARY_CHOICE: Key.CLOSE_DIALOG,  # Closing it keeps the whole conversation.
    Focus.AGENTS: Key.LEAVE_AGENTS,
}
_BLOCKING_REASONS = {
    Focus.SHELL_MODE: Reason.SHELL_MODE,
    Focus.OTHER_INPUT: Reason.OTHER_INPUT,
    Focus.PERMISSION: Reason.PERMISSION,
}


def decide_step(state: PolicyState, observation: Observation, screen: Screen, now: float, config: Config) -> Step:
    """Return the next step for a pane that shows `screen`."""
    if deferral := keystrokes.defer_next_key(state, now):
        return deferral
    is_idle = observation.snapshot.turn is not TurnState.WORKING
    match state.stage:
        case Typing() as stage if is_idle:
            return _continue_typing(state, observation, screen, stage, now)
        case Typing() | Sent():
            return state, None
        case _ if state.input.has_own_text and screen.focus is Focus.INPUT:
            return input_box.erase_unsent_message(state, observation, screen.box, now)
        case Ready(ready_at) if now >= ready_at and is_idle:
            return _start_typing(state, observation, screen, transitions.get_message_text(state, config), now)
    return _decide_idle_step(state, observation, screen, now, config)


def _start_typing(state: PolicyState, observation: Observation, screen: Screen, text: str, now: float) -> Step:
    chunks, tail = pasting.split_message(text, screen.height, screen.width)
    own_text, completed_stage = messages.normalize_text(text), Typing(chunks, len(chunks))
    is_in_box = screen.focus is Focus.INPUT and input_box.is_fully_visible(screen.box, completed_stage)
    if is_in_box and own_text and not tail:  # An earlier monitor pasted it, or Esc returned it to the box.
        return transitions.set_stage(state.with_input(own_text=own_text), completed_stage).with_deadline(now), None
    if state.input.failed_readback_sizes.count((screen.height, screen.width)) >= MAX_UNVERIFIED_COUNT:
        return state, Blocked(Reason.NOT_VERIFIED)
    if focus_step := _focus_input_box(state, observation, screen, now):
        return focus_step
    if screen.box.text:
        return _stash_draft(state, observation, screen, now)
    if not transitions.is_turn_ready(state, observation):
        return state, Blocked(Reason.TURN_NOT_VISIBLE)
    if blocked := keystrokes.check_box_idle(state, now):
        return state, blocked
    state, action = keystrokes.paste_text(state, observation, chunks[0], now, tail)
    return transitions.set_stage(state, Typing(chunks, 1, tail, pasted_at=now)), action


def _continue_typing(state: PolicyState, observation: Observation, screen: Screen, stage: Typing, now: float) -> Step:
    """Read back what `stage` has pasted, and then paste the next chunk or press Enter."""
    if focus_step := _focus_input_box(state, observation, screen, now):
        return focus_step
    if recovery_step := _verify_box(state, observation, screen, stage, now):
        return recovery_step
    if stage.pasted_count < len(stage.chunks):
        state, action = keystrokes.paste_text(state, observation, stage.chunks[stage.pasted_count], now)
        stage = replace(stage, pasted_count=stage.pasted_count + 1, cursor_row=screen.box.cursor_row, pasted_at=now)
        return transitions.set_stage(state, stage), action
    state, action = keystrokes.press_key(state, observation, Key.SUBMIT, now)
    if not state.input.pending_key:
        return state, action
    state = replace(state.with_input(own_text="", own_tail=""), typed_at=now)
    return transitions.mark_sent(state, Sent(now, stage.head + stage.tail)), action


def _verify_box(state: PolicyState, observation: Observation, screen: Screen, stage: Typing, now: float) -> Step | None:
    """Return None if the box contains exactly what `stage` has pasted; otherwise the step to take instead."""
    box = screen.box
    if not stage.tail:
        return None if input_box.is_fully_visible(box, stage) else _handle_mismatch(state, screen, now)
    # After a longer interval, the user may have edited the hidden rows and moved the cursor back.
    is_recent = stage.pasted_at is not None and now < stage.pasted_at + keystrokes.KEY_TIMEOUT_SECONDS
    if is_recent and input_box.is_cursor_before_tail(box, stage):
        return None
    if (
        stage.pasted_count == 1
        and box.before_cursor
        and not box.after_cursor
        and input_box.is_fully_visible(box, stage)
    ):
        state = transitions.set_stage(state, replace(stage, pasted_at=now))
        return keystrokes.press_key(state, observation, Key.MOVE_LEFT, now, len(pasting.split_graphemes(stage.tail)))
    return _restart_typing(state, screen, now)


def _handle_mismatch(state: PolicyState, screen: Screen, now: float) -> Step:
    if screen.box.is_truncated:
        return state, Blocked(Reason.PANE_TOO_SMALL)
    if patterns.COLLAPSED_PASTE.search(screen.box.text):
        return state, Blocked(Reason.INPUT_MISMATCH)
    if screen.box.rows_above:
        return _restart_typing(state, screen, now)
    if blocked := keystrokes.check_box_idle(state, now):
        return state.with_deadline(now + 1), blocked
    return transitions.set_stage(state, Ready(now)).with_deadline(now), None


def _restart_typing(state: PolicyState, screen: Screen, now: float) -> Step:
    """Count a failed read-back of a scrolled message, and return to `Ready` so that it is erased and typed again."""
    state = state.with_input(failed_readback_sizes=(*state.input.failed_readback_sizes, (screen.height, screen.width)))
    return transitions.set_stage(state, Ready(now)).with_deadline(now), None


def _focus_input_box(state: PolicyState, observation: Observation, screen: Screen, now: float) -> Step | None:
    """Return the next step toward a focused input box with the last turn visible; None once that is reached."""
    if screen.focus in _EXIT_KEYS:
        return keystrokes.press_key(state, observation, _EXIT_KEYS[screen.focus], now)
    if screen.focus is not Focus.INPUT:
        return state, Blocked(_BLOCKING_REASONS.get(screen.focus, Reason.UNKNOWN_SCREEN))
    return keystrokes.press_key(state, observation, Key.JUMP_TO_BOTTOM, now) if screen.is_scrolled_up else None


def _stash_draft(state: PolicyState, observation: Observation, screen: Screen, now: float) -> Step:
    if screen.box.is_truncated and not messages.normalize_text(screen.box.text).strip("."):
        return state, Blocked(Reason.PANE_TOO_SMALL)  # The box may be empty, and then the key would pop the stash.
    if screen.stash is not StashState.FREE:  # There is one slot: a second draft would overwrite the first.
        return state, Blocked(Reason.STASH_IN_USE if screen.stash is StashState.USED else Reason.STASH_HIDDEN)
    if blocked := keystrokes.check_box_idle(state, now):
        return state, blocked
    state, action = keystrokes.press_key(state, observation, Key.STASH, now)
    draft_hash = keystrokes.hash_draft(screen.box) if state.input.pending_key else None
    return state.with_input(stashed_draft=draft_hash), action


def _decide_idle_step(state: PolicyState, observation: Observation, screen: Screen, now: float, config: Config) -> Step:
    """With no message to type: stop the countdown, restore the draft, or end an abandoned instance."""
    deadline = _get_countdown_deadline(state, observation, now, config)
    if deadline is not None and now >= deadline:
        step = _focus_input_box(state, observation, screen, now) or _stop_countdown(state, observation, screen, now)
        is_blocked_indefinitely = isinstance(step[1], Blocked) and not step[1].until
        should_suspend = is_blocked_indefinitely and lifecycle.is_hidden_duplicate(state, observation)
        return lifecycle.suspend_when_idle(state, observation, now) if should_suspend else step
    if deadline is not None:
        state = state.with_deadline(deadline)
    if state.input.stashed_draft is not None and screen.focus is Focus.INPUT:
        return _restore_draft(state, observation, screen, now)
    if lifecycle.should_close_limit_menu(state, observation, screen, now):
        return keystrokes.press_key(state, observation, Key.CLOSE_DIALOG, now)
    return lifecycle.end_if_abandoned(state, observation, screen, now, config)


def _get_countdown_deadline(state: PolicyState, observation: Observation, now: float, config: Config) -> float | None:
    """Return when to stop the auto-continue countdown (Unix time); None if it may send its message."""
    snapshot, stage = observation.snapshot, state.stage
    if snapshot.auto_continue is not AutoContinueState.COUNTING or snapshot.turn is TurnState.WORKING:
        return None
    if snapshot.turn is TurnState.ELSEWHERE or isinstance(stage, Standby) or stage == Cancelled(Reason.CANCELLED):
        return now
    if state.deferral and isinstance(stage, Scheduled):
        return now
    if state.pending_resume and isinstance(stage, Scheduled) and not retry.prefers_auto_continue(observation, config):
        return (state.pending_resume.stop.resets_at or now) - retry.AUTO_CONTINUE_LEAD_SECONDS
    return None


def _stop_countdown(state: PolicyState, observation: Observation, screen: Screen, now: float) -> Step:
    """Use Esc in an empty box. Ctrl+C also works with a draft, but erases one whose completion list is open."""
    if not screen.box.text:
        return _press_countdown_key(state, observation, Key.STOP_COUNTDOWN, now)
    if screen.stash is StashState.FREE or observation.terminal is TerminalState.ATTACHED:
        return _stash_draft(state, observation, screen, now)
    if now < state.input.last_key_at + TRANSIENT_HINT_SECONDS:
        return state.with_deadline(state.input.last_key_at + TRANSIENT_HINT_SECONDS), None
    if screen.may_show_completions and not state.input.has_closed_completions:
        return keystrokes.press_key(state, observation, Key.CLOSE_LIST, now)
    if screen.stash is StashState.USED:
        return _press_countdown_key(state, observation, Key.STOP_COUNTDOWN_UNDER_DRAFT, now)
    return _stash_draft(state, observation, replace(screen, stash=StashState.FREE), now)


def _press_countdown_key(state: PolicyState, observation: Observation, key: Key, now: float) -> Step:
    state, action = keystrokes.press_key(state, observation, key, now)
    if not state.input.pending_key:
        return state, action
    resume = state.pending_resume and replace(state.pending_resume, honors_cancel_notice=False)
    return transitions.set_resume(state, resume).with_report(LogEvent.STOPPING_COUNTDOWN), action


def _restore_draft(state: PolicyState, observation: Observation, screen: Screen, now: float) -> Step:
    if now < state.input.last_key_at + DRAFT_RESTORE_DELAY_SECONDS:
        return state.with_deadline(state.input.last_key_at + DRAFT_RESTORE_DELAY_SECONDS), None
    if screen.stash is not StashState.USED:
        return state.with_input(stashed_draft=None), None
    if screen.box.text:
        return state.with_input(stashed_draft=None).with_report(LogEvent.DRAFT_NOT_RESTORED, Event.NEEDS_USER), None
    return (state, None) if screen.is_working else keystrokes.press_key(state, observation, Key.STASH, now)
