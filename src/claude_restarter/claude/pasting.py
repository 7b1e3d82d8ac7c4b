"""Splitting and encoding of a message as pastes that Claude Code treats as typed text."""

import textwrap
import unicodedata

from claude_restarter.claude import patterns
from claude_restarter.claude.messages import normalize_text, sanitize_message

_MAX_PASTE_LENGTH = 499  # A longer or multi-line paste reaches the model as an attachment.
_TAIL_LENGTH = 8  # Reserved in each paste for the tail, which is usually two characters.
_SHORT_PANE_HEIGHT = 10  # At this height or less, any paste with a newline also becomes an attachment.


def split_message(message: str, pane_height: int, pane_width: int) -> tuple[tuple[str, ...], str]:
    """Split `message` into pastes that Claude Code treats as typed text, and return them with the trailing text.

    That tail is empty unless `message` may scroll the input box. The policy uses it to read back a scrolled message.
    """
    text = sanitize_message(message if pane_height > _SHORT_PANE_HEIGHT else " ".join(message.splitlines()))
    # A leading space stops `!` from starting shell mode. A trailing space closes completion lists, which would consume
    # Enter, and stops a backslash from escaping Enter. Claude Code trims both spaces.
    text = f"{'' if text[:1].isalnum() else ' '}{text} "
    box_height, row_width = max(3, (pane_height - 1) // 2 - 5), max(1, pane_width - 4)
    if _count_rows(text, row_width) <= box_height:
        return _split_lines(text, _MAX_PASTE_LENGTH), ""
    # Two wrapped rows hold at least `row_width` cells, and a character that is not ASCII can take two cells.
    cell_count = (box_height - 1) // 2 * row_width - _TAIL_LENGTH
    paste_length = max(1, min(_MAX_PASTE_LENGTH - _TAIL_LENGTH, cell_count // (1 if text.isascii() else 2)))
    tail_index = _find_tail_index(text)
    return _split_lines(text[:tail_index], paste_length), text[tail_index:]


def split_graphemes(text: str) -> list[str]:
    """Split `text` into grapheme clusters, the unit of cursor movement."""
    return list(map(str, unicodedata.iter_graphemes(text)))


def _count_rows(text: str, row_width: int) -> int:
    """Return an upper bound for the number of rows that `text` occupies in the input box."""
    widths = [(line, row_width if line.isascii() else max(1, row_width // 2)) for line in text.splitlines()]
    return sum(len(textwrap.wrap(line, width, break_on_hyphens=False)) or 1 for line, width in widths)


def _split_lines(text: str, paste_length: int) -> tuple[str, ...]:
    lines = text.splitlines(keepends=True)
    return tuple(line[index : index + paste_length] for line in lines for index in range(0, len(line), paste_length))


def _find_tail_index(text: str) -> int:
    """Return the last cursor index in `text` at which Enter submits and the following text can be read back."""
    index = len(text)
    for grapheme in reversed(split_graphemes(text)[1:]):
        index -= len(grapheme)
        consumes_enter = text[index - 1] == "\\" or patterns.COMPLETION_TRIGGER.search(
            text, max(0, index - 500), index + 1
        )
        if normalize_text(text[index:].partition("\n")[0]) and not consumes_enter:
            break
    return index


def encode_paste(chunk: str) -> str:
    """Encode `chunk` as a bracketed paste, which is text even in vim's normal mode (the screen omits that mode)."""
    return f"\x1b[200~{chunk}\x1b[201~"
