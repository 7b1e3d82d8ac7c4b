"""One key for each observation.

- Every key passes through `press_key` or `paste_text`, and only after the effect of the previous one was observed.
- So no key is repeated without evidence: a hung Claude Code buffers its keys, and processes them all when it recovers.
- The exception is a key that the backend reports as undelivered: see `transitions.roll_back_undelivered_key`.
"""

import zlib

from claude_restarter.claude.keyboard import ESCAPE, Key
from claude_restarter.claude.messages import normalize_text
from claude_restarter.claude.screen import Focus, InputBox, Screen
from claude_restarter.claude.tracking import TurnSnapshot, TurnState
from claude_restarter.policy.observation import Observation
from claude_restarter.policy.reasons import LogEvent, Reason
from claude_restarter.policy.state import Blocked, PasteText, PendingKey, PolicyState, PressKey, Step

KEY_INTERVAL_SECONDS = 0.3  # In one burst, pastes overwrite each other, and Enter is read as a newline.
ESCAPE_INTERVAL_SECONDS = 1  # A double Esc erases a draft.
KEY_TIMEOUT_SECONDS = 10
DRAFT_IDLE_SECONDS = 30
EMPTY_BOX_IDLE_SECONDS = 5  # A user who has just cleared the box may be about to type.
MAX_RETRY_SECONDS = 60  # Between two attempts to deliver a key.
_EDITING_KEYS = (Key.STASH, Key.MOVE_LEFT, Key.MOVE_RIGHT, Key.ERASE_LINE, Key.BACKSPACE, Key.DELETE)


def update_input(state: PolicyState, observation: Observation, now: float) -> PolicyState:
    """Record the effect of the pending key, edits to the input box, and the return of the stashed draft."""
    screen, pending = observation.snapshot.screen, state.input.pending_key
    if screen is None or observation.blocking_reason or screen.focus is Focus.UNKNOWN:
        return state
    if pending and _get_fingerprint(pending.key, observation.snapshot) != pending.fingerprint:
        state = _confirm_key(state, pending, screen)
    if screen.focus is not Focus.INPUT:
        return state
    if screen.box.text != state.input.text:
        edited_at = _get_edit_time(state, pending, observation.snapshot, now)
        state = state.with_input(text=screen.box.text, edited_at=edited_at, has_closed_completions=False)
    if state.input.stashed_draft == hash_draft(screen.box) and not state.input.pending_key:
        return state.with_input(stashed_draft=None).with_report(LogEvent.DRAFT_RESTORED)
    return state


def defer_next_key(state: PolicyState, now: float) -> Step | None:
    """Return the step to take while no key may be pressed; None if one may be pressed at `now`."""
    last_key_at, pending = state.input.last_key_at, state.input.pending_key
    retry_at = last_key_at + min(2 ** min(state.input.undelivered_count, 10), MAX_RETRY_SECONDS)
    if state.input.undelivered_count and not pending and now < retry_at:
        return state.with_deadline(retry_at), Blocked(Reason.INPUT_NOT_DELIVERED)
    if now < last_key_at + KEY_INTERVAL_SECONDS:
        return state.with_deadline(last_key_at + KEY_INTERVAL_SECONDS), None
    if pending and now < last_key_at + KEY_TIMEOUT_SECONDS:
        return state.with_deadline(now + KEY_INTERVAL_SECONDS), None
    if pending:
        return state, Blocked(Reason.NOT_SENT if pending.key is Key.SUBMIT else Reason.KEY_UNCONFIRMED)
    return None


def press_key(state: PolicyState, observation: Observation, key: Key, now: float, repeat_count: int = 1) -> Step:
    """Press `key` `repeat_count` times, unless it is unbound or would be read as a double Esc."""
    if key not in observation.key_bindings:
        return state, Blocked(Reason.KEY_UNBOUND)
    if observation.key_bindings[key] == ESCAPE and now < state.input.last_key_at + ESCAPE_INTERVAL_SECONDS:
        return state.with_deadline(state.input.last_key_at + ESCAPE_INTERVAL_SECONDS), None
    return _record_key(state, observation.snapshot, key, repeat_count, now), PressKey(key, repeat_count)


def paste_text(state: PolicyState, observation: Observation, chunk: str, now: float, tail: str = "") -> Step:
    """Paste `chunk`, followed by `tail`, at the cursor."""
    own_text, own_tail = state.input.own_text + normalize_text(chunk), tail or state.input.own_tail
    state = _record_key(state, observation.snapshot, None, 1, now)
    return state.with_input(own_text=own_text, own_tail=own_tail), PasteText(chunk + tail)


def check_box_idle(state: PolicyState, now: float) -> Blocked | None:
    """Return `Blocked` if the input box was edited so recently that the user may still be typing."""
    if state.input.edited_at is None:
        return None
    idle_at = state.input.edited_at + (DRAFT_IDLE_SECONDS if state.input.text else EMPTY_BOX_IDLE_SECONDS)
    return Blocked(Reason.DRAFT_IN_USE if state.input.text else Reason.BOX_IN_USE, idle_at) if now < idle_at else None


