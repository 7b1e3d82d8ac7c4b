"""Claude Codes that the shell function did not start: show them, and give them a session and a monitor."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from copy import replace

from claude_restarter import ESCAPE_PID_VARIABLE, OPT_OUT_VALUE, OPT_OUT_VARIABLE, paths
from claude_restarter.claude.runtime import MIN_MOD_VERSION, PANEL_ENTRYPOINTS, PRINT_ENTRYPOINT, is_version_at_least
from claude_restarter.errors import RestarterError
from claude_restarter.install import plugin
from claude_restarter.monitor import claude_processes, control, discovery, mod, supervisor
from claude_restarter.monitor.claude_processes import ClaudeProcess
from claude_restarter.monitor.control import ControlChannel, ControlCommand
from claude_restarter.monitor.conversation import ConversationTracker
from claude_restarter.monitor.views import SessionView
from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.state import Cancelled, Status
from claude_restarter.store import sessions
from claude_restarter.store.records import PluginTarget, SessionRecord, Target
from claude_restarter.store.sessions import Lifecycle, StoredSession
from claude_restarter.system import files, processes
from claude_restarter.system.commands import Environment
from claude_restarter.system.files import Lock

if sys.platform != "win32":
    from claude_restarter.tmux import server

type MonitorStarter = Callable[[str, Environment], None]  # Like `control.start_monitor`.

RELOAD_SECONDS = 600
_IDENTIFY_TIMEOUT_SECONDS = 3
_LOCK_TIMEOUT_SECONDS = 60


def build_process_view(config_dir: str | None, process: ClaudeProcess) -> SessionView:
    """Return the view of an unmonitored `process`, under the ID that it will get unless another session has it."""
    status = _get_process_status(config_dir, process)
    return SessionView(
        id=_get_preferred_id(process), status=status, cwd=process.cwd, name=process.name, pid=process.pid
    )


def adopt_process(config_dir: str | None, process: ClaudeProcess) -> SessionRecord | None:
    """Return the session of `process`, in which the plugin runs; create it and its monitor if they are missing."""
    return _adopt_process(config_dir, process, has_plugin=True, start_monitor=control.start_monitor)


def adopt_by_pid(config_dir: str | None, pid: int) -> SessionRecord | None:
    """Adopt the unmonitored Claude Code `pid`, if it is in a pane or in the background, or has the mod."""
    process = next((each for each in discovery.list_adoptable_processes(config_dir) if each.pid == pid), None)
    return _adopt_process(config_dir, process, mod.is_loaded(process), control.start_monitor) if process else None


def adopt_eligible_process(
    config_dir: str | None, process: ClaudeProcess, start_monitor: MonitorStarter
) -> SessionRecord | None:
    """Adopt `process` if it is in a pane or in the background, or has the mod and is stopped."""
    is_stopped = mod.is_loaded(process) and _is_stopped(config_dir, process)
    return _adopt_process(config_dir, process, is_stopped, start_monitor)


def _adopt_process(
    config_dir: str | None, process: ClaudeProcess, has_plugin: bool, start_monitor: MonitorStarter
) -> SessionRecord | None:
    lock_directory = paths.make_private_directory(paths.get_conversation_lock_directory())
    with Lock(lock_directory / f"process-{process.pid}.lock", _LOCK_TIMEOUT_SECONDS):
        if view := _find_session(process, _IDENTIFY_TIMEOUT_SECONDS if has_plugin else 0):
            record, needs_monitor = view.record, view.needs_monitor
        else:
            target = _find_target(config_dir, process, has_plugin)
            record, needs_monitor = _create_session(config_dir, process, target) if target else None, True
        if record and needs_monitor:
            start_monitor(record.id, _get_monitor_environment(process))
            control.wait_for_monitor(record.id)
        return record


def _find_session(process: ClaudeProcess, timeout_seconds: float) -> SessionView | None:
    """Inside a PID namespace our launcher is no visible ancestor, so its monitor gets time to identify `process`."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        views = discovery.list_sessions().sessions
        if view := discovery.find_session_of_process(process, views) or _find_wrapper_session(process, views):
            return view
        starting_ids = [view.id for view in views if view.pane and not view.conversation_id]
        if time.monotonic() >= deadline:
            return None
        if not [each for each in starting_ids if control.send_command(each, ControlCommand.OBSERVE)]:
            return None
        time.sleep(0.5)


def _find_wrapper_session(process: ClaudeProcess, views: list[SessionView]) -> SessionView | None:
    """Return the session of an ancestor of `process` whose monitor has not found a Claude Code behind its wrapper."""
    ancestors = processes.list_ancestors(process.pid)
    candidates = (view for view in views if view.pid in ancestors and not view.is_over)
    return next((view for view in candidates if view.record and not _has_running_claude(view.record)), None)


def _has_running_claude(record: SessionRecord) -> bool:
    """A wrapper can start one Claude Code after another."""
    if record.conversation_id is None or record.claude_pid is None:
        return False
    if record.start_ticks:  # It is no wrapper, and its `pid` may be of another PID namespace.
        return True
    process = claude_processes.read_process(paths.get_claude_directory(record.config_dir), record.claude_pid)
    return process is not None and processes.is_running(process.pid)


