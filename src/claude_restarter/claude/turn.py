"""Parsing of a pane capture into styled rows, conversation blocks and the state of the last turn.

A banner counts only by its position: the same text in an answer, a prompt or a tool's output is not a stop.
"""

import re
import unicodedata
from copy import replace
from enum import Enum, auto
from itertools import accumulate

from msgspec import Struct

from claude_restarter.claude import patterns
from claude_restarter.claude.banners import classify_banner, extract_agent_banner, parse_notice
from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.formatting import remove_whitespace

_ESCAPE_SEQUENCE = re.compile(
    r"\x1b\[([\d;:]*)m|\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)?|[\x0e\x0f\r\x1b]"
)
_SGR_PARAMETER = re.compile(r"[345]8;5;\d+|[345]8;2;\d+;\d+;\d+|[\d:]+")


class Style(Struct, frozen=True):
    """The text attributes that the parsers use."""

    color: str = ""
    is_dim: bool = False
    is_inverse: bool = False


class Row(Struct, frozen=True):
    """A row of a capture: its plain text, and its runs of text with one style each."""

    text: str
    runs: tuple[tuple[str, Style], ...]

    @property
    def indent(self) -> int:
        """The number of leading whitespace characters."""
        return len(self.text) - len(self.text.lstrip())

    def get_text_before(self, column: int) -> str:
        """Return the text to the left of the terminal column `column`."""
        text = self.text.ljust(column)
        widths = accumulate(
            2 if unicodedata.east_asian_width(character) in "WF" else unicodedata.category(character)[0] not in "MC"
            for character in text
        )
        return text[: sum(width <= column for width in widths)]

    def list_cells(self, start: int = 0) -> list[tuple[str, Style]]:
        """Return each non-whitespace character from index `start` on, with its style."""
        cells = [(character, style) for text, style in self.runs for character in text]
        return [cell for cell in cells[start:] if not cell[0].isspace()]


def split_rows(capture: str) -> list[Row]:
    """Split `capture`, the output of `tmux capture-pane -e`, into rows."""
    rows = []
    style = Style()  # tmux emits only style changes, so a style carries over to the next row.
    for line in capture.replace("\xa0", " ").split("\n"):
        runs = []
        parts = _ESCAPE_SEQUENCE.split(line)
        for text, parameters in zip(parts[::2], [*parts[1::2], None], strict=True):
            if text:
                runs.append((text, style))
            if parameters is not None:
                style = _apply_sgr(style, parameters)
        rows.append(Row("".join(parts[::2]).rstrip(), tuple(runs)))
    return rows


def _apply_sgr(style: Style, parameters: str) -> Style:
    color, is_dim, is_inverse = style.color, style.is_dim, style.is_inverse
    for code in _SGR_PARAMETER.findall(parameters) or ["0"]:
        if code in ("0", "00"):
            color, is_dim, is_inverse = "", False, False
        elif code in ("2", "22"):
            is_dim = code == "2"
        elif code in ("7", "27"):
            is_inverse = code == "7"
        elif code[0] in "39" and len(code) > 1:
            color = "" if code == "39" else code
    return Style(color, is_dim, is_inverse)


class LastTurn(Struct, frozen=True):
    """The last turn of the conversation, as shown on screen."""

    is_visible: bool = False
    is_cleared: bool = False  # The conversation is empty.
    has_spinner: bool = False
    is_answered: bool = False  # It contains a response or a tool call.
    prompt: str = ""
    text: str = ""  # The text after the prompt, without whitespace.
    last_text: str = ""  # The text of the last block.
    banner: str | None = None  # `last_text` if it reports a stop, or a subagent's banner.
    is_under_prompt: bool = False  # `banner` directly follows the prompt, where only Claude Code can draw it.
    auto_continue: AutoContinueState | None = None
    wrap_up_notice: str | None = None

    def contains_text(self, text: str) -> bool:
        """Return whether the turn contains the start of `text`. The screen can truncate a recorded banner."""
        return remove_whitespace(text)[:30] in self.text


