"""Each conversation's queue of messages: the user's text, which is stored only until it is sent."""

import json
import os
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable
from copy import replace
from pathlib import Path

import msgspec
from msgspec import Struct

from claude_restarter import paths
from claude_restarter.errors import RestarterError
from claude_restarter.policy.state import QueuedMessage
from claude_restarter.store.database import StoreError, encode_json, open_transaction

MAX_QUEUE_LENGTH = 100
PAUSE_HOLD = "pause"  # Any other hold is the name of the lock that an open editor holds.
# A monitor that was killed while it typed has left a copy of the message in its row of `sessions`.
ERASE_CHECKPOINT_TEXT = (
    "data = json_replace(data, '$.input_checkpoint.own_text', '', '$.input_checkpoint.own_tail', '')"
)


class Claim(Struct, frozen=True):
    """The right to send `message`, which was read from the queue of `conversation_id`, at the Unix time `at`."""

    conversation_id: str
    message: QueuedMessage
    at: float


def load_queue(conversation_id: str) -> tuple[QueuedMessage, ...]:
    """Return the messages of `conversation_id` in order. Raise `StoreError` if one is damaged."""
    with open_transaction() as connection:
        return _read_queue(connection, conversation_id)


def load_queue_lengths() -> dict[str, int]:
    """Return the number of messages of each conversation that has any."""
    with open_transaction() as connection:
        return count_messages(connection)


def create_messages(texts: list[str], due_at: float | None = None, check: str | None = None) -> list[QueuedMessage]:
    """Return new messages that are not sent before `due_at`. `check` runs before the first."""
    now = time.time()
    return [
        QueuedMessage(os.urandom(4).hex(), text, now, due_at, check=None if index else check)
        for index, text in enumerate(texts)
    ]


def add_messages(
    conversation_id: str, new_messages: list[QueuedMessage], is_first: bool = False, hold: str | None = None
) -> None:
    """Queue all of `new_messages` and add `hold`, or neither. They go last or, if `is_first`, first."""
    with open_transaction(write=True) as connection:
        if hold:
            connection.execute("INSERT OR IGNORE INTO queue_holds VALUES (?, ?)", (conversation_id, hold))
        queue = _read_queue(connection, conversation_id)
        _write_queue(connection, conversation_id, [*new_messages, *queue] if is_first else [*queue, *new_messages])


def remove_messages(conversation_id: str, message_ids: Collection[str]) -> None:
    """Remove `message_ids` from the queue. A removed check still guards the messages that were queued with it."""
    with open_transaction(write=True) as connection:
        remaining, removed_checks = [], dict[float, str | None]()
        for message in _read_queue(connection, conversation_id):
            check = message.check or removed_checks.pop(message.queued_at, None)
            if message.id in message_ids:
                removed_checks[message.queued_at] = check
            else:
                remaining.append(replace(message, check=check))
        _write_queue(connection, conversation_id, remaining)
        _erase_checkpoints(connection, conversation_id)


def clear_queue(conversation_id: str) -> None:
    """Remove all messages of `conversation_id`, damaged ones too, and its pause."""
    with open_transaction(write=True) as connection:
        _write_queue(connection, conversation_id, [])
        _delete_hold(connection, conversation_id, PAUSE_HOLD)
        _erase_checkpoints(connection, conversation_id)


def edit_queue(hold_name: str, transform: Callable[[tuple[QueuedMessage, ...]], list[QueuedMessage]]) -> str:
    """Replace the queue that has the hold `hold_name` with the result of `transform`. Return its conversation's ID."""
    with open_transaction(write=True) as connection:
        row = connection.execute("SELECT conversation_id FROM queue_holds WHERE name = ?", [hold_name]).fetchone()
        if row is None:
            raise StoreError("the queue is no longer in the database")
        _write_queue(connection, row[0], transform(_read_queue(connection, row[0])))
        _erase_checkpoints(connection, row[0])
    return str(row[0])


def move_queue(source_id: str, destination_id: str, delivered_ids: Collection[str] = (), is_first: bool = True) -> None:
    """Move the holds and messages of `source_id`, except `delivered_ids`, before or after those of `destination_id`."""
    with open_transaction(write=True) as connection:
        delete_messages(connection, source_id, delivered_ids)
        (offset,) = connection.execute("SELECT max(position) - min(position) + 1 FROM messages").fetchone()
        connection.execute(
            "UPDATE messages SET conversation_id = ?, position = position - ? WHERE conversation_id = ?",
            (destination_id, offset if is_first else -offset, source_id),
        )
        update = "UPDATE OR REPLACE queue_holds SET conversation_id = ? WHERE conversation_id = ?"
        connection.execute(update, (destination_id, source_id))


