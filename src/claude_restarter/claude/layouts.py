"""Parsing of a pane capture in either of Claude Code's layouts.

The standard layout, in both renderers, has the conversation, the input box between two horizontal rules, and the
footer. The `--ax-screen-reader` layout has no rules, indents or colors, and its input is below the footer.
"""

import re
from copy import replace
from itertools import takewhile

from claude_restarter.claude import patterns
from claude_restarter.claude.banners import classify_banner, extract_agent_banner, parse_notice
from claude_restarter.claude.permissions import get_narrowest_mode
from claude_restarter.claude.runtime import ObservedMode
from claude_restarter.claude.screen import (
    Cursor,
    Focus,
    InputBox,
    Screen,
    apply_hints,
    classify_dialog,
    get_lines_before_cursor,
    join_rows,
    reduce_obscured_turn,
)
from claude_restarter.claude.turn import Block, BlockKind, LastTurn, Row, build_last_turn, parse_last_turn, split_rows

_RULE = re.compile(r"─.*─|▔.*▔| \S.* ─")  # A rule can contain the session name or a hint.
_PROMPT_MARKERS = ("❯", ">")
_MODE_MARKERS = ("!", "#", "&")
_HIDDEN_TEXT = "…"  # Represents text that may be out of view, so that the box counts as holding a draft.
_SHORT_PANE_HEIGHT = 12  # In a shorter pane, Claude Code omits the rows that do not fit below the box.
_KINDS_BY_ROLE = {
    "you": BlockKind.PROMPT,
    "!": BlockKind.SHELL,
    "error": BlockKind.NOTICE,
    "tool error": BlockKind.RESULT,
}
_MAX_FOOTER_ROWS = 16  # Includes a status line and the agent list.
_MODES_BY_LABEL = {
    "plan mode": "plan", "don't ask": "dontAsk", "manual mode": "default", "accept edits": "acceptEdits",
    "auto mode": "auto", "bypass permissions": "bypassPermissions",
}  # fmt: skip
# The symbol in front of a mode's name varies by release. A narrow pane can truncate the "on" after it.
_FOOTER_MODE = re.compile(rf"\s*(?:-- \w+ -- )?\W*({'|'.join(_MODES_BY_LABEL)})(?: on\b|(?: o?)?…)")
_DEFAULT_FOOTER = re.compile(r"\s*\? for shortcuts")


def parse_screen(capture: str, cursor: Cursor = None, height: int | None = None, width: int | None = None) -> Screen:
    """Parse `capture` from a pane of size `height` by `width`. The capture can include scrollback."""
    rows = split_rows(capture.rstrip("\n"))
    screen = _parse_standard_layout(rows, cursor, height or len(rows))
    if screen.focus is Focus.UNKNOWN:
        screen = _parse_screen_reader_layout(rows, cursor) or screen
    return replace(screen, height=height or screen.height, width=width or screen.width)


def _parse_standard_layout(rows: list[Row], cursor: Cursor, height: int) -> Screen:
    rules = [index for index, row in enumerate(rows) if _RULE.fullmatch(row.text)]
    if not rules:
        return Screen()
    has_color = any(style.color for row in rows for _, style in row.runs)
    if len(rules) > 2 and _is_usage_panel(rows[rules[-3] + 1 : rules[-2]], rows[rules[-1] + 1 :]):
        return Screen(Focus.USAGE_PANEL)
    if len(rules) > 1 and _is_box(rows[rules[-2] : rules[-1]]):
        return _parse_box_screen(rows, rules[-2], rules[-1], cursor, has_color)
    if height < _SHORT_PANE_HEIGHT and _is_box(rows[rules[-1] :]):
        return _parse_box_screen(rows, rules[-1], len(rows), cursor, has_color)
    if len(rules) > 1 and not join_rows(rows[rules[-1] + 1 :]) and rows[rules[-1]].text.strip("─"):
        rows = rows[: rules.pop()]  # 2.1.233 draws the session's name below a dialog.
    turn = reduce_obscured_turn(parse_last_turn(rows[: rules[-1]], has_color))
    below = rows[rules[-1] + 1 :]
    return Screen(classify_dialog(join_rows(below), _is_indented(below)), turn=turn)


def _is_usage_panel(rows: list[Row], footer: list[Row]) -> bool:
    """Return whether `rows` are the usage panel, which the classic renderer draws above the input box during a turn."""
    text = join_rows(rows)
    focus = classify_dialog(text, _is_indented(rows + footer))
    return focus is Focus.USAGE_PANEL and text.lower().endswith("esc to close")


def _is_box(rows: list[Row]) -> bool:
    if len(rows) < 2 or rows[0].text.startswith("▔"):
        return False
    rule, first, *rest = rows
    has_marker = first.text[:2].rstrip() in _PROMPT_MARKERS + _MODE_MARKERS
    return (has_marker or bool(patterns.BOX_ROWS_ABOVE.search(rule.text))) and _is_indented(rest)


