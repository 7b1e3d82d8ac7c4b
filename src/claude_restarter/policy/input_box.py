"""Our text in the input box: reading it back, erasing it without the user's text, and checkpointing it.

Rows that have scrolled out of the box cannot be read again, because the classic renderer never redraws them. So each
chunk is read back while it is visible, and the cursor position proves that the hidden rows have not been edited since:

- The message's tail is pasted with the first chunk, and the cursor is moved before it. The other chunks go there.
- To edit a hidden row the user must move the cursor, and no single key returns it to that position.
- Text that the user types at the cursor is visible, because each paste must leave the cursor's previous row visible.
"""

import unicodedata

from claude_restarter.claude.keyboard import Key
from claude_restarter.claude.messages import normalize_text
from claude_restarter.claude.pasting import split_graphemes
from claude_restarter.claude.screen import Focus, InputBox, StashState
from claude_restarter.policy import keystrokes
from claude_restarter.policy.observation import Observation
from claude_restarter.policy.state import InputCheckpoint, PendingKey, PolicyState, Step, Typing

MAX_MOVE_COUNT = 1000  # tmux limits the length of a command.
LOCATOR_LENGTH = 20  # In a scrolled box, a suffix of this length identifies our text.


def is_fully_visible(box: InputBox, stage: Typing) -> bool:
    """Return whether `box` shows all the text that `stage` has pasted, and nothing else."""
    text = stage.head + stage.tail
    is_cursor_at_end = box.before_cursor is not None and not normalize_text(box.after_cursor)
    may_hide_rows = box.rows_above or box.rows_below or (box.is_truncated and not is_cursor_at_end)
    is_equal = normalize_text(box.text) == normalize_text(text) and not _has_extra_symbol(box, text)
    return bool(box.text) and is_equal and not may_hide_rows


def is_cursor_before_tail(box: InputBox, stage: Typing) -> bool:
    """Return whether `box` shows the last paste of `stage` unchanged, with the cursor still before the tail."""
    if box.before_cursor is None or box.rows_below or box.rows_above > stage.cursor_row:
        return False
    before_cursor, head = normalize_text(box.before_cursor), normalize_text(stage.head)
    matches_head = head.endswith(before_cursor) if box.rows_above else head == before_cursor
    matches_tail = normalize_text(box.after_cursor) == normalize_text(stage.tail)
    return matches_head and matches_tail and not _has_extra_symbol(box, stage.head + stage.tail)


def _has_extra_symbol(box: InputBox, text: str) -> bool:
    """Return whether `box` has an emoji that `text` lacks, which `normalize_text` would hide."""
    return any(unicodedata.category(character) == "So" for character in set(box.text) - set(text))


def erase_unsent_message(state: PolicyState, observation: Observation, box: InputBox, now: float) -> Step:
    """Return the next step that removes our text from `box` and keeps whatever the user typed around it."""
    own_text, tail = state.input.own_text, state.input.own_tail
    is_only_own_text = _is_own_text(box.text, box, own_text + normalize_text(tail))
    if not (own_text or tail):
        return _erase_separator(state, observation, box, now)
    if _is_just_blocked(state, box, now) and not is_only_own_text:
        # Skip the idle delay: the user's Enter would submit it with the draft, and the queue would send it again.
        state = state.with_input(edited_at=None, has_separator=True)
    if box.text and not is_only_own_text and (blocked := keystrokes.check_box_idle(state, now)):
        return state, blocked
    if tail:
        return _erase_tail(state, observation, box, now)
    if is_only_own_text and (normalize_text(box.after_cursor) or box.rows_below):
        key_count = min(len(split_graphemes(box.after_cursor)) + 1, MAX_MOVE_COUNT)
        return keystrokes.press_key(state, observation, Key.MOVE_RIGHT, now, key_count)
    return _erase_before_cursor(state, observation, box, now)


def _is_just_blocked(state: PolicyState, box: InputBox, now: float) -> bool:
    """Return whether a hook has just blocked our message, which is the last text in `box`."""
    is_before_cursor = normalize_text(box.before_cursor or "").endswith(_get_locator(state.input.own_text, box))
    is_recent = now < state.blocked_at + keystrokes.KEY_TIMEOUT_SECONDS
    return is_recent and is_before_cursor and not normalize_text(box.after_cursor)


def _erase_separator(state: PolicyState, observation: Observation, box: InputBox, now: float) -> Step:
    state = state.with_input(has_separator=False)
    if state.input.edited_at is None and (box.before_cursor or "").endswith("\n"):
        return keystrokes.press_key(state, observation, Key.BACKSPACE, now)
    return state.with_deadline(now), None


def _erase_before_cursor(state: PolicyState, observation: Observation, box: InputBox, now: float) -> Step:
    own_text = state.input.own_text
    if _is_own_text(keystrokes.get_text_before_cursor(box), box, own_text):
        return keystrokes.press_key(state, observation, Key.ERASE_LINE, now)
    before_cursor, locator = normalize_text(box.before_cursor or ""), _get_locator(own_text, box)
    if before_cursor.endswith(own_text):
        return keystrokes.press_key(state, observation, Key.BACKSPACE, now, _get_safe_key_count(own_text, box))
    if locator in before_cursor and (user_text := before_cursor.rpartition(locator)[2]):
        return keystrokes.press_key(state, observation, Key.MOVE_LEFT, now, _get_safe_key_count(user_text, box))
    # Our text is gone, or the user has edited it, which makes it a draft.
    return state.with_input(own_text="").with_deadline(now), None


