"""`then --edit`: show a queue as plain text in the user's editor, and merge the result with what changed meanwhile."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import replace
from datetime import datetime
from pathlib import Path

import click

from claude_restarter import paths
from claude_restarter.cli import validation
from claude_restarter.cli.parsing import parse_due_time
from claude_restarter.cli.validation import InvalidInputError, validate_message
from claude_restarter.errors import RestarterError
from claude_restarter.formatting import convert_to_utf8, escape_unprintable
from claude_restarter.monitor.discovery import notify_monitors
from claude_restarter.monitor.views import SessionView
from claude_restarter.policy.state import QueuedMessage
from claude_restarter.store import messages
from claude_restarter.store.database import StoreError
from claude_restarter.system import files
from claude_restarter.system.console import get_local_zone

SEND_TIMEOUT_SECONDS = 5  # A message that was claimed has left the queue within this time, unless it failed.
MAX_FILE_BYTES = 8 << 20
HEADER = """\
# One message on each line, in order. Reword, move, add or delete them, then save and exit.
# Before a message:  --at TIME     it is not sent earlier
#                    --if COMMAND  it is sent only if this succeeds
# A line that starts with | continues the one above. A leading \\ makes the rest of a line plain text.
"""
_PRECONDITION = re.compile(r"--(at|if)(?:[ =\t]+|$)(.*)", re.DOTALL)
_SPECIAL_PREFIXES = ("#", "|", "\\", "--")


def edit_queue(view: SessionView) -> SessionView:
    """Let the user edit the queue of `view`. Return `view` with the conversation that has the queue afterward."""
    assert view.conversation_id
    with _hold_queue(view.conversation_id) as hold_name:
        original = _wait_for_settled_queue(view.conversation_id)
        path = messages.get_editor_lock_path(hold_name).with_suffix(".txt")
        now = time.time()
        shown = [replace(each, due_at=each.due_at if (each.due_at or 0) > now else None) for each in original]
        files.write_atomically(path, os.fsencode(format_queue_file(shown, _format_time)))
        edited = _run_editor(path, view, original)
        try:
            conversation_id = messages.edit_queue(hold_name, lambda current: merge_queues(original, edited, current))
        except RestarterError as error:
            raise RestarterError(f"{error}; your version is kept in {path}") from error
        files.remove_file(path)
    return replace(view, conversation_id=conversation_id)


@contextmanager
def _hold_queue(conversation_id: str) -> Iterator[str]:
    """Yield the name of a hold that lasts while this process is inside the block."""
    for held_id, name in messages.load_holds():
        if held_id == conversation_id and files.is_locked(messages.get_editor_lock_path(name)):
            raise RestarterError("nothing was changed: the queue is open in another editor")
    hold_name = f"queue-{os.urandom(4).hex()}"
    paths.make_private_directory(paths.get_conversation_lock_directory())
    try:
        with files.Lock(messages.get_editor_lock_path(hold_name)):
            messages.add_hold(conversation_id, hold_name)
            notify_monitors(conversation_id)
            yield hold_name
    finally:
        with suppress(StoreError):
            messages.remove_hold(conversation_id, hold_name)
        notify_monitors(conversation_id)


def _wait_for_settled_queue(conversation_id: str) -> tuple[QueuedMessage, ...]:
    """Return the queue once it has no message that is just being sent."""
    while True:
        queue = messages.load_queue(conversation_id)
        if not any(0 <= time.time() - (each.claimed_at or 0) < SEND_TIMEOUT_SECONDS for each in queue):
            return queue
        time.sleep(0.1)


def _run_editor(path: Path, view: SessionView, original: tuple[QueuedMessage, ...]) -> list[QueuedMessage]:
    """Return the messages in `path` after the editor has exited. On a terminal, a mistake can be corrected."""
    while True:
        try:
            click.edit(filename=str(path))
        except click.ClickException as error:
            raise RestarterError(f"the queue is unchanged, as the editor failed; the file is kept in {path}") from error
        try:
            return _read_messages(path, view, original)
        except (ValueError, OSError, InvalidInputError) as error:
            problem = f"{path}: {getattr(error, 'problem', None) or getattr(error, 'strerror', None) or error}"
        if not (sys.stdin.isatty() and click.confirm(f"{escape_unprintable(problem)}\nEdit it again?", True, err=True)):
            raise RestarterError(
                f"the queue continues unchanged; `then --pause` holds it. Your version is kept in {problem}"
            )


def _read_messages(path: Path, view: SessionView, original: tuple[QueuedMessage, ...]) -> list[QueuedMessage]:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES or b"\0" in (data := convert_to_utf8(data)):
        raise ValueError(f"it is no text file of at most {MAX_FILE_BYTES >> 20} MB")
    shown_times = {_format_time(each.due_at): each.due_at for each in original if each.due_at}  # They may have passed.

    def parse_time(text: str) -> float:
        due_time = shown_times.get(text) or parse_due_time(text.strip("'\""))
        config_dir = view.record.config_dir if view.record else None
        return validation.resolve_due_time(due_time, config_dir, view.conversation_id) or 0

    # With the time of the oldest, a new message does not end a pause after an interrupted turn.
    queued_at = min((each.queued_at for each in original), default=time.time())
    edited = parse_queue_file(data.decode("utf-8-sig", "surrogateescape"), parse_time, queued_at)
    for check in {each.check for each in edited} - {each.check for each in original}:
        if check:
            validation.validate_check(check)
    if view.record:
        validation.validate_commands(
            list({each.text for each in edited} - {each.text for each in original}), view.record
        )
    return edited


def _format_time(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, get_local_zone()):%Y-%m-%d %H:%M:%S}".removesuffix(":00")


class QueueSyntaxError(ValueError):
    """The line `line_number` of a queue's text has `problem`."""

    def __init__(self, line_number: int, problem: str) -> None:
        super().__init__(f"line {line_number}: {problem}")


