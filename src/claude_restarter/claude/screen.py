"""The parsed state of a screen, and the parsing steps that all layouts share."""

from copy import replace
from enum import Enum, auto

from msgspec import Struct

from claude_restarter.claude import patterns
from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.turn import LastTurn, Row

type Cursor = tuple[int, int] | None  # A row index in the capture and a column, if known.


class Focus(Enum):
    """The UI element that receives keyboard input."""

    INPUT = auto()
    SHELL_MODE = auto()
    AGENTS = auto()  # The agent list that ← opens, if Esc returns from it to the conversation.
    OTHER_INPUT = auto()  # A box or list whose input does not go to the conversation.
    LIMIT_MENU = auto()
    USAGE_PANEL = auto()
    SUMMARY_CHOICE = auto()  # The dialog that offers to resume an old conversation from a summary.
    PERMISSION = auto()
    UNKNOWN = auto()


class StashState(Enum):
    """The state of Claude Code's stash, which holds one draft."""

    FREE = auto()
    USED = auto()
    HIDDEN = auto()


class InputBox(Struct, frozen=True):
    """The visible text of the input box. `before_cursor` is None if the cursor is unknown or outside the box."""

    text: str = ""
    before_cursor: str | None = None
    rows_above: int = 0  # The number of rows that are scrolled out of view above.
    is_truncated: bool = False  # The bottom of the box is outside the pane.
    rows_below: int = 0

    @property
    def after_cursor(self) -> str:
        """The visible text after the cursor, or "" if the cursor position is unknown."""
        return "" if self.before_cursor is None else self.text[len(self.before_cursor.rstrip()) :]

    @property
    def cursor_row(self) -> int:
        """The index of the cursor's row in the whole text."""
        return self.rows_above + (self.before_cursor or "").count("\n")


class Screen(Struct, frozen=True):
    """A parsed pane capture."""

    focus: Focus = Focus.UNKNOWN
    box: InputBox = InputBox()
    height: int = 24
    width: int = 80
    stash: StashState = StashState.HIDDEN
    may_show_completions: bool = False  # The draft contains a trigger for the completion list.
    hints: str = ""  # The text around the input box, or the completion list that replaces it.
    is_scrolled_up: bool = False
    is_working: bool = False
    has_background_task: bool = False
    is_vim_insert: bool = False
    countdown: AutoContinueState | None = None  # The auto-continue state in the footer, or None if that is hidden.
    wrap_up_notice: str | None = None
    turn: LastTurn = LastTurn()


_DIALOG_PATTERNS = {
    Focus.LIMIT_MENU: patterns.LIMIT_MENU,
    Focus.USAGE_PANEL: patterns.USAGE_PANEL,
    Focus.SUMMARY_CHOICE: patterns.SUMMARY_CHOICE,
}


def classify_dialog(text: str, is_at_bottom: bool = True) -> Focus:
    """Return the focus for a dialog with `text`. `is_at_bottom` means that no other program's output follows it."""
    known_focus = next(
        (focus for focus, pattern in _DIALOG_PATTERNS.items() if is_at_bottom and pattern.match(text)), None
    )
    return known_focus or (Focus.PERMISSION if patterns.PERMISSION.search(text) else Focus.UNKNOWN)


def apply_hints(screen: Screen, footer: str, hints: str) -> Screen:
    """Return `screen` updated from the text around the input box. `hints` includes `footer`."""
    wrap_up_notice = patterns.WRAPPING_UP.search(hints)
    countdown = next((state for state, pattern in patterns.FOOTER_NOTICES if pattern.search(footer)), None)
    # A completion list replaces the hints, and can cover the end of the conversation.
    may_show_completions = any(
        patterns.COMPLETION_TRIGGER.search(text) for text in (screen.box.text, screen.box.before_cursor or "")
    )
    return replace(
        screen,
        may_show_completions=may_show_completions,
        hints=hints,
        stash=StashState.USED
        if patterns.STASHED.search(hints)
        else StashState.HIDDEN
        if may_show_completions
        else StashState.FREE,
        is_working=screen.turn.has_spinner or bool(patterns.WORKING.search(footer)),
        has_background_task=bool(patterns.BACKGROUND_TASK.search(footer)),
        is_vim_insert=bool(patterns.VIM_INSERT.search(footer)),
        countdown=countdown or (None if may_show_completions or not footer else AutoContinueState.NONE),
        wrap_up_notice=wrap_up_notice[0] if wrap_up_notice else screen.turn.wrap_up_notice,
        turn=reduce_obscured_turn(screen.turn) if may_show_completions else screen.turn,
    )


def reduce_obscured_turn(turn: LastTurn) -> LastTurn:
    """Reduce `turn`, whose end may be covered by an overlay, to what is still reliable: a banner or a spinner."""
    return turn if turn.banner else LastTurn(has_spinner=turn.has_spinner)


def get_lines_before_cursor(rows: list[Row], indexes: range, cursor: Cursor) -> list[str] | None:
    """Return the text of the `rows` at `indexes` up to `cursor`, or None if `cursor` is not in those rows."""
    if cursor is None or cursor[0] not in indexes:
        return None
    return [*(row.text for row in rows[indexes.start : cursor[0]]), rows[cursor[0]].get_text_before(cursor[1])]


def join_rows(rows: list[Row]) -> str:
    """Return the text of `rows` as one line with single spaces."""
    return " ".join(word for row in rows for word in row.text.split())