class BlockKind(Enum):
    """The kind of a block in the conversation."""

    HEADER = auto()
    PROMPT = auto()
    SHELL = auto()
    ASSISTANT = auto()
    RESULT = auto()
    NOTICE = auto()
    STATUS = auto()
    PLAIN = auto()


_KINDS_BY_MARKER = {
    **dict.fromkeys("❯>", BlockKind.PROMPT),
    "!": BlockKind.SHELL,
    **dict.fromkeys("●⏺", BlockKind.ASSISTANT),
    "∷": BlockKind.NOTICE,
    **dict.fromkeys("·✢✳✶✻✽*", BlockKind.STATUS),
}
_TURN_START_KINDS = (BlockKind.HEADER, BlockKind.PROMPT, BlockKind.SHELL)


class Block(Struct, frozen=True):
    """A prompt, response, tool result or other unit of the conversation. `row` is its first row."""

    kind: BlockKind
    row: Row
    lines: list[str] = []

    @property
    def text(self) -> str:
        """The lines of the block, joined with spaces."""
        return " ".join(self.lines)


def parse_last_turn(rows: list[Row], has_color: bool) -> LastTurn:
    """Return the last turn in `rows`, the conversation in the standard layout."""
    return build_last_turn(_split_blocks(rows), has_color)


def build_last_turn(blocks: list[Block], has_color: bool) -> LastTurn:
    """Return the last turn in `blocks`, skipping local commands. `has_color` is false for a monochrome capture."""
    blocks = [block for block in blocks if not patterns.MOD_OUTPUT.match(block.row.text)]
    has_spinner = _has_spinner(blocks)
    notices: list[Block] = []
    while blocks:
        start = max((index for index, block in enumerate(blocks) if block.kind in _TURN_START_KINDS), default=0)
        blocks, turn_blocks = blocks[:start], blocks[start:]
        first = turn_blocks[0]
        is_clear_command = first.kind is BlockKind.PROMPT and patterns.CLEAR_COMMAND.match(first.text)
        if first.kind is BlockKind.HEADER or is_clear_command:
            return LastTurn(is_visible=True, is_cleared=True, has_spinner=has_spinner)
        parsed_turn = _parse_turn(turn_blocks + notices, has_color, has_spinner)
        if _is_turn(first, parsed_turn):
            return parsed_turn
        # A local command is not a turn, but the limit menu is such a command and can leave a notice.
        notices = [block for block in turn_blocks if parse_notice(block.text)] + notices
    return LastTurn()


def _has_spinner(blocks: list[Block]) -> bool:
    last = next((block for block in reversed(blocks) if block.kind not in (BlockKind.RESULT, BlockKind.PLAIN)), None)
    return last is not None and last.kind is BlockKind.STATUS and bool(patterns.SPINNER.search(last.text))


def _is_turn(first: Block, parsed_turn: LastTurn) -> bool:
    """Return False for a local command. That includes a failed /compact, which "continue" would not repeat."""
    is_local = first.kind is not BlockKind.PROMPT or first.text.startswith("/")
    is_stopped = parsed_turn.banner is not None and not first.text.startswith("/compact")
    return not is_local or parsed_turn.has_spinner or parsed_turn.is_answered or is_stopped


def _split_blocks(rows: list[Row]) -> list[Block]:
    blocks: list[Block] = []
    hanging_indent = None  # The indent at which a row continues the previous block.
    for row in rows:
        is_in_answer = bool(blocks) and blocks[-1].kind is BlockKind.ASSISTANT
        if not row.text:
            hanging_indent = 2 if is_in_answer else None
        elif patterns.HEADER.match(row.text) and not (is_in_answer and hanging_indent):
            blocks.append(Block(BlockKind.HEADER, row))
            hanging_indent = None
        elif row.indent == hanging_indent and not row.text.startswith("  ⎿"):
            blocks[-1].lines.append(row.text.strip())
        elif row.indent in (0, 2):
            blocks.append(_start_block(row, rows, is_first=not blocks))
            hanging_indent = 5 if blocks[-1].kind is BlockKind.RESULT else 2
    return blocks