def _find_target(config_dir: str | None, process: ClaudeProcess, has_plugin: bool) -> Target | None:
    if _is_opted_out(config_dir, process) or paths.is_uninstalled():
        return None
    environment = processes.get_environment(process.pid)
    if sys.platform != "win32" and not process.job_id and (pane := server.find_pane(process.pid, environment)):
        return None if paths.is_disabled() else pane
    proxies = [
        pid for pid in processes.list_ancestors(process.pid)[:2] if str(pid) == environment.get(ESCAPE_PID_VARIABLE)
    ]
    target = PluginTarget(process.job_id, proxies[0] if proxies else None, process.entrypoint in PANEL_ENTRYPOINTS)
    return target if has_plugin or process.job_id else None


def _create_session(config_dir: str | None, process: ClaudeProcess, target: Target) -> SessionRecord:
    """Store a record with no restart options: we know neither what launched `process` nor its permissions."""
    previous, channel = _acquire_closed_panel(process.conversation_id) or (None, None)
    session_id, channel = (
        (previous.record.id, channel) if previous else control.allocate_session(_get_preferred_id(process))
    )
    record = SessionRecord(
        id=session_id,
        cwd=process.cwd or "",
        pid=process.pid,
        started_at=process.started_at,
        target=target,
        host_id=processes.get_host_id(),
        config_dir=config_dir,
        conversation_id=process.conversation_id,
    )
    if old := previous and previous.record:
        record = replace(record, pending_resume=old.pending_resume, limit_count=old.limit_count, history=old.history)
        record = replace(record, timeline=old.timeline, earlier_conversation_ids=old.earlier_conversation_ids)
    try:
        sessions.save_record(record)
    finally:
        if channel:
            channel.close()
    return record


def _acquire_closed_panel(conversation_id: str) -> tuple[StoredSession, ControlChannel] | None:
    """Return the session of a panel that was reloaded during a stop, once its monitor has noticed that and exited."""
    for stored in discovery.load_stored_sessions(sessions.build_conversation_query(conversation_id))[0]:
        record = stored.record
        is_panel = record.conversation_id == conversation_id and record.plugin and record.plugin.is_panel
        if is_panel and _is_wait_current(stored) and not processes.is_running(record.pid):
            control.send_command(record.id, ControlCommand.OBSERVE)
            return supervisor.acquire_session(record.id, control.START_TIMEOUT_SECONDS)
    return None


def _is_wait_current(stored: StoredSession) -> bool:
    """A panel that was closed, and is opened long after its message was due, has not merely been reloaded."""
    if (resume := stored.record.pending_resume) is None:
        return False
    is_recent = time.time() < max(stored.updated_at, stored.record.status.due_at or 0) + RELOAD_SECONDS
    return is_recent or stored.lifecycle is Lifecycle.OPEN or isinstance(resume.stage, Cancelled)


def _get_monitor_environment(process: ClaudeProcess) -> Environment:
    """Return the environment that the user gave Claude Code: a hook's lacks the login, and marks it as nested."""
    ancestors = processes.list_ancestors(process.pid) if process.job_id else []
    origin_pid = next((pid for pid in ancestors if processes.get_argv(pid)[1:3] == ["daemon", "run"]), process.pid)
    locations = {name: value for name, value in os.environ.items() if paths.is_location_variable(name)}
    return (processes.get_environment(origin_pid) or dict(os.environ)) | locations


def _get_preferred_id(process: ClaudeProcess) -> str:
    return process.conversation_id[:4]


def _get_process_status(config_dir: str | None, process: ClaudeProcess) -> Status:
    if _is_opted_out(config_dir, process):
        return Status(SessionState.UNWATCHED, Reason.OPTED_OUT)
    if process.entrypoint == PRINT_ENTRYPOINT:
        return Status(SessionState.UNWATCHED, Reason.UNWRAPPED_PRINT)
    if mod.is_loaded(process):
        if paths.is_disabled():
            return Status(SessionState.DISABLED, Reason.DISABLED)
        if _is_stopped(config_dir, process):
            return Status(SessionState.UNWATCHED, Reason.NOT_ADOPTED)
        if process.has_permission_prompt:
            return Status(SessionState.NEEDS_USER, Reason.PERMISSION)
        return Status(SessionState.WATCHING, Reason.MOD_READY)
    if process.is_in_tmux:
        reason = Reason.NOT_ADOPTED
    elif not is_version_at_least(process.version, MIN_MOD_VERSION):
        reason = Reason.CLAUDE_TOO_OLD
    elif not plugin.has_mod(config_dir):
        reason = Reason.NO_PLUGIN
    elif process.started_at < plugin.get_installation_time(config_dir):
        reason = Reason.NOT_ADOPTED if process.job_id else Reason.MOD_NOT_LOADED
    else:
        reason = Reason.PLUGIN_DISABLED
    return Status(SessionState.UNWATCHED, reason)


def _is_stopped(config_dir: str | None, process: ClaudeProcess) -> bool:
    conversation = ConversationTracker(config_dir, process.pid, process.started_at).refresh_conversation(None)
    return conversation.transcript.stop is not None and conversation.rewound_at < conversation.transcript.stop.at


def _is_opted_out(config_dir: str | None, process: ClaudeProcess) -> bool:
    """A background job has the variable in its `--settings`, and any other process in its environment."""
    if process.job_id:
        with suppress(RestarterError):
            job = files.read_json_object(paths.get_job_file(paths.get_claude_directory(config_dir), process.job_id))
            if f'"{OPT_OUT_VARIABLE}"' in " ".join(map(str, job.get("respawnFlags") or ())):
                return True
    return processes.get_environment(process.pid).get(OPT_OUT_VARIABLE) == OPT_OUT_VALUE
