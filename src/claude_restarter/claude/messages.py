"""Messages and slash commands: which may be sent, and how they appear on screen and in the transcript."""

import re
import unicodedata
import zlib
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from msgspec import Struct

from claude_restarter.claude.stops import Stop
from claude_restarter.formatting import escape_unprintable

MAX_MESSAGE_LENGTH = 10_000
_EXIT_COMMANDS = ("exit", "quit", ":q", ":q!", ":wq", ":wq!")
# The exceptions that parsing a JSON record with an unexpected schema can raise.
MALFORMED_RECORD_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
type CommandSources = Mapping[str, str]  # The source of each command that Claude Code lists, by name.

CLEAR, COMPACT = "clear", "compact"
COMPACTION_ERROR_PREFIX = "Error during compaction: "
BUILT_IN_SOURCE = "builtin"
# Used only where no running Claude Code can list its commands.
COMMON_BUILT_INS = dict.fromkeys(
    (
        "add-dir", "agents", "background", "branch", "btw", "bug", "cd", "config", "context", "copy", "doctor",
        "effort", "exit", "export", "fast", "feedback", "fork", "help", "hooks", "ide", "init", "login", "logout",
        "loop", "mcp", "memory", "model", "permissions", "plan", "plugin", "quit", "rate-limit-options",
        "reload-plugins", "rename", "resume", "rewind", "sandbox", "status", "tasks", "theme", "upgrade", "usage",
    ),
    BUILT_IN_SOURCE,
)  # fmt: skip
_RECORD = re.compile(r"<command-name>(/\S+)</command-name>(?:.*?<command-args>(.*)</command-args>)?", re.DOTALL)


def find_message_problem(message: str) -> str | None:
    """Return the reason why `message` cannot be sent, or None if it is valid."""
    if not message.strip():
        return "is empty"
    if get_command_name(message) == "":
        return "starts with a / that names no command"
    if len(message) > MAX_MESSAGE_LENGTH:
        return f"is longer than {MAX_MESSAGE_LENGTH:,} characters"
    if any(unicodedata.category(char) == "Cs" for char in message):
        return "is not valid UTF-8"
    if message.strip().lower() in _EXIT_COMMANDS:
        return f"is {message.strip()!r}, which would exit Claude Code (add another word)"
    return None


def find_prompt_problem(message: str) -> str | None:
    """Return the reason why `message` cannot be typed as a prompt, or None if it can."""
    if get_command_name(message) is not None:
        return "starts with /, which Claude Code would run as a command (put a word before it)"
    return find_message_problem(message)


def get_command_name(message: str) -> str | None:
    """Return the name of the slash command that `message` runs; None for a prompt, which may start with a path."""
    first_word = "".join(message.split(maxsplit=1)[:1])
    return first_word[1:] if first_word.startswith("/") and "/" not in first_word[1:] else None


def sanitize_message(message: str) -> str:
    """Return `message` without control characters, which would act as keystrokes."""
    return "\n".join(escape_unprintable(line.replace("\t", "    ")) for line in message.strip().splitlines())


def normalize_text(text: str) -> str:
    """Reduce `text` to a form that is independent of line wrapping and of how a terminal stores emoji and accents."""
    decomposed = unicodedata.normalize("NFKD", text)
    return "".join(char for char in decomposed if "!" <= char <= "~" or unicodedata.category(char)[0] in "LNP")


def hash_text(text: str) -> int:
    """Return a checksum of the start of `text`, for matching a message with a prompt in the transcript."""
    return zlib.crc32("".join(text[:2000].split())[:200].encode(errors="replace"))


def get_content_text(content: Any) -> str:
    """Return the text of a message's `content`, which is a string or a list of blocks."""
    if isinstance(content, str):
        return content
    return "\n".join(block["text"] for block in content if block["type"] == "text")


class CommandOutcome(Enum):
    """The result of a slash command that started no turn."""

    SUCCEEDED = auto()
    FAILED = auto()
    REFUSED = auto()  # It was not run, because it may not be queued.


class CommandResult(Struct, frozen=True):
    """How the slash command `name` ended, at the Unix time `at`. `stop` is the limit or API error that made it fail."""

    name: str | None
    outcome: CommandOutcome
    at: float
    stop: Stop | None = None


def find_refusal(name: str, sources: CommandSources) -> str | None:
    """Return why the command `name` may not be queued in a session that has the commands `sources`, or None."""
    if name not in sources:
        return f"Claude Code has no command /{name} in that session; to send it as text, put a word before it"
    if (name, sources[name]) == ("then", "plugin"):
        return "/then queues a message itself; queue that message instead"
    if sources[name] == BUILT_IN_SOURCE and name not in (CLEAR, COMPACT):
        return (
            f"/{name} is built in, and such a command can open a dialog or change your settings;"
            " only /compact, /clear and your own commands and skills can be queued"
        )
    return None


def parse_command_record(text: str) -> str | None:
    """Return the command, as it is typed, that the text of a transcript record stands for; None if it is no command."""
    match = _RECORD.search(text) if text.startswith("<command-") else None
    return match and f"{match[1]} {match[2] or ''}".strip()
