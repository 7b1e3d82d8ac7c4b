"""Edits the marked block in a shell's rc file, and preserves every other byte.

A `content` of None stands for a file that does not exist. A `path` beside `content` is used only in error messages.
"""

import codecs
import re
from pathlib import Path

import msgspec

from claude_restarter.errors import RestarterError
from claude_restarter.formatting import UTF_16_BOMS, convert_to_utf8
from claude_restarter.system import files

BEGIN_MARKER = b"# >>> claude-restarter >>>"
END_MARKER = b"# <<< claude-restarter <<<"
# These comments in the block record the side effects of `install`, so that `uninstall` can revert them.
_ADDED_NEWLINE_COMMENT = b"# (The line above this block had no newline.)\n"
_CREATED_FILE_COMMENT = b"# (This file was created for this block.)\n"
_LINE = re.compile(rb"[^\n]*\n|[^\n]+")
_ALIAS = re.compile(rb"\s*alias\s+claude[= ]")
_POWERSHELL_ALIAS = re.compile(rb"(?im)^\s*(?:Set|New)-Alias\s+(?:-Name\s+)?claude\s")
_WRAPPER_ALIAS = re.compile(
    rb"\s*alias\s+claude=['\"]?(?!claude|command |env |nice |npx |bunx |caffeinate )[a-z][\w-]* [^;&|]*$"
)
_FUNCTION = re.compile(rb"\s*(?:(?i:function\s+(?:global:)?claude)(?![\w-])|claude\s*\(\s*\))")


class RcFileParts(msgspec.Struct, frozen=True):
    """An rc file split at its first block, without the markers. `after` excludes any later blocks."""

    before: bytes
    block: bytes | None
    after: bytes


def split_at_block(content: bytes, path: Path) -> RcFileParts:
    """Return the parts of `content`, converted from UTF-16 if necessary. Raise RestarterError for unpaired markers."""
    parts = [b""]  # Even indexes are outside a block, odd indexes inside.
    begin_line_number = None
    for line_number, line in enumerate(_LINE.findall(convert_to_utf8(content)), 1):
        marker = line.removeprefix(codecs.BOM_UTF8).strip()
        if marker == BEGIN_MARKER and begin_line_number:
            break
        if marker == END_MARKER and not begin_line_number:
            raise _build_marker_error(path, line_number, END_MARKER)
        if marker in (BEGIN_MARKER, END_MARKER):
            begin_line_number = line_number if marker == BEGIN_MARKER else None
            parts.append(b"")
        else:
            parts[-1] += line
    if begin_line_number:
        raise _build_marker_error(path, begin_line_number, BEGIN_MARKER)
    return RcFileParts(parts[0], parts[1] if len(parts) > 1 else None, b"".join(parts[2::2]))


def has_block(path: Path) -> bool:
    """Return whether the file at `path` contains the begin marker."""
    return BEGIN_MARKER in convert_to_utf8(files.read_file(path) or b"")


def wrap_in_markers(body: bytes) -> bytes:
    """Return `body`, which must end with a newline, between the marker lines."""
    return b"%s\n%s%s\n" % (BEGIN_MARKER, body, END_MARKER)


def insert_block(content: bytes | None, body: bytes, path: Path) -> bytes:
    """Return `content` with a block of `body`, which replaces the existing block or is appended."""
    return _restore_encoding(content, _insert_utf8_block(content and convert_to_utf8(content), body, path), path)


def remove_block(content: bytes | None, path: Path) -> bytes | None:
    """Return `content` without its blocks, or None if the file was created for the block and has nothing else."""
    parts = split_at_block(content or b"", path)
    if parts.block is None:
        return content
    if _ADDED_NEWLINE_COMMENT in parts.block and not parts.after:
        return _restore_encoding(content, parts.before.removesuffix(b"\n"), path)
    remainder = _restore_encoding(content, parts.before + parts.after, path)
    return None if not remainder and _CREATED_FILE_COMMENT in parts.block else remainder


def find_conflicting_definition(parts: RcFileParts, is_fish: bool) -> str | None:
    """Return a description of a `claude` alias or function in `parts` that overrides ours, or None if there is none.

    With `is_fish`, an alias is a function, and a function that is defined before the block is not a conflict.
    """
    if any(map(_FUNCTION.match, _LINE.findall((b"" if is_fish else parts.before) + parts.after))):
        return "defines its own claude function, which overrides ours"
    if _POWERSHELL_ALIAS.search(parts.before + parts.after):
        return "defines a claude alias, which shadows our function"
    later_aliases = [line for line in _LINE.findall(parts.after) if _ALIAS.match(line)]
    if any(is_fish or not re.search(rb"=['\"]?claude\b", line) for line in later_aliases):
        return "defines a claude alias below our block, which shadows our function"
    if not is_fish and any(map(_WRAPPER_ALIAS.match, _LINE.findall(parts.before))):
        return "defines a claude alias that starts another program"
    return None


def _insert_utf8_block(content: bytes | None, body: bytes, path: Path) -> bytes:
    parts = split_at_block(content or b"", path)
    if parts.block is not None:
        comments = [comment for comment in (_ADDED_NEWLINE_COMMENT, _CREATED_FILE_COMMENT) if comment in parts.block]
        return parts.before + wrap_in_markers(b"".join(comments) + body) + parts.after
    if content and not content.endswith(b"\n"):
        return content + b"\n" + wrap_in_markers(_ADDED_NEWLINE_COMMENT + body)
    return wrap_in_markers(_CREATED_FILE_COMMENT + body) if content is None else content + wrap_in_markers(body)


def _restore_encoding(old_content: bytes | None, new_content: bytes, path: Path) -> bytes:
    """Return `new_content`, converted from UTF-8 to UTF-16 if `old_content` has a UTF-16 byte order mark."""
    if old_content is None or (encoding := UTF_16_BOMS.get(old_content[:2])) is None:
        return new_content
    try:
        old_content.decode(encoding)
    except UnicodeDecodeError as error:
        raise RestarterError(f"could not edit {path}: it is not valid UTF-16 at byte {error.start}") from error
    return old_content[:2] + new_content.decode().encode(encoding)


def _build_marker_error(path: Path, line_number: int, marker: bytes) -> RestarterError:
    return RestarterError(
        f"could not edit {path}: line {line_number} has an unpaired `{marker.decode()}`; fix it manually"
    )