def _parse_box_screen(rows: list[Row], top: int, bottom: int, cursor: Cursor, has_color: bool) -> Screen:
    above, footer = rows[:top], [row for row in rows[bottom + 1 :] if not patterns.MOD_STATUS.match(row.text)]
    box = _parse_input_box(rows, top, bottom, cursor, has_color)
    focus = _classify_box_focus(above, rows[top + 1], box, footer)
    if focus in (Focus.AGENTS, Focus.OTHER_INPUT):
        return Screen(focus, box)
    is_scrolled_up = any(patterns.SCROLLED_UP.search(row.text) for row in above[-4:])
    turn = LastTurn() if is_scrolled_up else parse_last_turn(above, has_color)
    # The fullscreen renderer puts its hints just above the box, the classic one in the footer.
    hints = f"{join_rows([row for row in above[-2:] if row.indent])} · {join_rows(footer)}"
    return apply_hints(Screen(focus, box, is_scrolled_up=is_scrolled_up, turn=turn), join_rows(footer), hints)


def _parse_input_box(rows: list[Row], top: int, bottom: int, cursor: Cursor, has_color: bool) -> InputBox:
    lines, is_truncated = rows[top + 1 : bottom], bottom == len(rows)
    text = "\n".join(row.text[2:] for row in lines)
    if _is_placeholder(lines, text, has_color):
        return InputBox()
    above_match = patterns.BOX_ROWS_ABOVE.search(rows[top].text)
    below_match = not is_truncated and patterns.BOX_ROWS_BELOW.search(rows[bottom].text)
    if below_match or ((above_match or is_truncated or len(lines) > 1) and not text.strip()):
        text += _HIDDEN_TEXT
    cursor_lines = get_lines_before_cursor(rows, range(top + 1, bottom), cursor)
    before_cursor = None if cursor_lines is None else "\n".join(line[2:] for line in cursor_lines)
    rows_above, rows_below = (int(match[1]) if match else 0 for match in (above_match, below_match))
    return InputBox(text, before_cursor, rows_above, is_truncated, rows_below)


def _classify_box_focus(above: list[Row], first: Row, box: InputBox, footer: list[Row]) -> Focus:
    if first.text[:1] in _MODE_MARKERS or "! for shell mode" in [row.text.strip() for row in footer]:
        return Focus.SHELL_MODE
    other_placeholder = patterns.OTHER_PLACEHOLDER.match(first.text, 2)
    if patterns.OTHER_FOOTER.search(join_rows(footer)) or (other_placeholder and not box.text):
        is_agent_list = other_placeholder and patterns.AGENTS_RETURN_HINT.search(join_rows(above))
        return Focus.AGENTS if is_agent_list else Focus.OTHER_INPUT
    # Unindented text below the box is another program's output, so the box is stale.
    return Focus.INPUT if _is_indented(footer) else Focus.UNKNOWN


def _is_placeholder(lines: list[Row], text: str, has_color: bool) -> bool:
    styles = [style for row in lines for _, style in row.list_cells(2)]
    if len(styles) < 2:
        return False
    cursor_style, *other_styles = styles
    if all(style.is_dim for style in other_styles):
        return cursor_style.is_dim or cursor_style.is_inverse
    placeholder = patterns.PLACEHOLDER.fullmatch(text) or patterns.OTHER_PLACEHOLDER.match(text)
    return not has_color and bool(placeholder) and not any(style.is_inverse for style in other_styles)


def _is_indented(rows: list[Row]) -> bool:
    return all(row.indent or not row.text for row in rows)


def _parse_screen_reader_layout(rows: list[Row], cursor: Cursor) -> Screen | None:
    """Parse `rows` as the screen reader layout, or return None if they have another layout."""
    blocks = _split_blocks(rows)
    if not any(block.kind in (BlockKind.PROMPT, BlockKind.HEADER, BlockKind.ASSISTANT) for block in blocks):
        return None
    mode_indexes = _find_mode_indexes(rows)
    if top := _find_input_index(rows, mode_indexes):
        return _parse_screen_reader_input(rows, max(index for index in mode_indexes if index < top), top, cursor)
    if any(patterns.SCREEN_READER_DIALOG.match(row.text) for row in rows[-2:]):
        return _parse_screen_reader_dialog(rows, blocks)
    return Screen(Focus.SHELL_MODE) if mode_indexes and rows[mode_indexes[-1]].text.startswith("!") else None


def parse_footer_mode(capture: str) -> str | None:
    """Return the permission mode that the footer in `capture` names, or None."""
    rows = split_rows(capture)
    footer = _find_mode_rows(rows) or takewhile(lambda row: row.indent or not row.text, reversed(rows))
    lines = [row.text for row in footer]
    # A status line or an agent's title in the footer could name a mode too.
    modes = [_MODES_BY_LABEL[match[1]] for line in lines if (match := _FOOTER_MODE.match(line))]
    return get_narrowest_mode(*modes) or ("default" if any(map(_DEFAULT_FOOTER.match, lines)) else None)


