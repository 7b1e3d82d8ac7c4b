"""List sessions as they are now, including those whose monitor or process is gone."""

import time
from collections import Counter

from msgspec import Struct

from claude_restarter import paths
from claude_restarter.claude.runtime import INTERACTIVE_ENTRYPOINTS, PRINT_ENTRYPOINT
from claude_restarter.formatting import DAY_SECONDS
from claude_restarter.monitor import claude_processes, control, mod
from claude_restarter.monitor.claude_processes import ClaudeProcess
from claude_restarter.monitor.views import SessionView, build_view
from claude_restarter.policy.reasons import Event, Reason, SessionState
from claude_restarter.policy.state import QueuedMessage, Status
from claude_restarter.store import database, logs, messages, migrations, sessions
from claude_restarter.store.database import StoreError
from claude_restarter.store.records import SessionRecord
from claude_restarter.store.sessions import RECENT_SESSIONS, Lifecycle, SessionQuery, StoredSession
from claude_restarter.system import files, processes

ENDED_RETENTION_SECONDS = 3 * DAY_SECONDS
ENDED_COUNT_PER_DIRECTORY = 3
_RECORD_DELAY_SECONDS = 2  # A session that is starting has its pipe a moment before its record.


class SessionList(Struct, frozen=True):
    """The result of `list_sessions`."""

    sessions: list[SessionView]  # In order of their start.
    expired: list[SessionView]  # No longer worth showing.
    problems: list[str]
    unreadable_ids: set[str]


def list_sessions(query: SessionQuery = RECENT_SESSIONS) -> SessionList:
    """Return the sessions that match `query`, and those that are not in the database. Store errors become problems."""
    stored_sessions, problems = load_stored_sessions(query)
    monitored_ids, deleted_ids, now = set(control.list_monitored_ids()), sessions.list_tombstone_ids(), time.time()
    unmonitored = [each.record for each in stored_sessions if each.record.id not in monitored_ids]
    running_pids = processes.select_running_pids({each.pid for each in unmonitored if each.pid})
    candidates = [each for each in unmonitored if each.pid in running_pids]
    terminals = processes.read_terminal_statuses(each.pid for each in candidates if each.pane and each.pid)
    alive_ids = {each.id for each in candidates if _is_same_process(each, terminals)}
    result = SessionList([], [], list(problems.values()), set(problems))
    ended_counts = Counter(
        each.record.cwd for each in stored_sessions if each.record.status.state is SessionState.ENDED
    )
    for stored in sorted(stored_sessions, key=lambda each: each.record.started_at):
        record, age_seconds = stored.record, now - stored.updated_at
        is_monitored = record.id in monitored_ids or stored.has_outdated_monitor
        status = record.status if is_monitored else resolve_liveness(stored, record.id in alive_ids)
        if record.status.state is SessionState.ENDED:
            ended_counts[record.cwd] -= 1
        if status.state is SessionState.ENDED:
            is_expired = age_seconds > ENDED_RETENTION_SECONDS or ended_counts[record.cwd] >= ENDED_COUNT_PER_DIRECTORY
        elif status.state is SessionState.INTERRUPTED:
            is_expired = age_seconds > logs.RETENTION_SECONDS or not (record.has_open_work or stored.queued_count)
        else:
            is_expired = status.reason is Reason.OTHER_HOST and age_seconds > logs.RETENTION_SECONDS
        view = build_view(record, stored.queued_count, status, stored.has_outdated_monitor, stored.updated_at)
        (result.expired if is_expired or record.id in deleted_ids else result.sessions).append(view)
    for session_id in sorted(monitored_ids - {each.record.id for each in stored_sessions} - problems.keys()):
        if files.is_older_than(control.get_lock_path(session_id), _RECORD_DELAY_SECONDS):
            result.sessions.append(SessionView(id=session_id, status=Status(SessionState.WATCHING, Reason.UNRECORDED)))
    return result


def load_stored_sessions(query: SessionQuery) -> tuple[list[StoredSession], dict[str, str]]:
    """Return the rows that match `query` and all records that are still files, and error messages by ID or file."""
    legacy = migrations.import_legacy_files()
    problems = {path.stem: problem for path, problem in legacy.problems.items()}
    try:
        stored_sessions, row_problems = sessions.load_sessions(query)
    except StoreError as error:
        stored_sessions, row_problems = [], {"database": str(error)}
    problems |= row_problems
    for path in database.list_damaged_files():
        if (problem := database.describe_damaged_file(path)) not in problems.values():
            problems[path.name] = problem
    stored_ids = {each.record.id for each in stored_sessions}
    return stored_sessions + [each for each in legacy.sessions.values() if each.record.id not in stored_ids], problems


def load_stored_session(session_id: str) -> StoredSession | None:
    """Return the session `session_id` as it is stored, or None if it is missing or unreadable."""
    stored_sessions, _ = load_stored_sessions(sessions.build_id_query(session_id))
    return next((each for each in stored_sessions if each.record.id == session_id), None)