def _erase_tail(state: PolicyState, observation: Observation, box: InputBox, now: float) -> Step:
    """Delete the tail if the head is before the cursor. The tail alone is too short to identify."""
    head, tail = state.input.own_text, normalize_text(state.input.own_tail)
    before_cursor = normalize_text(box.before_cursor or "")
    is_head_suffix = _is_own_text(before_cursor, box, head) and head.endswith(before_cursor)
    is_after_head = _get_locator(head, box) in before_cursor or is_head_suffix
    if not (is_after_head and tail and normalize_text(box.after_cursor) == tail):
        # The cursor is elsewhere, so the tail is erased backward with the head.
        return state.with_input(own_text=head + tail, own_tail="").with_deadline(now), None
    key_count = len(split_graphemes(state.input.own_tail))
    state, action = keystrokes.press_key(state, observation, Key.DELETE, now, key_count)
    return state.with_input(own_tail="") if state.input.pending_key else state, action


def _get_locator(own_text: str, box: InputBox) -> str:
    return own_text[-LOCATOR_LENGTH:] if box.rows_above else own_text


def _is_own_text(visible_text: str, box: InputBox, own_text: str) -> bool:
    """Return whether `visible_text` equals `own_text` or, if `box` is scrolled, is a substring of it."""
    normalized = normalize_text(visible_text)
    return bool(normalized) and (normalized in own_text if box.rows_above or box.rows_below else normalized == own_text)


def _get_safe_key_count(normalized_text: str, box: InputBox) -> int:
    """Return at most the number of characters behind `normalized_text`. Normalization can lengthen non-ASCII text."""
    return len(normalized_text) if box.text.isascii() else 1


def build_checkpoint(state: PolicyState) -> InputCheckpoint | None:
    """Return what to commit before executing the action of `state`; None if we have no text and no stashed draft."""
    current, pending = state.input, state.input.pending_key
    if current.restored_checkpoint:
        return current.restored_checkpoint
    # Only a paste adds text. Any other key may not have removed any yet.
    longest = pending.previous_input if pending and pending.key else current
    if not (longest.own_text or longest.own_tail or current.stashed_draft):
        return None
    min_length = _get_min_length(longest.own_text, pending) if pending else len(longest.own_text)
    return InputCheckpoint(longest.own_text, longest.own_tail, min_length, current.stashed_draft)


def _get_min_length(own_text: str, pending: PendingKey) -> int:
    """Return a lower bound for the length of `own_text` in the box, whether or not `pending` is delivered."""
    match pending.key, pending.fingerprint[-1]:
        case None, _:  # A paste is atomic, so no shorter prefix of the first chunk is ours.
            return len(pending.previous_input.own_text or own_text)
        case Key.SUBMIT, _:
            return 0
        case Key.BACKSPACE, _:
            return max(0, len(own_text) - pending.repeat_count)
        case Key.ERASE_LINE, InputBox() as box:
            remaining_rows = keystrokes.get_text_before_cursor(box).rstrip().rpartition("\n")[0]
            return len(normalize_text(remaining_rows)) or min(box.rows_above, 1)
    return len(own_text)


def restore_checkpoint(state: PolicyState, checkpoint: InputCheckpoint) -> PolicyState:
    """Return `state` with the text and the stashed draft of `checkpoint`, to be reconciled with the input box."""
    state = state.with_input(own_text=checkpoint.own_text, own_tail=checkpoint.own_tail)
    return state.with_input(stashed_draft=checkpoint.stashed_draft, restored_checkpoint=checkpoint)


def reconcile_checkpoint(state: PolicyState, observation: Observation) -> PolicyState:
    """Reduce the text of a restored checkpoint to what is in the input box, the first time that the box has focus."""
    checkpoint, screen = state.input.restored_checkpoint, observation.snapshot.screen
    if checkpoint is None or screen is None or observation.blocking_reason or screen.focus is not Focus.INPUT:
        return state
    is_draft = screen.stash is not StashState.USED and keystrokes.hash_draft(screen.box) == checkpoint.stashed_draft
    if is_draft or not (screen.box.text or screen.box.rows_above):
        own_text, own_tail = "", ""
    else:
        own_text, own_tail = _find_own_text(checkpoint, screen.box, is_blocked=bool(observation.snapshot.blocked_at))
    return state.with_input(own_text=own_text, own_tail=own_tail, restored_checkpoint=None)


def _find_own_text(checkpoint: InputCheckpoint, box: InputBox, is_blocked: bool) -> tuple[str, str]:
    """Return the text and the tail of `checkpoint` that may be in `box`. `is_blocked` means by a hook."""
    own_text, tail = checkpoint.own_text, checkpoint.own_tail
    if _is_own_text(box.text, box, own_text + normalize_text(tail)):
        return own_text, tail
    before_cursor = normalize_text(keystrokes.get_text_before_cursor(box))
    index = own_text.rfind(before_cursor) if box.rows_above else own_text.find(before_cursor, 0, len(before_cursor))
    length = index + len(before_cursor)
    after_cursor = normalize_text(box.after_cursor)
    is_prefix = before_cursor and index >= 0 and length >= (checkpoint.min_length or len(own_text))
    if is_prefix and after_cursor in ("", normalize_text(tail)):
        return own_text[:length], tail if after_cursor else ""
    # Nobody has observed the box meanwhile, so the same words inside a longer text may be the user's own.
    return (own_text, tail) if is_blocked else ("", "")