def update_observed_mode(previous: ObservedMode | None, capture: str, now: float) -> ObservedMode:
    """Update `previous` from `capture`, which shows the input box. Older versions do not name the default mode."""
    if name := parse_footer_mode(capture):
        return previous if previous and previous.name == name and previous.at else ObservedMode(name, now)
    return ObservedMode(get_narrowest_mode("default", previous.name if previous else None) or "default", 0)


def _find_mode_rows(rows: list[Row]) -> list[Row]:
    """Return the screen reader layout's footer row that names the permission mode, as a list of at most one row."""
    indexes = _find_mode_indexes(rows)
    input_index = _find_input_index(rows, indexes) or 0
    return [rows[index] for index in indexes if index < input_index][-1:]


def _find_mode_indexes(rows: list[Row]) -> list[int]:
    return [index for index, row in enumerate(rows) if patterns.SCREEN_READER_MODE.match(row.text)]


def _find_input_index(rows: list[Row], mode_indexes: list[int]) -> int | None:
    """Return the index of the input's first row: a `$` just below the footer, with no conversation after it."""
    for mode_index in reversed(mode_indexes):
        indexes = range(mode_index + 1, min(len(rows), mode_index + _MAX_FOOTER_ROWS))
        if top := next((index for index in indexes if patterns.SCREEN_READER_INPUT.match(rows[index].text)), None):
            is_last = not any(patterns.SCREEN_READER_ROLE.match(row.text) for row in rows[mode_index:])
            return top if is_last else None
    return None


def _parse_screen_reader_dialog(rows: list[Row], blocks: list[Block]) -> Screen:
    prompt_indexes = [index for index, row in enumerate(rows) if row.text.startswith("you: ")]
    start = prompt_indexes[-1] if prompt_indexes else 0
    # The limit menu is a slash command, and is drawn directly below its own prompt.
    is_command = rows[start].text.startswith("you: /")
    turn = build_last_turn(_split_blocks(rows[:start]) if is_command else blocks, has_color=False)
    return Screen(classify_dialog(join_rows(rows[start + 1 :]), is_command), turn=reduce_obscured_turn(turn))


def _parse_screen_reader_input(rows: list[Row], mode_index: int, top: int, cursor: Cursor) -> Screen:
    warning_indexes = range(max(0, mode_index - 4), mode_index)
    start = next((index for index in warning_indexes if rows[index].text.startswith("⚠")), mode_index)
    footer, cursor_lines = join_rows(rows[start:top]), get_lines_before_cursor(rows, range(top, len(rows)), cursor)
    if cursor and cursor_lines is None:
        return Screen()
    text = "\n".join(row.text for row in rows[top:])[1:].removeprefix("  ")
    box = InputBox(text, None if cursor_lines is None else "\n".join(cursor_lines)[1:].removeprefix("  "))
    if patterns.OTHER_FOOTER.search(footer):
        return Screen(Focus.OTHER_INPUT, box)
    turn = build_last_turn(_split_blocks(rows[:start]), has_color=False)
    return apply_hints(Screen(Focus.INPUT, box, turn=turn), footer, footer)


def _split_blocks(rows: list[Row]) -> list[Block]:
    blocks: list[Block] = []
    for row in rows:
        if block := _start_block(row):
            blocks.append(block)
        elif blocks:
            blocks[-1].lines.append(row.text)
    return [_reclassify_notice(block, blocks[:index], blocks[index + 1 :]) for index, block in enumerate(blocks)]


def _start_block(row: Row) -> Block | None:
    text = row.text
    if role := patterns.SCREEN_READER_ROLE.match(text):
        return Block(_KINDS_BY_ROLE.get(role[1] or role[2], BlockKind.ASSISTANT), row, [text[role.end() :]])
    if patterns.HEADER.match(text):
        return Block(BlockKind.HEADER, row)
    if patterns.SCREEN_READER_DONE.match(text) or patterns.SCREEN_READER_SPINNER.match(text):
        return Block(BlockKind.STATUS, row, [text])
    is_notice = any(
        parse(text) for parse in (patterns.MOD_OUTPUT.match, classify_banner, parse_notice, extract_agent_banner)
    )
    return Block(BlockKind.NOTICE, row, [text]) if is_notice else None


def _reclassify_notice(block: Block, preceding: list[Block], following: list[Block]) -> Block:
    """Return `block` as plain text if a command printed it or the turn then completed. Banners have no marker here."""
    follows_output = preceding and preceding[-1].kind is not BlockKind.PROMPT
    if block.kind is not BlockKind.NOTICE or not follows_output or extract_agent_banner(block.text):
        return block
    is_completed = any(patterns.SCREEN_READER_DONE.match(later.text) for later in following[:1])
    return replace(block, kind=BlockKind.PLAIN) if preceding[-1].kind is BlockKind.SHELL or is_completed else block
