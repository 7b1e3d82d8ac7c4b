"""Replace monitors, and delete what has expired."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import batched
from pathlib import Path

from claude_restarter import paths
from claude_restarter.monitor import claude_processes, control, discovery, mod, readings
from claude_restarter.monitor.control import ControlChannel
from claude_restarter.monitor.report import archive_sessions
from claude_restarter.monitor.views import SessionView
from claude_restarter.policy.reasons import SessionState
from claude_restarter.store import archive, logs, messages, quota, sessions
from claude_restarter.store.database import StoreError
from claude_restarter.store.records import SessionRecord
from claude_restarter.store.sessions import RECENT_COUNT, StoredSession
from claude_restarter.system import files, processes
from claude_restarter.system.files import try_lock

if sys.platform != "win32":
    from claude_restarter.tmux import server

ACQUIRE_TIMEOUT_SECONDS = 0.5  # An import or a prune holds a session's lock for a moment.
SEND_TIMEOUT_SECONDS = 15
RESTART_DELAY_SECONDS = 5  # At a shutdown, the watchdog is terminated within this time too.
STABLE_UPTIME_SECONDS = 600  # The death of a monitor that has run for longer starts a new count.
MAX_CRASH_COUNT = 5


@contextmanager
def run_watchdog(session_id: str, crash_count: int) -> Iterator[None]:
    """Have a new monitor start if this one dies inside the block. `crash_count` counts the deaths just before it."""
    watchdog = None
    with suppress(OSError):
        argv = [*control.MONITOR_COMMAND, session_id, str(crash_count), str(time.monotonic())]
        watchdog = processes.ParentDeathPipe(argv, RESTART_DELAY_SECONDS)
    yield
    if watchdog:
        watchdog.close_pipe()


def count_crashes(previous_count: int, started_at: float) -> int:
    """Return the number of deaths in a row, after that of the monitor that started at the monotonic `started_at`."""
    return 1 + (previous_count if time.monotonic() - started_at < STABLE_UPTIME_SECONDS else 0)


def run_maintenance() -> list[SessionView]:
    """Delete what has expired, and replace the monitors that have died. Return the sessions of those."""
    result = _list_prunable_sessions()
    _prune_store(result)
    return [] if paths.is_uninstalled() else _restart_monitors(result.sessions)


def prune_store() -> None:
    """Delete what has expired."""
    _prune_store(_list_prunable_sessions())


def _list_prunable_sessions() -> discovery.SessionList:
    return discovery.list_sessions(sessions.build_expiry_query(time.time() - logs.RETENTION_SECONDS))


def _restart_monitors(views: list[SessionView]) -> list[SessionView]:
    restarted = []
    for view in views:
        if view.needs_monitor:
            with suppress(OSError):
                control.start_monitor(view.id)
                restarted.append(view)
    return restarted


def replace_outdated_monitors() -> list[SessionView]:
    """Give each pane that a monitor of an earlier release watches a monitor of this one. Return those sessions.

    A monitor that is typing would lose the draft that it has stashed, so it gets `SEND_TIMEOUT_SECONDS` to finish.
    """
    deadline, replaced = time.monotonic() + SEND_TIMEOUT_SECONDS, list[SessionView]()
    while True:
        views = [view for view in discovery.list_sessions().sessions if view.pane and view.has_outdated_monitor]
        views = [view for view in views if view.id not in {each.id for each in replaced}]
        idle_views = [view for view in views if view.state is not SessionState.RESUMING]
        processes.kill_lock_holders([control.get_lock_path(view.id) for view in idle_views], control.PROCESS_PATTERN)
        for view in idle_views:
            control.start_monitor(view.id)
        for view in idle_views:
            control.wait_for_monitor(view.id)
        replaced += idle_views
        if idle_views == views or time.monotonic() > deadline:
            return replaced
        time.sleep(0.5)


def acquire_session(
    session_id: str, timeout_seconds: float = ACQUIRE_TIMEOUT_SECONDS
) -> tuple[StoredSession, ControlChannel] | None:
    """Return a session that has no monitor, with the right to monitor it; None if it has one or is not stored."""
    discovery.load_stored_session(session_id)  # A file can be imported only while its lock is free.
    if channel := control.open_channel(session_id, timeout_seconds):
        if stored := discovery.load_stored_session(session_id):
            return stored, channel
        channel.close()
    return None


def delete_sessions(views: list[SessionView], is_archived: bool = True) -> None:
    """Delete the records of those of `views` that have no monitor. Raise `StoreError` if that fails."""
    for records in _lock_in_batches(views):
        locked_ids = {record.id for record in records if is_archived and sessions.has_record(record.id)}
        archive_sessions([view for view in views if view.id in locked_ids])
        sessions.delete_records([record.id for record in records])
        for record in records:
            remove_server_directory(record)
            files.remove_file(sessions.get_tombstone_path(record.id))


def delete_interrupted_sessions(conversation_id: str) -> None:
    """Delete the interrupted sessions of `conversation_id`, which has been opened again."""
    result = discovery.list_sessions(sessions.build_conversation_query(conversation_id))
    views = [view for view in (*result.sessions, *result.expired) if view.conversation_id == conversation_id]
    with suppress(StoreError):
        delete_sessions([view for view in views if view.state is SessionState.INTERRUPTED])


def _prune_store(result: discovery.SessionList) -> None:
    """Delete expired records, queues, logs and leftover files. The cost does not grow with the history."""
    expired_at = time.time() - logs.RETENTION_SECONDS
    with suppress(StoreError):
        delete_sessions(result.expired)
        # The latest are left open, because `resume` may be about to lock one.
        killed = [view for view in result.sessions if view.is_over and os.path.exists(control.get_pipe_path(view.id))]
        for records in _lock_in_batches(killed[:-RECENT_COUNT]):
            sessions.mark_interrupted([record.id for record in records])
        for conversation_id in messages.load_queue_lengths():
            _prune_queue(conversation_id, expired_at)
        mod.prune_files(logs.RETENTION_SECONDS, _list_conversations_in_use(result.sessions))
        readings.import_readings()
        quota.prune_readings(time.time())
        archive.prune_sessions()
        logs.prune_logs(excluded_ids=sessions.list_session_ids(updated_after=expired_at))
    directories = paths.get_sessions_directory(), paths.get_conversation_lock_directory()
    leftovers = [directory / name for directory in directories for name in files.list_names(directory)]
    for path in leftovers:
        with suppress(OSError):
            _prune_file(path)


def remove_server_directory(record: SessionRecord) -> None:
    """Remove the directory of the private tmux server of `record`, if it had one and that has exited."""
    if sys.platform != "win32" and record.pane and record.pane.is_private:
        server.remove_stale_directory(record.pane.socket_path)


def _lock_in_batches(views: list[SessionView]) -> Iterator[list[SessionRecord]]:
    """Yield the records of those of `views` that have no monitor, while locked. That removes a dead monitor's pipe."""
    for batch in batched(views, RECENT_COUNT, strict=False):
        with ExitStack() as stack:
            records = []
            for view in batch:
                with suppress(OSError):
                    if view.record and (channel := control.open_channel(view.id)):
                        stack.callback(channel.close)
                        records.append(view.record)
            if records:
                yield records