def is_text_shown(screen: Screen, text: str) -> bool:
    """Return whether the input box shows exactly `text` or, if it is scrolled, a suffix of `text`."""
    visible, expected = normalize_text(screen.box.text), normalize_text(text)
    if screen.focus is not Focus.INPUT or not screen.box.text:
        return False
    return expected.endswith(visible) if screen.box.rows_above and visible else expected == visible


def get_text_before_cursor(box: InputBox) -> str:
    """Return the visible text before the cursor, or all of it if the cursor is not in `box`."""
    return box.text if box.before_cursor is None else box.before_cursor


def hash_draft(box: InputBox) -> str:
    """Return a hash of the text in `box` that is independent of line wrapping, and equal in every process."""
    return f"{zlib.crc32(''.join(box.text.split()).encode(errors='surrogatepass')):08x}"


def _get_edit_time(state: PolicyState, pending: PendingKey | None, snapshot: TurnSnapshot, now: float) -> float | None:
    """Return `InputState.edited_at` after the box has changed. A submitted prompt leaves nothing to edit."""
    assert snapshot.screen
    is_submitted = (pending and pending.key is Key.SUBMIT) or (snapshot.prompted_at > (state.input.edited_at or now))
    if is_submitted and not snapshot.screen.box.text:
        return None
    return state.input.edited_at if pending and pending.key in _EDITING_KEYS else now


def _record_key(state: PolicyState, snapshot: TurnSnapshot, key: Key | None, count: int, now: float) -> PolicyState:
    pending = PendingKey(key, _get_fingerprint(key, snapshot), state.input, state.stage, count)
    return state.with_input(last_key_at=now, pending_key=pending).with_deadline(now + KEY_INTERVAL_SECONDS)


def _get_fingerprint(key: Key | None, snapshot: TurnSnapshot) -> tuple[object, ...]:
    """Return the part of `snapshot` that changes when Claude Code processes `key`."""
    screen, stop = snapshot.screen, snapshot.stop
    assert screen
    match key:
        case Key.CLOSE_DIALOG | Key.LEAVE_AGENTS:  # It can release a prompt, whose refusal reopens the menu.
            return screen.focus, stop.at if stop and stop.is_recorded else screen.turn.prompt
        case Key.JUMP_TO_BOTTOM:
            return screen.focus, screen.is_scrolled_up
        case Key.STOP_COUNTDOWN | Key.STOP_COUNTDOWN_UNDER_DRAFT:  # In vim's insert mode, Esc only leaves that mode.
            return screen.focus, snapshot.auto_continue, screen.is_vim_insert
        case Key.CLOSE_LIST:
            return screen.is_vim_insert, screen.hints
        case Key.MOVE_LEFT | Key.MOVE_RIGHT:
            return screen.focus, screen.box.before_cursor, screen.box.rows_above
        case Key.SUBMIT:  # Esc can return the message to the box before the next observation.
            is_working = snapshot.turn is TurnState.WORKING
            return (
                screen.focus,
                normalize_text(screen.box.text),
                is_working,
                snapshot.is_prompt_aborted,
                snapshot.blocked_at,
            )
        case _:
            return screen.focus, screen.box


def _confirm_key(state: PolicyState, pending: PendingKey, screen: Screen) -> PolicyState:
    """Clear `pending`, whose effect `screen` shows."""
    is_list_closed = pending.key is Key.CLOSE_LIST and pending.fingerprint[0] == screen.is_vim_insert
    state = state.with_input(pending_key=None, has_closed_completions=is_list_closed, undelivered_count=0)
    return state.with_input(own_text=_get_remaining_text(state.input.own_text, pending, screen.box))


def _get_remaining_text(own_text: str, pending: PendingKey, box: InputBox) -> str:
    """Return the prefix of `own_text` that remains in `box` after `pending` has taken effect."""
    previous_box = pending.fingerprint[-1]
    if pending.key not in (Key.ERASE_LINE, Key.BACKSPACE) or not isinstance(previous_box, InputBox):
        return own_text
    if pending.key is Key.ERASE_LINE:
        return _find_remaining_prefix(own_text, previous_box, box)
    if previous_box.rows_above:  # The box has scrolled, so the two texts cannot be compared by length.
        erased_count = len(normalize_text((previous_box.before_cursor or "")[-pending.repeat_count :]))
    else:
        erased_count = max(0, len(normalize_text(previous_box.text)) - len(normalize_text(box.text)))
    return own_text[: max(0, len(own_text) - erased_count)]


def _find_remaining_prefix(own_text: str, previous_box: InputBox, box: InputBox) -> str:
    """Return the prefix of `own_text` that is still before the cursor after its last row was erased."""
    visible = normalize_text(get_text_before_cursor(box))
    if not previous_box.rows_above:
        return visible if own_text.startswith(visible) else own_text
    if box.rows_above and visible in own_text:
        return own_text  # The start of our text is still hidden.
    return next(own_text[:length] for length in range(len(visible), -1, -1) if visible.endswith(own_text[:length]))