def load_holds() -> set[tuple[str, str]]:
    """Return the conversation's ID and the name of each hold. No message is claimed from a queue that has one."""
    with open_transaction() as connection:
        return set(connection.execute("SELECT conversation_id, name FROM queue_holds"))


def add_hold(conversation_id: str, name: str) -> None:
    """Hold the queue of `conversation_id`."""
    add_messages(conversation_id, [], hold=name)


def remove_hold(conversation_id: str, name: str) -> None:
    """Undo `add_hold`."""
    with open_transaction(write=True) as connection:
        _delete_hold(connection, conversation_id, name)


def get_editor_lock_path(hold_name: str) -> Path:
    """Return the lock that the editor with the hold `hold_name` has. Once it is free, the hold is void."""
    return paths.get_conversation_lock_directory() / f"{hold_name}.lock"


def count_messages(connection: sqlite3.Connection) -> dict[str, int]:
    """Return the number of messages of each conversation that has any."""
    return dict(connection.execute("SELECT conversation_id, count(*) FROM messages GROUP BY 1 ORDER BY 1"))


def insert_messages(connection: sqlite3.Connection, conversation_id: str, queue: Iterable[QueuedMessage]) -> None:
    """Append `queue` to the messages of `conversation_id`, except those whose IDs it has already."""
    (last_position,) = connection.execute("SELECT coalesce(max(position), 0) FROM messages").fetchone()
    connection.executemany(
        "INSERT OR IGNORE INTO messages (conversation_id, id, position, claimed_at, data) VALUES (?, ?, ?, ?, ?)",
        [
            (conversation_id, each.id, position, each.claimed_at, encode_json(replace(each, claimed_at=None)))
            for position, each in enumerate(queue, last_position + 1)
        ],
    )


def delete_messages(connection: sqlite3.Connection, conversation_id: str, message_ids: Collection[str]) -> None:
    """Remove `message_ids` from the queue of `conversation_id`."""
    rows = [(conversation_id, message_id) for message_id in message_ids]
    connection.executemany("DELETE FROM messages WHERE conversation_id = ? AND id = ?", rows)


def write_claim(connection: sqlite3.Connection, claim: Claim) -> None:
    """Mark the message as about to be sent. Raise `StoreError` if it has changed since it was read, or is held."""
    row = claim.conversation_id, claim.message.id
    is_held = connection.execute("SELECT 1 FROM queue_holds WHERE conversation_id = ?", row[:1]).fetchone()
    if is_held or _read_queue(connection, claim.conversation_id)[:1] != (claim.message,):
        raise StoreError(f"queued message {claim.message.id} was changed, held or claimed by another process")
    connection.execute("UPDATE messages SET claimed_at = ? WHERE conversation_id = ? AND id = ?", (claim.at, *row))


def _write_queue(connection: sqlite3.Connection, conversation_id: str, queue: list[QueuedMessage]) -> None:
    if len(queue) > MAX_QUEUE_LENGTH:
        raise RestarterError(f"nothing was queued: a queue holds at most {MAX_QUEUE_LENGTH} messages, not {len(queue)}")
    connection.execute("DELETE FROM messages WHERE conversation_id = ?", [conversation_id])
    insert_messages(connection, conversation_id, queue)


def _delete_hold(connection: sqlite3.Connection, conversation_id: str, name: str) -> None:
    connection.execute("DELETE FROM queue_holds WHERE conversation_id = ? AND name = ?", (conversation_id, name))


def _erase_checkpoints(connection: sqlite3.Connection, conversation_id: str) -> None:
    update = f"UPDATE sessions SET {ERASE_CHECKPOINT_TEXT} WHERE conversation_id = ? AND json_valid(data)"
    connection.execute(update, [conversation_id])


def _read_queue(connection: sqlite3.Connection, conversation_id: str) -> tuple[QueuedMessage, ...]:
    select = "SELECT data, claimed_at FROM messages WHERE conversation_id = ? ORDER BY position"
    try:
        rows = connection.execute(select, [conversation_id])
        return tuple(msgspec.convert(json.loads(data) | {"claimed_at": at}, QueuedMessage) for data, at in rows)
    except (ValueError, TypeError) as error:
        queue = f"the queue of conversation {conversation_id} in {paths.get_database_file()}"
        raise StoreError(f"could not read {queue}: it is damaged; `then --clear` removes it") from error
