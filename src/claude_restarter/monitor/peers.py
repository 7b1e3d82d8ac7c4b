"""The other instances of a session's conversation, and the lock that keeps two of them from sending at once."""

from contextlib import suppress
from pathlib import Path

from claude_restarter import paths
from claude_restarter.claude.runtime import PRINT_ENTRYPOINT
from claude_restarter.claude.tracking import is_outdated
from claude_restarter.claude.transcript import Transcript
from claude_restarter.monitor import claude_processes, discovery
from claude_restarter.monitor.claude_processes import ClaudeProcess
from claude_restarter.monitor.control import ControlCommand, send_command
from claude_restarter.policy.observation import Instance
from claude_restarter.policy.reasons import SessionState
from claude_restarter.store.records import SessionRecord
from claude_restarter.system import files
from claude_restarter.system.files import Lock, try_lock


class ConversationLock:
    """The lock of at most one conversation at a time."""

    def __init__(self) -> None:
        self._conversation_id: str | None = None
        self._lock: Lock | None = None

    def acquire(self, conversation_id: str | None) -> bool:
        """Hold the lock of `conversation_id`, or none. Return False only if another session holds it."""
        if self._lock and conversation_id != self._conversation_id:
            self._lock.release()
            self._lock = None
        if conversation_id and not self._lock:
            with suppress(OSError):  # A resume goes ahead when the state directory is unwritable.
                self._conversation_id, self._lock = conversation_id, try_lock_conversation(conversation_id)
                return self._lock is not None
        return True


def try_lock_conversation(conversation_id: str) -> Lock | None:
    """Return the lock of `conversation_id`, or None if another process holds it."""
    return try_lock(paths.make_private_directory(paths.get_conversation_lock_directory()) / f"{conversation_id}.lock")


def find_peers(record: SessionRecord, transcript: Transcript) -> tuple[Instance, ...]:
    """Return the other instances of the conversation of `record`, with or without a monitor."""
    peer_records = list_peer_records(record)
    unmonitored = [
        process
        for process in claude_processes.list_processes(paths.get_claude_directory(record.config_dir))
        if process.conversation_id == record.conversation_id
        and not process.parked_job_id
        and not any(each.has_process(process.pid, process.identity) for each in (record, *peer_records))
        and claude_processes.is_alive(process)
    ]
    return *map(build_instance, peer_records), *(_build_unmonitored_instance(each, transcript) for each in unmonitored)


def list_peer_records(record: SessionRecord) -> list[SessionRecord]:
    """Return the other sessions that have the conversation of `record` and a running monitor."""
    return [
        each
        for each in discovery.list_monitored_records(record.conversation_id)
        if each.id != record.id and not each.task
    ]


def notify_peers(record: SessionRecord) -> None:
    """Have the other monitors of the conversation observe again, because `record` has changed."""
    for peer in list_peer_records(record):
        send_command(peer.id, ControlCommand.OBSERVE)


def build_instance(record: SessionRecord) -> Instance:
    """Return what the policy needs to know of the session `record` to choose an owner."""
    return Instance(
        is_visible=bool(record.instance and record.instance.is_visible),
        used_at=record.instance.used_at if record.instance else record.started_at,
        session_id=record.id,
        is_working=record.status.state is SessionState.WORKING,
        pending_resume=record.pending_resume,
    )


def mark_countdown_stopped(conversation_id: str) -> None:
    """Record that we stopped the countdown, so that no instance takes the transcript's notice for the user's cancel."""
    with suppress(OSError):
        paths.create_marker(_get_countdown_marker(conversation_id))


def get_countdown_stop_time(conversation_id: str | None) -> float:
    """Return when `mark_countdown_stopped` was last called for `conversation_id`, or 0."""
    return (conversation_id and files.get_modification_time(_get_countdown_marker(conversation_id))) or 0


def _get_countdown_marker(conversation_id: str) -> Path:
    return paths.get_conversation_lock_directory() / f"{conversation_id}.stopped"


def _build_unmonitored_instance(process: ClaudeProcess, transcript: Transcript) -> Instance:
    used_at = max(process.started_at, process.status_at)
    return Instance(
        is_visible=not process.is_detached and process.entrypoint != PRINT_ENTRYPOINT,
        used_at=used_at,
        is_working=process.status == "busy",
        is_outdated=bool(process.status_at) and is_outdated(used_at, transcript),
    )