def _list_conversations_in_use(views: list[SessionView]) -> set[str]:
    running = claude_processes.list_processes(paths.get_current_claude_directory())
    session_ids = {view.conversation_id for view in views if view.conversation_id}
    return session_ids | {process.conversation_id for process in running} | messages.load_queue_lengths().keys()


def _prune_queue(conversation_id: str, expired_at: float) -> None:
    """Delete a queue whose messages were all due before `expired_at`, unless its conversation has a session."""
    with suppress(StoreError):
        if all(max(each.queued_at, each.due_at or 0) < expired_at for each in messages.load_queue(conversation_id)):
            result = discovery.list_sessions(sessions.build_conversation_query(conversation_id))
            if not (result.problems or any(view.conversation_id == conversation_id for view in result.sessions)):
                messages.clear_queue(conversation_id)


def _prune_file(path: Path) -> None:
    """Delete an expired file that no monitor uses. A record that could not be imported stays."""
    session_id = path.name.partition(".")[0]
    if (
        path.suffix in (".json", sessions.TOMBSTONE_SUFFIX)
        or not files.is_older_than(path, logs.RETENTION_SECONDS)
        or control.has_monitor(session_id)
    ):
        return
    if path.suffix != ".lock":
        path.unlink()
    elif lock := try_lock(path):
        lock.release()
