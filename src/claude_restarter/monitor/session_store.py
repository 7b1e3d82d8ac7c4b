"""A monitor's access to the database. A failure is logged and retried, and never stops a resume."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress

from claude_restarter import paths
from claude_restarter.claude.messages import CLEAR
from claude_restarter.claude.tracking import Conversation
from claude_restarter.policy.reasons import Reason
from claude_restarter.policy.state import QueuedMessage
from claude_restarter.store import messages, migrations, sessions
from claude_restarter.store.database import StoreError
from claude_restarter.store.messages import Claim
from claude_restarter.store.records import SessionRecord
from claude_restarter.store.sessions import Lifecycle
from claude_restarter.system.files import is_locked
from claude_restarter.system.polling import FileSignature, get_signature

FORWARDING_SECONDS = 10


class SessionStore:
    """Writes one session's record when it has changed, and caches the queue of its conversation."""

    def __init__(self, conversation_id: str | None, log_warning: Callable[[str], None]) -> None:
        self._conversation_id, self._log_warning = conversation_id, log_warning
        self._previous_ids: set[str] = set()  # /resume can return to one of them.
        self._saved_record: SessionRecord | None = None
        self._database_signature: FileSignature = None
        self.queue: tuple[QueuedMessage, ...] = ()
        self.queue_hold: Reason | None = None
        self._forwarding = "", 0.0  # The conversation from which the queue moved, and until when to check it.
        self.has_failed_write = self._is_queue_stale = False

    @property
    def can_claim(self) -> bool:
        """Whether the last write succeeded, and `queue` is current."""
        return not (self.has_failed_write or self._is_queue_stale)

    @property
    def has_saved(self) -> bool:
        """Whether any write has succeeded."""
        return self._saved_record is not None

    def refresh_queue(self, conversation: Conversation) -> tuple[QueuedMessage, ...]:
        """Read and return the queue of `conversation`. If that fails, the last one read remains."""
        if self._conversation_id is None:
            self._conversation_id = conversation.id
        try:
            legacy_queues = migrations.import_legacy_files().queues
            if self._conversation_id and conversation.id and conversation.id != self._conversation_id:
                self._switch_conversation(self._conversation_id, conversation.id, conversation)
            self._forward_late_messages()
            self.queue = messages.load_queue(self._conversation_id) if self._conversation_id else ()
            self.queue_hold = self._load_hold()
            self._is_queue_stale = any(path.stem == self._conversation_id for path in legacy_queues)
        except StoreError as error:
            self._is_queue_stale = True
            self._log_warning(str(error))
        return self.queue

    def build_claim(self, message_id: str, now: float) -> Claim | None:
        """Return the claim on the message `message_id`, or None if it is not in `queue`."""
        message = next((each for each in self.queue if each.id == message_id), None)
        return Claim(self._conversation_id, message, now) if message and self._conversation_id else None

    def save_record(
        self, record: SessionRecord, delivered_ids: Collection[str] = (), claim: Claim | None = None
    ) -> bool:
        """Commit `record`, the removal of the messages `delivered_ids` and `claim`. Return whether that succeeded."""
        delivered_ids = [each.id for each in self.queue if each.id in delivered_ids]
        if delivered_ids or claim or self.has_failed_write or record != self._saved_record:
            try:
                sessions.save_record(record, Lifecycle.OPEN, delivered_ids, claim)
                self._saved_record, self.has_failed_write = record, False
                self.queue = tuple(each for each in self.queue if each.id not in delivered_ids)
            except StoreError as error:
                self.has_failed_write = True
                self._log_warning(f"{error}; resuming still works")
        return not self.has_failed_write

    def retry_write(self, record: SessionRecord) -> bool:
        """Store `record` after a failed write, or in a new database. Return whether the queue has to be read again."""
        previous_signature, self._database_signature = (
            self._database_signature,
            get_signature(paths.get_database_file()),
        )
        has_changed = self._saved_record and self._database_signature != previous_signature
        self.has_failed_write |= bool(has_changed and not sessions.has_record(record.id))
        return (self.has_failed_write and self.save_record(record)) or self._is_queue_stale

    def close_record(self, record: SessionRecord, lifecycle: Lifecycle | None) -> None:
        """Store `record` in `lifecycle`, or delete it for None. A session that is over must not look interrupted."""
        try:
            if lifecycle:
                sessions.save_record(record, lifecycle)
            elif sessions.has_record(record.id):
                sessions.delete_records([record.id])
        except StoreError:
            if lifecycle in (None, Lifecycle.ENDED) and sessions.has_record(record.id):
                with suppress(OSError):
                    sessions.get_tombstone_path(record.id).touch(0o600)

    def _switch_conversation(self, old_id: str, new_id: str, conversation: Conversation) -> None:
        """The queue follows a queued /clear, and the new ID of a background job. The user's own /clear leaves it."""
        queue = messages.load_queue(old_id)
        is_empty = not conversation.transcript.active_at
        cleared_ids = [each.id for each in queue if each.command == CLEAR and each.claimed_at and is_empty]
        self._previous_ids.add(old_id)
        is_moved = conversation.job_id and new_id.startswith(conversation.job_id)
        if queue and (cleared_ids or is_moved) and new_id not in self._previous_ids:
            messages.move_queue(old_id, new_id, cleared_ids)
            self._forwarding = old_id, time.monotonic() + FORWARDING_SECONDS
        self._conversation_id, self.queue = new_id, ()

    def _forward_late_messages(self) -> None:
        """A `then` that read the record just before the queue moved has added to the previous conversation."""
        old_id, deadline = self._forwarding
        if time.monotonic() < deadline and self._conversation_id and messages.load_queue(old_id):
            messages.move_queue(old_id, self._conversation_id, is_first=False)

    def _load_hold(self) -> Reason | None:
        """Return why the queue is held, after removing the hold of each editor that has gone."""
        reasons = set()
        for conversation_id, name in messages.load_holds():
            if conversation_id != self._conversation_id:
                continue
            if name == messages.PAUSE_HOLD:
                reasons.add(Reason.PAUSED_BY_USER)
            elif is_locked(messages.get_editor_lock_path(name)):
                return Reason.QUEUE_IN_EDITOR
            else:
                messages.remove_hold(conversation_id, name)
        return reasons.pop() if reasons else None