def list_monitored_records(conversation_id: str | None) -> list[SessionRecord]:
    """Return the records of the sessions that have `conversation_id` and a running monitor."""
    if conversation_id is None:
        return []
    records = (each.record for each in load_stored_sessions(sessions.build_conversation_query(conversation_id))[0])
    return [each for each in records if each.conversation_id == conversation_id and control.has_monitor(each.id)]


def notify_monitors(conversation_id: str | None) -> None:
    """Have the monitors of `conversation_id` read its queue again."""
    for record in list_monitored_records(conversation_id):
        control.send_command(record.id, control.ControlCommand.OBSERVE)


def load_queues() -> dict[str, int]:
    """Return the number of queued messages of each conversation, also in files that are not imported yet."""
    legacy = migrations.import_legacy_files()
    return {path.stem: len(queue) for path, queue in legacy.queues.items()} | messages.load_queue_lengths()


def load_queue(conversation_id: str) -> tuple[QueuedMessage, ...]:
    """Return the messages of `conversation_id` for display, also those in a file that is not imported yet."""
    legacy_queues = migrations.import_legacy_files().queues
    legacy_messages = [each for path, queue in legacy_queues.items() if path.stem == conversation_id for each in queue]
    return (*legacy_messages, *messages.load_queue(conversation_id))


def resolve_liveness(stored: StoredSession, is_process_alive: bool) -> Status:
    """Return the status of a session that has no monitor."""
    record = stored.record
    if record.status.state is SessionState.ENDED:
        return record.status
    if stored.lifecycle is Lifecycle.OPEN and _is_on_other_host(record):
        return Status(SessionState.UNWATCHED, Reason.OTHER_HOST)
    if record.task:  # The process is its monitor, which may still be starting.
        is_starting = is_process_alive and stored.lifecycle is Lifecycle.OPEN
        return record.status if is_starting else Status(SessionState.INTERRUPTED, Reason.ENDED_SCHEDULED)
    if is_process_alive and not _is_on_other_host(record):
        is_uninstalled = record.status.reason is Reason.UNINSTALLED
        return Status(SessionState.UNWATCHED, Reason.UNINSTALLED if is_uninstalled else Reason.MONITOR_DEAD)
    if record.headless and not record.restart.program:
        return Status(SessionState.ENDED, Reason.NOT_STARTED)
    if has_finished(record, stored.queued_count):
        return Status(SessionState.ENDED, Reason.RUN_FINISHED)
    if record.pending_resume:
        return Status(SessionState.INTERRUPTED, Reason.ENDED_WAITING)
    return Status(SessionState.INTERRUPTED, Reason.ENDED_WORKING if record.is_mid_turn else Reason.ENDED_QUEUED)


def has_finished(record: SessionRecord, queued_count: int) -> bool:
    """Return whether the session's last event is the end of unattended work, with nothing left to do."""
    return record.last_event is Event.FINISHED and not (record.is_mid_turn or queued_count)


def find_unmonitored_processes(config_dir: str | None, views: list[SessionView]) -> list[ClaudeProcess]:
    """Return the running Claude Codes that none of `views` has, except Agent SDK programs and spare job processes."""
    claude_directory = paths.get_claude_directory(config_dir)
    return [
        process
        for process in claude_processes.list_processes(claude_directory)
        if not process.parked_job_id
        and process.entrypoint in (*INTERACTIVE_ENTRYPOINTS, PRINT_ENTRYPOINT, None)
        and find_session_of_process(process, views) is None
        and (not process.job_id or paths.get_job_file(claude_directory, process.job_id).exists())
        and claude_processes.is_alive(process)
    ]


def list_adoptable_processes(config_dir: str | None) -> list[ClaudeProcess]:
    """Return the interactive Claude Codes that have no session."""
    unmonitored = find_unmonitored_processes(config_dir, list_sessions().sessions)
    return [process for process in unmonitored if process.entrypoint != PRINT_ENTRYPOINT]


def find_session_of_process(process: ClaudeProcess, views: list[SessionView]) -> SessionView | None:
    """Return the one of `views` that runs in `process`."""
    return next((view for view in views if view.record and not view.is_over and _runs_in(view.record, process)), None)


def _runs_in(record: SessionRecord, process: ClaudeProcess) -> bool:
    if record.task:
        return False
    if record.instance is None:  # It is starting.
        return record.pid == process.pid or record.conversation_id == process.conversation_id
    is_same_job = bool(record.plugin and process.job_id and record.plugin.job_id == process.job_id)
    return record.has_process(process.pid, process.identity) or is_same_job


def _is_on_other_host(record: SessionRecord) -> bool:
    return record.host_id is not None and processes.get_host_id() not in (None, record.host_id)


def _is_same_process(record: SessionRecord, terminals: dict[int, processes.TerminalStatus] | None) -> bool:
    """Return whether the running process `record.pid` is the session's. After a reboot, another can have its pid."""
    assert record.pid
    if record.start_ticks and processes.get_start_ticks(record.pid) not in (None, record.start_ticks):
        return False
    if record.pane:
        is_on_tty = terminals is None or (record.pid in terminals and terminals[record.pid].tty == record.pane.tty)
        return is_on_tty and processes.is_running(record.pane.server_pid)
    return mod.find_pipe(record.pid) is not None or processes.has_started_before(record.pid, record.started_at)