def _start_block(row: Row, rows: list[Row], is_first: bool) -> Block:
    text = row.text.strip()
    if row.indent and text[0] == "⎿":
        return Block(BlockKind.RESULT, row, [text[1:].strip()])
    if row.indent:
        # Leading indented rows that are too many for a hint are the end of an answer that is taller than the pane.
        is_answer = is_first and sum(other.indent == 2 for other in rows) > 2
        return Block(BlockKind.ASSISTANT if is_answer else BlockKind.PLAIN, row, [text])
    has_marker = text[1:2] == " " and not patterns.SURVEY.match(text, 2)
    kind = _KINDS_BY_MARKER.get(text[0], BlockKind.PLAIN) if has_marker else BlockKind.PLAIN
    if kind is BlockKind.ASSISTANT and _is_single_color(row):
        kind = BlockKind.STATUS if patterns.STATIC_SPINNER.match(text) else BlockKind.NOTICE
    return Block(kind, row, [text[2:]])


def _parse_turn(blocks: list[Block], has_color: bool, has_spinner: bool) -> LastTurn:
    prompt = blocks[0].text if blocks[0].kind in _TURN_START_KINDS else ""
    text = remove_whitespace("".join(block.text for block in blocks[bool(prompt) :]))
    turn = LastTurn(is_visible=True, has_spinner=has_spinner, prompt=remove_whitespace(prompt), text=text)
    agent_failure = None
    for previous, block in zip([None, *blocks], blocks, strict=False):
        if block.kind in (BlockKind.ASSISTANT, BlockKind.RESULT, BlockKind.NOTICE):
            turn = _apply_block(turn, block, previous, has_color)
            agent_failure = extract_agent_banner(block.text) or agent_failure
    return replace(turn, banner=turn.banner or agent_failure)


def _apply_block(turn: LastTurn, block: Block, previous: Block | None, has_color: bool) -> LastTurn:
    """Return `turn` updated with `block`, which follows `previous`."""
    text, notice = block.text, parse_notice(block.text)
    if notice and (turn.banner or block.kind is BlockKind.NOTICE):
        banner = turn.banner or (text if notice is AutoContinueState.COUNTING else None)
        return replace(turn, auto_continue=notice, banner=banner)
    if block.kind is BlockKind.NOTICE and patterns.WRAPPING_UP.match(text):
        return replace(turn, wrap_up_notice=text)
    if classify_banner(text) and _is_banner_position(block, previous, has_color):
        is_under_prompt = previous is not None and previous.kind is BlockKind.PROMPT and not turn.prompt.startswith("/")
        return replace(turn, last_text=text, banner=text, is_under_prompt=is_under_prompt, auto_continue=None)
    if block.kind is BlockKind.ASSISTANT:
        turn = replace(turn, is_answered=True)
    elif turn.banner:  # Only model output clears a banner; a notice or a hint does not.
        return turn
    return replace(turn, last_text=text, banner=None, is_under_prompt=False, auto_continue=None)


def _is_banner_position(block: Block, previous: Block | None, has_color: bool) -> bool:
    """Return whether `block` can be a banner, as opposed to the same text in an answer or in a command's output."""
    if block.kind is not BlockKind.RESULT:
        return block.kind is BlockKind.NOTICE
    if previous and previous.kind is BlockKind.PROMPT:
        return True
    # The first result under a command or a tool call is its output.
    is_tool_call = previous and previous.kind is BlockKind.ASSISTANT and patterns.TOOL_CALL.match(previous.text)
    if is_tool_call or (previous and previous.kind is BlockKind.SHELL):
        return False
    return not has_color or any(style.color for _, style in block.row.list_cells()[1:2])


def _is_single_color(row: Row) -> bool:
    """Return whether the bullet and the text of `row` have the same color, which is not the case in an answer."""
    colors = {style.color for _, style in row.list_cells()[:2]}
    return len(colors) == 1 and "" not in colors
