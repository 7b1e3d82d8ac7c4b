"""The files and the pipe between a monitor and the mod in its Claude Code. `plugin/register.ts` is the other end.

They are in a private directory outside the state directory, whose location the mod could not compute.

- `PID@TICKS.N.pipe` carries commands as lines of JSON. It has a reader only while the mod is loaded.
- `CONVERSATION.json` is the mod's report.
- `CONVERSATION.commands` lists the slash commands: on request, and after each turn of a `run`.
- `CONVERSATION.pending` has the mod start a monitor when that conversation is opened.
"""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from claude_restarter import paths
from claude_restarter.claude.messages import CommandSources, get_command_name
from claude_restarter.errors import RestarterError
from claude_restarter.monitor.claude_processes import ClaudeProcess
from claude_restarter.system import files, processes
from claude_restarter.system.polling import write_pipe

SUBMIT_TIMEOUT_SECONDS = 3  # The mod declines a message that it reads later than this, as after a hang.
ACCEPT_TIMEOUT_SECONDS = 10
LIST_TIMEOUT_SECONDS = 2
_START_TOLERANCE_SECONDS = 2


class ModReport(Struct, frozen=True, rename="camel"):
    """What the mod last reported about a conversation."""

    rewound_at: float = 0  # When /rewind removed the end of the conversation, which leaves no trace in other files.
    paused_at: float = 0  # When the mod ended a turn for the reserve, which leaves no trace either.
    menu_opened_at: float = 0  # When the limit menu opened, while it is open.
    accepted_id: str | None = None  # Of the last message that the mod read. A queued one is not submitted without this.
    accepted_at: float = 0
    declined_id: str | None = None  # Of a message that could not be submitted at once, and never will be.
    successor_id: str | None = None  # The conversation that `claude -p /clear` has begun.
    dropped_at: float = 0  # When a hook refused a message that was submitted.


class Submission(Struct, frozen=True):
    """A message that was handed to the mod."""

    id: str
    conversation_id: str
    is_resume: bool
    at: float  # A monotonic time.

    def is_undelivered(self, report: ModReport) -> bool:
        """Return whether it is certain from `report` that the mod has not submitted the message, and never will."""
        is_unread = report.accepted_id != self.id and time.monotonic() > self.at + ACCEPT_TIMEOUT_SECONDS
        return report.declined_id == self.id or (is_unread and not self.is_resume)


class ModFooter:
    """The line that the mod shows in Claude Code's footer."""

    def __init__(self) -> None:
        self._displayed: tuple[Path | None, str] | None = None  # None while an earlier monitor's text may be shown.

    def show_text(self, pid: int | None, text: str) -> None:
        """Show `text` in the Claude Code `pid`, or remove the line if `text` is empty."""
        if not text and self._displayed and not self._displayed[1]:
            return
        expected = find_pipe(pid), text
        if expected != self._displayed and expected[0]:
            _write_command(expected[0], {"type": "status", "text": text})
        self._displayed = expected


def find_pipe(pid: int | None) -> Path | None:
    """Return the pipe on which the mod of the Claude Code `pid` listens, or None."""
    if pid is None:
        return None
    directory, prefix = paths.get_mod_directory(), _get_pipe_prefix(pid)
    candidates = (directory / name for name in files.list_names(directory) if name.startswith(prefix))
    return next((path for path in candidates if write_pipe(path, b"")), None)


def build_pipe_path(pid: int) -> Path:
    """Return the pipe on which this process listens for the Claude Code `pid`, as `listen.sh` names its own."""
    return paths.get_mod_directory() / f"{_get_pipe_prefix(pid)}{os.getpid()}.pipe"


def is_loaded(process: ClaudeProcess) -> bool:
    """Return whether the mod runs in `process`. On Windows it listens only on demand, and reports its start instead."""
    reported_at = files.get_modification_time(get_report_path(process.conversation_id)) or 0
    has_reported = sys.platform == "win32" and reported_at > process.started_at - _START_TOLERANCE_SECONDS
    return has_reported or find_pipe(process.pid) is not None


def submit_message(process: ClaudeProcess, text: str, is_resume: bool) -> Submission | None:
    """Have the mod of `process` submit `text`. Return None if the mod does not listen."""
    command_id, pipe = os.urandom(4).hex(), find_pipe(process.pid)
    command: dict[str, object] = {
        "type": "submit",
        "id": command_id,
        "text": text,
        "commandName": get_command_name(text),
        "conversationId": process.conversation_id,
        "isResume": is_resume,
        "expiresAt": time.time() + SUBMIT_TIMEOUT_SECONDS,
    }
    submission = Submission(command_id, process.conversation_id, is_resume, time.monotonic())
    return submission if pipe and _write_command(pipe, command) else None


def request_commands(process: ClaudeProcess) -> CommandSources | None:
    """Have the mod of `process` list its slash commands. Return None if it does not answer."""
    with suppress(OSError):
        files.remove_file(_get_commands_path(process.conversation_id))
        pipe, deadline = find_pipe(process.pid), time.monotonic() + LIST_TIMEOUT_SECONDS
        is_requested = pipe is not None and _write_command(pipe, {"type": "list"})
        while is_requested and time.monotonic() < deadline:
            time.sleep(0.005)
            if sources := read_commands(process.conversation_id):
                return sources
    return None


def read_commands(conversation_id: str) -> CommandSources | None:
    """Return the slash commands that the mod last listed for `conversation_id`, or None."""
    with suppress(RestarterError):
        return files.read_json_object(_get_commands_path(conversation_id)) or None
    return None


def get_report_path(conversation_id: str) -> Path:
    """Return the file that holds the `ModReport` for `conversation_id`."""
    return paths.get_mod_directory() / f"{conversation_id}.json"


def read_report(conversation_id: str) -> ModReport:
    """Return the report for `conversation_id`; an empty one if it is missing or is being written."""
    with suppress(RestarterError, msgspec.ValidationError):
        return msgspec.convert(files.read_json_object(get_report_path(conversation_id)), ModReport)
    return ModReport()


def set_pending_marker(conversation_id: str, is_pending: bool) -> None:
    """Create or remove the marker that says that `conversation_id` has a wait or a queue, or is a `run`."""
    path = paths.get_mod_directory() / f"{conversation_id}.pending"
    with suppress(OSError):  # Without the plugin there is no such directory.
        path.touch(0o600) if is_pending else files.remove_file(path)


def prune_files(max_age_seconds: float, kept_conversation_ids: set[str]) -> None:
    """Delete the files older than `max_age_seconds`, except live pipes and those of `kept_conversation_ids`."""
    directory = paths.get_mod_directory()
    for path in (directory / name for name in files.list_names(directory)):
        is_expired = path.stem not in kept_conversation_ids and files.is_older_than(path, max_age_seconds)
        if is_expired and not (path.suffix == ".pipe" and write_pipe(path, b"")):
            with suppress(OSError):
                path.unlink()


def _get_commands_path(conversation_id: str) -> Path:
    return paths.get_mod_directory() / f"{conversation_id}.commands"


def _get_pipe_prefix(pid: int) -> str:
    return f"{processes.get_innermost_pid(pid)}@{processes.get_start_ticks(pid) or ''}."


def _write_command(pipe: Path, command: dict[str, object]) -> bool:
    """The first newline ends what a monitor that was killed in a write may have left."""
    return write_pipe(pipe, f"\n{json.dumps(command)}\n".encode())