def format_queue_file(queue: Sequence[QueuedMessage], format_time: Callable[[float], str]) -> str:
    """Return the text for `queue`."""
    blocks = []
    for message in queue:
        entries = [f"--at {format_time(message.due_at)}"] if message.due_at else []
        entries += [f"--if {message.check}"] if message.check else []
        entries.append("\\" * message.text.startswith(_SPECIAL_PREFIXES) + message.text)
        blocks.append("".join(entry.replace("\n", "\n| ") + "\n" for entry in entries))
    return "\n".join([HEADER, *blocks])


def parse_queue_file(text: str, parse_time: Callable[[str], float], queued_at: float) -> list[QueuedMessage]:
    """Return the messages in `text`, with new IDs. Raise `QueueSyntaxError`.

    The preconditions of a deleted message apply to the next one, so that deleting a line never removes a check.
    """
    queue, due_at, check = list[QueuedMessage](), 0.0, None
    for line_number, entry in _join_continuations(text):
        try:
            if (match := _PRECONDITION.fullmatch(entry)) is None:
                message_text = _parse_message(entry)
                queue.append(QueuedMessage(os.urandom(4).hex(), message_text, queued_at, due_at or None, check=check))
                due_at, check = 0, None
            elif not (value := match[2].strip()):
                raise ValueError(f"--{match[1]} has no value")
            elif match[1] == "at":
                due_at = max(due_at, parse_time(value))
            elif check in (None, value):
                check = value
            else:
                raise ValueError("a message can have only one --if; combine them into one command")
        except (ValueError, OverflowError) as error:
            raise QueueSyntaxError(line_number, f"{entry[:40]!r}: {error}") from error
        except InvalidInputError as error:
            raise QueueSyntaxError(line_number, error.problem) from error
    return queue


def merge_queues(
    original: Sequence[QueuedMessage], edited: Sequence[QueuedMessage], current: Sequence[QueuedMessage]
) -> list[QueuedMessage]:
    """Return `edited` without what was sent or removed since `original`, and with what was queued since."""
    original_ids, current_by_id = {each.id for each in original}, {each.id: each for each in current}
    unmatched, kept = list(original), list[QueuedMessage]()
    for message in edited:
        if (source := next((each for each in unmatched if each.text == message.text), None)) is None:
            # Messages with the same `queued_at` share a check: see `store.messages.remove_messages`.
            siblings = [each for each in original if each.check and each.check == message.check] or kept[-1:]
            kept.append(replace(message, queued_at=siblings[0].queued_at) if siblings else message)
            continue
        unmatched.remove(source)
        if stored := current_by_id.get(source.id):
            # With another ID, a check that has failed or is running starts afresh.
            message_id = stored.id if message.check == source.check else message.id
            check = stored.check if message.check == source.check else message.check
            kept.append(replace(stored, id=message_id, due_at=message.due_at, check=check))
    first_index = next((index for index, each in enumerate(current) if each.id in original_ids), 0)
    appended = [each for each in current[first_index:] if each.id not in original_ids]
    return [*current[:first_index], *kept, *appended]


def _parse_message(entry: str) -> str:
    if entry.startswith("--"):
        raise ValueError("only --at and --if can start with --; for a message, put \\ before it")
    return validate_message(entry.removeprefix("\\"))


def _join_continuations(text: str) -> list[tuple[int, str]]:
    """Return each entry with the number of its first line."""
    entries, can_continue = list[tuple[int, str]](), False
    for line_number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        line = line.lstrip()
        if line.startswith("|") and can_continue:
            entries[-1] = entries[-1][0], f"{entries[-1][1]}\n{line[1:].removeprefix(' ')}"
        elif line.startswith("|"):
            raise QueueSyntaxError(line_number, "it starts with |, but the line above is no message")
        elif can_continue := bool(line) and not line.startswith("#"):
            entries.append((line_number, line))
    return entries
